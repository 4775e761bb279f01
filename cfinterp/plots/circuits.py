"""An edge circuit, drawn in rows from the embedding at the bottom to the output at the top."""

import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy.optimize import isotonic_regression

from cfinterp.errors import InputError, require
from cfinterp.plots.panels import check_table
from cfinterp.plots.style import COLOURS, GREYS, plain, styled

INPUTS = {
    "q": ("into a query", COLOURS[1], -14),
    "k": ("into a key", COLOURS[2], 0),
    "v": ("into a value", COLOURS[0], 14),
    "": ("into an MLP or the output", "#56616b", 0),
}
"""Each input's legend, its colour, and where it enters a box."""
ROW, BOX, WIDTH = 72, 30, 860
"""In pixels: the distance between rows, a box's height, and the width that is drawn for."""

Stop = tuple[str, int]
"""A node and a row: the node's own box, or the place where its output passes that row."""


def circuit_graph(
    edges: pd.DataFrame,
    roles: Mapping[str, str] | None = None,
    *,
    strongest: int = 40,
    title: str | None = None,
) -> go.Figure:
    """Draw a circuit's strongest edges, with whatever joins them to the embedding and the output.

    A node's output climbs past later rows as one pale line, and a coloured branch enters each of
    its readers. Width shows the size of the score, and hovering gives it. A dashed branch works
    against the behaviour, by the column `better` or else the sign of the edges from `embed`. A dotted
    one has an interval that spans zero.

    Args:
        edges: Rows of the table from `hooks.attribute`, such as those of `hooks.find_edges`.
        roles: A few words to write under a node's name, such as `{"a1.0": "abduction"}`.
        strongest: How many edges to take by absolute score. A node that is then left without an
            input or without a reader gets its strongest one from the rest of `edges`.
        title: A title above the figure.

    Returns:
        The figure.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks, plots
        >>> run = cfinterp.load("repeat")
        >>> figure = plots.circuit_graph(hooks.attribute(run.model, run.task.pairs(8)), strongest=12)
    """
    check_table(edges, ["source", "target", "input", "score"])
    require(strongest >= 1, f"strongest must be at least 1, not {strongest}.")
    if "better" not in edges:  # the scores that leave the embedding sum to the whole gap
        falls = edges.loc[edges["source"] == "embed", "score"].sum() < 0
        edges = edges.assign(better="lower" if falls else "higher")
    drawn = _connected(edges.fillna({"input": ""}), strongest)
    nodes = sorted({*drawn["source"], *drawn["target"]}, key=_depth)
    depths = sorted(set(map(_depth, nodes)))
    row = {node: depths.index(_depth(node)) for node in nodes}
    notes = {node: (roles or {}).get(node, "") for node in nodes}
    widths = {(n, row[n]): max(52, 12 + 6 * len(notes[n])) for n in nodes}
    trunks: dict[Stop, float] = {}  # the largest score that goes on from each stop to the next
    for edge in drawn.itertuples():
        for level in range(row[edge.source], row[edge.target] - 1):
            trunks[edge.source, level] = max(trunks.get((edge.source, level), 0), abs(edge.score))
            widths[edge.source, level + 1] = 0
    branches = [
        ((e.source, row[e.target] - 1), (e.target, row[e.target])) for e in drawn.itertuples()
    ]
    x = _positions(widths, branches, [(stop, (stop[0], stop[1] + 1)) for stop in trunks])
    heaviest = max(drawn["score"].abs().max(), 1e-30)

    def thickness(score: float) -> float:
        return 0.8 + 5 * (abs(score) / heaviest) ** 0.7

    figure = go.Figure()
    for (node, level), score in trunks.items():
        curve = _curve(x[node, level], x[node, level + 1], level, through=True)
        line = {"color": "#c3cad1", "width": thickness(score)}
        figure.add_scatter(**curve, line=line, hoverinfo="text", text=node, showlegend=False)
    for edge, (start, end) in reversed(list(zip(drawn.itertuples(), branches, strict=True))):
        words, colour, port = INPUTS[edge.input]
        figure.add_scatter(
            **_curve(x[start], x[end] + port, start[1], through=False),
            line={"color": colour, "width": thickness(edge.score)} | {"dash": _dash(edge)},
            text=f"{edge.source} → {edge.target} {edge.input}: {edge.score:.3g}",
            hoverinfo="text",
            legendgroup=words,
            showlegend=False,
        )
    for name, (words, colour, _) in INPUTS.items():
        if name in set(drawn["input"]):
            key = {"name": words, "legendgroup": words, "line": {"color": colour, "width": 3}}
            figure.add_scatter(x=[None], y=[None], mode="lines", **key)
    boxes = [_box(n, notes[n], x[n, row[n]], ROW * row[n], widths[n, row[n]]) for n in nodes]
    tag = {"textangle": -90, "showarrow": False, "bgcolor": "white", "borderpad": 0}
    tags = [  # a line is named again where a branch leaves it
        tag | {"text": stop[0], "x": x[stop], "y": ROW * stop[1], "font": {"size": 9}}
        for stop in dict.fromkeys(start for start, _ in branches)
        if not widths[stop]
    ]
    left, right = (
        end(x[s] + sign * widths[s] / 2 for s in x) for end, sign in ((min, -1), (max, 1))
    )
    margin, top = max(10, (WIDTH - right + left) / 2), ROW * (len(depths) - 1)
    figure.update_xaxes(visible=False, range=[left - margin, right + margin])
    figure.update_yaxes(visible=False, range=[-BOX, top + BOX])
    return styled(figure, title, height=top + 2 * BOX + 70).update_layout(
        shapes=[shape for shape, _ in boxes],
        annotations=[label for _, label in boxes] + tags,
        legend={"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0.5, "xanchor": "center"},
        margin={"l": 10, "r": 10, "b": 10},
    )


def _dash(edge: Any) -> str:
    if getattr(edge, "low", 1) <= 0 <= getattr(edge, "high", -1):
        return "1px,3px"
    helpful = -1 if edge.better == "lower" else 1
    return "5px,3px" if helpful * edge.score < 0 else "solid"


def _depth(node: str) -> float:
    if node in ("embed", "output"):
        return -1 if node == "embed" else np.inf
    if not (found := re.fullmatch(r"a(\d+)\.\d+|m(\d+)", str(node))):
        raise InputError(f"Nodes are named like embed, a9.6, m3 and output, not {node!r}.")
    return 2 * int(found[1] or found[2]) + (node[0] == "m")


def _connected(edges: pd.DataFrame, strongest: int) -> pd.DataFrame:
    """The strongest edges, and then the strongest into or out of any node that lacks one."""
    edges = edges.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)
    chosen = edges.index < strongest
    while True:
        drawn, before = edges[chosen], chosen.sum()
        sources, targets = set(drawn["source"]), set(drawn["target"])
        for end, loose in (("target", sources - targets), ("source", targets - sources)):
            chosen[edges[edges[end].isin(loose)].drop_duplicates(end).index] = True
        if chosen.sum() == before:
            return drawn


