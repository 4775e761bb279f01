"""Executable causal graphs: the worlds that generate prompts, and the algorithms that answer them."""

from cfinterp.arguments import convert_arguments
from cfinterp.causal.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Exponential,
    Normal,
    Uniform,
)
from cfinterp.causal.graph import Graph
from cfinterp.causal.interchange import joint_swaps, swaps

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Exponential",
    "Graph",
    "Normal",
    "Uniform",
    "joint_swaps",
    "swaps",
]
convert_arguments(globals())
