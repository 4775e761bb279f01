"""Two-species trajectories, over time and in the phase plane."""

import itertools
from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from cfinterp.errors import require
from cfinterp.plots.style import COLOURS, GREYS, plain, selector, styled


def trajectories(times: Any, paths: Mapping[str, Any]) -> go.Figure:
    """Named paths, each [example, event, 2], at `times` [example, event], with an example menu."""
    shapes = {name: list(path.shape) for name, path in paths.items()}
    require(
        paths and all(shape == [*times.shape, 2] for shape in shapes.values()),
        f"Each path must have shape {[*times.shape, 2]}, to match the times; got {shapes}.",
    )

    def example(index: int) -> dict[str, list[Any]]:
        clock, xs, ys = times[index].tolist(), [], []
        for path in paths.values():
            prey, predator = path[index].T.tolist()
            xs += [clock, clock, prey]
            ys += [prey, predator, predator]
        return {"x": xs, "y": ys}

    figure, first = make_subplots(1, 3, horizontal_spacing=0.08), example(0)
    looks = itertools.product(zip(paths, itertools.cycle((GREYS[1], *COLOURS))), (1, 2, 3))
    for ((name, colour), column), x, y in zip(looks, first["x"], first["y"], strict=True):
        figure.add_scatter(
            x=x,
            y=y,
            name=plain(name),
            legendgroup=plain(name),
            showlegend=column == 1,
            mode="lines+markers",
            line={"color": colour, "width": 1.5},
            marker={"size": 4},
            row=1,
            col=column,
        )
    for column, (x, y) in enumerate((("time", "x"), ("time", "y"), ("x", "y")), start=1):
        figure.update_xaxes(title=x, col=column).update_yaxes(title=y, title_standoff=2, col=column)
    menu = selector(
        [f"example {i}" for i in range(len(times))], list(map(example, range(len(times))))
    )
    return styled(
        figure.update_layout(updatemenus=[menu], legend={"orientation": "h", "y": 1.14}), None
    )
