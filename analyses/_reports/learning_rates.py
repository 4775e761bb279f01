"""A small search for a baseline's learning rates, on a seed that the study does not report."""

import math
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from analyses._reports.variants import Sweep, Variant, headline_size
from analyses._reports.words import listed
from cfinterp import Config, plots
from cfinterp.errors import require
from cfinterp.training import run_name

SEED = 1000
FACTORS = (0.3, 1.0, 3.0)
BEYOND = {0.3: 0.1, 3.0: 10.0}
"""Where an end of the grid wins, the search takes one more step that way."""
SHORTEST = 3000
"""A trial has a third of the run's steps, but no fewer than this, or than the run itself."""


def scaled(config: Config, factor: float) -> Config:
    """The config with both of its optimisers' learning rates multiplied."""
    return config.override(**{k: round(factor * getattr(config, k), 12) for k in ("lr", "muon_lr")})


def _trial(config: Config, factor: float, seed: int) -> Config:
    steps = min(config.steps, max(config.steps // 3, SHORTEST))
    return scaled(config, factor).override(seed=seed, steps=steps)


def search_learning_rates(
    sweep: Sweep, variants: Sequence[Variant], reported: Sequence[int]
) -> tuple[list[Variant], pd.DataFrame]:
    """The variants with their best learning rates, and the table of all that were tried.

    The search's seed draws both its training data and the prompts that it is scored on.
    """
    seed = reported[-1] + 1 if SEED in reported else SEED
    errors: dict[int, dict[float, float]] = {i: {} for i, v in enumerate(variants) if v.search}

    def attempt(trials: list[tuple[int, float]]) -> None:
        configs = [_trial(variants[i].config, factor, seed) for i, factor in trials]
        failures = sweep.train(configs)[0] if configs else {}
        for (i, factor), config in zip(trials, configs, strict=True):
            errors[i][factor] = math.nan
            if run_name(config) not in failures:
                run = sweep.load(config)
                rows = sweep.errors(run, run.task, headline_size(run.task), seed)
                errors[i][factor] = next(row["mse"] for row in rows if "variant" not in row)

    def best(i: int) -> float:
        """The factor with the least error, or the smallest if every run has diverged."""
        return min(
            errors[i], key=lambda f: (math.inf if math.isnan(errors[i][f]) else errors[i][f], f)
        )

    print(f"Searching for learning rates on seed {seed}. The reported seeds follow.", flush=True)
    attempt([(i, factor) for i in errors for factor in FACTORS[sweep.smoke :]])
    attempt([(i, BEYOND[best(i)]) for i in errors if best(i) in BEYOND and not sweep.smoke])
    for i, tried in errors.items():
        require(
            not math.isnan(tried[best(i)]),
            f"{variants[i].name} on {variants[i].task} failed at every learning rate. The reasons "
            "are printed above.",
        )
    rows = [
        {"task": variants[i].task, "variant": variants[i].name, "seed": seed, "factor": factor}
        | {name: getattr(scaled(variants[i].config, factor), name) for name in ("lr", "muon_lr")}
        | {"mse": tried[factor], "chosen": factor == best(i)}
        for i, tried in errors.items()
        for factor in sorted(tried)
    ]
    tuned = [
        replace(variant, config=scaled(variant.config, best(i))) if variant.search else variant
        for i, variant in enumerate(variants)
    ]
    return tuned, pd.DataFrame(rows)


def show_search(report: plots.Report) -> None:
    """Add the search as a section, or warn that the results have none."""
    if "learning_rates" not in report.tables:
        report.warn(
            "In these stored results the recurrent networks use the transformer's learning rates, so "
            "their errors may be higher than they need be. With --scale, the study searches for theirs."
        )
        return
    table = report.tables["learning_rates"]
    report.section(
        "Learning rates",
        "Each recurrent network was first trained with the transformer's learning rates times each "
        f"factor below, on seed {table['seed'].iloc[0]}, which is not otherwise reported. The cells are "
        "errors on that seed's own prompts, and are empty where a factor was not tried or training "
        f"failed. A run of more than {SHORTEST:,} steps is shortened for these trials, to a third or "
        "to that number. The results above use the best factor.",
    )
    keys = ["task", "variant"]
    best = table[table["chosen"]].set_index(keys)["factor"]
    wide = table.pivot(index=keys, columns="factor", values="mse").loc[best.index]
    wide = wide.rename(columns="× {:g}".format).rename_axis(columns=None)
    report.show(wide.assign(best=best).reset_index())
    tried = table.groupby(keys)["factor"].agg(["min", "max"]).loc[best.index]
    if len(at_end := best.index[tried.eq(best, axis=0).any(axis=1)]):
        report.warn(
            f"For {listed(f'{name} on {task}' for task, name in at_end)}, the best learning rate is at "
            "an end of those tried, so a better one may lie beyond."
        )
