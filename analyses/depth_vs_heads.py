"""Eight heads in all: are they better spread over layers or side by side?"""

from collections.abc import Sequence

import pandas as pd

from analyses._comparison import Options, Variant, base_config, comparison
from analyses._study import launch
from analyses._verdicts import BANDS, claim, error_curves, headline_n, lower, rows_of, summarise
from cfinterp import plots

DEPTHS = (1, 2, 4, 8)
KINDS = {"full": "full", "attention-only": "attn_only"}


def variants(scale: str) -> list[Variant]:
    """The models of the paper's figures 3b and 7, named layers x heads."""
    return [
        Variant(
            f"{name} {depth}x{8 // depth}",
            base_config(scale).override(kind=kind, n_layers=depth, n_heads=8 // depth),
            columns={"kind": name, "layers": depth},
        )
        for name, kind in KINDS.items()
        for depth in DEPTHS
    ]


def study(options: Options) -> plots.Report:
    """Run the study."""
    report, errors = comparison("depth_vs_heads", "Depth against heads", options, variants, seeds=2)
    n = headline_n(errors)
    sizes = sorted({1, n, errors["n"].max()})
    models, references = errors.dropna(subset="seed"), errors[errors["seed"].isna()]
    lines = pd.concat(
        [models.assign(variant=models["kind"]), *(references.assign(layers=d) for d in DEPTHS)]
    )
    lines = lines[lines["n"].isin(sizes)].assign(size=lambda rows: "n = " + rows["n"].astype(str))
    report.section("Error against depth", BANDS, error_curves(lines, "layers", "size", log_x=True))
    report.section("Error against the number of examples", "Layers x heads.", error_curves(errors))
    summarise(report, rows_of(errors, n=n), ["variant"])
    for kind in KINDS:
        by_depth = [rows_of(errors, n=n, kind=kind, layers=depth) for depth in DEPTHS]
        deeper = (lower(rows, by_depth[0]) for rows in by_depth[1:])
        claim(report, f"among {kind} models, one layer of eight heads is the worst", *deeper)
        claim(
            report,
            f"among {kind} models, error falls with each doubling of depth",
            *map(lower, by_depth[1:], by_depth),
        )
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("depth_vs_heads", Options, study, arguments)


if __name__ == "__main__":
    main()
