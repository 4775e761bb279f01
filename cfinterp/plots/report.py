"""A report: one HTML page that opens offline, with its tables and headline figures beside it."""

import html
import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import plotly.graph_objects as go
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cfinterp.errors import require
from cfinterp.files import write_atomic, write_csv, write_json
from cfinterp.plots.explorer.view import ASSETS, Explorer
from cfinterp.plots.export import Format, check_pdf_export, write_figures
from cfinterp.plots.glossary import Glossary, words_on
from cfinterp.plots.page import document, figure_element, framed, slug, tag
from cfinterp.replacing import Replacement

Block = Callable[[Glossary], str]
"""A part of the page. It is made when the page is, so that terms can be defined at any time."""
OPENING = 3
"""The findings that stand on the first screen."""


class Report:
    """A study's findings, figures and tables, as a page that opens offline.

    A report shows itself in a notebook, and `save` writes it to a folder. All text is escaped, so
    names from users' files stay text.

    Args:
        title: The page's heading.
        subtitle: A line under it, such as the model that the report is about.

    Example:
        >>> import pandas as pd
        >>> from cfinterp import plots
        >>> scores = pd.DataFrame({"layer": [0, 0], "head": [0, 1], "score": [0.1, 0.9]})
        >>> report = plots.Report("Induction heads")
        >>> report.define({"induction score": "Attention to the token after an earlier copy."})
        >>> report.findings.append("Head 0.1 has an induction score of 0.9.")
        >>> report.section("Scores", "One cell for each head.", plots.heatmap(scores))
        >>> report.tables["scores"] = scores
        >>> report.save("reports/example")
        Head 0.1 has an induction score of 0.9.
        <BLANKLINE>
        Report: reports/example/report.html
    """

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.title, self.subtitle = title, subtitle
        self.findings: list[str] = []
        """Sentences for the top of the page and the terminal."""
        self.results: dict[str, Any] = {}
        """Headline figures, for results.json."""
        self.tables: dict[str, pd.DataFrame] = {}
        """Tables by name, each saved as NAME.csv."""
        self.figures: list[go.Figure] = []
        """The figures of the sections, in order."""
        self.options: dict[str, Any] = {}
        """The options that the study ran with, for results.json."""
        self.picture: go.Figure | None = None
        """The figure beside the first three findings, which open the page; by default the first."""
        self._warnings: list[str] = []
        self._captions: dict[int, tuple[str, str]] = {}
        self._printed: list[pd.DataFrame] = []
        self._opening: list[Block] = []
        self._body: list[Block] = []
        self._named: dict[str, go.Figure] = {}
        self._heading = ""
        self._assets: tuple[str, ...] = ()
        self._terms: dict[str, str] = {}
        self._columns: dict[str, str] = {}

    def __repr__(self) -> str:
        return "\n".join([self.title, *self._sentences(), f"Tables: {', '.join(self.tables)}"])

    def _repr_html_(self) -> str:
        return framed(self._page(), self.title)

    def introduce(self, text: str, *pictures: go.Figure) -> None:
        """Say what was measured, after the opening findings, with small pictures side by side.

        Args:
            text: A few sentences on the task and the question. Call again for another paragraph.
            *pictures: Such as a `causal_graph` and a `prompt_diagram`. The last gets most room.
        """
        _check_parts(text, pictures, go.Figure)
        prefix = f"picture-{len(self._opening)}"
        row = "".join(figure_element(each, f"{prefix}-{i}") for i, each in enumerate(pictures))
        shown = tag("p", text) + f'<div class="pictures">{row}</div>'
        self._opening.append(lambda glossary: shown + glossary.for_text(text))

    def define(
        self, terms: Mapping[str, str] | None = None, *, columns: Mapping[str, str] | None = None
    ) -> None:
        """Give definitions, each of which is printed once, where the page first needs it.

        A term or column that the page never uses is left out, so one glossary can serve many
        reports, and it does not matter when it is given.

        Args:
            terms: The meaning of each term. Terms are looked for in all text, tables, axis titles
                and legends, in the singular and plural.
            columns: The meaning of each column name, which is looked for in tables' headers only.
        """
        self._terms |= terms or {}
        self._columns |= columns or {}

    def section(self, heading: str, text: str, *figures: go.Figure | Explorer) -> None:
        """Add a heading, a paragraph and figures.

        Args:
            heading: The section's heading, which also names its figures' files.
            text: The paragraph under the heading.
            *figures: Plotly figures, or an `Explorer`.
        """
        _check_parts(text, figures)
        self._heading = heading
        self._body.append(lambda _: tag("h2", heading))
        self.paragraph(text, *figures)

    def paragraph(self, text: str, *figures: go.Figure | Explorer) -> None:
        """Add a paragraph and figures to the current section.

        Args:
            text: The paragraph.
            *figures: Plotly figures, or an `Explorer`.
        """
        _check_parts(text, figures)
        drawn = [words_on(figure) for figure in figures if isinstance(figure, go.Figure)]
        words = "\n".join([self._heading, text, *drawn])
        self._body.append(lambda glossary: tag("p", text) + glossary.for_text(words))
        for figure in figures:
            self._add(figure)

    def show(
        self,
        table: pd.DataFrame,
        *,
        printed: bool = False,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        """Put a short table on the page.

        Args:
            table: The rows to show. To save a table as a CSV file, put it in `tables`.
            printed: Whether `save` also prints it in the terminal.
            columns: Meanings of this table's columns, which take the place of those from `define`.
        """
        require(isinstance(table, pd.DataFrame), f"Show a DataFrame, not a {type(table).__name__}.")
        cells = table.astype(object).map(_cell)
        shown, words = cells.to_html(index=False, border=0), "\n".join(cells.to_numpy().flat)
        names = [str(name) for name in table.columns]
        self._body.append(
            lambda glossary: (
                shown
                + _links("In full", self._sources(names))
                + glossary.for_table(names, words, columns or {})
            )
        )
        if printed:
            self._printed.append(table)

    def warn(self, text: str) -> None:
        """Add a warning under the findings.

        Args:
            text: The warning, as a sentence.
        """
        if text not in self._warnings:
            self._warnings.append(text)

    def save(
        self,
        out: str | Path,
        options: dict[str, Any] | None = None,
        *,
        figures: Format | None = None,
    ) -> None:
        """Write report.html, results.json and a CSV file for each table, and print the findings.

        Args:
            out: The folder. An earlier report there is replaced, and other files are left alone.
            options: Recorded in results.json, in place of the report's own `options`.
            figures: Also write each figure in this format, into the folder `figures` under `out`.
                This needs the `pdf` extra, and Chrome or Chromium.
        """
        out = Path(out)
        self.check_output(out, figures)
        for name in map(str, self.tables):
            require(
                re.fullmatch(r'[^./\\:*?"<>|\0-\x1f][^/\\:*?"<>|\0-\x1f]*', name),
                f"The table {name!r} cannot be a file's name. Use letters, digits, spaces, - and _.",
            )
        images = [f"{name}.{figures}" for name in self._named if figures]
        notes = {
            "findings": self.findings,
            "warnings": self._warnings,
            "csv": list(self.tables),
            **({"figure_files": images} if images else {}),
            "options": self.options if options is None else options,
            "versions": self.versions(),
        }
        replacement = Replacement(out, ".report", ".report.lock")
        with replacement.locked(f"Another process is writing a report in {out}. Try again.", 60):
            staging = replacement.staging
            for name, table in self.tables.items():
                write_csv(staging / f"{name}.csv", table)
            write_json(staging / "results.json", self.results | notes)
            write_atomic(staging / "report.html", self._page())
            if figures:
                write_figures(self._named, staging / "figures", figures)
            replacement.commit(_earlier_files(out))

        console = Console(highlight=False, markup=False, emoji=False)
        for table in self._printed:
            print_table(table)
        for sentence in self._sentences():
            console.print(_printable(sentence), soft_wrap=True)
        console.print(_printable(f"\nReport: {out / 'report.html'}"), soft_wrap=True)
        if images:
            console.print(_printable(f"Figures: {out / 'figures'}"), soft_wrap=True)

    @staticmethod
    def check_output(out: str | Path, figures: Format | None = None) -> None:
        """Refuse what `save` would refuse, before any work is done for the report.

        Args:
            out: The folder, which must be writable.
            figures: The format of the figures' files, if any, for which kaleido must be installed.
        """
        check_writable(Path(out))
        if figures is not None:
            check_pdf_export(figures)

    @staticmethod
    def versions() -> dict[str, str]:
        """The versions that a result may depend on.

        Returns:
            The versions of Python, cfinterp, torch, TransformerLens and numpy, by name.
        """
        packages = ("cfinterp", "torch", "transformer-lens", "numpy")
        return {"python": platform.python_version()} | {name: version(name) for name in packages}

    def _add(self, figure: go.Figure | Explorer) -> None:
        self.figures.append(figure.figure() if isinstance(figure, Explorer) else figure)
        name = f"{slug(self.title)}-{len(self.figures)}-{slug(self._heading)}"
        self._named[name], identifier = self.figures[-1], f"figure-{len(self.figures)}"
        if isinstance(figure, Explorer):
            shown, self._assets = figure._element(identifier, name), ASSETS
        else:
            shown = figure_element(figure, identifier, name)
            self._captions[id(figure)] = self._heading, identifier
        self._body.append(lambda _: shown)

    def _sentences(self) -> list[str]:
        return [*self.findings, *(f"Warning: {text}" for text in self._warnings)]

    def _answer(self, glossary: Glossary) -> str:
        """The first findings with their terms, beside the one picture."""
        first = self.findings[:OPENING]
        words = _findings(first) + glossary.for_text("\n".join(first))
        drawn = [each for each in self.figures if id(each) in self._captions]
        figure = self.picture or next(iter(drawn), None)
        if figure is None or not first:
            return words
        small = go.Figure(figure).update_layout(
            height=min(figure.layout.height or 450, 600), width=None, meta=None
        )
        heading, identifier = self._captions.get(id(figure), ("", ""))
        caption = (
            f'<a href="#{identifier}">{html.escape(heading)} (explained below)</a>'
            if heading
            else ""
        )
        picture = f'<div>{figure_element(small, "answer")}<p class="caption">{caption}</p></div>'
        return f'<div class="answer"><div>{words}</div>{picture}</div>'

    def _sources(self, names: list[str]) -> list[str]:
        """The saved tables that have most of these columns."""
        shared = {
            name: len(set(names) & set(map(str, t.columns))) for name, t in self.tables.items()
        }
        most = max([0.6 * len(names), *shared.values()])
        return [name for name, count in shared.items() if count == most]

    def _page(self) -> str:
        glossary = Glossary(self._terms, self._columns)
        made_with = ", ".join(f"{name} {number}" for name, number in self.versions().items())
        body = [
            tag("h1", self.title),
            tag("p", self.subtitle, "subtitle"),
            self._answer(glossary),
            *(tag("p", text, "warning") for text in self._warnings),
            *(block(glossary) for block in self._opening),
            _findings(self.findings[OPENING:]),
            glossary.for_text("\n".join(self._sentences())),
            *(block(glossary) for block in self._body),
            _links("All tables", self.tables),
            tag("footer", f"Brackets and bands are 95% intervals. Made with {made_with}."),
        ]
        return document(self.title, body, self._assets)


def _findings(sentences: list[str]) -> str:
    items = "".join(tag("li", text) for text in sentences)
    return f'<ul class="findings">{items}</ul>' if items else ""


def _links(label: str, tables: Iterable[str]) -> str:
    links = [f'<a href="{quote(name)}.csv">{html.escape(name)}.csv</a>' for name in tables]
    return f'<p class="caption">{label}: {", ".join(links)}</p>' if links else ""


installed_versions = Report.versions


def print_table(table: pd.DataFrame) -> None:
    """Print a short table as a report does. Into a file or a pipe, no cell is folded.

    Args:
        table: The rows to print, without their index.
    """
    shown = Table(*(Column(Text(_printable(str(name)))) for name in table.columns), box=None)
    for row in table.astype(object).map(_cell).itertuples(index=False):
        shown.add_row(*(Text(_printable(cell), overflow="fold") for cell in row))
    Console(width=None if Console().is_terminal else 200).print(shown, "")


def _printable(text: str) -> str:
    """Without the characters that the output's encoding lacks, as cp1252 lacks Greek letters."""
    encoding = Console().encoding
    return text.encode(encoding, "replace").decode(encoding)


def check_writable(out: Path) -> None:
    """Refuse an output folder that cannot be written, before any work is done for it."""
    existing = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    require(
        existing.is_dir() and os.access(existing, os.W_OK),
        f"Cannot write to {out}: {existing} is a file or is read-only. Choose another --out.",
    )


def _check_parts(text: Any, figures: tuple[Any, ...], kinds: Any = go.Figure | Explorer) -> None:
    require(isinstance(text, str), 'A paragraph of text comes before the figures; it may be "".')
    for figure in figures:
        require(
            isinstance(figure, kinds),
            f"Expected a plotly figure, not a {type(figure).__name__}. Give each figure as an "
            "argument of its own, and a table to `show`.",
        )


def _earlier_files(out: Path) -> set[Path]:
    """The tables and figures of the report now in `out`. Any other file there is the user's."""
    try:
        notes = json.loads((out / "results.json").read_bytes())
        tables = {file for file in out.glob("*.csv") if file.stem in notes["csv"]}
        return tables | {
            f for f in out.glob("figures/*") if f.name in notes.get("figure_files", ())
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return set()


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:z.3g}" if abs(value) < 999 else f"{value:.0f}"
    return format(value)
