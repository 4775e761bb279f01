"""When each measure of a run appears in training, from the table of `emergence_curves`."""

from typing import Any

import pandas as pd

from cfinterp.errors import require
from cfinterp.experiments.emergence import COLUMNS

STEPS = ["halfway_by_step", "below_until", "past_from"]


def emergence_onsets(curves: pd.DataFrame, rise: float = 0.1) -> pd.DataFrame:
    """Find the checkpoints between which each measure passes half of its rise.

    One measure comes before another if its `past_from` is no later than the other's `below_until`.
    If neither does, the checkpoints and the intervals cannot tell the two apart.

    A measure is followed along its line that ends highest. The error is followed only where the
    task has no other measure of behaviour. It then counts its fall from the worst reference
    predictor's error, since an untrained model is far worse than any of them.

    Args:
        curves: From `emergence_curves`, or `run.curves("emergence")`.
        rise: How far the last interval must lie above the first for the measure to have risen. For
            the error, it is a share of the starting value.

    Returns:
        One row for each measure: measure, line, untrained, final, and three steps, which are empty
        if it did not rise. From `halfway_by_step` on, its value stays past halfway. `below_until`
        is the last checkpoint whose whole interval is short of halfway, before any is wholly beyond
        it. From `past_from` on, all are beyond it. So a measure that falls back gets a wide range.

    Example:
        >>> import cfinterp
        >>> onsets = emergence_onsets(cfinterp.load("regression").curves("emergence"))
        >>> slope = onsets.set_index("measure").loc["index slope"]
        >>> bool(0 < slope["below_until"] < slope["halfway_by_step"] <= slope["past_from"])
        True
    """
    require(
        len(curves) and set(COLUMNS) <= set(curves),
        f"Give the table of `emergence_curves`, with the columns {', '.join(COLUMNS)}.",
    )
    is_error, is_model = curves["measure"] == "error", curves["line"] == "model"
    rows = []
    if (is_error & is_model).any() and not (is_model & ~is_error).any():
        own = curves[is_error & is_model].sort_values("step")
        start = pd.Series([own["value"].iloc[0], curves["value"][is_error & ~is_model].max()]).min()
        fall = 1 - own[["value", "high", "low"]].set_axis(["value", "low", "high"], axis=1) / start
        rows.append(_ends(own) | _steps(own.assign(**fall.clip(lower=0)), rise))
    followed = ~is_error & (curves["line"] != "control") & curves["value"].notna()
    for _, lines in curves[followed].groupby("measure", sort=False):
        last = lines[lines["step"] == lines["step"].max()]
        best = last.sort_values("value", ascending=False, kind="stable")["line"].iloc[0]
        own = lines[lines["line"] == best].sort_values("step")
        rows.append(_ends(own) | _steps(own, rise))
    table = pd.DataFrame(rows, columns=["measure", "line", "untrained", "final", *STEPS])
    return table.astype(dict.fromkeys(STEPS, "Int64"))


def _ends(own: pd.DataFrame) -> dict[str, Any]:
    first, last = own.iloc[0], own.iloc[-1]
    return {**first[["measure", "line"]], "untrained": first["value"], "final": last["value"]}


def _steps(own: pd.DataFrame, rise: float) -> dict[str, int]:
    steps, values, low, high = (own[name] for name in ("step", "value", "low", "high"))
    if not low.iloc[-1] > high.iloc[0] + rise:
        return {}
    half = (values.iloc[0] + values.iloc[-1]) / 2

    def after(behind: pd.Series) -> int:
        return min(steps[steps > steps[behind].max()], default=steps.max())

    below = max(steps[(high < half) & ~(low > half).cummax()], default=steps.min())
    return dict(zip(STEPS, (after(values < half), below, after(~(low >= half))), strict=True))
