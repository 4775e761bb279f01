"""One prompt's attention as a plotly figure, and the checks on weights that users bring."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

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
    """Draw one prompt's attention, with menus for the layer and head.

    For every head at once, several prompts and their tokens, use `attention_explorer`.

    Args:
        pattern: Weights of shape [layer, head, query, key], [head, query, key] or [query, key], or a
            sequence with one tensor for each layer, like Hugging Face's `attentions`.
        labels: A text for each token.
        marks: Key positions to outline, by name.
        start: The (layer, head) that shows at first.
        title: A title above the figure.

    Returns:
        The figure.

    Example:
        >>> import torch
        >>> from cfinterp import plots
        >>> figure = plots.attention_map(torch.eye(3), ["a", "b", "c"], marks={"b": 1})
    """
    weights = as_patterns(pattern, _check_size)
    layers, heads, length, _ = weights.shape
    names, start = token_labels(labels, length), check_start(start, layers, heads)
    values = weights.double().numpy()
    # The position makes each tick unique; plotly would merge rows that share a label.
    ticks = names if labels is None else [f"{plain(name)} ({i})" for i, name in enumerate(names)]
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
    require(isinstance(marks, Mapping | None), 'Give marks as a dict, such as {"answer": 3}.')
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


def as_patterns(
    pattern: Any, check_size: Callable[[int], None]
) -> Float[Tensor, "layer head query key"]:
    """One prompt's weights on the CPU. `check_size` can refuse their number before any is copied."""
    try:
        by_layer = isinstance(pattern, list | tuple) and getattr(pattern[0], "ndim", 0) >= 2
        parts = [torch.as_tensor(part).detach() for part in (pattern if by_layer else [pattern])]
    except (TypeError, ValueError, RuntimeError, IndexError):
        raise InputError(
            f"Expected attention weights, not this {type(pattern).__name__}. From a cache, take "
            'cache["pattern", layer][prompt]. Hugging Face gives them with attn_implementation="eager".'
        ) from None
    check_size(sum(part.numel() for part in parts))
    require(len({part.shape for part in parts}) == 1, "The layers' patterns differ in shape.")
    weights = torch.stack(parts) if by_layer else parts[0]
    if weights.ndim == 5 and weights.shape[1] == 1:  # a batch of one prompt in each layer
        weights = weights[:, 0]
    require(
        2 <= weights.ndim <= 4 and weights.shape[-1] == weights.shape[-2] and weights.numel(),
        f"Expected one prompt's [head, query, key] pattern, not shape {list(weights.shape)}. "
        'From a cache, take cache["pattern", layer][prompt].',
    )
    require(weights.isfinite().all(), "The pattern holds NaN or infinity; cut off any padding.")
    return weights.reshape(*[1] * (4 - weights.ndim), *weights.shape).cpu().float()


def token_labels(labels: Sequence[str] | None, length: int) -> list[str]:
    """A text for each token: the user's, or its position."""
    given: Any = range(length) if labels is None else labels
    given = given.tolist() if hasattr(given, "tolist") else given
    require(isinstance(given, Iterable), f"labels must be a list of texts, not {given!r}.")
    names = [str(label) for label in given]
    require(
        len(names) == length, f"Give one label a token: the pattern has {length}, not {len(names)}."
    )
    return names


def check_start(start: Any, layers: int, heads: int) -> tuple[int, int]:
    """A (layer, head) of this model, as plain integers."""
    pair = tuple(start) if isinstance(start, Iterable) else ()
    require(
        len(pair) == 2 and pair[0] in range(layers) and pair[1] in range(heads),
        f"start must be a (layer, head) below ({layers}, {heads}), not {start}.",
    )
    return int(pair[0]), int(pair[1])


def _check_size(weights: int) -> None:
    require(
        weights <= MAX_WEIGHTS,
        f"This map has {weights:,} weights and a browser copes with {MAX_WEIGHTS:,}. "
        "Draw fewer layers or heads, or a shorter prompt: pattern[:4, :200, :200].",
    )
