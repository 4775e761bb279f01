"""Which parts does abduction need? Full, attention-only and MLP-only transformers."""

from collections.abc import Sequence

from analyses._comparison import Options, Variant, base_config, comparison
from analyses._study import launch
from analyses._verdicts import BANDS, claim, error_curves, headline_n, lower, rows_of, summarise
from cfinterp import plots

DEPTHS = (2, 4, 8)


def variants(scale: str) -> list[Variant]:
    """The models of the paper's figures 3a and 8."""
    base = base_config(scale)
    return [
        Variant("full", base),
        *(
            Variant(f"attention-only {d}", base.override(kind="attn_only", n_layers=d))
            for d in DEPTHS
        ),
        Variant("mlp-only", base.override(kind="mlp_only")),
    ]


def study(options: Options) -> plots.Report:
    """Run the study."""
    report, errors = comparison("ablations", "Attention and MLPs", options, variants, seeds=2)
    report.section("Error against the number of examples", BANDS, error_curves(errors))
    last = rows_of(errors, n=headline_n(errors))
    summarise(report, last, ["variant"])
    full, mlp = rows_of(last, variant="full"), rows_of(last, variant="mlp-only")
    bare = [rows_of(last, variant=f"attention-only {depth}") for depth in DEPTHS]
    claim(
        report, "every attention-only model beats the MLP-only one", *(lower(b, mlp) for b in bare)
    )
    claim(report, "attention-only error falls from 2 to 4 to 8 layers", *map(lower, bare[1:], bare))
    claim(report, "the full model beats every attention-only one", *(lower(full, b) for b in bare))
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("ablations", Options, study, arguments)


if __name__ == "__main__":
    main()
