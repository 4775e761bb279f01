"""Scores grouped by base, and the checks that they can bear an analysis."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray

from cfinterp.capabilities.columns import not_benchmarks
from cfinterp.errors import InputError, require, require_choice

MIN_ROWS, MAX_FACTORS, MAX_BASES, MAX_COLUMNS = 30, 6, 64, 1024


@dataclass(frozen=True, eq=False, repr=False)
class Groups:
    """Complete rows of scores, by base."""

    scores: dict[str, Float[ndarray, "_ benchmark"]]
    benchmarks: list[str]
    rows: dict[str, pd.Index]
    """The label of each row."""


def as_groups(
    data: pd.DataFrame | Mapping[Any, Any],
    factors: int,
    group: str = "base",
    benchmarks: Sequence[str] | None = None,
    bases: Sequence[str] | None = None,
) -> Groups:
    """A table's numeric columns, or `benchmarks`, by `group`. Rows with a missing score are dropped."""
    benchmarks, bases = as_names(benchmarks), as_names(bases)
    if isinstance(data, pd.DataFrame):
        require_choice("group column", group, data.columns)
        numeric = data.drop(columns=group).select_dtypes("number")
        require(numeric.columns.is_unique, "Two columns have the same name. Rename one.")
        largest = {k: v for k, v in numeric.max().astype(float).items() if isinstance(k, str)}
        skipped = not_benchmarks(largest)
        for name, cells in data.drop(columns=[group, *numeric]).select_dtypes(exclude=bool).items():
            if pd.to_numeric(cells.astype(str), errors="coerce").notna().mean() > 0.5:
                skipped[str(name)] = "numbers stored as text, which must be converted first"
        if lacking := data[group].isna().sum():
            warnings.warn(f"{lacking} rows have no {group} and are dropped.", stacklevel=3)
        if skipped and not benchmarks:
            listed = ", ".join(f"{name} ({reason})" for name, reason in skipped.items())
            warnings.warn(f"Left out unless named in benchmarks=: {listed}.", stacklevel=3)
            numeric = numeric.drop(columns=list(skipped), errors="ignore")
        tables = {
            str(name): numeric.iloc[rows]
            for name, rows in data.groupby(group, sort=False).indices.items()
        }
    else:
        require(
            isinstance(data, Mapping), "Give a DataFrame, or a dict of [rows, dim] arrays by base."
        )
        tables = {str(name): _table(name, value) for name, value in data.items()}
    for base in bases:
        require_choice("base", base, tables)
    tables = {base: tables[base].rename(columns=str) for base in bases or tables}
    require(len(tables) >= 2, f"HCA compares bases, so it needs two or more, not {len(tables)}.")
    require(
        len(tables) <= MAX_BASES,
        f"The limit is {MAX_BASES} bases, not {len(tables)}. Name some as bases.",
    )
    first = next(iter(tables.values()))
    names = list(dict.fromkeys(benchmarks or first.columns))
    require(
        len(names) <= MAX_COLUMNS, f"The limit is {MAX_COLUMNS:,} columns. Project the rows first."
    )
    require(
        factors <= len(names),
        f"{factors} factors need at least as many benchmarks, and there are {len(names)}.",
    )
    require(
        isinstance(factors, int | np.integer) and 1 <= factors <= MAX_FACTORS,
        f"factors must be from 1 to {MAX_FACTORS}, not {factors}.",
    )
    scores, rows = {}, {}
    for base, table in tables.items():
        require(
            benchmarks or set(table) == set(names), f"{base} has other columns than the first base."
        )
        for name in names:
            require_choice("numeric column", name, table.columns)
        x = table[names].to_numpy(float, na_value=np.nan)
        whole = np.isfinite(x).all(1)
        if not whole.all():
            warnings.warn(
                f"{(~whole).sum()} rows of {base} lack a score and are dropped.", stacklevel=3
            )
        scores[base], rows[base] = x[whole], table.index[whole]
        require(
            whole.sum() >= MIN_ROWS,
            f"The base {base} has {whole.sum()} complete rows, and ICA needs at least {MIN_ROWS}. "
            "Leave it out.",
        )
        require(
            spans(scores[base], factors),
            f"The scores of {base} vary in fewer than {factors} directions. Lower factors, or leave it out.",
        )
    return Groups(scores, names, rows)


def as_names(names: Sequence[Any] | None) -> list[str]:
    """Names as a list of texts. A single text is one name."""
    return [] if names is None else [names] if isinstance(names, str) else [*map(str, names)]


def spans(x: Float[ndarray, "rows benchmark"], factors: int) -> bool:
    """Whether the rows vary in at least that many directions."""
    sizes = np.linalg.svd(x - x.mean(0), compute_uv=False)
    return bool(sizes[factors - 1] > 1e-7 * max(sizes[0], np.abs(x).max()))


def _table(name: Any, value: Any) -> pd.DataFrame:
    try:
        array = value.detach().cpu().double().numpy() if hasattr(value, "detach") else value
        require(np.ndim(array) == 2, "it has another shape")
        return pd.DataFrame(array).astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a [rows, dim] array of numbers: {error}") from None
