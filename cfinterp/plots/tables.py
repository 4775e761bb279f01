"""Figures drawn from tidy tables. Columns `low` and `high`, where present, are the interval."""

import itertools
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb
from plotly.subplots import make_subplots

from cfinterp.errors import require, require_choice
from cfinterp.plots.style import COLOURS, GREYS, plain, styled


def heatmap(
    table: pd.DataFrame,
    value: str = "score",
    *,
    x: str = "head",
    y: str = "layer",
    panel: str | None = None,
    limits: tuple[float, float] | None = None,
    columns: int = 3,
    title: str | None = None,
) -> go.Figure:
    """A grid of `value` by `x` and `y`, layer × head by default, with a map for each `panel`.

    The maps share one colour scale, which is white at zero. An undefined cell is grey.
    """
    _check(table, [value, x, y, panel])
    require(
        not table.duplicated([name for name in (x, y, panel) if name]).any(),
        f"Several rows share a {y} and {x}. Filter the table, or name a column as panel=.",
    )
    figure, panels, rows = _panels(table, panel, columns)
    xs, ys = (_levels(table[name]) for name in (x, y))
    largest = limits[1] if limits else table[value].abs().max()
    digits = 2 - math.floor(math.log10(3 * largest)) if 1e-5 < largest < 0.3 else 2
    for part, cell in panels:
        names = [name for name in (value, "low", "high") if name in part]
        grids = [
            part.pivot(index=y, columns=x, values=n).reindex(index=ys, columns=xs) for n in names
        ]
        numbers = np.stack([grid.to_numpy(float, na_value=np.nan) for grid in grids], -1)
        hover = [[_with_interval(*entry) for entry in row] for row in numbers]
        small = len(xs) * min(columns, len(panels)) <= 26
        figure.add_heatmap(
            z=numbers[..., 0],
            x=[plain(level) for level in xs],
            y=[plain(level) for level in ys],
            text=[
                ["" if math.isnan(v) else f"{v:z.{digits}f}" for v in row]
                for row in numbers[..., 0]
            ],
            customdata=hover,
            texttemplate="%{text}" if small else None,
            hovertemplate=f"{plain(y)} %{{y}}, {plain(x)} %{{x}}<br>%{{customdata}}<extra></extra>",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            **cell,
        )
    low, high = limits or (min(table[value].min(), 0), max(table[value].max(), 1e-9))
    reach = max(-low, high)
    scale = (
        {"colorscale": "Blues", "cmin": 0} if low >= 0 else {"colorscale": "RdBu", "cmin": -reach}
    )
    bar = {"title": plain(value), "thickness": 12, "len": 1 / rows, "y": 1, "yanchor": "top"}
    figure.update_layout(
        coloraxis={**scale, "cmax": reach, "colorbar": bar}, plot_bgcolor="#E4E4E4"
    )
    figure.update_xaxes(type="category", title=plain(x), title_standoff=4)
    figure.update_yaxes(type="category", autorange="reversed", showticklabels=False)
    figure.update_yaxes(title=plain(y), showticklabels=True, col=1)
    return styled(figure, title, 40 + rows * (110 + min(26 * len(ys), 330)))


def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    *,
    line: str | None = None,
    panel: str | None = None,
    references: Collection[str] = (),
    log_x: bool = False,
    log_y: bool = False,
    columns: int = 2,
    title: str | None = None,
) -> go.Figure:
    """`y` against `x` with its interval as a band: a curve for each `line`, in each `panel`.

    The lines named in `references` are drawn dashed and grey.
    """
    _check(table, [x, y, line, panel])
    figure, panels, rows = _panels(table, panel, columns)
    names = sorted(table[line].unique(), key=lambda name: name in references) if line else [y]
    colours, greys = itertools.cycle(COLOURS), itertools.cycle(GREYS)
    colour = {name: next(greys if name in references else colours) for name in names}
    listed = set()
    for part, cell in panels:
        for name in names:
            points = part[part[line] == name] if line else part
            if pd.api.types.is_numeric_dtype(points[x]):
                points = points.sort_values(x)
            if points.empty:
                continue
            across = points[x] if pd.api.types.is_numeric_dtype(points[x]) else points[x].map(plain)
            shared = {"name": plain(name), "legendgroup": plain(name), **cell}
            if "low" in points and points["low"].notna().any():
                known = points["low"].notna()
                figure.add_scatter(
                    x=[*across[known], *across[known][::-1]],
                    y=[*points["low"][known], *points["high"][known][::-1]],
                    mode="none",
                    fill="toself",
                    fillcolor=f"rgba{(*hex_to_rgb(colour[name]), 0.15)}",
                    hoverinfo="skip",
                    showlegend=False,
                    **shared,
                )
            dashed = name in references
            figure.add_scatter(
                x=across,
                y=points[y],
                mode="lines"
                if (dashed or len(points) > 60) and len(points) > 1
                else "lines+markers",
                line={"color": colour[name], "dash": "dash" if dashed else "solid"},
                marker={"size": 5},
                showlegend=bool(line) and name not in listed,
                **shared,
            )
            listed.add(name)
        if log_x:
            figure.update_xaxes(_log_axis(part[x]), **cell)
        if log_y:
            figure.update_yaxes(_log_axis(part[y]), **cell)
    figure.update_xaxes(title=plain(x), title_standoff=4)
    figure.update_yaxes(showgrid=True)
    figure.update_yaxes(title=plain(y), col=1)
    return styled(figure, title, 110 + 290 * rows)


