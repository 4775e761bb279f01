"""Does abduction survive non-linear mechanisms, and more channels?"""

from collections.abc import Sequence
from typing import Any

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

MECHANISMS = ("tanh", "sigmoid", "multiplicative", "exponential")
CHANNELS = {"smoke": (1, 2), "quick": (1, 5, 20), "paper": (5, 20, 50, 75, 100, 250)}
QUESTION = (
    "This report changes the mechanism, which is the function that makes y from βx and u. It also "
    "raises E, the number of independent problems that each token holds."
)


def variants(scale: str) -> list[Variant]:
    """The models of the paper's table 1, which has 8 layers of one head, and appendix C.1."""
    base = base_config(scale)
    table = base.override(n_layers=8, n_heads=1) if scale == "paper" else base
    return [
        *(
            Variant(name, table.override(mechanism=mechanism, kind=kind), mechanism)
            for mechanism in MECHANISMS
            for name, kind in (("full", "full"), ("attention-only", "attn_only"))
        ),
        *(Variant("full", base.override(dim=dim), f"linear E={dim}") for dim in CHANNELS[scale]),
    ]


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
        "function_classes", "Function classes", QUESTION, options, variants, seeds=1
    )
    last = rows_of(errors, n=headline_n(errors))
    report.section(
        "Mechanisms",
        f"{BANDS} Under multiplicative noise the Bayes error is 0, so it is not drawn.",
        error_curves(errors[errors["task"].isin(MECHANISMS)], panel="task"),
    )
    linear = last[~last["task"].isin(MECHANISMS)]
    linear = linear.assign(E=linear["task"].str.removeprefix("linear E=").astype(int))
    report.section(
        "More channels",
        f"The linear task at n = {headline_n(errors)}, with the same model and steps for each E.",
        error_curves(linear, "E", log_x=True),
    )
    summarise(report, last, ["task", "variant"])
    for mechanism in MECHANISMS[:3]:
        full, bare = (rows_of(last, task=mechanism, variant=v) for v in ("full", "attention-only"))
        claim(
            report,
            f"with the {mechanism} mechanism, the full model beats the attention-only one",
            compare_errors(full, bare),
        )
    wide, narrow = (rows_of(linear, E=dim, variant="full") for dim in (20, 5))
    claim(
        report, "the error at E = 20 is within twice that at E = 5", compare_errors(wide, narrow, 2)
    )
    show_contrasts(report)
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("function_classes", Options, study, arguments)


if __name__ == "__main__":
    main()
