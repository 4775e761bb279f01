"""Which steps' weights a run keeps: log-spaced ones, and more while the model is changing fast."""

import math

import numpy as np
from torch import Tensor

from cfinterp.stats import Estimate
from cfinterp.training.config import Config
from cfinterp.training.trainer import Trainer

LOOKS = 100
"""How many times a run's figures are measured while they hold still."""
CLOSER = 4
"""How many times as often they are measured while they move."""
MOVE = 0.05
"""The least change that counts, in a figure that runs from 0 to 1."""
MOST = 100
"""The most dense checkpoints that one call of `train` keeps."""

Weights = dict[str, Tensor]


def checkpoint_steps(config: Config) -> set[int]:
    """Step 0, and in each stretch of training log-spaced steps from a hundredth of it to its end."""
    steps = {0}
    for start, end in config.stretches:
        count = min(config.checkpoints, 10 * (end - start))  # which already reaches every step
        spaced = np.geomspace(end - start, max((end - start) / 100, 1), count)
        steps |= {start + round(step) for step in spaced.tolist()}
    return steps


def has_moved(before: dict[str, Estimate], now: dict[str, Estimate]) -> bool:
    """Whether a headline figure has changed by `MOVE`, and by more than its interval's half-width.

    Scores such as accuracy, share and slope count only between 0 and 1. A task that has no score is
    judged by its error, where a factor of 1.25 counts as `MOVE`.
    """
    scores = [name for name in now if "error" not in name and not math.isnan(now[name].value)]
    for name in scores or {"error"} & set(now):
        points = np.array([before[name].value, now[name].value, now[name].low, now[name].high])
        if scores:
            old, new, low, high = points.clip(0, 1)
            if abs(new - old) >= np.fmax(MOVE, (high - low) / 2):
                return True
        elif abs(np.diff(np.log(points[:2].clip(1e-12))).item()) >= math.log(1.25):
            return True
    return False


class DenseCheckpoints:
    """Watches the headline figures, and copies the weights on both sides of each change in them."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.count = trainer, 0
        self.waiting: dict[int, Weights] = {}
        self._interval = math.ceil(trainer.config.steps / LOOKS)
        self._figures, self._last_look = trainer.evaluate(), self._copy()
        self._kept_at = trainer.done
        self._due = trainer.done + math.ceil(self._interval / CLOSER)

    def look(self) -> None:
        """Call this after each step. Weights worth keeping go into `waiting`."""
        step = self.trainer.done
        if step < self._due or self.count >= MOST:
            return
        figures, now = self.trainer.evaluate(), self._copy()
        if has_moved(self._figures, figures):
            found = now if step - self._kept_at <= self._interval else self._last_look | now
            self.waiting |= found
            self._figures, self._kept_at, self.count = figures, step, self.count + len(found)
        moving = step - self._kept_at < self._interval
        self._due = step + math.ceil(self._interval / (CLOSER if moving else 1))
        self._last_look = now

    def _copy(self) -> dict[int, Weights]:
        weights = self.trainer.net.state_dict()
        return {self.trainer.done: {k: v.to("cpu", copy=True) for k, v in weights.items()}}
