"""Plotly figures and the HTML report. A function here returns its figure and shows nothing."""

from cfinterp.plots.attention import attention_map
from cfinterp.plots.paths import trajectories
from cfinterp.plots.programs import program_view
from cfinterp.plots.report import Report
from cfinterp.plots.tables import curves, head_scatter, heatmap

__all__ = [
    "Report",
    "attention_map",
    "curves",
    "head_scatter",
    "heatmap",
    "program_view",
    "trajectories",
]
