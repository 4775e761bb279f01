"""A model's error beside its task's reference predictors, over the sizes of prompt."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cfinterp import arguments
from cfinterp.tasks import Task
from cfinterp.tasks.base import Predictor
from cfinterp.tasks.scoring import mean_over_reads, read_errors


def spread_sizes(task: Task, count: int = 9) -> list[int]:
    """Choose prompt sizes for a curve, closer together at the small end.

    Args:
        task: The task whose sizes to choose from.
        count: About how many.

    Returns:
        The sizes in rising order, with the task's typical one among them.
    """
    count = arguments.count("count", count, 0, most=10**6)
    places = np.geomspace(1, len(task.sizes), count).round().astype(int) - 1
    return sorted({task.typical_n, *(task.sizes[place] for place in places)})


def error_table(
    predictor: Predictor, task: Task, sizes: Iterable[int], prompts: int, seed: int = 0
) -> pd.DataFrame:
    """Measure a model's error beside the task's reference predictors, on the same prompts.

    Args:
        predictor: Maps a batch to its outputs, such as `run.model.read_unhooked`.
        task: The task to draw prompts from.
        sizes: The values of n.
        prompts: The number of prompts at each.
        seed: Seeds the prompts and the intervals.

    Returns:
        One row for each predictor and size: predictor, n, error, low, high.
    """
    rows = []
    for n in sizes:
        batch = task.sample(prompts, seed, n)
        for name, outputs in {"model": predictor(batch), **task.references(batch)}.items():
            rows.append((name, n, *mean_over_reads(read_errors(outputs, batch), batch, seed)))
    return pd.DataFrame(rows, columns=["predictor", "n", "error", "low", "high"])
