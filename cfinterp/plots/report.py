"""A report: one HTML page that opens offline, with its tables and headline figures beside it."""

import html
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cfinterp.errors import require
from cfinterp.files import write_atomic, write_csv, write_json

STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; color: #1d232a; max-width: 1040px;
       margin: 2.5rem auto; padding: 0 1.25rem; overflow-wrap: anywhere; }
h1 { font-size: 1.7rem; margin-bottom: .2rem; }
h2 { font-size: 1.2rem; margin-top: 2.4rem; border-top: 1px solid #dde2e7; padding-top: 1.2rem; }
.subtitle, footer { color: #5b6670; } footer { margin-top: 3rem; font-size: .85rem; }
.findings { background: #f1f6fa; border-left: 4px solid #0072b2; padding: .8rem 1rem .8rem 2rem; }
.warning { background: #fdf3e7; border-left: 4px solid #d55e00; padding: .6rem 1rem; }
table { display: block; overflow-x: auto; overflow-wrap: normal;
        border-collapse: collapse; font-size: .88rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: left; border-bottom: 1px solid #dde2e7; }
"""
PLOT_OPTIONS = {"displaylogo": False, "toImageButtonOptions": {"format": "svg"}}


class Report:
    """Gathers a study's findings, figures and tables; `save` writes them all.

    All text is escaped, so names from users' files stay text.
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
        self._warnings: list[str] = []
        self._printed: list[pd.DataFrame] = []
        self._body: list[str] = []

    def section(self, heading: str, text: str, *figures: go.Figure) -> None:
        """Add a heading, a paragraph and figures."""
        self._body += [_tag("h2", heading), _tag("p", text)]
        for figure in figures:
            self.figures.append(figure)
            self._body.append(
                figure.to_html(
                    full_html=False,
                    include_plotlyjs=False,
                    config=PLOT_OPTIONS,
                    div_id=f"figure-{len(self.figures)}",
                    default_height=f"{figure.layout.height or 450}px",
                    auto_play=False,
                )
            )

    def show(self, table: pd.DataFrame, *, printed: bool = False) -> None:
        """Put a short table on the page, and in the terminal too if `printed`."""
        self._body.append(table.astype(object).map(_cell).to_html(index=False, border=0))
        if printed:
            self._printed.append(table)

    def warn(self, text: str) -> None:
        """Add a warning under the findings."""
        self._warnings.append(text)

    def save(self, out: Path, options: dict[str, Any]) -> None:
        """Write report.html, results.json and the CSV files into `out`, and print the findings."""
        versions, stale = installed_versions(), _earlier_tables(out) - set(self.tables)
        for name, table in self.tables.items():
            write_csv(out / f"{name}.csv", table)
        notes = {"findings": self.findings, "warnings": self._warnings, "csv": list(self.tables)}
        write_json(
            out / "results.json", self.results | notes | {"options": options, "versions": versions}
        )
        write_atomic(out / "report.html", self._page(versions))
        for file in list(out.glob("*.csv")):
            if file.stem in stale:
                file.unlink()

        console = Console(highlight=False, markup=False, emoji=False)
        for table in self._printed:
            print_table(table)
        for sentence in (*self.findings, *(f"Warning: {text}" for text in self._warnings)):
            console.print(sentence, soft_wrap=True)
        console.print(f"\nReport: {out / 'report.html'}", soft_wrap=True)

    def _page(self, versions: dict[str, str]) -> str:
        made_with = ", ".join(f"{name} {number}" for name, number in versions.items())
        return "\n".join(
            [
                '<!doctype html><html lang="en"><head><meta charset="utf-8">',
                '<meta name="viewport" content="width=device-width, initial-scale=1">',
                _tag("title", self.title),
                f"<style>{STYLE}</style><script>{get_plotlyjs()}</script></head><body>",
                _tag("h1", self.title),
                _tag("p", self.subtitle, "subtitle"),
                f'<ul class="findings">{"".join(_tag("li", text) for text in self.findings)}</ul>',
                *(_tag("p", text, "warning") for text in self._warnings),
                *self._body,
                _tag("footer", f"Brackets and bands are 95% bootstrap intervals. {made_with}."),
                "</body></html>",
            ]
        )


def installed_versions() -> dict[str, str]:
    """The versions that a result may depend on."""
    packages = ("cfinterp", "torch", "transformer-lens", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def print_table(table: pd.DataFrame) -> None:
    """Print a short table. Into a file or a pipe, no cell is folded."""
    shown = Table(*(Column(Text(str(name))) for name in table.columns), box=None)
    for row in table.astype(object).map(_cell).itertuples(index=False):
        shown.add_row(*(Text(cell, overflow="fold") for cell in row))
    Console(width=None if Console().is_terminal else 200).print(shown, "")


def check_writable(out: Path) -> None:
    """Refuse an output folder that cannot be written, before any work is done for it."""
    existing = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    require(
        existing.is_dir() and os.access(existing, os.W_OK),
        f"Cannot write to {out}: {existing} is a file or is read-only. Choose another --out.",
    )


def _earlier_tables(out: Path) -> set[str]:
    """The tables of the report now in `out`. Any other file there is the user's."""
    try:
        return set(json.loads((out / "results.json").read_bytes())["csv"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def _tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{html.escape(text)}</{name}>"


def _cell(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:z.3g}" if abs(value) < 999 else f"{value:.0f}"
    return format(value)
