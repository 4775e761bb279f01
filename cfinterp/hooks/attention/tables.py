"""Turning arrays of intervals into tidy tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor


def interval_table(
    intervals: Float[Tensor, "3 ..."], name: str, **axes: Sequence[Any]
) -> pd.DataFrame:
    """A row a cell: a column for each of `axes`, then `name`, low and high."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    values = intervals.flatten(1).T.double().cpu().numpy()
    return pd.DataFrame(values, index, [name, "low", "high"]).reset_index()


def head_table(intervals: Float[Tensor, "3 layer head"], name: str) -> pd.DataFrame:
    """A row a head."""
    _, layers, heads = intervals.shape
    return interval_table(intervals, name, layer=range(layers), head=range(heads))
