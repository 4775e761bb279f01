"""Plotly figures and the HTML report. A function here returns its figure and shows nothing."""

from cfinterp.arguments import convert_arguments
from cfinterp.plots.algorithms import algorithm_grid
from cfinterp.plots.attention import attention_map
from cfinterp.plots.circuits import circuit_graph
from cfinterp.plots.equations import equations
from cfinterp.plots.explorer.build import attention_explorer
from cfinterp.plots.explorer.view import Explorer
from cfinterp.plots.graphs import Edge, causal_graph, graph
from cfinterp.plots.lines import curves
from cfinterp.plots.paths import trajectories
from cfinterp.plots.programs import program_view
from cfinterp.plots.prompts import prompt_diagram
from cfinterp.plots.report import Report, print_table
from cfinterp.plots.tables import bars, fits, head_scatter, heatmap

__all__ = [
    "Edge",
    "Explorer",
    "Report",
    "algorithm_grid",
    "attention_explorer",
    "attention_map",
    "bars",
    "causal_graph",
    "circuit_graph",
    "curves",
    "equations",
    "fits",
    "graph",
    "head_scatter",
    "heatmap",
    "print_table",
    "program_view",
    "prompt_diagram",
    "trajectories",
]
convert_arguments(globals())