def head_scatter(
    table: pd.DataFrame, x: str = "score", y: str = "effect", *, title: str | None = None
) -> go.Figure:
    """A point a head, with the interval of `y`; the heads that lead on either axis are named."""
    _check(table, ["layer", "head", x, y])
    names = table["layer"].astype(str) + "." + table["head"].astype(str)
    both = table[[x, y]]
    leading = ((both.rank(ascending=False) <= 5) & (both >= 0.15 * both.max())).any(axis=1)
    bars = None
    if "low" in table:
        bars = {
            "array": table["high"] - table[y],
            "arrayminus": table[y] - table["low"],
            "width": 0,
        }
    trace = go.Scatter(
        x=table[x],
        y=table[y],
        error_y=bars,
        mode="markers+text",
        text=names.where(leading, ""),
        textposition="top right",
        customdata=names,
        marker={"color": COLOURS[0], "size": 8},
        cliponaxis=False,
        hovertemplate="head %{customdata}<br>%{x:.3f}, %{y:.3g}<extra></extra>",
    )
    figure = go.Figure(trace).update_layout(xaxis_title=plain(x), yaxis_title=plain(y))
    return styled(figure, title)


def bars(table: pd.DataFrame, value: str, name: str, *, marked: str | None = None) -> go.Figure:
    """A horizontal bar a row, with the one named `marked` in another colour."""
    _check(table, [value, name])
    colours = [COLOURS[int(each == marked)] for each in table[name]]
    trace = go.Bar(x=table[value], y=table[name].map(plain), orientation="h", marker_color=colours)
    figure = go.Figure(trace).update_xaxes(title=plain(value)).update_yaxes(autorange="reversed")
    return styled(figure, None, 130 + 28 * len(table))


def fits(table: pd.DataFrame, x: str, y: str, *, line: str, panel: str) -> go.Figure:
    """Points, with curves through the rows whose `fit` is True."""
    _check(table, [x, y, line, panel, "fit"])
    figure, panels, rows = _panels(table, panel, 3)
    for index, (part, cell) in enumerate(panels):
        for (name, own), colour in zip(part.groupby(line), itertools.cycle(COLOURS)):
            for is_fit, points in own.groupby("fit"):
                look = {
                    "mode": "lines" if is_fit else "markers",
                    "marker": {"color": colour, "size": 4},
                }
                legend = {"name": plain(name), "showlegend": bool(is_fit) and index == 0}
                figure.add_scatter(x=points[x], y=points[y], **look, **legend, **cell)
    figure.update_xaxes(title=plain(x), title_standoff=4).update_yaxes(title=plain(y), col=1)
    return styled(figure, None, 110 + 250 * rows)


def _check(table: pd.DataFrame, names: Iterable[str | None]) -> None:
    require(len(table), "The table has no rows, so there is nothing to draw.")
    for name in filter(None, names):
        require_choice("column", name, table.columns)


def _levels(column: pd.Series) -> list[Any]:
    levels = list(column.dropna().unique())
    return sorted(levels) if pd.api.types.is_numeric_dtype(column) else levels


def _log_axis(column: pd.Series) -> dict[str, Any]:
    """Left to itself, plotly labels every digit of a short log axis, and the labels collide."""
    axis = {"type": "log", "minorloglabels": "complete", "exponentformat": "none", "nticks": 6}
    values = pd.to_numeric(column, errors="coerce").astype(float)
    levels = np.unique(values[(values > 0) & (values < math.inf)])
    if 1 < len(levels) <= 6 and (levels % 1 == 0).all():
        return axis | {"tickvals": levels}
    if len(levels) and 4 < levels[-1] / levels[0] < 300:
        return axis | {"dtick": "D2"}  # 1, 2 and 5
    return axis


def _with_interval(value: float, low: float = math.nan, high: float = math.nan) -> str:
    text = "undefined" if math.isnan(value) else f"{value:.3g}"
    return text if math.isnan(low) else f"{text} [{low:.3g}, {high:.3g}]"


def _panels(
    table: pd.DataFrame, panel: str | None, columns: int
) -> tuple[go.Figure, list[tuple[pd.DataFrame, dict[str, int]]], int]:
    """An empty grid of subplots, each panel's rows with its cell, and the number of rows."""
    parts = dict(list(table.groupby(panel, sort=False))) if panel else {"": table}
    columns = min(columns, len(parts))
    rows = math.ceil(len(parts) / columns)
    titles = [plain(name) for name in parts]
    figure = make_subplots(
        rows, columns, subplot_titles=titles, vertical_spacing=0.4 / rows, horizontal_spacing=0.07
    ).update_annotations(font_size=13)
    cells = [{"row": 1 + i // columns, "col": 1 + i % columns} for i in range(len(parts))]
    return figure, list(zip(parts.values(), cells, strict=True)), rows
