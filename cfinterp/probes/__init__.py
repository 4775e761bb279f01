"""Probes on every site at once, each with a control and an interval. Nothing here runs a model."""

import sys

from cfinterp.arguments import convert_arguments
from cfinterp.probes.api import fit, fit_bank
from cfinterp.probes.bank import Bank, FittedProbe, load
from cfinterp.probes.evaluation import experiment, metrics
from cfinterp.probes.evaluation.experiment import Options
from cfinterp.probes.evaluation.metrics import ProbeMetric as Metric
from cfinterp.probes.fitters import custom, logistic, mlp, nuclear, ridge
from cfinterp.probes.fitters.custom import ModuleProbe
from cfinterp.probes.fitters.logistic import Logistic
from cfinterp.probes.fitters.mlp import MLP
from cfinterp.probes.fitters.nuclear import Nuclear
from cfinterp.probes.fitters.ridge import Ridge
from cfinterp.probes.mediation import mediate, paper_probes
from cfinterp.probes.probe_ably.running import fit_config
from cfinterp.probes.registry import register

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
    "fit_config",
    "load",
    "mediate",
    "paper_probes",
    "register",
]
convert_arguments(globals())

# Version 0.1 kept the modules of the public classes here, and those import paths still work.
for _module in (custom, experiment, logistic, metrics, mlp, nuclear, ridge):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
