"""Directed graphs whose nodes lie in rows: circuits and causal graphs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import plotly.graph_objects as go

from cfinterp.plots.style import COLOURS, plain, styled


class Edge(NamedTuple):
    """An arrow. Its width grows with the size of `weight`, and a negative one is orange."""

    source: str
    target: str
    weight: float
    label: str


def graph(
    nodes: Mapping[str, tuple[float, float]], edges: Sequence[Edge], *, title: str | None = None
) -> go.Figure:
    """Named nodes at the given (x, y), and labelled arrows between them."""
    xs, ys = zip(*nodes.values(), strict=True)
    figure = go.Figure(go.Scatter(x=xs, y=ys, mode="markers", opacity=0, hoverinfo="skip"))
    heaviest = max([1e-9, *(abs(edge.weight) for edge in edges)])
    for source, target, weight, _ in edges:
        (x0, y0), (x1, y1) = nodes[source], nodes[target]
        figure.add_annotation(
            {"x": x1, "y": y1, "ax": x0, "ay": y0, "axref": "x", "ayref": "y", "text": ""},
            arrowcolor=COLOURS[int(weight < 0)],
            arrowwidth=1 + 3 * abs(weight) / heaviest,
            arrowhead=2,
            standoff=22 + 4 * len(target) * abs(x1 - x0) / (abs(x1 - x0) + abs(y1 - y0)),
            startstandoff=20,
        )
    for source, target, _, label in edges:
        x, y = (0.55 * a + 0.45 * b for a, b in zip(nodes[source], nodes[target], strict=True))
        figure.add_annotation(x=x, y=y, text=plain(label), showarrow=False, bgcolor="white")
    box = {"bgcolor": "#f1f6fa", "bordercolor": COLOURS[0], "borderpad": 5, "font": {"size": 13}}
    for name, (x, y) in nodes.items():
        figure.add_annotation(box, x=x, y=y, text=plain(name), showarrow=False)
    figure.update_xaxes(visible=False, range=[min(xs) - 0.7, max(xs) + 0.7])
    figure.update_yaxes(visible=False, range=[min(ys) - 0.35, max(ys) + 0.35])
    return styled(figure, title, height=int(130 + 105 * (max(ys) - min(ys) + 0.7)))
