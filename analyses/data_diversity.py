"""How many distinct values of θ must training show for a model to generalise to fresh ones?"""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import pandas as pd

from analyses._reports.comparison import Options, Variant, base_config, comparison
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
from cfinterp.tasks import Regression

POOLS = {"smoke": (1, 30), "quick": (1, 3, 10, 100), "paper": (1, 2, 3, 5, 10, 30, 100, 300, 1000)}
PRIORS = ("uniform", "normal")
QUESTION = (
    "This report trains each model on a fixed pool of values of θ, drawn from a uniform or a "
    "normal distribution, and tests it on fresh values. A model is named by its distribution and "
    "the size of its pool."
)


def variants(scale: str) -> list[Variant]:
    """The models of the paper's figures 4 and 9. A normal pool is weighted by its density."""
    base = base_config(scale).override(**({"steps": 50_000} if scale == "paper" else {}))
    fresh = {prior: base.override(prior=prior).task for prior in PRIORS}
    models = []
    for prior in PRIORS:
        for size in POOLS[scale]:
            task = dataclasses.replace(
                cast(Regression, fresh[prior]), pool=size, pool_weights="density"
            )
            columns = {"train_distribution": prior, "pool": size, "ess": task.effective_support}
            models.append(
                Variant(f"{prior} {size}", base.override(task=task), columns=columns, tests=fresh)
            )
    return models


def analyse(**options: Any) -> plots.Report:
    """Draw the stored results, or train the variants if a `scale` is given.

    Args:
        **options: Any field of `Options`, such as `scale`, `seeds` or `runs`.

    Returns:
        The report, with the tables `errors` and `comparisons`.
    """
    return run_study(Options, study, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    report, errors = comparison(
        "data_diversity", "Data diversity", QUESTION, options, variants, seeds=1
    )
    n = headline_n(errors)
    models, references = errors.dropna(subset="seed"), errors[errors["seed"].isna()]
    ends = (references.assign(ess=ess) for ess in (models["ess"].min(), models["ess"].max()))
    lines = pd.concat([models.assign(variant=models["train_distribution"] + " pool"), *ends])
    lines = lines[lines["n"].isin((1, n))].sort_values("n", ascending=False, kind="stable")
    lines["test"] = "fresh " + lines["eval_distribution"] + " θ, n = " + lines["n"].astype(str)
    report.section(
        "Error against effective support size",
        "The effective support size, ess, is the number of equally likely values that would have "
        f"the entropy of the training pool. {BANDS}",
        error_curves(lines, "ess", "test", log_x=True),
    )
    last = rows_of(errors, n=n, eval_distribution="uniform")
    summarise(report, last, ["variant"])
    for prior in PRIORS:
        pools = rows_of(last, train_distribution=prior)
        fewest, most = (
            pools[pools["pool"] == size] for size in (pools["pool"].min(), pools["pool"].max())
        )
        claim(
            report,
            f"with {prior} pools, diversity lowers the error on fresh uniform θ",
            compare_errors(most, fewest),
        )
        claim(
            report,
            f"with {prior} pools, a pool of 10 is enough, with an error within twice that of the "
            "largest pool",
            compare_errors(rows_of(pools, pool=10), most, 2),
        )
    show_contrasts(report)
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("data_diversity", Options, study, arguments)


if __name__ == "__main__":
    main()
