"""A robot that runs short programs on a grid of rocks and markers."""

from cfinterp.tasks.gridworld.task import GridWorld
from cfinterp.tasks.gridworld.world import ACTIONS, BASELINES

__all__ = ["ACTIONS", "BASELINES", "GridWorld"]
