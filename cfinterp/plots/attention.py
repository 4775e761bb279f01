"""Interactive attention maps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch

from cfinterp.errors import InputError, require
from cfinterp.plots.style import COLOURS, plain, selector, styled

MAX_WEIGHTS = 4_000_000
"""The most attention weights in one figure: about 25 MB of page."""


def attention_map(
    pattern: Any,
    labels: Sequence[str] | None = None,
    *,
    marks: Mapping[str, int] | None = None,
    start: tuple[int, int] = (0, 0),
    title: str | None = None,
) -> go.Figure:
    """One prompt's attention: [query, key], [head, query, key] or [layer, head, query, key].

    Menus choose the layer and head, at first `start`. `marks` outlines key positions by name.
    """
    weights = torch.as_tensor(pattern).detach()
    require(
        2 <= weights.ndim <= 4 and weights.shape[-1] == weights.shape[-2] and weights.numel(),
        f"Expected one prompt's [head, query, key] pattern, not shape {list(weights.shape)}. "
        'From a cache, take cache["pattern", layer][prompt].',
    )
    require(
        weights.numel() <= MAX_WEIGHTS,
        f"This map has {weights.numel():,} weights and a browser copes with {MAX_WEIGHTS:,}. "
        "Draw fewer layers or heads, or a shorter prompt: pattern[:4, :200, :200].",
    )
    require(weights.isfinite().all(), "The pattern holds NaN or infinity; cut off any padding.")
    weights = weights.reshape(*[1] * (4 - weights.ndim), *weights.shape)
    layers, heads, length, _ = weights.shape
    if labels is not None and len(labels) != length:
        raise InputError(f"Give one label a token: the pattern has {length}, not {len(labels)}.")
    require(
        0 <= start[0] < layers and 0 <= start[1] < heads,
        f"start must be a (layer, head) below ({layers}, {heads}), not {start}.",
    )
    values = weights.cpu().double().numpy()
    # The position makes each tick unique; plotly would merge rows that share a label.
    ticks = [f"{plain(labels[i])} ({i})" if labels is not None else str(i) for i in range(length)]
    figure = go.Figure(
        [
            go.Heatmap(
                z=values[layer, start[1]].astype(np.float32),
                x=ticks,
                y=ticks,
                visible=layer == start[0],
                coloraxis="coloraxis",
                hovertemplate="query %{y}<br>key %{x}<br>attention %{z:.3f}<extra></extra>",
            )
            for layer in range(layers)
        ]
    )
    # One menu picks the trace and the other every trace's data, so each keeps the other's choice.
    menus = []
    if layers > 1:
        shown = [{"visible": row} for row in np.eye(layers, dtype=bool).tolist()]
        menus.append(
            selector([f"layer {i}" for i in range(layers)], shown, int(heads > 1), start[0])
        )
    if heads > 1:
        data = [{"z": list(values[:, head].round(4))} for head in range(heads)]
        menus.append(selector([f"head {i}" for i in range(heads)], data, 0, start[1]))
    for order, (name, place) in enumerate((marks or {}).items()):
        require(0 <= place < length, f"The mark {name!r} must lie from 0 to {length - 1}.")
        line = {"color": COLOURS[1], "width": 1}
        figure.add_shape(
            type="rect",
            x0=place - 0.5,
            x1=place + 0.5,
            y0=-0.5,
            y1=length - 0.5,
            line=line,
            fillcolor="rgba(0,0,0,0)",
            opacity=1,
        )
        figure.add_annotation(
            x=place,
            y=1,
            yref="paper",
            yshift=-10 - 16 * order,
            text=plain(name),
            showarrow=False,
            font={"color": COLOURS[1]},
            bgcolor="white",
        )
    axis = {"type": "category", "tickfont": {"size": 10}, "automargin": True}
    figure.update_layout(
        updatemenus=menus,
        coloraxis={"colorscale": "Blues", "cmin": 0, "cmax": 1, "colorbar": {"thickness": 12}},
        xaxis={**axis, "title": "key", "tickangle": -90, "range": [-0.5, length - 0.5]},
        yaxis={**axis, "title": "query", "range": [length - 0.5, -0.5]},
    )
    return styled(figure, title, height=min(820, 380 + 9 * length))
