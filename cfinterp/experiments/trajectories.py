"""The error on counterfactual trajectories, with teacher forcing and in free rollout."""

from collections.abc import Iterable
from functools import partial

import pandas as pd

from cfinterp import hooks
from cfinterp.errors import InputError, require
from cfinterp.stats import caveat, mean_interval, median_interval
from cfinterp.tasks import LotkaVolterra
from cfinterp.tasks.scoring import mean_over_reads, read_errors, sequence_errors
from cfinterp.training import Run

COLUMNS = ["predictor", "mode", "n", "mse", "low", "high", "prompts", "masked"] + [
    name + end for name in ("gain", "median", "wins") for end in ("", "_low", "_high")
]


def trajectory_errors(
    run: Run, prompts: int = 2048, *, sizes: Iterable[int] | None = None, seed: int = 0
) -> pd.DataFrame:
    """Measure a model of the sde task beside its reference predictors, on the same paths.

    Under teacher forcing a predictor sees the true earlier values. In a rollout it sees its own.

    Args:
        run: A run of the sde task.
        prompts: Paths at each size under teacher forcing. Rollouts use the first eighth of them.
        sizes: The numbers of events, N; by default the task's typical one.
        seed: Seeds the paths and the intervals.

    Returns:
        One row for each predictor, mode and n. `mse` is the mean squared error and `median` is the
        median over paths. `gain` is the error of adding the factual increment minus the
        predictor's own, and `wins` is the share of paths on which that is positive. All four have
        intervals. `masked` counts the paths that left the allowed range, and `caveat` is a
        sentence where a few paths dominate the mean.
    """
    task, rows = run.task, []
    if not isinstance(task, LotkaVolterra):
        raise InputError(f"Give a run of the sde task, not of {task.name}.")
    require(prompts >= 16, f"prompts must be at least 16, not {prompts}.")
    predictor = partial(hooks.predict, run.model)
    for n in [task.typical_n] if sizes is None else sizes:
        whole = task.sample(prompts, seed, n)
        for mode, batch in (("teacher_forced", whole), ("rollout", whole[: prompts // 8])):
            ours = task.predict(predictor, batch) if mode == "rollout" else predictor(batch)
            everyone = {"model": ours, **task.references(batch, mode == "rollout")}
            rival, scored = everyone["factual_increment"], batch.total_weights > 0
            counts = len(batch), int(batch.latents["masked"].sum())
            for name, outputs in everyone.items():
                errors, by_path = read_errors(outputs, batch), sequence_errors(outputs, batch)
                wins = (by_path < sequence_errors(rival, batch))[scored]
                figures = (
                    *mean_over_reads(errors, batch, seed),
                    *counts,
                    *mean_over_reads(read_errors(rival, batch) - errors, batch, seed),
                    *median_interval(by_path[scored]).tolist(),
                    *mean_interval(wins).tolist(),
                )
                rows.append((name, mode, n, *figures, caveat(by_path[scored], "paths")))
    return pd.DataFrame(rows, columns=[*COLUMNS, "caveat"])
