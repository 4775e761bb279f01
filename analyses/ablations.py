"""Which parts does abduction need? Full, attention-only and MLP-only transformers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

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

DEPTHS = (2, 4, 8)
QUESTION = (
    "This report trains transformers with one part removed, to see which parts abduction needs. "
    "The number after attention-only is the number of layers."
)


def variants(scale: str, task: str = "regression") -> list[Variant]:
    """The models of the paper's figures 3a and 8."""
    base = base_config(scale, task)
    return [
        Variant("full", base, task),
        *(
            Variant(f"attention-only {d}", base.override(kind="attn_only", n_layers=d), task)
            for d in DEPTHS
        ),
        Variant("mlp-only", base.override(kind="mlp_only"), task),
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
        "ablations", "Attention and MLPs", QUESTION, options, models, seeds=6, mechanisms=True
    )
    report.section("Error against the number of examples", BANDS, error_curves(errors))
    last = rows_of(errors, n=headline_n(errors))
    summarise(report, last, ["variant"])
    full, mlp = rows_of(last, variant="full"), rows_of(last, variant="mlp-only")
    bare = [rows_of(last, variant=f"attention-only {depth}") for depth in DEPTHS]
    claim(
        report,
        "every attention-only model beats the MLP-only one",
        *(compare_errors(b, mlp) for b in bare),
    )
    claim(
        report,
        "attention-only error falls from 2 to 4 to 8 layers",
        *map(compare_errors, bare[1:], bare),
    )
    claim(
        report,
        "the full model beats every attention-only one",
        *(compare_errors(full, b) for b in bare),
    )
    show_contrasts(report)
    explain(report, "ablations", last)
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("ablations", Options, study, arguments)


if __name__ == "__main__":
    main()
