"""Configs, presets, the training loop, run folders and sweeps."""

from cfinterp.training.config import Config
from cfinterp.training.loop import train
from cfinterp.training.presets import PRESETS
from cfinterp.training.run import Run, load
from cfinterp.training.sweeps import sweep

__all__ = ["PRESETS", "Config", "Run", "load", "sweep", "train"]
