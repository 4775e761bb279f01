"""Percentile bootstrap intervals over sequences or groups.

Every figure in cfinterp is a function of sums over independent units, so one product with a
matrix of resampling counts gives all resamples of all figures. Memory: 32 MB of counts at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp.devices import seeded

RESAMPLES = 1000


class Estimate(NamedTuple):
    """A figure and its 95% interval. Whatever is undefined is NaN."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        if math.isnan(self.value):
            return "undefined"
        value, low, high = (format(part, spec or ".3g") for part in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


UNDEFINED = Estimate(math.nan, math.nan, math.nan)


def bootstrap(
    statistic: Callable[..., Tensor],
    *terms: Shaped[Tensor, "units ..."],
    seed: int = 0,
    resamples: int = RESAMPLES,
) -> Float[Tensor, "3 ..."]:
    """Value, low and high of `statistic(*sums of the terms)`, stacked on the first axis.

    `statistic` gets each sum with a leading axis of resamples. All terms share the resamples, so
    differences are paired. A single unit gives no interval.
    """
    units = len(terms[0])
    flat = [term.detach().cpu().double().reshape(units, -1) for term in terms]
    joined, widths = torch.cat(flat, 1), [part.shape[1] for part in flat]

    def evaluate(counts: Float[Tensor, "draws units"]) -> Float[Tensor, "draws ..."]:
        parts = zip((counts @ joined).split(widths, 1), terms, strict=True)
        sums = [part.reshape(-1, *term.shape[1:]) for part, term in parts]
        result = statistic(*sums)
        return result.where(result.isfinite(), math.nan)

    value = evaluate(torch.ones(1, units, dtype=torch.float64))
    if units < 2:
        return torch.cat([value, value * math.nan, value * math.nan])
    step = max(1, 4_000_000 // units)
    draws = [
        evaluate(_counts(units, min(step, resamples - start), seed, start))
        for start in range(0, resamples, step)
    ]
    levels = torch.tensor([0.025, 0.975], dtype=torch.float64)
    return torch.cat([value, torch.cat(draws).nanquantile(levels, dim=0)])


@functools.lru_cache(maxsize=2)
def _counts(units: int, draws: int, seed: int, start: int) -> Float[Tensor, "draws units"]:
    """How often each resample takes each unit. A table's figures mostly share one matrix."""
    picks = torch.randint(units, (draws, units), generator=seeded("bootstrap", seed, start))
    return torch.zeros(picks.shape, dtype=torch.float64).scatter_(1, picks, 1, reduce="add")


def ratio_interval(
    top: Shaped[Tensor, "units ..."], bottom: Shaped[Tensor, "units ..."], seed: int = 0
) -> Float[Tensor, "3 ..."]:
    """Value, low and high of Σ top / Σ bottom. Missing trailing axes of `bottom` broadcast."""
    bottom = bottom.reshape(*bottom.shape, *[1] * (top.ndim - bottom.ndim))
    return bootstrap(torch.div, top, bottom, seed=seed)


def mean_interval(values: Shaped[Tensor, "units ..."], seed: int = 0) -> Float[Tensor, "3 ..."]:
    """Value, low and high of the mean over the first axis."""
    return ratio_interval(values, torch.ones(len(values)), seed)


def estimate(interval: Float[Tensor, "3"]) -> Estimate:
    """One interval as plain numbers."""
    return Estimate(*interval.tolist())
