"""Definitions that a report prints once, where their term or column first appears."""

import html
import re
from collections.abc import Iterable, Mapping

import plotly.graph_objects as go

from cfinterp.plots.page import tag


class Glossary:
    """Hands out each definition the first time that it is needed, in reading order."""

    def __init__(self, terms: Mapping[str, str], columns: Mapping[str, str]) -> None:
        self._terms, self._columns = terms, columns
        self._given: set[str] = set()

    def for_text(self, text: str) -> str:
        """The definitions of the new terms in `text`, as HTML."""
        return self._listed(self._terms_in(text))

    def for_table(self, names: Iterable[str], cells: str, own: Mapping[str, str]) -> str:
        """The definitions of a table's new columns, and of the new terms in its header and cells."""
        meanings = {**self._columns, **own}
        found = []
        for name in names:
            found += [(name, meanings[name])] if name in meanings else self._terms_in(name)
        return self._listed(found + self._terms_in(cells))

    def _terms_in(self, text: str) -> list[tuple[str, str]]:
        """Longer terms take their words first, so "index slope" does not also define "index"."""
        found, rest = {}, text.replace("_", " ")
        for term in sorted(self._terms, key=len, reverse=True):
            words = re.escape(term.replace("_", " "))
            pattern = re.compile(rf"(?<!\w){words}s?(?!\w)", 0 if len(term) < 4 else re.IGNORECASE)
            if match := pattern.search(rest):
                found[match.start()] = (term, self._terms[term])
                rest = pattern.sub(lambda used: "\0" * len(used[0]), rest)
        return [found[place] for place in sorted(found)]

    def _listed(self, entries: list[tuple[str, str]]) -> str:
        """Names that share a meaning, such as `low` and `high`, share an entry."""
        names: dict[str, dict[str, None]] = {}
        for name, meaning in entries:
            if meaning not in self._given:
                names.setdefault(meaning, {})[name] = None
        self._given |= set(names)
        rows = [tag("dt", ", ".join(each)) + tag("dd", meaning) for meaning, each in names.items()]
        return f'<dl class="terms">{"".join(rows)}</dl>' if rows else ""


def words_on(figure: go.Figure) -> str:
    """A figure's titles, annotations and legend."""
    layout = figure.layout
    axes = [*figure.select_xaxes(), *figure.select_yaxes(), layout.coloraxis.colorbar, layout]
    texts = [part.title.text for part in axes] + [note.text for note in layout.annotations]
    return html.unescape("\n".join(filter(None, texts + [trace.name for trace in figure.data])))
