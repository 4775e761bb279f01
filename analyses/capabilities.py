"""Is there a hierarchy of capabilities behind a table of benchmark scores, and does it hold up?"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tyro

from analyses._reports.capability_views import (
    draw_evidence,
    draw_graphs,
    draw_scaling,
    draw_stability,
    draw_subspaces,
    introduce,
)
from analyses._reports.study import StudyOptions, launch, run_study
from cfinterp import capabilities, plots
from cfinterp.commands import announce
from cfinterp.errors import require

AMPLE_ROWS = 100


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    table: tyro.conf.Positional[Path | None] = None
    """CSV, TSV or Parquet, one row for each model. By default synthetic data with a known graph."""
    group: str | None = None
    """The column of base models. Without one, bases are inferred from names and lineage."""
    bases: tuple[str, ...] = ()
    """The bases to use. By default the largest with 100 rows, or with 30 if fewer than two have 100."""
    max_bases: int = 6
    """The most bases to take by default."""
    benchmarks: tuple[str, ...] = ()
    """The columns of scores. By default the Open LLM Leaderboard's, or all that are not metadata."""
    factors: int = 3
    """The number of factors."""
    resamples: int = 200
    """Bootstrap resamples, and draws of each kind of data without a hierarchy."""


def analyse(table: str | Path | pd.DataFrame | None = None, **options: Any) -> plots.Report:
    """Look for a hierarchy of capabilities behind benchmark scores, and test whether it holds up.

    Args:
        table: A CSV, TSV or Parquet file, or a DataFrame, with one row for each model. Without one,
            synthetic data with a known graph is used.
        **options: Any field of `Options`, such as `group` or `factors`.

    Returns:
        The report, with the tables `edges`, `orders`, `sensitivity`, `unmixing`, `interventions`,
        `factor_scores` and `subspaces`, and `scaling` if the table gives each model's compute.
    """
    if isinstance(table, pd.DataFrame):
        return run_study(Options, partial(study, frame=table), **options)
    return run_study(Options, study, table=table, **options)


def study(options: Options, frame: pd.DataFrame | None = None) -> plots.Report:
    """Run the study, on `frame` if there is one."""
    report, given = plots.Report("Hierarchical capabilities"), options.table or frame
    others: dict[str, pd.DataFrame] = {}
    with warnings.catch_warnings(action="ignore"):  # the report says the same
        if given is None:
            require(
                not (options.group or options.bases or options.benchmarks),
                "Give the table first: TABLE --group ...",
            )
            truth = capabilities.synthetic(2000, factors=options.factors, seed=options.seed)
            scores, table = truth.table, None
        else:
            table = capabilities.read_table(given, options.group, options.benchmarks)
            scores, others = _choose_bases(report, table, options)
        benchmarks = list(scores.columns.drop("base"))
        fitted = capabilities.fit(scores, options.factors, benchmarks=benchmarks, seed=options.seed)
    for caution in fitted.cautions:
        report.warn(caution)
    introduce(report)
    source = getattr(options.table, "name", "your table" if table else "synthetic data")
    report.subtitle = (
        f"{source}: {len(scores):,} models of {len(fitted.bases)} bases "
        f"on {len(benchmarks)} benchmarks"
    )
    report.results |= {
        "mic": fitted.mic,
        "factors": fitted.factors,
        "r2": fitted.r2,
        "method": fitted.method,
    }
    report.results |= {"inexactness": fitted.inexactness, "bases": fitted.bases}
    announce(f"Refitting on {options.resamples} resamples")
    stability = capabilities.stability(fitted, options.resamples, options.seed)
    draw_evidence(report, fitted, stability)
    draw_stability(report, fitted, stability, capabilities.sensitivity(fitted, others))

    if table is None:
        true = truth.true_weights(fitted)
        cosine, off = truth.cosines(fitted).min(), np.abs(true - fitted.weights).max()
        report.results["recovery"] = {"least_cosine": cosine, "largest_edge_error": off}
        report.findings.append(
            f"No table was given, so this is synthetic data with a known graph. The factors' directions have "
            f"cosine {cosine:.4f} or more with the true ones, and no edge is off by more than {off:.2f}."
        )
        stability.edges["true"] = true[:, *np.tril_indices(options.factors, -1)].ravel()
    draw_graphs(report, fitted, stability)
    draw_subspaces(report, fitted)
    draw_scaling(report, table)
    return report


def _choose_bases(
    report: plots.Report, table: capabilities.Table, options: Options
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """The rows to fit, and the three largest bases left out, to test the fit with."""
    require(options.max_bases >= 2, f"--max-bases must be at least 2, not {options.max_bases}.")
    sizes, usable = table.scores["base"].value_counts(), table.usable_bases(options.factors)
    ample = usable[usable >= AMPLE_ROWS]
    largest = (ample if len(ample) >= 2 else usable).index[: options.max_bases]
    bases = list(dict.fromkeys(map(table.base, options.bases))) or list(largest)
    require(
        options.bases or len(bases) >= 2,
        f"HCA needs two bases or more with 30 complete rows each, which vary in {options.factors} "
        f"directions. This table's largest are: {_listed(sizes.head(5)) or 'none'}. Check --group "
        "and --factors.",
    )
    left = sizes.drop(bases)
    report.results |= {
        "rows": table.rows,
        "dropped_incomplete": table.incomplete,
        "placed": len(table.scores),
        "left_out": left.to_dict(),
        "skipped_columns": table.skipped,
    }
    report.findings.append(
        f"Of {table.rows:,} rows, {table.incomplete:,} were dropped for a missing score, and "
        f"{len(table.scores):,} were placed in a base{' by name and lineage' if table.inferred else ''}. "
        f"Benchmarks: {', '.join(table.benchmarks)}. Bases used: {_listed(sizes[bases])}."
        + (f" Left out: {_listed(left.head(12))}" if len(left) else "")
        + (
            f" and {len(left) - 12} smaller ones, listed in results.json."
            if len(left) > 12
            else ("." if len(left) else "")
        )
    )
    if table.skipped:
        by_reason = pd.Series(table.skipped).groupby(table.skipped, sort=False).groups
        listed = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
        report.findings.append(
            f"Not taken for benchmarks, unless --benchmarks names them: {listed}."
        )
    by_base = dict(list(table.scores.groupby("base")))
    others = {base: by_base[base] for base in usable.index.difference(bases, sort=False)[:3]}
    return pd.concat([by_base[base] for base in bases]), others


def _listed(sizes: pd.Series) -> str:
    return ", ".join(f"{base} ({count:,})" for base, count in sizes.items())


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("capabilities", Options, study, arguments)


if __name__ == "__main__":
    main()
