"""An algorithm's graph, drawn where a model computes it."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from cfinterp.errors import require, require_choice
from cfinterp.plots.style import COLOURS, GREYS, plain, styled

ROW_HEIGHT = 72
_OWN = {"bgcolor": COLOURS[0], "bordercolor": COLOURS[0], "font": {"color": "white"}}
_OTHER = {"bgcolor": "white", "bordercolor": GREYS[1], "font": {"color": GREYS[0]}}


def algorithm_grid(
    boxes: pd.DataFrame,
    parents: Mapping[str, Iterable[str]],
    positions: Sequence[str],
    n_layers: int,
    *,
    title: str | None = None,
) -> go.Figure:
    """Draw variables on a grid of layers and positions, joined by one algorithm's arrows.

    Args:
        boxes: One row for each box, with its `variable`, `layer`, `position` and a `note` such as
            its score. Rows whose `own` is True belong to the algorithm, and the others are white.
        parents: The algorithm's `parents`. Its last node is its answer, which is drawn above the
            last position. An arrow joins two boxes if the first is no later than the second.
        positions: The columns, in the order in which the tokens come.
        n_layers: The number of layers.
        title: A title above the figure.

    Returns:
        The figure.

    Example:
        >>> import pandas as pd
        >>> from cfinterp import plots
        >>> box = {"variable": "noise", "layer": 1, "position": "index", "note": "0.9", "own": True}
        >>> figure = plots.algorithm_grid(pd.DataFrame([box]), {"y": ["noise"]}, ["index", "query"], 3)
    """
    require(positions and parents and n_layers > 0, "Give positions, an algorithm and its layers.")
    for name in ("variable", "layer", "position", "note", "own"):
        require_choice("column", name, boxes.columns)
    answer = {"variable": list(parents)[-1], "layer": n_layers, "position": positions[-1]}
    rows: list[Any] = [*boxes.to_dict("records"), answer | {"note": "", "own": True}]
    cells: dict[tuple[int, int], list[dict[str, Any]]] = {}
    for row in rows:
        require_choice("position", row["position"], positions)
        row["column"] = positions.index(row["position"])
        cells.setdefault((row["column"], row["layer"]), []).append(row)
    columns = range(len(positions))
    widths = [max([0.6, *(len(each) for (c, _), each in cells.items() if c == i)]) for i in columns]
    edges = [0, *itertools.accumulate(width + 0.15 for width in widths)]
    middles = [(left + right) / 2 for left, right in itertools.pairwise(edges)]
    for (column, _), each in cells.items():
        for number, row in enumerate(each):
            row["x"] = middles[column] + number - (len(each) - 1) / 2

    figure = go.Figure(go.Scatter(x=[0], y=[0], opacity=0, hoverinfo="skip", showlegend=False))
    for column, layer in itertools.product(columns, range(n_layers)):
        corners = {"x0": edges[column] + 0.02, "x1": edges[column + 1] - 0.02}
        corners |= {"y0": layer - 0.47, "y1": layer + 0.47}
        figure.add_shape(corners, type="rect", fillcolor="#eef2f5", opacity=1, layer="below")
    for start, end in _arrows([row for row in rows if row["own"]], parents):
        level = start["layer"] == end["layer"]
        shift = 0 if level else 0.27
        figure.add_annotation(
            {"ax": start["x"], "ay": start["layer"] + shift, "axref": "x", "ayref": "y"},
            x=end["x"],
            y=end["layer"] - shift * (1 if end["note"] else 0.7),
            text="",
            arrowcolor="#56616b",
            arrowwidth=1.4,
            arrowhead=2,
            standoff=level * (9 + 3.4 * max(len(str(end["variable"])), len(end["note"]))),
            startstandoff=level * (9 + 3.4 * max(len(str(start["variable"])), len(start["note"]))),
        )
    for row in rows:
        text = f"<b>{plain(row['variable'])}</b>" + (
            f"<br>{plain(row['note'])}" if row["note"] else ""
        )
        look = _OWN if row["own"] else _OTHER
        figure.add_annotation(
            look, x=row["x"], y=row["layer"], text=text, showarrow=False, borderpad=3
        )
    axis = {"showline": False, "ticks": "", "fixedrange": True}
    figure.update_xaxes(
        axis, range=[0, edges[-1]], tickvals=middles, ticktext=list(map(plain, positions))
    )
    figure.update_yaxes(
        axis,
        range=[-0.5, n_layers + 0.35],
        tickvals=list(range(n_layers + 1)),
        ticktext=[*(f"layer {layer}" for layer in range(n_layers)), "output"],
    )
    styled(figure, title, ROW_HEIGHT * (n_layers + 1) + 85).update_shapes(line_width=0)
    # A fixed width keeps the boxes apart; a narrow page scrolls.
    width = max(760, int(105 * edges[-1]) + 90)
    return figure.update_layout(xaxis_title="token", margin={"t": 40 if title else 10}, width=width)


def _arrows(
    boxes: Sequence[dict[str, Any]], parents: Mapping[str, Iterable[str]]
) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Into each variable's last box, from each parent's nearest box that it can see."""

    def place(box: dict[str, Any]) -> tuple[int, int]:
        return box["layer"], box["column"]

    arrows = []
    for name, end in {box["variable"]: box for box in sorted(boxes, key=place)}.items():
        for parent in parents.get(name, ()):
            seen = [
                box
                for box in boxes
                if box["variable"] == parent
                and box["layer"] <= end["layer"]
                and box["column"] <= end["column"]
            ]
            arrows += [(max(seen, key=place), end)] if seen else []
    return arrows
