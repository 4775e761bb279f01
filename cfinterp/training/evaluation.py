"""A model's error beside its task's reference predictors, over the sizes of prompt."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cfinterp.tasks import Task
from cfinterp.tasks.base import Predictor
from cfinterp.tasks.scoring import mean_over_reads, read_errors


def spread_sizes(task: Task, count: int = 9) -> list[int]:
    """About `count` of the task's sizes, closer together at the small end, and its typical one."""
    places = np.geomspace(1, len(task.sizes), count).round().astype(int) - 1
    return sorted({task.typical_n, *(task.sizes[place] for place in places)})


def error_table(
    predictor: Predictor, task: Task, sizes: Iterable[int], prompts: int, seed: int = 0
) -> pd.DataFrame:
    """predictor, n, error, low, high: `model` and each reference, all on the same prompts."""
    rows = []
    for n in sizes:
        batch = task.sample(prompts, seed, n)
        for name, outputs in {"model": predictor(batch), **task.references(batch)}.items():
            rows.append((name, n, *mean_over_reads(read_errors(outputs, batch), batch, seed)))
    return pd.DataFrame(rows, columns=["predictor", "n", "error", "low", "high"])
