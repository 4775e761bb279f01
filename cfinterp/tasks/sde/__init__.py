"""Counterfactual trajectories: the same noise and dynamics, from another start."""

from cfinterp.tasks.sde.solver import register_drift
from cfinterp.tasks.sde.task import LotkaVolterra

__all__ = ["LotkaVolterra", "register_drift"]
