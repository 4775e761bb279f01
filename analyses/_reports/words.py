"""Phrases that reports compute from their numbers."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from cfinterp import plots
from cfinterp.stats import Estimate


def counted(number: int, thing: str) -> str:
    """A number of things: 1 layer, 2 layers."""
    return f"{number:,} {thing}{'s' if number != 1 else ''}"


def listed(words: Iterable[str], joiner: str = "and") -> str:
    """Words as a list in a sentence: a, b and c."""
    *others, last = words
    return f"{', '.join(others)} {joiner} {last}" if others else last


def head_name(row: Any) -> str:
    """The head of a table row, as 1.3 for layer 1, head 3."""
    return f"{int(row['layer'])}.{int(row['head'])}"


def head_names(heads: Iterable[tuple[int, int]]) -> str:
    """Heads as a list to read: 0.2, 1.3."""
    return ", ".join(f"{layer}.{head}" for layer, head in heads) or "none"


def named_heads(table: pd.DataFrame) -> pd.DataFrame:
    """The table with one column `head`, such as 1.3, in place of layer and head."""
    names = [f"{layer}.{head}" for layer, head in heads_of(table)]
    return table.assign(head=names).drop(columns="layer")


def heads_of(table: pd.DataFrame) -> list[tuple[int, int]]:
    """The (layer, head) of each row."""
    return list(zip(table["layer"].tolist(), table["head"].tolist(), strict=True))


def figure_of(row: Any, column: str) -> Estimate:
    """A table row's figure with its interval."""
    return Estimate(row[column], row["low"], row["high"])


def leader_without_luck(
    by_cost: pd.DataFrame, again: Callable[[pd.Series], pd.Series]
) -> tuple[pd.Series, str]:
    """The first head's row, measured `again` if it may lead by luck, and words that say so."""
    leader = by_cost.iloc[0]
    if leader["low"] <= by_cost["high"].iloc[1:].max():
        return again(leader), " on fresh prompts, though another head may cost as much"
    return leader, ""


def predictor_name(name: str) -> str:
    """A reference predictor as the glossary spells it."""
    return {"bayes": "Bayes"}.get(name, name.replace("_blind", "-blind").replace("_", " "))


def report_behaviour(report: plots.Report, figures: dict[str, Estimate], n: int) -> None:
    """Make a task's headline figures a finding, and warn if a few prompts dominate the error."""
    report.findings.append(behaviour(figures, n))
    if caveat := getattr(figures["error"], "caveat", ""):
        report.warn(f"The model's mean error is fragile. {caveat}")


def warn_if_fragile(report: plots.Report, what: str, row: pd.Series) -> None:
    """Repeat a table row's caveat, which holds the median, as a warning about `what`."""
    if caveat := row.get("caveat"):
        report.warn(f"{what} is fragile. {caveat}")


def behaviour(figures: dict[str, Estimate], n: int) -> str:
    """What a task's headline figures say of a model."""
    references = [
        f"{figure.value:.3g} for the {predictor_name(name.removesuffix('_error'))} predictor"
        for name, figure in figures.items()
        if name.endswith("_error")
    ]
    text = f"At n = {n} the model's error is {figures['error']}"
    text += f", against {listed(references)}." if references else "; no reference is known."
    if "correct" in figures:
        text += (
            f" Of the programs it writes, {figures['correct']:.1%} are correct, against "
            f"{figures['random_correct'].value:.1%} of random ones."
        )
    elif "accuracy" in figures:
        text += f" Its accuracy is {figures['accuracy']:.3f}."
    known = {name for name, figure in figures.items() if not math.isnan(figure.value)}
    if known & {"share", "slope"} == {"slope"}:
        return f"{text} Its index slope is {figures['slope']:.2f}; 0 would mean that it ignores z."
    if "share" not in known:
        return text
    share, slope = figures["share"], figures["slope"]
    if share.low > 0.5 and slope.low > 0.5:
        verdict = "The model abducts"
    elif share.low > 0 and slope.low > 0:
        verdict = "The model abducts in part"
    elif slope.low > 0.1:
        verdict = "The model responds to the index but does not beat a predictor that ignores it"
    else:
        verdict = "There is no evidence that the model abducts"
    best = f"{figures['bayes_slope'].value:.2f}" if "bayes_slope" in figures else "1"
    return f"{verdict}: abduction share {share:.2f}, index slope {slope:.2f} ({best} is optimal). {text}"
