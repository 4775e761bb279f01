"""One HTML page that needs no network: its parts, and its frame in a notebook."""

import html
import re
from collections.abc import Iterable
from importlib.resources import files

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs


def asset(name: str) -> str:
    """The text of a file in the assets folder."""
    return (files("cfinterp.plots") / "assets" / name).read_text("utf-8")


def document(title: str, body: Iterable[str], assets: Iterable[str] = ()) -> str:
    """A whole page, with plotly.js and the style sheets and scripts named in `assets` inside it."""
    included = [
        f"<style>{asset(name)}</style>"
        if name.endswith(".css")
        else f"<script>{asset(name)}</script>"
        for name in ("page.css", "page.js", *assets)
    ]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            tag("title", title),
            f"<script>{get_plotlyjs()}</script>",
            *included,
            "</head><body>",
            *body,
            "</body></html>",
        ]
    )


def framed(page: str, title: str) -> str:
    """A page as a notebook's output. The frame keeps its styles and ids apart from the notebook's."""
    source = page.replace("&", "&amp;").replace('"', "&quot;")
    return (
        f'<iframe title="{html.escape(title)}" style="width: 100%; height: 800px; border: 0" '
        f'srcdoc="{source}"></iframe>'
    )


def tag(name: str, text: str, style: str = "") -> str:
    """An element that holds `text` as text."""
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{html.escape(text)}</{name}>"


def json_script(content: str) -> str:
    """JSON for a script to read. No text in it can close the element."""
    inert = content.replace("<", "\\u003c")
    return f'<script type="application/json">{inert}</script>'


def figure_element(figure: go.Figure, identifier: str, download: str = "") -> str:
    """A figure that page.js draws. Without a `download` name it is a still picture."""
    return (
        f'<div id="{identifier}" class="figure plotly-graph-div" data-name="{download}" '
        f'style="height: {figure.layout.height or 450}px">{json_script(figure.to_json())}</div>'
    )


def slug(text: str) -> str:
    """The first words of `text`, as part of a file's name."""
    return "-".join(re.findall(r"[^\W_]+", text.lower()))[:48].strip("-") or "figure"
