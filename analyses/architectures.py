"""Transformer, LSTM, GRU and Elman networks, on regression and on trajectories."""

from collections.abc import Sequence

from analyses._comparison import Options, Variant, base_config, comparison
from analyses._study import launch
from analyses._verdicts import BANDS, claim, error_curves, headline_n, lower, rows_of, summarise
from cfinterp import plots

WIDTHS = {"lstm": 1.25, "gru": 1.5, "elman": 2.5}
"""Times the transformer's width, for about as many parameters. The paper gives all one width."""


def variants(scale: str) -> list[Variant]:
    """The models of the paper's figures 2, 5a and 6."""
    models = []
    for task in ("regression", "sde"):
        base = base_config(scale, task)
        models.append(Variant("transformer", base, task))
        for kind, ratio in WIDTHS.items():
            width = base.model.d_model * (1 if scale == "paper" else ratio)
            models.append(
                Variant(kind, base.override(kind=kind, n_layers=3, d_model=int(width)), task)
            )
    return models


def study(options: Options) -> plots.Report:
    """Run the study."""
    report, errors = comparison("architectures", "Architectures", options, variants, seeds=1)
    regression, paths = rows_of(errors, task="regression"), rows_of(errors, task="sde")
    regression, paths = rows_of(regression, n=headline_n(regression)), rows_of(paths, n=20)
    for task, heading, last in (
        ("regression", "Regression", regression),
        ("sde", "Trajectories, teacher-forced", paths),
    ):
        if len(last):
            report.section(heading, BANDS, error_curves(rows_of(errors, task=task)))
            summarise(report, last, ["variant"])
    of = {name: rows_of(regression, variant=name) for name in ("transformer", *WIDTHS)}
    others = [of[name] for name in ("transformer", "lstm", "gru")]
    claim(
        report,
        "on regression the Elman network is the worst",
        *(lower(o, of["elman"]) for o in others),
    )
    claim(
        report,
        "on regression the LSTM and the GRU match the transformer, within 25%",
        *(lower(of[name], of["transformer"], 1.25) for name in ("lstm", "gru")),
    )
    claim(
        report,
        "on trajectories the transformer has the highest error",
        *(
            lower(rows_of(paths, variant=name), rows_of(paths, variant="transformer"))
            for name in WIDTHS
        ),
    )
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("architectures", Options, study, arguments)


if __name__ == "__main__":
    main()
