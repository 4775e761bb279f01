"""Stepping through grid-world programs: the true state beside a probe's reading."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from cfinterp.errors import require
from cfinterp.plots.panels import as_numbers
from cfinterp.plots.style import plain, selector, styled

ARROWS = np.array(list("↑→↓←"))
Step = dict[str, list[Any]]
"""The shades (`z`) and symbols (`text`) of each panel."""


def program_view(
    grids: Any,
    actions: Sequence[str] | Sequence[Sequence[str]],
    reading: Any = None,
    *,
    markers: Any = None,
) -> go.Figure:
    """Draw a grid-world program with a slider over its steps, or several with a menu too.

    For several programs, give each argument as a sequence with one entry for each program.

    Args:
        grids: Each cell's symbol before and after each action, [steps + 1, cells], as
            `task.written` gives them.
        actions: The name of each action.
        reading: A probe's probability of each pose after each action, [steps, cells, 4 headings].
        markers: The true number of markers in each cell, [steps + 1, cells]. With it, the markers
            under the robot show beside its arrow; in `grids`, the robot hides them.

    Returns:
        The figure.

    Example:
        >>> from cfinterp import plots, tasks
        >>> world = tasks.GridWorld()
        >>> batch = world.sample(3, n=6)
        >>> grids, actions = zip(*(world.written(batch, i) for i in range(3)))
        >>> figure = plots.program_view(grids, actions, markers=batch.latents["markers"][:, 0])
    """
    given = (grids, actions, reading, markers)
    several = len(actions) > 0 and not isinstance(actions[0], str)
    count = len(actions) if several else 1
    columns = [part if several and part is not None else [part] * count for part in given]
    require(
        all(len(column) == count for column in columns),
        f"Give grids, reading and markers one entry for each of the {count} programs.",
    )
    programs = [_steps(*program) for program in zip(*columns, strict=True)]
    sliders = [_slider(steps) for steps in programs]
    openings = [slider["steps"][slider["active"]]["args"][0] for slider in sliders]

    titles = ["true state", "probe's reading"][: 1 + (reading is not None)]
    figure = make_subplots(1, len(titles), subplot_titles=titles)
    for index, (z, text) in enumerate(zip(openings[0]["z"], openings[0]["text"], strict=True)):
        look = {"texttemplate": "%{text}", "xgap": 2, "ygap": 2}
        hover = {"hovertemplate": "%{z:.2f}<extra></extra>"} if index else {"hoverinfo": "skip"}
        figure.add_heatmap(
            z=z, text=text, coloraxis="coloraxis", row=1, col=index + 1, **look, **hover
        )
        figure.update_yaxes(scaleanchor=f"x{index + 1 if index else ''}", row=1, col=index + 1)
    shades = [(0, "#EEF3F8"), (1, "#56B4E9")]  # light enough for black symbols throughout
    figure.update_traces(textfont={"size": 20, "color": "black"}).update_layout(
        sliders=sliders[:1],
        coloraxis={"colorscale": shades, "cmin": 0, "cmax": 1, "showscale": False},
    )
    if count > 1:
        names = [f"program {i}" for i in range(count)]
        menu = selector(names, openings, layouts=[{"sliders": [each]} for each in sliders])
        figure.update_layout(updatemenus=[menu | {"y": 1.07}])
    figure.update_xaxes(visible=False).update_yaxes(visible=False, autorange="reversed")
    return styled(figure, None, 500).update_layout(margin_r=60)


def _slider(steps: dict[str, Step]) -> dict[str, Any]:
    return {
        "steps": [{"label": name, "method": "restyle", "args": [s]} for name, s in steps.items()],
        "active": min(1, len(steps) - 1),
        "currentvalue": {"prefix": "step "},
    }


def _steps(grids: Any, actions: Sequence[str], reading: Any, markers: Any) -> dict[str, Step]:
    """One program's panels at each step, by the step's label."""
    states = np.array(grids, dtype=str)
    side = round(states.shape[-1] ** 0.5)
    require(
        states.shape == (len(actions) + 1, side**2),
        f"grids must be [steps + 1, cells] for {len(actions)} actions, not {list(states.shape)}.",
    )
    robot, rock = np.isin(states, ARROWS), states == "#"
    texts = np.vectorize(lambda cell: plain(cell).strip("."), otypes=[object])(states)
    if markers is not None:
        # A batch pads its shorter programs, so there may be more rows than steps.
        counts = as_numbers(markers, "markers")[: len(states)].astype(int)
        require(counts.shape == states.shape, f"markers must have shape {list(states.shape)}.")
        texts += np.where(robot & (counts > 0), counts.astype(str), "").astype(object)
    panels = [(robot + 0.3 * rock, texts)]
    if reading is not None:
        shape, reading = (len(actions), side**2, 4), as_numbers(reading, "reading")
        require(reading.shape == shape, f"reading must have shape {list(shape)}.")
        poses = np.array([np.zeros(shape[1:]), *reading])
        guess = np.where(poses.sum(2) >= 0.1, ARROWS[poses.argmax(2)], "")
        panels.append((poses.sum(2).round(3), np.where(rock, "#", guess)))
    names = ["start", *(f"{i} {plain(action)}" for i, action in enumerate(actions, start=1))]
    return {
        name: {
            key: [panel[part][step].reshape(side, side).tolist() for panel in panels]
            for part, key in enumerate(("z", "text"))
        }
        for step, name in enumerate(names)
    }
