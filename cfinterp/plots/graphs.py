"""Directed graphs whose nodes lie in rows: circuits and causal graphs."""

import graphlib
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import plotly.graph_objects as go

from cfinterp.errors import InputError, require, require_choice
from cfinterp.plots.style import COLOURS, GREYS, plain, styled


class Edge(NamedTuple):
    """An arrow of a `graph`.

    Args:
        source: The node that it leaves.
        target: The node that it points to.
        weight: Its width grows with the size of the weight, and a negative one is orange.
        label: The text on the arrow.
    """

    source: str
    target: str
    weight: float
    label: str


def graph(
    nodes: Mapping[str, tuple[float, float]],
    edges: Sequence[Edge],
    *,
    title: str | None = None,
    heaviest: float | None = None,
) -> go.Figure:
    """Draw named nodes at given places, with weighted arrows between them.

    Args:
        nodes: Each node's (x, y), about one unit from its neighbours.
        edges: The arrows.
        title: A title above the figure.
        heaviest: The weight of the widest arrow. Give several graphs the same, to compare them.

    Returns:
        The figure.

    Example:
        >>> from cfinterp import plots
        >>> figure = plots.graph({"0.0": (0, 0), "1.0": (0, 1)}, [plots.Edge("0.0", "1.0", 0.9, "K")])
    """
    require(nodes, "The graph has no nodes, so there is nothing to draw.")
    for edge in edges:
        for end in edge[:2]:
            require_choice("node", end, nodes)
    xs, ys = zip(*nodes.values(), strict=True)
    figure = go.Figure(go.Scatter(x=xs, y=ys, mode="markers", opacity=0, hoverinfo="skip"))
    heaviest = heaviest or max([1e-9, *(abs(edge[2]) for edge in edges)])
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


def causal_graph(
    parents: Mapping[str, Iterable[str]], *, observed: Collection[str] = ()
) -> go.Figure:
    """Draw a causal graph from left to right, with its observed variables shaded.

    Args:
        parents: Each variable's parents. A variable that is only a parent needs no entry.
        observed: The variables that a prompt shows. The others are latent, and are drawn white.

    Returns:
        A small figure, for `Report.introduce`.

    Example:
        >>> from cfinterp import plots
        >>> figure = plots.causal_graph({"y": ["β", "x", "u"]}, observed=["x", "y"])
    """
    causes = {name: list(each) for name, each in parents.items()}
    require(causes, "The graph has no nodes, so there is nothing to draw.")
    places = _layered(causes)
    figure = go.Figure()
    for name, (x, y) in places.items():
        figure.add_annotation(
            x=x,
            y=y,
            text=f" {plain(name)} ",
            showarrow=False,
            bgcolor="#cfe3f1" if name in observed else "white",
            bordercolor=COLOURS[0] if name in observed else GREYS[1],
            borderpad=3,
        )
        for cause in causes.get(name, ()):
            figure.add_annotation(
                {"ax": places[cause][0], "ay": places[cause][1], "axref": "x", "ayref": "y"},
                x=x,
                y=y,
                text="",
                arrowcolor="#56616b",
                arrowwidth=1.2,
                arrowhead=2,
                standoff=12 + 3 * len(name),
                startstandoff=11 + 3 * len(cause),
            )
    xs, ys = zip(*places.values(), strict=True)
    figure.update_xaxes(visible=False, range=[-0.4, max(xs) + 0.4])
    figure.update_yaxes(visible=False, range=[max(ys) + 0.5, min(ys) - 0.5])
    height = max(140, int(42 * (max(ys) - min(ys) + 1)))
    return styled(figure, None, height).update_layout(margin=dict.fromkeys("lrtb", 0))


def _layered(causes: dict[str, list[str]]) -> dict[str, tuple[float, float]]:
    """A column for each depth. A root stands just before its first child, near its neighbours."""
    try:
        order = list(graphlib.TopologicalSorter(causes).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"The graph has a cycle: {' → '.join(error.args[1])}.") from None
    depth: dict[str, int] = {}
    for name in order:
        depth[name] = 1 + max((depth[cause] for cause in causes.get(name, ())), default=-1)
    for name in order:
        if not causes.get(name):
            depth[name] = min((depth[c] for c in causes if name in causes[c]), default=1) - 1
    places: dict[str, tuple[float, float]] = {}
    for column in range(max(depth.values()) + 1):
        names = [name for name in order if depth[name] == column]
        names.sort(key=lambda name: fmean([places[c][1] for c in causes.get(name, ())] or [0]))
        for row, name in enumerate(names):
            y = row - (len(names) - 1) / 2
            places[name] = (column, y)
            while _crosses_a_node(name, causes.get(name, []), places) and y < row + 2:
                y += 0.25
                places[name] = (column, y)
        for above, below in itertools.pairwise(names):
            places[below] = (column, max(places[below][1], places[above][1] + 1))
    return places


def _crosses_a_node(name: str, causes: list[str], places: dict[str, tuple[float, float]]) -> bool:
    x1, y1 = places[name]
    return any(
        x0 < x < x1 and abs(y0 + (y1 - y0) * (x - x0) / (x1 - x0) - y) < 0.35
        for x0, y0 in (places[cause] for cause in causes)
        for x, y in places.values()
    )
