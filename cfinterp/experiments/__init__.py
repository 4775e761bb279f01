"""Measurements that combine a run's task, hooks and probes. The studies report them."""

from cfinterp.arguments import convert_arguments
from cfinterp.experiments.abduction import trace_abduction
from cfinterp.experiments.algorithms.verdict import Verdict, compare_algorithms
from cfinterp.experiments.claims import ErrorRatio, compare_errors
from cfinterp.experiments.emergence import emergence_curves
from cfinterp.experiments.equations.explain import Explanation, explain
from cfinterp.experiments.gridworld import GridWorldProbes
from cfinterp.experiments.latents import locate_latents, probe_latents
from cfinterp.experiments.mechanisms import RunComparison, compare_runs
from cfinterp.experiments.onsets import emergence_onsets
from cfinterp.experiments.planting import planting_loss
from cfinterp.experiments.tags import probe_tags
from cfinterp.experiments.trajectories import trajectory_errors
from cfinterp.experiments.treebank import read_conllu

__all__ = [
    "ErrorRatio",
    "Explanation",
    "GridWorldProbes",
    "RunComparison",
    "Verdict",
    "compare_algorithms",
    "compare_errors",
    "compare_runs",
    "emergence_curves",
    "emergence_onsets",
    "explain",
    "locate_latents",
    "planting_loss",
    "probe_latents",
    "probe_tags",
    "read_conllu",
    "trace_abduction",
    "trajectory_errors",
]
convert_arguments(globals())
