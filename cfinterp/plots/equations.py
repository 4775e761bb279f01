"""What each site carries, as mathematics on a grid of tokens and layers."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from cfinterp.errors import require
from cfinterp.plots.style import plain, styled
from cfinterp.stats import rounded

LINE = 30
"""The characters in a line of a box."""


def equations(found: Any, site: str = "resid_post") -> go.Figure:
    """Draw the equations of `experiments.explain` on a grid of tokens and layers.

    A prime marks a quantity of the source. The small figure in a box is `explained`.

    Args:
        found: What `experiments.explain` returned. Its `shown` rows are drawn.
        site: The kind of site to draw.

    Returns:
        The figure.

    Example:
        >>> import cfinterp
        >>> from cfinterp import experiments, plots
        >>> figure = plots.equations(experiments.explain(cfinterp.load("mediator"), n=4, pairs=128))
    """
    sites, terms = (
        t[(t["site"] == site) & t["head"].isna()].fillna({"part": ""})
        for t in (found.sites, found.terms)
    )
    require(len(sites), f"No whole {site} at a named position was explained. Name another `site`.")
    terms, cells = terms[terms["shown"] & terms["trusted"]], []
    for (position, layer), rows in sites[sites["shown"]].groupby(["position", "layer"]):
        here = terms[(terms["position"] == position) & (terms["layer"] == layer)]
        lines = [line for part, own in here.groupby("part") for line in _lines(str(part), own)]
        rows = rows[rows["status"] == "explained"].sort_values("part") if lines else rows
        figures = ", ".join(f"{each:z.2f}" for each in rows["explained"])
        note = figures if lines else f"unexplained ({figures})"
        cells.append({"position": position, "layer": layer, "lines": lines, "note": note})
    return _grid(cells, list(sites["position"].unique()), int(sites["layer"].max()) + 1)


def _grid(rows: list[dict[str, Any]], positions: Sequence[str], n_layers: int) -> go.Figure:
    """A grid of layers and tokens, whose `rows` each have `lines` of markup and a `note`.

    A cell without lines is grey, and a place without a cell is left blank.
    """
    texts = {
        p: [x for row in rows if row["position"] == p for x in row["lines"]] for p in positions
    }
    lengths = {p: [len(re.sub("<.*?>", "", line)) for line in own] for p, own in texts.items()}
    edges = [0, *itertools.accumulate(max([11, *lengths[p]]) + 3 for p in positions)]
    heights = [
        max([1, *(len(r["lines"]) for r in rows if r["layer"] == i)]) + 1.6 for i in range(n_layers)
    ]
    floors = [0, *itertools.accumulate(heights)]
    figure = go.Figure(go.Scatter(x=[0], y=[0], opacity=0, hoverinfo="skip", showlegend=False))
    drawn = {(row["position"], row["layer"]): row for row in rows}
    for (column, position), layer in itertools.product(enumerate(positions), range(n_layers)):
        row, (left, right) = drawn.get((position, layer)), edges[column : column + 2]
        low, high = floors[layer : layer + 2]
        colour = "#f7f8fa" if row is None else "#dcebf7" if row["lines"] else "#e9ecef"
        corners = {"x0": left + 0.3, "x1": right - 0.3, "y0": low + 0.1, "y1": high - 0.1}
        figure.add_shape(corners, type="rect", fillcolor=colour, opacity=1, layer="below")
        if row is not None:
            note = f"<span style='font-size:11px;color:#56616b'>{plain(row['note'])}</span>"
            place = {"x": (left + right) / 2, "y": (low + high) / 2, "font": {"size": 15}}
            figure.add_annotation(place, text="<br>".join([*row["lines"], note]), showarrow=False)
    axis = {"showline": False, "ticks": "", "fixedrange": True, "showgrid": False}
    for update, ends, names in (
        (figure.update_xaxes, edges, list(map(plain, positions))),
        (figure.update_yaxes, floors, [f"after layer {layer}" for layer in range(n_layers)]),
    ):
        middles = [(one + other) / 2 for one, other in itertools.pairwise(ends)]
        update(axis, range=[0, ends[-1]], tickvals=middles, ticktext=names)
    styled(figure, None, int(24 * floors[-1]) + 75).update_shapes(line_width=0)
    return figure.update_layout(xaxis_title="token", margin={"t": 10})


def _lines(part: str, terms: pd.DataFrame) -> list[str]:
    pieces = [_piece(row.term, row.coefficient, not i) for i, row in enumerate(terms.itertuples())]
    lines = [(f"{plain(part)}:" if part else "")]
    for piece in pieces:
        if lines[-1] and len(re.sub("<.*?>", "", lines[-1] + piece)) > LINE:
            lines.append("")
        lines[-1] = f"{lines[-1]} {piece}".strip()
    return lines


def _piece(term: str, coefficient: float, first: bool) -> str:
    if math.isnan(coefficient):
        return ("and " if not first else "") + plain(term.removeprefix("source."))
    sign = "− " if coefficient < 0 else ("+ " if not first else "")
    factors = [] if term == "1" else map(_symbol, term.split(" * "))
    return " ".join([sign + rounded(abs(coefficient)), *factors])


def _symbol(factor: str) -> str:
    """A factor as mathematics, with what follows a letter and an underscore as a subscript."""
    if match := re.fullmatch(r"([^\W_]+)_(\w+)\(source\.\2\)", factor):
        return f"<i>{match[1]}</i>[<i>{match[2]}</i>′]"
    if match := re.fullmatch(r"(.+)\(source\.([^()]+)\)", factor):
        return f"{_symbol(match[1])}[{plain(match[2])}′]"
    name, mark = factor.removeprefix("source."), ("′" if factor.startswith("source.") else "")
    if match := re.fullmatch(r"([^\W_])_(\w+)", name):
        return f"<i>{match[1]}</i>{mark}<sub>{match[2].replace('_', '→')}</sub>"
    return plain(name) + mark
