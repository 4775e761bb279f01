"""Figures drawn from tidy tables. Columns `low` and `high`, where present, are the interval."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Float
from plotly.colors import sample_colorscale

from cfinterp.errors import require
from cfinterp.plots.lines import curves as curves
from cfinterp.plots.panels import WIDTH, as_table, check_table, panel_grid, with_interval
from cfinterp.plots.style import COLOURS, plain, styled

CLEAR = [(0, "rgba(0,0,0,0)"), (1, "rgba(0,0,0,0)")]


def heatmap(
    table: Any,
    value: str = "score",
    *,
    x: str = "head",
    y: str = "layer",
    panel: str | None = None,
    limits: tuple[float, float] | None = None,
    columns: int = 3,
    title: str | None = None,
) -> go.Figure:
    """Draw a grid of `value` by `x` and `y`, which is layer × head by default.

    All panels share one colour scale, which is white at zero. An undefined cell is grey. In a report
    with an explorer, a click on a cell of a layer × head grid opens that head.

    Args:
        table: A DataFrame with one row for each cell, or a [y, x] tensor. The columns `low` and
            `high`, if any, show on hover.
        value: The column that colours the cells.
        x: The column for the x axis.
        y: The column for the y axis.
        panel: A column with a grid for each of its values.
        limits: The range that the colour scale covers, besides zero. By default, the table's.
        columns: The number of panels in a row.
        title: A title above the figure.

    Returns:
        The figure.

    Example:
        >>> import pandas as pd
        >>> from cfinterp import plots
        >>> scores = pd.DataFrame({"layer": [0, 0], "head": [0, 1], "score": [0.1, 0.9]})
        >>> figure = plots.heatmap(scores, limits=(0, 1))
    """
    table = as_table(table, value, x, y)
    check_table(table, [x, y, panel], [value])
    require(
        not table.duplicated([name for name in (x, y, panel) if name]).any(),
        f"Several rows share a {y} and {x}. Filter the table, or name a column as panel=.",
    )
    xs, ys = (_levels(table[name]) for name in (x, y))
    across = len(xs) * max(1, min(columns, table[panel].nunique() if panel else 1))
    angle, room = _tick_layout(table[x], across)
    height = max(60, min(28 * len(ys), max(330, 15 * len(ys))))
    figure, panels = panel_grid(
        table, panel, columns, title, height=height, ticks=room, spacing=0.04
    )

    every = table[value].to_numpy(float, na_value=np.nan)
    finite = every[np.isfinite(every)]
    low, high = limits or (finite.min(initial=0), finite.max(initial=0))
    reach = max(-low, high, 1e-9)
    scale, least = ("Blues", 0) if low >= 0 else ("RdBu", -reach)
    largest = limits[1] if limits else max(-low, high)
    digits = 2 - math.floor(math.log10(3 * largest)) if 1e-5 < largest < 0.3 else 2
    digits = 0 if largest >= 100 else digits
    # One size for all the numbers, at which the longest fits its cell on a page of 800 pixels.
    longest = max(len(f"{end:z.{digits}f}") for end in (low, high))
    size = int(np.clip(850 / across / longest, 7, 13))
    overlays = []
    for _, part, cell, lowest in panels:
        names = [name for name in (value, "low", "high") if name in part]
        grids = [
            part.pivot(index=y, columns=x, values=n).reindex(index=ys, columns=xs) for n in names
        ]
        numbers = np.stack([grid.to_numpy(float, na_value=np.nan) for grid in grids], -1)
        z = numbers[..., 0]
        texts = np.array([["" if math.isnan(v) else f"{v:z.{digits}f}" for v in row] for row in z])
        grid = {"z": z, "x": list(map(plain, xs)), "y": list(map(plain, ys)), **cell}
        if across <= 26:
            dark = _is_dark((z - least) / (reach - least), scale)
            grid |= {"texttemplate": "%{text}"}
            overlays.append(grid | {"text": np.where(dark, texts, "").tolist()})
            texts = np.where(dark, "", texts)
        figure.add_heatmap(
            text=texts.tolist(),
            textfont={"color": "black", "size": size},
            customdata=[[with_interval(*entry) for entry in row] for row in numbers],
            hovertemplate=f"{plain(y)} %{{y}}, {plain(x)} %{{x}}<br>%{{customdata}}<extra></extra>",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            **grid,
        )
        if lowest:
            figure.update_xaxes(title=plain(x), title_standoff=4, **cell)
    for overlay in overlays:  # a trace's numbers have one colour, so the white ones need another
        figure.add_heatmap(
            textfont={"color": "white", "size": size},
            colorscale=CLEAR,
            showscale=False,
            hoverinfo="skip",
            **overlay,
        )
    bar = {"title": plain(value), "thickness": 12, "y": 1, "yanchor": "top", "ypad": 0}
    bar |= {"lenmode": "pixels", "len": max(height, 110)}
    figure.update_layout(
        coloraxis={"colorscale": scale, "cmin": least, "cmax": reach, "colorbar": bar},
        plot_bgcolor="#E4E4E4",
        meta={"heads": (x, y) == ("head", "layer")},
    )
    figure.update_xaxes(type="category", tickangle=angle)
    figure.update_yaxes(type="category", autorange="reversed", showticklabels=False)
    return figure.update_yaxes(title=plain(y), showticklabels=True, col=1)


def head_scatter(
    table: pd.DataFrame, x: str = "score", y: str = "effect", *, title: str | None = None
) -> go.Figure:
    """Draw a point for each head, and name the heads that lead on either axis.

    Args:
        table: One row for each head, with `layer` and `head`. The columns `low` and `high`, if any,
            are the interval of `y`. Where a column `exact` is False, the head is an open grey circle
            with no name and no interval, since its `y` is only an estimate.
        x: The column for the x axis, such as an attention score.
        y: The column for the y axis, such as the effect of ablating the head.
        title: A title above the figure.

    Returns:
        The figure.
    """
    check_table(table, ["layer", "head"], [x, y])
    names = table["layer"].astype(str) + "." + table["head"].astype(str)
    exact = table.get("exact", pd.Series(True, table.index)).astype(bool)
    both = table[[x, y]].where(exact)
    leading = ((both.rank(ascending=False) <= 5) & (both >= 0.15 * both.max())).any(axis=1)
    bars = None
    if "low" in table and "high" in table:
        bars = {
            "array": table["high"] - both[y],
            "arrayminus": both[y] - table["low"],
            "width": 0,
        }
    trace = go.Scatter(
        x=table[x],
        y=table[y],
        error_y=bars,
        mode="markers+text",
        text=names.where(leading, ""),
        textposition=_label_places(table[[x, y]], leading),
        customdata=names,
        hovertext=exact.map({True: "", False: " (estimated)"}),
        marker={
            "color": exact.map({True: COLOURS[0], False: "grey"}),
            "symbol": exact.map({True: "circle", False: "circle-open"}),
            "size": 8,
        },
        cliponaxis=False,
        hovertemplate="head %{customdata}<br>%{x:.3f}, %{y:.3g}%{hovertext}<extra></extra>",
    )
    figure = go.Figure(trace).update_layout(
        xaxis_title=plain(x), yaxis_title=plain(y), meta={"heads": True}
    )
    if not exact.all():
        corner = {"x": 1, "y": 1, "xref": "paper", "yref": "paper", "showarrow": False}
        figure.add_annotation(text="○ estimated, not measured", font_color="grey", **corner)
    return styled(figure, title)


def _label_places(points: pd.DataFrame, labelled: pd.Series) -> list[str]:
    """For each point, the corner that is farthest from the named points and the earlier labels."""
    corners = {
        "top right": 1 + 1j,
        "top left": -1 + 1j,
        "bottom right": 1 - 1j,
        "bottom left": -1 - 1j,
    }
    across, up = ((points - points.min()) / (points.max() - points.min())).fillna(0).to_numpy().T
    spots = 40 * across + 30j * up  # in half labels
    places, taken = [], list(spots[labelled.to_numpy()])
    for at, named in zip(spots, labelled, strict=True):
        room = {
            name: min([2.0, *(abs(at + offset - other) for other in taken if other != at)])
            for name, offset in corners.items()
        }
        places.append(max(room, key=room.__getitem__))
        if named:
            taken.append(at + corners[places[-1]])
    return places


def bars(table: pd.DataFrame, value: str, name: str, *, marked: str | None = None) -> go.Figure:
    """Draw a horizontal bar for each row.

    Args:
        table: The rows, from the top down.
        value: The column of the bars' lengths.
        name: The column of their names.
        marked: The name of a bar to draw in another colour.

    Returns:
        The figure.
    """
    check_table(table, [name], [value])
    colours = [COLOURS[int(each == marked)] for each in table[name]]
    trace = go.Bar(x=table[value], y=table[name].map(plain), orientation="h", marker_color=colours)
    figure = go.Figure(trace).update_xaxes(title=plain(value)).update_yaxes(autorange="reversed")
    return styled(figure, None, 130 + 28 * len(table))


def fits(table: pd.DataFrame, x: str, y: str, *, line: str, panel: str) -> go.Figure:
    """Draw points with the curves that were fitted to them.

    Args:
        table: One row for each point. Rows whose `fit` column is True are joined into the curves.
        x: The column for the x axis.
        y: The column for the y axis.
        line: A column with a colour and a curve for each of its values.
        panel: A column with a subplot for each of its values.

    Returns:
        The figure.
    """
    check_table(table, [x, line, panel, "fit"], [y])
    figure, panels = panel_grid(table, panel, 3, None, height=200)
    colours = dict(zip(sorted(table[line].dropna().unique()), itertools.cycle(COLOURS)))
    listed = set()
    for _, part, cell, lowest in panels:
        for (name, is_fit), points in part.groupby([line, "fit"]):
            figure.add_scatter(
                x=points[x],
                y=points[y],
                mode="lines" if is_fit else "markers",
                marker={"color": colours[name], "size": 4},
                name=plain(name),
                legendgroup=plain(name),
                showlegend=name not in listed,
                **cell,
            )
            listed.add(name)
        if lowest:
            figure.update_xaxes(title=plain(x), title_standoff=4, **cell)
    return figure.update_yaxes(title=plain(y), col=1).update_layout(legend_itemsizing="constant")


def _levels(column: pd.Series) -> list[Any]:
    levels = list(column.dropna().unique())
    return sorted(levels) if pd.api.types.is_numeric_dtype(column) else levels


def _tick_layout(column: pd.Series, cells: int) -> tuple[int, float]:
    """The angle at which labels fit under a row of `cells`, and the pixels that they then take."""
    longest = 7 * max((len(str(level)) for level in _levels(column)), default=0)
    if longest < 0.7 * WIDTH / cells or longest <= 21:
        return 0, 20
    return -45, 20 + 0.71 * longest


def _is_dark(depth: Float[np.ndarray, "y x"], scale: str) -> Bool[np.ndarray, "y x"]:
    """Where white text reads better than black on the scale's colour, by its luminance."""
    depths = np.nan_to_num(depth).clip(0, 1).ravel().tolist()
    colours = np.array(sample_colorscale(scale, depths, colortype="tuple"))
    return (colours**2.2 @ (0.2126, 0.7152, 0.0722) < 0.27).reshape(depth.shape)
