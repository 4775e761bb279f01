"""The look that all figures share, and the escaping that keeps users' text as text."""

import html
import itertools
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7A5195", "#8C6D31")
"""Mostly Okabe and Ito's palette, which colour-blind readers can tell apart."""
GREYS = ("#222222", "#888888", "#B5A58A")


def plain(text: object) -> str:
    """Text that plotly shows as it is, not as markup."""
    return html.escape(str(text), quote=False)


def styled(figure: go.Figure, title: str | None, height: int = 420) -> go.Figure:
    """Apply the shared layout."""
    return figure.update_layout(
        template="simple_white",
        title={"text": plain(title) if title else None, "font": {"size": 15}, "x": 0.01},
        height=height,
        margin={"l": 60, "r": 20, "t": 60, "b": 50},
        font={"family": "system-ui, sans-serif", "size": 12},
        modebar={"remove": ["sendChartToCloud"]},
    )


def selector(
    labels: Sequence[object],
    changes: Sequence[Any],
    slot: int = 0,
    active: int = 0,
    layouts: Sequence[Any] = (),
) -> dict[str, Any]:
    """A drop-down menu at the top right, whose entries each change the traces and the layout."""
    return {
        "buttons": [
            {"label": plain(label), "method": "update", "args": [change, layout or {}]}
            for label, change, layout in itertools.zip_longest(labels, changes, layouts)
        ],
        "active": active,
        "x": 1,
        "xanchor": "right",
        "y": 1,
        "yanchor": "bottom",
        "pad": {"b": 6, "r": 105 * slot},
    }
