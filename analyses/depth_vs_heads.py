"""Eight heads in all: are they better spread over layers or side by side?"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from analyses._reports.comparison import TaskOptions as Options
from analyses._reports.comparison import Variant, base_config, comparison
from analyses._reports.mechanisms import explain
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

DEPTHS = (1, 2, 4, 8)
KINDS = {"full": "full", "attention-only": "attn_only"}
QUESTION = (
    "This report spreads eight attention heads over one, two, four or eight layers, to see "
    "whether abduction needs depth. A model named 2x4 has 2 layers of 4 heads."
)


def variants(scale: str, task: str = "regression") -> list[Variant]:
    """The models of the paper's figures 3b and 7, named layers x heads."""
    return [
        Variant(
            f"{name} {depth}x{8 // depth}",
            base_config(scale, task).override(kind=kind, n_layers=depth, n_heads=8 // depth),
            task,
            columns={"kind": name, "layers": depth},
        )
        for name, kind in KINDS.items()
        for depth in DEPTHS
    ]


def analyse(**options: Any) -> plots.Report:
    """Draw the stored results, or train the variants if a `scale` is given.

    Args:
        **options: Any field of `Options`, such as `scale`, `seeds` or `task`.

    Returns:
        The report, with the tables `errors`, `comparisons` and `mechanisms`.
    """
    return run_study(Options, study, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    models = partial(variants, task=options.task or "regression")
    report, errors = comparison(
        "depth_vs_heads", "Depth against heads", QUESTION, options, models, seeds=6, mechanisms=True
    )
    n = headline_n(errors)
    sizes = sorted({1, n, errors["n"].max()})
    models, references = errors.dropna(subset="seed"), errors[errors["seed"].isna()]
    lines = pd.concat(
        [models.assign(variant=models["kind"]), *(references.assign(layers=d) for d in DEPTHS)]
    )
    lines = lines[lines["n"].isin(sizes)].assign(size=lambda rows: "n = " + rows["n"].astype(str))
    report.section("Error against depth", BANDS, error_curves(lines, "layers", "size", log_x=True))
    report.section(
        "Error against the number of examples", "A line for each model.", error_curves(errors)
    )
    summarise(report, rows_of(errors, n=n), ["variant"])
    for kind in KINDS:
        by_depth = [rows_of(errors, n=n, kind=kind, layers=depth) for depth in DEPTHS]
        deeper = (compare_errors(rows, by_depth[0]) for rows in by_depth[1:])
        claim(report, f"among {kind} models, one layer of eight heads is the worst", *deeper)
        claim(
            report,
            f"among {kind} models, error falls with each doubling of depth",
            *map(compare_errors, by_depth[1:], by_depth),
        )
    show_contrasts(report)
    explain(report, "depth_vs_heads", rows_of(errors, n=n))
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("depth_vs_heads", Options, study, arguments)


if __name__ == "__main__":
    main()
