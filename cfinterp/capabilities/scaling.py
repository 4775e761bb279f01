"""The sigmoid scaling law: L / (1 + exp(-k (x - x0))) + b + c T, with T = 1 if fine-tuned."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray
from scipy import optimize, special, stats

from cfinterp.capabilities.groups import as_names
from cfinterp.errors import require, require_choice

PARAMETERS = ("L", "k", "x0", "b", "c")
MIN_MODELS = 12


def law(x: Any, tuned: Any, parameters: Any) -> Float[ndarray, " rows"]:
    """The predicted score, for `PARAMETERS` in that order."""
    height, k, x0, b, c = parameters
    return height * special.expit(k * (np.asarray(x) - x0)) + b + c * np.asarray(tuned)


def scaling_laws(table: pd.DataFrame, benchmarks: Sequence[str]) -> pd.DataFrame:
    """Fit each benchmark as a sigmoid of pretraining compute, plus a constant for fine-tuning.

    Args:
        table: One row for each model, with its scores, `tuned`, and `compute`, which is
            log10(6 × billions of parameters × trillions of tokens).
        benchmarks: The columns of scores.

    Returns:
        One row for each benchmark, with `L`, `k`, `x0`, `b`, `c`, `c_low`, `c_high`, `r2`, `rows` and
        `identified`. A law is identified if its midpoint lies within the data and the standard
        errors of L and k are below their values. Without both kinds of model, c is empty.
    """
    benchmarks, numeric = (
        as_names(benchmarks),
        table.infer_objects().select_dtypes(["number", "bool"]),
    )
    for name in ("compute", "tuned", *benchmarks):
        require_choice("numeric column", name, numeric.columns)
    rows = []
    for name in benchmarks:
        values = table[["compute", "tuned", name]].to_numpy(float, na_value=np.nan)
        x, tuned, y = values[np.isfinite(values).all(1)].T
        require(
            len(y) >= MIN_MODELS and np.ptp(x) > 0,
            f"A scaling law needs {MIN_MODELS} models of differing compute; {name} has {len(y)}.",
        )
        require(x.max() < 100, f"compute reaches {x.max():.3g}. Give its base-10 logarithm.")
        rows.append({"benchmark": name, **_fit(x, tuned, y)})
    return pd.DataFrame(rows)


def scaling_curve(
    fitted: Mapping[Any, Any] | pd.Series, compute: Any, tuned: bool
) -> Float[ndarray, " rows"]:
    """Predict scores from a fitted scaling law.

    Args:
        fitted: One row of what `scaling_laws` returned.
        compute: An array of log10(6 × billions of parameters × trillions of tokens).
        tuned: Whether the models are fine-tuned.

    Returns:
        The score at each compute.
    """
    return law(compute, tuned, np.nan_to_num([fitted[name] for name in PARAMETERS]))


def _fit(
    x: Float[ndarray, " rows"], tuned: Float[ndarray, " rows"], y: Float[ndarray, " rows"]
) -> dict[str, Any]:
    free = 5 if np.ptp(tuned) else 4

    def residuals(values: Float[ndarray, " free"]) -> Float[ndarray, " rows"]:
        return law(x, tuned, [*values, 0][:5]) - y

    lower = [-np.inf, 0, -np.inf, -np.inf, -np.inf][
        :free
    ]  # -k is the same curve with other L and b
    fits = [
        optimize.least_squares(
            residuals, [np.ptp(y), k, x0, y.min(), 0][:free], bounds=(lower, np.inf), max_nfev=200
        )
        for k, x0 in itertools.product((1, 4), np.quantile(x, [0.25, 0.5, 0.75]))
    ]
    best = min(fits, key=lambda each: each.cost)
    _, sizes, directions = np.linalg.svd(best.jac, full_matrices=False)
    spread = np.linalg.norm(directions / sizes.clip(1e-12)[:, None], axis=0)
    values, errors = (
        np.append(part, np.nan)[:5]
        for part in (best.x, spread * np.sqrt(2 * best.cost / (len(y) - free)))
    )
    reach = stats.t.ppf(0.975, len(y) - free) * errors[4]
    return dict(zip(PARAMETERS, values, strict=True)) | {
        "c_low": values[4] - reach,
        "c_high": values[4] + reach,
        "r2": 1 - 2 * best.cost / (len(y) * y.var()) if np.ptp(y) else np.nan,
        "rows": len(y),
        "identified": bool(
            np.ptp(y) and x.min() < values[2] < x.max() and (errors[:2] < np.abs(values[:2])).all()
        ),
    }
