"""What figures of tidy tables share: checks, the grid of panels, and log axes."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots

from cfinterp.errors import InputError, require, require_choice
from cfinterp.plots.style import plain, styled

WIDTH = 860
"""About the pixels that a page leaves for a row of panels."""


class Panel(NamedTuple):
    """One subplot and its rows of the table."""

    name: Any
    rows: pd.DataFrame
    cell: dict[str, int]
    lowest: bool
    """Whether no panel lies under it, so that it carries the x axis's title."""


def check_table(
    table: Any, names: Iterable[str | None] = (), numbers: Collection[str] = ()
) -> None:
    """Refuse all but a table with rows, the columns `names`, and numeric columns `numbers`."""
    require(
        isinstance(table, pd.DataFrame),
        f"Expected a pandas DataFrame with one row for each point, not a {type(table).__name__}.",
    )
    require(len(table), "The table has no rows, so there is nothing to draw.")
    for name in filter(None, [*numbers, *names]):
        require_choice("column", name, table.columns)
    for name in numbers:
        texts = [cell for cell in table[name] if isinstance(cell, str)]
        require(not texts, f"The column {name!r} must hold numbers, but has the text {texts[:1]}.")


def as_numbers(values: Any, name: str) -> Float[np.ndarray, "..."]:
    """A tensor on any device, an array or nested lists, as an array."""
    try:
        return np.array(values.tolist() if hasattr(values, "tolist") else values, float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a tensor or an array of numbers.") from None


def as_table(cells: Any, value: str = "score", x: str = "head", y: str = "layer") -> Any:
    """A [y, x] tensor or array as a table with one row for each cell. Anything else is unchanged."""
    if not isinstance(cells, torch.Tensor | np.ndarray):
        return cells
    require(cells.ndim == 2, f"Expected shape [{y}, {x}], not {list(cells.shape)}.")
    rows = [(*cell, number) for cell, number in np.ndenumerate(as_numbers(cells, value))]
    return pd.DataFrame(rows, columns=[y, x, value])


def panel_grid(
    table: pd.DataFrame,
    panel: str | None,
    columns: int,
    title: str | None,
    *,
    height: float,
    ticks: float = 20,
    spacing: float = 0.07,
) -> tuple[go.Figure, list[Panel]]:
    """Empty subplots, each `height` pixels high, with `ticks` pixels under it for its labels."""
    require(columns >= 1, f"columns must be 1 or more, not {columns}.")
    parts = dict(list(table.groupby(panel, sort=False, dropna=False))) if panel else {"": table}
    columns = min(columns, len(parts))
    rows, gap = math.ceil(len(parts) / columns), ticks + 55
    inside = rows * height + (rows - 1) * gap
    figure = make_subplots(
        rows,
        columns,
        subplot_titles=[plain(name) for name in parts],
        vertical_spacing=gap / inside if rows > 1 else 0,
        horizontal_spacing=min(spacing, 0.4 / columns),
    ).update_annotations(font_size=13)
    top = 35 + 25 * bool(title) + 10 * bool(panel)
    styled(figure, title, round(top + inside + ticks + 35))
    figure.update_layout(margin={"t": top, "b": ticks + 35})
    return figure, [
        Panel(*part, {"row": 1 + i // columns, "col": 1 + i % columns}, i + columns >= len(parts))
        for i, part in enumerate(parts.items())
    ]


def log_axis(column: pd.Series) -> dict[str, Any]:
    """Left to itself, plotly labels every digit of a short log axis, and the labels collide."""
    axis = {"type": "log", "minorloglabels": "complete", "exponentformat": "none", "nticks": 6}
    levels = _positive_levels(column)
    if 1 < len(levels) <= 6 and (levels % 1 == 0).all():
        return axis | {"tickvals": levels}
    if len(levels) and 4 < levels[-1] / levels[0] < 300:
        return axis | {"dtick": "D2"}  # 1, 2 and 5
    return axis


def log_axis_from_zero(column: pd.Series) -> tuple[float, dict[str, Any]]:
    """Where 0 can stand, a little before the least positive value, and an axis that labels it 0."""
    levels = _positive_levels(column)
    low, high = (levels[0], levels[-1]) if len(levels) else (1.0, 1.0)
    zero = low / max(2, (high / low) ** 0.12)
    digits = (1, 2, 5) if high / low < 30 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [d * 10.0**p for p in powers for d in digits if 0.8 * low <= d * 10.0**p <= 1.2 * high]
    ticks = ticks if len(ticks) > 1 else sorted({low, high})
    labels = ["0", *(f"{tick:,.10g}" for tick in ticks)]
    return zero, {"type": "log", "tickvals": [zero, *ticks], "ticktext": labels}


def with_interval(value: float, low: float = math.nan, high: float = math.nan) -> str:
    """A number, with its interval if it has one."""
    text = "undefined" if math.isnan(value) else f"{value:.3g}"
    return text if math.isnan(low) else f"{text} [{low:.3g}, {high:.3g}]"


def _positive_levels(column: pd.Series) -> np.ndarray:
    values = pd.to_numeric(column, errors="coerce").astype(float)
    return np.unique(values[(values > 0) & (values < math.inf)])
