"""Causal models that generate prompts, with their latents and reference predictors."""

from cfinterp.tasks.base import Pairs, Spec, Task
from cfinterp.tasks.batch import Batch, Relation
from cfinterp.tasks.gridworld import GridWorld
from cfinterp.tasks.registry import load_plugin, make, register
from cfinterp.tasks.regression import Regression, register_mechanism
from cfinterp.tasks.repeat import Repeat
from cfinterp.tasks.sde import LotkaVolterra, register_drift

__all__ = [
    "Batch",
    "GridWorld",
    "LotkaVolterra",
    "Pairs",
    "Regression",
    "Relation",
    "Repeat",
    "Spec",
    "Task",
    "load_plugin",
    "make",
    "register",
    "register_drift",
    "register_mechanism",
]
