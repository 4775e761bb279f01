"""How many distinct values of θ must training show for a model to generalise to fresh ones?"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import pandas as pd

from analyses._comparison import Options, Variant, base_config, comparison
from analyses._study import launch
from analyses._verdicts import BANDS, claim, error_curves, headline_n, lower, rows_of, summarise
from cfinterp import plots
from cfinterp.tasks import Regression

POOLS = {"smoke": (1, 30), "quick": (1, 3, 10, 100), "paper": (1, 2, 3, 5, 10, 30, 100, 300, 1000)}
PRIORS = ("uniform", "normal")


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


def study(options: Options) -> plots.Report:
    """Run the study."""
    report, errors = comparison("data_diversity", "Data diversity", options, variants, seeds=1)
    n = headline_n(errors)
    models, references = errors.dropna(subset="seed"), errors[errors["seed"].isna()]
    ends = (references.assign(ess=ess) for ess in (models["ess"].min(), models["ess"].max()))
    lines = pd.concat([models.assign(variant=models["train_distribution"] + " pool"), *ends])
    lines = lines[lines["n"].isin((1, n))].sort_values("n", ascending=False, kind="stable")
    lines["test"] = "fresh " + lines["eval_distribution"] + " θ, n = " + lines["n"].astype(str)
    report.section(
        "Error against effective support size",
        f"Ess is exp(entropy) of the training pool's weights. {BANDS}",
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
            lower(most, fewest),
        )
        claim(
            report,
            f"with {prior} pools, an Ess near 10 is enough, within twice the largest pool's error",
            lower(rows_of(pools, pool=10), most, 2),
        )
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("data_diversity", Options, study, arguments)


if __name__ == "__main__":
    main()
