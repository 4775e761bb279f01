"""Drawing a study's table of errors, and judging the paper's claims by it."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from cfinterp import plots

BANDS = (
    "A line is the mean over seeds, and its band spans every seed's 95% interval over prompts. "
    "Dashed lines are the reference predictors, on the same prompts."
)


def rows_of(errors: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """The rows that have these values."""
    return errors[(errors[list(values)] == pd.Series(values)).all(axis=1)]


def headline_n(errors: pd.DataFrame) -> int:
    """The paper's 35 examples, or the most that this scale has."""
    return int(min(35, errors["n"].max()))


def over_seeds(errors: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """A row for each value of `by`: the mean over seeds, and the span of their intervals."""
    how = {"mse": "mean", "low": "min", "high": "max", "share": "mean", "slope": "mean"}
    how |= {"share_low": "min", "slope_low": "min", "parameters": "first"}
    return errors.groupby(by, sort=False, dropna=False).agg(how).reset_index()


def error_curves(
    errors: pd.DataFrame, x: str = "n", panel: str | None = None, **look: Any
) -> go.Figure:
    """Error on a log axis, a line a variant. An exact predictor's zero error is not drawn."""
    references = set(errors.loc[errors["seed"].isna(), "variant"])
    table = over_seeds(errors[errors["mse"] > 1e-9], ["variant", x, *([panel] if panel else [])])
    return plots.curves(
        table, x, "mse", line="variant", panel=panel, references=references, log_y=True, **look
    )


def summarise(report: plots.Report, errors: pd.DataFrame, by: list[str]) -> None:
    """Show a row a variant, and say which variants abduct."""
    table = over_seeds(errors, by)
    if len(by) == 1:
        table = table.sort_values("parameters", key=pd.isna, kind="stable")  # references last
    shown = table[[*by, "parameters", "mse", "low", "high", "share", "slope"]]
    report.show(shown.dropna(axis=1, how="all"), printed=True)
    judged = table.dropna(subset="share")
    if len(judged):
        label = (
            judged[by]
            .map(lambda v: f"{v:.3g}" if isinstance(v, float) else str(v))
            .agg(" ".join, axis=1)
        )
        abducts = (judged["share_low"] > 0) & (judged["slope_low"] > 0)
        shares = label + judged["share"].map(" ({:z.2f})".format)
        report.findings.append(
            f"At n = {int(errors['n'].max())}, these beat the best predictor that ignores the index "
            f"in every seed, with this abduction share: {', '.join(shares[abducts]) or 'none'}."
        )
        if not abducts.all():
            report.findings.append(
                f"These fall short in one seed or more: {', '.join(label[~abducts])}."
            )


def lower(first: pd.DataFrame, second: pd.DataFrame, factor: float = 1.0) -> str:
    """Whether `first`'s error is below `factor` times `second`'s, by every seed's interval."""
    if first.empty or second.empty:
        return "inconclusive"
    if first["high"].max() < factor * second["low"].min():
        return "held"
    return "failed" if first["low"].min() > factor * second["high"].max() else "inconclusive"


def claim(report: plots.Report, text: str, *verdicts: str) -> None:
    """Record a claim, which holds if all its parts do and fails if any does."""
    verdict = (
        "held"
        if set(verdicts) == {"held"}
        else "failed"
        if "failed" in verdicts
        else "inconclusive"
    )
    if report.results["provenance"]["scale"] == "smoke":
        verdict = "inconclusive"
    report.results["claims"].append({"claim": text, "verdict": verdict})
    report.findings.append(f"{verdict.capitalize()}: {text}.")
