"""Is there a hierarchy of capabilities behind a table of benchmark scores, and does it hold up?"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import tyro

from analyses._capability_views import draw_graphs, draw_scaling, draw_stability, draw_subspaces
from analyses._study import StudyOptions, launch
from cfinterp import capabilities, plots
from cfinterp.capabilities.groups import MIN_ROWS, as_groups, spans
from cfinterp.capabilities.hca import fit_groups
from cfinterp.capabilities.scaling import MIN_MODELS
from cfinterp.capabilities.search import EXHAUSTIVE_LIMIT
from cfinterp.capabilities.tables import Table
from cfinterp.commands import working
from cfinterp.errors import require

AMPLE_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    table: tyro.conf.Positional[Path | None] = None
    """CSV, TSV or Parquet, a row a model. Without one, synthetic data with a known graph is used."""
    group: str | None = None
    """The column of base models. Without one, bases are inferred from names and lineage."""
    bases: tuple[str, ...] = ()
    """The bases to use. By default the largest with 100 rows, or with 30 if fewer than two have 100."""
    max_bases: int = 6
    """The most bases to take by default."""
    benchmarks: tuple[str, ...] = ()
    """The columns of scores. By default the Open LLM Leaderboard's, or every column of numbers."""
    factors: int = 3
    """The number of factors."""
    resamples: int = 200
    """Bootstrap resamples, and shuffles of the base labels."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    report = plots.Report("Hierarchical capabilities")
    others: dict[str, pd.DataFrame] = {}
    if options.table is None:
        require(
            not (options.group or options.bases or options.benchmarks),
            "Give the table first: TABLE --group ...",
        )
        truth = capabilities.synthetic(2000, factors=options.factors, seed=options.seed)
        scores, table = truth.table, None
    else:
        table = capabilities.read_table(options.table, options.group, options.benchmarks)
        scores, others = _choose_bases(report, table, options)
    groups = as_groups(scores, options.factors)
    spread = scores[groups.benchmarks].std()
    if spread.max() > 20 * spread.median():
        report.warn(
            f"{spread.idxmax()} varies over 20 times as much as the median benchmark, and scores are "
            "not standardised, so it dominates. If it is no benchmark, name those with --benchmarks."
        )
    fitted = fit_groups(groups, options.factors, EXHAUSTIVE_LIMIT, options.seed)
    source = options.table.name if options.table else "synthetic data"
    report.subtitle = (
        f"{source}: {len(scores):,} models of {len(fitted.bases)} bases "
        f"on {len(groups.benchmarks)} benchmarks"
    )
    report.results |= {
        "mic": fitted.mic,
        "factors": fitted.factors,
        "r2": fitted.r2,
        "method": fitted.method,
    }
    report.results |= {"inexactness": fitted.inexactness, "bases": fitted.bases}
    working(f"Refitting on {options.resamples} resamples")
    stability = capabilities.stability(fitted, options.resamples, options.seed)
    draw_stability(report, fitted, stability, capabilities.sensitivity(fitted, others))

    if table is None:
        true = truth.true_weights(fitted)
        cosine, off = truth.cosines(fitted).min(), np.abs(true - fitted.weights).max()
        report.results["recovery"] = {"least_cosine": cosine, "largest_edge_error": off}
        report.findings.append(
            f"No table was given, so this is synthetic data with a known graph. The rows of H have "
            f"cosine {cosine:.4f} or more with the true ones, and no edge is off by more than {off:.2f}."
        )
        stability.edges["true"] = true[:, *np.tril_indices(options.factors, -1)].ravel()
    draw_graphs(report, fitted, stability.edges)
    draw_subspaces(report, fitted)
    if (
        table is not None
        and len(table.scaling) >= MIN_MODELS
        and table.scaling["compute"].nunique() > 1
    ):
        draw_scaling(report, table.scaling, table.benchmarks)
    else:
        report.section(
            "Scaling laws",
            f"Not fitted. They need {MIN_MODELS} official models, and the columns Type, Official Providers, "
            "#Params (B) and Pretraining tokens (T).",
        )
    return report


def _choose_bases(
    report: plots.Report, table: Table, options: Options
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """The rows to fit, and the three largest bases left out, to test the fit with."""
    require(options.max_bases >= 2, f"--max-bases must be at least 2, not {options.max_bases}.")
    sizes = table.scores["base"].value_counts()
    enough = AMPLE_ROWS if (sizes >= AMPLE_ROWS).sum() >= 2 else MIN_ROWS
    bases = list(dict.fromkeys(map(table.base, options.bases))) or list(
        sizes.index[sizes >= enough][: options.max_bases]
    )
    require(
        options.bases or len(bases) >= 2,
        f"HCA needs two bases or more with {MIN_ROWS} complete rows each. This table's largest are: "
        f"{_listed(sizes.head(5)) or 'none'}. Check --group.",
    )
    left = sizes.drop(bases)
    report.results |= {
        "rows": table.rows,
        "dropped_incomplete": table.incomplete,
        "placed": len(table.scores),
        "left_out": left.to_dict(),
    }
    report.findings.append(
        f"Of {table.rows:,} rows, {table.incomplete:,} were dropped for a missing score, and "
        f"{len(table.scores):,} were placed in a base{' by name and lineage' * table.inferred}. "
        f"Benchmarks: {', '.join(table.benchmarks)}. Bases used: {_listed(sizes[bases])}."
        + (f" Left out: {_listed(left.head(12))}" if len(left) else "")
        + (
            f" and {len(left) - 12} smaller ones, listed in results.json."
            if len(left) > 12
            else "." * bool(len(left))
        )
    )
    by_base = dict(list(table.scores.groupby("base")))
    others = {base: by_base[base].drop(columns="base") for base in left.index[left >= MIN_ROWS][:3]}
    usable = options.factors <= len(table.benchmarks)
    others = {k: x for k, x in others.items() if usable and spans(x.to_numpy(), options.factors)}
    return pd.concat([by_base[base] for base in bases]), others


def _listed(sizes: pd.Series) -> str:
    return ", ".join(f"{base} ({count:,})" for base, count in sizes.items())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("capabilities", Options, study, arguments)


if __name__ == "__main__":
    main()
