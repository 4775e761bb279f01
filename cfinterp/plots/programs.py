"""Stepping through a grid-world program: the true state beside a probe's reading."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from cfinterp.errors import require
from cfinterp.plots.style import plain, styled

ARROWS = np.array(list("↑→↓←"))


def program_view(grids: Any, actions: Sequence[str], reading: Any = None) -> go.Figure:
    """A slider over a program's steps.

    `grids` holds each cell's symbol, [steps + 1, cells], as `task.written` gives it. `reading` is a
    probe's probability of each pose after each action, [steps, cells, 4 headings].
    """
    states = np.array(grids, dtype=str)
    side = round(states.shape[-1] ** 0.5)
    require(
        states.shape == (len(actions) + 1, side**2),
        f"grids must be [steps + 1, cells] for {len(actions)} actions, not {list(states.shape)}.",
    )
    poses = np.zeros((len(states), side**2, 4))
    if reading is not None:
        require(
            tuple(reading.shape) == poses[1:].shape,
            f"reading must have shape {list(poses[1:].shape)}.",
        )
        poses[1:] = reading.tolist()

    def panels(step: int) -> dict[str, list[Any]]:
        state, chance = states[step], poses[step].sum(1)
        robot = np.isin(state, ARROWS)
        guess = np.where(chance >= 0.1, ARROWS[poses[step].argmax(1)], "")
        shades = [robot + 0.3 * (state == "#"), chance]
        texts = [
            np.array([plain(cell).strip(".") for cell in state]),
            np.where(state == "#", "#", guess),
        ]
        count = 1 + (reading is not None)
        return {
            k: [p.reshape(side, side).tolist() for p in v[:count]]
            for k, v in (("z", shades), ("text", texts))
        }

    first = panels(min(1, len(actions)))
    figure = make_subplots(
        1, len(first["z"]), subplot_titles=["true state", "probe's reading"][: len(first["z"])]
    )
    for index, (z, text) in enumerate(zip(first["z"], first["text"], strict=True)):
        look = {"texttemplate": "%{text}", "textfont": {"size": 22}, "xgap": 2, "ygap": 2}
        hover = {"hovertemplate": "%{z:.2f}<extra></extra>"} if index else {"hoverinfo": "skip"}
        figure.add_heatmap(
            z=z, text=text, coloraxis="coloraxis", row=1, col=index + 1, **look, **hover
        )
        figure.update_yaxes(scaleanchor=f"x{index + 1 if index else ''}", row=1, col=index + 1)
    names = ["start", *(f"{i} {plain(action)}" for i, action in enumerate(actions, start=1))]
    steps = [
        {"label": name, "method": "restyle", "args": [panels(i)]} for i, name in enumerate(names)
    ]
    figure.update_layout(
        sliders=[
            {"steps": steps, "active": min(1, len(actions)), "currentvalue": {"prefix": "step "}}
        ],
        coloraxis={"colorscale": "Blues", "cmin": 0, "cmax": 1, "showscale": False},
    )
    figure.update_xaxes(visible=False).update_yaxes(visible=False, autorange="reversed")
    return styled(figure, None, 500)
