"""Whether one variant's error is below another's, over training seeds."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy import stats


@dataclass(frozen=True)
class ErrorRatio:
    """Whether the error of `first` is below `factor` times that of `second`, seed by seed."""

    first: str
    second: str
    factor: float
    ratios: list[float]
    p: float
    verdict: str

    enough_seeds: ClassVar[int] = 6
    """With fewer seeds, a two-sided sign-flip test cannot reach the `level`."""
    level: ClassVar[float] = 0.05


def lower(first: pd.DataFrame, second: pd.DataFrame, factor: float = 1.0) -> str:
    """Whether `first`'s error is below `factor` times `second`'s, by every seed's interval."""
    if first.empty or second.empty:
        return "inconclusive"
    if first["high"].max() < factor * second["low"].min():
        return "held"
    return "failed" if first["low"].min() > factor * second["high"].max() else "inconclusive"


def compare_errors(first: pd.DataFrame, second: pd.DataFrame, factor: float = 1.0) -> ErrorRatio:
    """Pair two variants by seed, and test the ratio of their errors.

    Six seeds or more get a sign-flip test. With fewer, every seed's intervals must lie apart.

    Args:
        first: One variant's rows of a study's `errors` table, at one n.
        second: The other's.
        factor: The ratio that the first's error is claimed to stay below.

    Returns:
        The ratios, the p-value and the verdict: `held`, `failed` or `inconclusive`.
    """
    names = [rows["variant"].iloc[0] if len(rows) else "(failed)" for rows in (first, second)]
    if len({*first["task"], *second["task"]}) > 1 or names[0] == names[1] != "(failed)":
        names = [f"{rows['task'].iloc[0]} {rows['variant'].iloc[0]}" for rows in (first, second)]
    ratios = (first.set_index("seed")["mse"] / second.set_index("seed")["mse"]).dropna()
    if len(ratios) < ErrorRatio.enough_seeds:
        paired = (rows[rows["seed"].isin(ratios.index)] for rows in (first, second))
        p, verdict = math.nan, lower(next(paired), next(paired), factor)
    else:
        logs = np.log(ratios.to_numpy(float) / factor)
        p = stats.permutation_test(
            (logs,), np.mean, permutation_type="samples", random_state=0
        ).pvalue
        verdict = (
            "inconclusive" if p > ErrorRatio.level else "held" if logs.mean() < 0 else "failed"
        )
    return ErrorRatio(names[0], names[1], factor, ratios.tolist(), float(p), verdict)
