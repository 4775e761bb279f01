"""Curves with their intervals, drawn so that no two named lines look alike."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from cfinterp.errors import require_choice
from cfinterp.plots.panels import (
    Panel,
    check_table,
    log_axis,
    log_axis_from_zero,
    panel_grid,
    with_interval,
)
from cfinterp.plots.style import COLOURS, GREYS, plain

FAINT = {"line": {"color": "#C9CED3", "width": 1}, "marker": {"size": 4}}
SYMBOLS = ("circle", "diamond-open", "x", "square-open")
DASHES = ("dash", "dot", "dashdot", "longdash")


def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    *,
    line: str | None = None,
    panel: str | None = None,
    references: Collection[str] = (),
    highlight: Collection[Any] | None = None,
    log_x: bool = False,
    log_y: bool | Collection[Any] = False,
    y_title: str | Mapping[Any, str] | None = None,
    columns: int = 2,
    title: str | None = None,
) -> go.Figure:
    """Draw `y` against `x`, with the interval from the columns `low` and `high` as a band.

    Args:
        table: One row for each point.
        x: The column for the x axis.
        y: The column for the y axis.
        line: A column with a curve for each of its values. A curve has one colour in all panels.
        panel: A column with a subplot for each of its values.
        references: The lines to draw dashed and grey.
        highlight: The lines to colour, in this order; the others are faint, and named on hover. By
            default all are coloured, or in a panel of more than 12, those that change most.
        log_x: Whether the x axis is logarithmic. An x of 0 keeps its own place and label at the left.
        log_y: Whether the y axes are logarithmic, or the panels in which they are.
        y_title: The y axis's title, or one for each panel. By default it is `y`, or each panel's name
            if `y` is just "value".
        columns: The number of panels in a row.
        title: A title above the figure.

    Returns:
        The figure.

    Example:
        >>> import cfinterp
        >>> from cfinterp import plots
        >>> table = cfinterp.load("regression").curves("emergence")
        >>> figure = plots.curves(table, "step", "value", line="line", panel="measure", log_x=True)
    """
    check_table(table, [x, line, panel], [y])
    if y_title is None and y == "value" and panel:
        y_title = {name: str(name) for name in table[panel].unique()}
    spacing = 0.1 if isinstance(y_title, Mapping) else 0.07
    figure, panels = panel_grid(
        table, panel, columns, title, height=230 if panel else 290, spacing=spacing
    )
    groups = [dict(list(p.rows.groupby(line, sort=False))) if line else {y: p.rows} for p in panels]
    looks = _looks(groups, y, references, highlight)
    zero, from_zero = None, None
    if log_x and (table[x] == 0).any():
        zero, from_zero = log_axis_from_zero(table[x])
    listed = set()
    for each, lines in zip(panels, groups, strict=True):
        for name in sorted(lines, key=lambda name: (name in looks, name in references)):
            label = name if name in looks else "others"
            legend = {"legendgroup": plain(label), "showlegend": bool(line) and label not in listed}
            listed.add(label)
            rank = {"legendrank": [*looks, "others"].index(label), "name": plain(label)}
            look = looks.get(name, FAINT) | legend | rank
            _add_curve(figure, each._replace(rows=lines[name], name=name), x, y, look, zero)
        if log_x:
            figure.update_xaxes(from_zero or log_axis(each.rows[x]), **each.cell)
        if each.name in log_y if isinstance(log_y, Collection) else log_y:
            figure.update_yaxes(log_axis(each.rows[y]), **each.cell)
        if each.lowest:
            figure.update_xaxes(title=plain(x), title_standoff=4, **each.cell)
        if isinstance(y_title, Mapping):
            figure.update_yaxes(
                title=plain(y_title.get(each.name, y)), title_standoff=4, **each.cell
            )
        elif each.cell["col"] == 1:
            figure.update_yaxes(title=plain(y_title or y), **each.cell)
    return figure.update_yaxes(showgrid=True).update_layout(legend_tracegroupgap=0)


def _looks(
    groups: list[dict[Any, pd.DataFrame]],
    y: str,
    references: Collection[str],
    highlight: Collection[Any] | None,
) -> dict[Any, dict[str, Any]]:
    """The style of each line that is not faint. Past the last colour, the markers change."""
    names = list(dict.fromkeys(name for lines in groups for name in lines))
    if highlight is None:
        leading = {name for lines in groups for name in _leading(lines, y, references)}
        highlight = [name for name in names if name in leading]
    for name in highlight:
        require_choice("line to highlight", name, names)
    styles = itertools.cycle(itertools.product(SYMBOLS, COLOURS))
    looks: dict[Any, dict[str, Any]] = {
        name: {
            "line": {"color": colour},
            "marker": {"size": 5 + 3 * (symbol != "circle"), "symbol": symbol},
        }
        for name, (symbol, colour) in zip(highlight, styles, strict=False)
    }
    dashed = [name for name in names if name in references]
    for name, colour, dash in zip(dashed, itertools.cycle(GREYS), itertools.cycle(DASHES)):
        looks[name] = {"line": {"color": colour, "dash": dash}, "marker": {"size": 5}}
    return looks


def _leading(lines: dict[Any, pd.DataFrame], y: str, references: Collection[str]) -> list[Any]:
    """All of a panel's lines, or if it is crowded, up to four that change most."""
    own = {name: rows[y] for name, rows in lines.items() if name not in references}
    if len(own) <= 12:
        return list(own)
    change = pd.Series({name: values.max() - values.min() for name, values in own.items()})
    return list(change[change >= change.max() / 3].astype(float).nlargest(4).index)


def _add_curve(
    figure: go.Figure, curve: Panel, x: str, y: str, look: dict[str, Any], zero: float | None
) -> None:
    numeric = pd.api.types.is_numeric_dtype(curve.rows[x])
    points = curve.rows.sort_values(x) if numeric else curve.rows
    across = points[x] if numeric else points[x].map(plain)
    if zero is not None:
        across = across.astype(float).mask(across == 0, zero)
    numbers = points.reindex(columns=[y, "low", "high"]).to_numpy(float, na_value=np.nan)
    known, faint = ~np.isnan(numbers[:, 1]), look["line"] is FAINT["line"]
    if known.any() and not faint:
        figure.add_scatter(
            x=[*across[known], *across[known][::-1]],
            y=[*numbers[known, 1], *numbers[known, 2][::-1]],
            mode="none",
            fill="toself",
            fillcolor=f"rgba{(*hex_to_rgb(look['line']['color']), 0.15)}",
            hoverinfo="skip",
            showlegend=False,
            name=look["name"],
            legendgroup=look["legendgroup"],
            **curve.cell,
        )
    places = [f"{place:,.10g}" if numeric else place for place in points[x]]
    texts = [
        f"{plain(curve.name)}<br>{plain(x)} {plain(place)}: {with_interval(*row)}"
        for place, row in zip(places, numbers, strict=True)
    ]
    bare = faint or "dash" in look["line"] or (len(points) > 60 and look["marker"]["size"] == 5)
    figure.add_scatter(
        x=across,
        y=points[y],
        mode="lines" if bare and len(points) > 1 else "lines+markers",
        hovertext=texts,
        hoverinfo="text",
        **look,
        **curve.cell,
    )
