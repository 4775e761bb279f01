"""Configs, presets, the training loop and run folders."""

from cfinterp.training.config import Config
from cfinterp.training.loop import train
from cfinterp.training.presets import PRESETS
from cfinterp.training.run import Run, load

__all__ = ["PRESETS", "Config", "Run", "load", "train"]
