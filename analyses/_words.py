"""Phrases that reports compute from their numbers."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from cfinterp.stats import Estimate


def head_name(row: Any) -> str:
    """The head of a table row, as 1.3 for layer 1, head 3."""
    return f"{int(row['layer'])}.{int(row['head'])}"


def head_names(heads: Iterable[tuple[int, int]]) -> str:
    """Heads as a list to read: 0.2, 1.3."""
    return ", ".join(f"{layer}.{head}" for layer, head in heads) or "none"


def heads_of(table: pd.DataFrame) -> list[tuple[int, int]]:
    """The (layer, head) of each row."""
    return list(zip(table["layer"].tolist(), table["head"].tolist(), strict=True))


def figure_of(row: Any, column: str) -> Estimate:
    """A table row's figure with its interval."""
    return Estimate(row[column], row["low"], row["high"])


def behaviour(figures: dict[str, Estimate], n: int) -> str:
    """What a task's headline figures say of a model."""
    references = [
        f"{name.removesuffix('_error').replace('_', '-')} {figure.value:.3g}"
        for name, figure in figures.items()
        if name.endswith("_error")
    ]
    text = f"At n = {n} its error is {figures['error']}"
    text += f", against {' and '.join(references)}." if references else "; no reference is known."
    if "correct" in figures:
        text += (
            f" Of the programs it writes, {figures['correct']:.1%} are correct, against "
            f"{figures['random_correct'].value:.1%} of random ones."
        )
    elif "accuracy" in figures:
        text += f" Its accuracy is {figures['accuracy']:.3f}."
    if "share" not in figures or math.isnan(figures["share"].value):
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
    return f"{verdict}: abduction share {share:.2f}, index slope {slope:.2f} (1 is optimal). {text}"
