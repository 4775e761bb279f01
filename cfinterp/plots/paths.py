"""Two-species trajectories, over time and in the phase plane."""

import itertools
from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from cfinterp.errors import require
from cfinterp.plots.panels import as_numbers
from cfinterp.plots.style import COLOURS, GREYS, plain, selector, styled


def trajectories(times: Any, paths: Mapping[str, Any]) -> go.Figure:
    """Draw two-species paths over time and in the phase plane, with a menu of examples.

    Args:
        times: The time of each event, [example, event].
        paths: Paths by name, each [example, event, 2]. The first is drawn grey.

    Returns:
        The figure.

    Example:
        >>> from cfinterp import plots, tasks
        >>> latents = tasks.LotkaVolterra().sample(2, n=10).latents
        >>> paths = {name: latents[name][..., 0] for name in ("factual", "counterfactual")}
        >>> figure = plots.trajectories(latents["times"], paths)
    """
    require(isinstance(paths, Mapping), 'Give paths as a dict, such as {"factual": path}.')
    times, paths = as_numbers(times, "times"), {k: as_numbers(v, k) for k, v in paths.items()}
    shapes = {name: list(path.shape) for name, path in paths.items()}
    require(
        paths and times.ndim == 2 and all(shape == [*times.shape, 2] for shape in shapes.values()),
        f"Each path must have shape {[*times.shape, 2]}, to match times of [example, event]; got {shapes}.",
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
    examples = range(len(times))
    unzoomed = {f"{axis}axis{panel}.autorange": True for axis in "xy" for panel in ("", 2, 3)}
    menu = selector(
        [f"example {i}" for i in examples],
        list(map(example, examples)),
        layouts=[unzoomed] * len(times),
    )
    return styled(
        figure.update_layout(updatemenus=[menu], legend={"orientation": "h", "y": 1.14}), None
    )
