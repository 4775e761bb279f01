"""Probes on every site at once, each with a control and an interval. Nothing here runs a model."""

from cfinterp.probes.bank import Bank, FittedProbe, fit, fit_bank, load
from cfinterp.probes.custom import ModuleProbe
from cfinterp.probes.experiment import Options
from cfinterp.probes.logistic import Logistic
from cfinterp.probes.mediation import mediate
from cfinterp.probes.metrics import Metric
from cfinterp.probes.mlp import MLP
from cfinterp.probes.nuclear import Nuclear
from cfinterp.probes.registry import register
from cfinterp.probes.ridge import Ridge

__all__ = [
    "MLP",
    "Bank",
    "FittedProbe",
    "Logistic",
    "Metric",
    "ModuleProbe",
    "Nuclear",
    "Options",
    "Ridge",
    "fit",
    "fit_bank",
    "load",
    "mediate",
    "register",
]
