"""Transformer, LSTM, GRU and Elman networks, on regression and on trajectories."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from analyses._reports.comparison import TaskOptions as Options
from analyses._reports.comparison import Variant, base_config, comparison
from analyses._reports.introduction import introduce_task
from analyses._reports.learning_rates import show_search
from analyses._reports.study import launch, run_study
from analyses._reports.verdicts import (
    BANDS,
    claim,
    error_curves,
    headline_n,
    rows_of,
    show_contrasts,
    summarise,
)
from cfinterp import plots
from cfinterp.experiments import compare_errors

PAPER_TASKS = ("regression", "sde")
WIDTHS = {"lstm": 1.25, "gru": 1.5, "elman": 2.5}
"""Times the transformer's width, for about as many parameters. The paper gives all one width."""
TRAJECTORIES = (
    " Here n is the number of moments, and each value is predicted from the true earlier ones. A few "
    "paths dominate this mean, so its intervals may be too narrow."
)
UNTUNED = "the recurrent networks' learning rates were not searched for"
QUESTION = (
    "This report compares a transformer with three recurrent networks: an LSTM, a GRU and an "
    "Elman network, which has no gates."
)


def variants(scale: str, tasks: Sequence[str] = PAPER_TASKS) -> list[Variant]:
    """The models of the paper's figures 2, 5a and 6."""
    models = []
    for task in tasks:
        base = base_config(scale, task)
        models.append(Variant("transformer", base, task))
        for kind, ratio in WIDTHS.items():
            width = base.model.d_model * (1 if scale == "paper" else ratio)
            config = base.override(kind=kind, n_layers=3, d_model=int(width))
            models.append(Variant(kind, config, task, search=True))
    return models


def analyse(**options: Any) -> plots.Report:
    """Draw the stored results, or train the variants if a `scale` is given.

    Args:
        **options: Any field of `Options`, such as `scale`, `seeds` or `task`.

    Returns:
        The report, with the tables `errors`, `comparisons` and `learning_rates`.
    """
    return run_study(Options, study, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    tasks = (options.task,) if options.task else PAPER_TASKS
    models = partial(variants, tasks=tasks)
    report, errors = comparison(
        "architectures", "Architectures", QUESTION, options, models, seeds=3
    )
    if not options.task:
        introduce_task(report, base_config(report.results["provenance"]["scale"], "sde").task)
    for task in tasks:
        rows = rows_of(errors, task=task)
        last = rows if rows.empty else rows_of(rows, n=20 if task == "sde" else headline_n(rows))
        if len(last):
            heading = "Trajectories" if task == "sde" else task.capitalize()
            report.section(heading, BANDS + TRAJECTORIES * (task == "sde"), error_curves(rows))
            summarise(report, last, ["variant"])
        _judge(report, task, last)
    show_contrasts(report)
    show_search(report)
    return report


def _judge(report: plots.Report, task: str, errors: pd.DataFrame) -> None:
    """Test the paper's claims about trajectories, or else those that it makes of regression."""
    of = {name: rows_of(errors, variant=name) for name in ("transformer", *WIDTHS)}
    untuned = "learning_rates" not in report.tables
    judge = partial(claim, report, withheld=UNTUNED if untuned else "")
    if task == "sde":
        judge(
            "on trajectories the transformer has the highest error",
            *(compare_errors(of[name], of["transformer"]) for name in WIDTHS),
        )
        return
    judge(
        f"on {task} the Elman network is the worst",
        *(compare_errors(of[name], of["elman"]) for name in ("transformer", "lstm", "gru")),
    )
    judge(
        f"on {task} the LSTM and the GRU keep up with the transformer, with at most 25% more error",
        *(compare_errors(of[name], of["transformer"], 1.25) for name in ("lstm", "gru")),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("architectures", Options, study, arguments)


if __name__ == "__main__":
    main()