def _positions(
    widths: Mapping[Stop, int], branches: list[tuple[Stop, Stop]], trunks: list[tuple[Stop, Stop]]
) -> dict[Stop, float]:
    """Each stop's x. Row by row, stops move towards their neighbours as far as they have room."""
    rows: dict[int, list[Stop]] = defaultdict(list)
    below: dict[Stop, list[Stop]] = defaultdict(list)
    above: dict[Stop, list[Stop]] = defaultdict(list)
    for stop in widths:
        rows[stop[1]].append(stop)
    for lower, upper in [*dict.fromkeys(branches), *trunks * 3]:  # a trunk should run straight
        below[upper].append(lower)
        above[lower].append(upper)
    x = dict.fromkeys(widths, 0.0)
    for sides in [[below], [above]] * 8 + [[below, above]] * 24:
        for level in sorted(rows, reverse=sides[0] is above):
            wanted = {
                stop: fmean([x[near] for side in sides for near in side[stop]] or [x[stop]])
                for stop in rows[level]
            }
            order = sorted(wanted, key=wanted.__getitem__)
            room = np.array([widths[stop] + 26 for stop in order])
            packed = room.cumsum() - room / 2
            slack = isotonic_regression(np.array([wanted[stop] for stop in order]) - packed).x
            x |= zip(order, (packed + slack).tolist(), strict=True)
    return x


def _curve(start: float, end: float, level: int, through: bool) -> dict[str, Any]:
    """From the top of one row to the bottom of the next, or through it to its top."""
    t = np.linspace(0, 1, 13)
    xs = (start + (end - start) * t * t * (3 - 2 * t)).round(1).tolist()
    ys = (ROW * level + BOX / 2 + (ROW - BOX) * (1.5 * t - 1.5 * t * t + t**3)).round(1).tolist()
    if through:
        xs, ys = [*xs, end], [*ys, ys[-1] + BOX]
    return {"x": xs, "y": ys, "mode": "lines"}


def _box(node: str, note: str, x: float, y: float, width: int) -> tuple[dict, dict]:
    fill = {"a": "#e3eff8", "m": "#fbf1dc"}.get(node[0], "#eeeeee")
    corners = {"x0": x - width / 2, "x1": x + width / 2, "y0": y - BOX / 2, "y1": y + BOX / 2}
    shape = corners | {"fillcolor": fill, "opacity": 1, "line": {"color": GREYS[1], "width": 1}}
    small = f'<br><span style="font-size:10px">{plain(note)}</span>' if note else ""
    text = {"text": f"<b>{node}</b>{small}", "showarrow": False, "font": {"size": 11}}
    return shape, text | {"x": x, "y": y}
