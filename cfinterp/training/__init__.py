"""Configs, presets, the training loop, run folders and sweeps."""

from cfinterp.arguments import convert_arguments
from cfinterp.training.config import Config
from cfinterp.training.evaluation import error_table, spread_sizes
from cfinterp.training.loop import train
from cfinterp.training.presets import PRESETS, resolve_config
from cfinterp.training.run import Run, bundled_names, find_run, load
from cfinterp.training.sweeps import plan_sweep, run_name, sweep
from cfinterp.training.trainer import Trainer

__all__ = [
    "PRESETS",
    "Config",
    "Run",
    "Trainer",
    "bundled_names",
    "error_table",
    "find_run",
    "load",
    "plan_sweep",
    "resolve_config",
    "run_name",
    "spread_sizes",
    "sweep",
    "train",
]
convert_arguments(globals())
