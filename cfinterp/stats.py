"""95% intervals over independent units, such as prompts or sentences.

Every figure in cfinterp is a function of sums over units, so one product with a matrix of
resampling counts gives all resamples of all figures. `python -m benchmarks.coverage` measures how
often each kind of interval holds the truth.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float, Shaped
from scipy import special
from torch import Tensor

from cfinterp.arguments import convert_arguments, count
from cfinterp.devices import seeded
from cfinterp.errors import require

__all__ = [
    "Estimate",
    "bootstrap",
    "caveat",
    "estimate",
    "mean_interval",
    "median_interval",
    "proportion_interval",
    "ratio_interval",
    "share_interval",
]

RESAMPLES, TAIL = 1000, 0.025
FEW_UNITS = 32
DOMINANCE = 0.25
"""A mean is dominated if its largest 1% of values, or its largest one, make up this share of it."""


class Estimate(NamedTuple):
    """A figure and its 95% interval. Whatever is undefined is NaN.

    Attributes:
        value: The figure on the sample.
        low: The interval's lower end.
        high: Its upper end.
    """

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        if math.isnan(self.value):
            return "undefined"
        value, low, high = (format(part, spec or ".3g") for part in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"

    @property
    def caveat(self) -> str:
        """Why the interval may not be trusted, or the empty string if no reason is known."""
        return ""


class _Doubtful(Estimate):
    """An estimate that shows its caveat when it is printed."""

    caveat = ""

    def __repr__(self) -> str:
        return f"{Estimate(*self)!r} ({self.caveat})"


UNDEFINED = Estimate(math.nan, math.nan, math.nan)


def estimate(interval: Float[Tensor, "3"], caveat: str = "") -> Estimate:
    """Turn one interval into plain numbers.

    Args:
        interval: Value, low and high, as the other functions here return them.
        caveat: A sentence to keep with the figure, as from `stats.caveat`.

    Returns:
        The estimate, which formats as "0.5 [0.4, 0.6]".
    """
    if not caveat:
        return Estimate(*interval.tolist())
    doubtful = _Doubtful(*interval.tolist())
    doubtful.caveat = caveat
    return doubtful


def mean_interval(values: Shaped[Tensor, "units ..."], seed: int = 0) -> Float[Tensor, "3 ..."]:
    """Estimate the mean over the first axis, with a 95% interval.

    Args:
        values: One entry for each unit. Booleans, or ones and zeros, count as a proportion.
        seed: Seeds the resamples.

    Returns:
        Value, low and high, stacked on the first axis.

    Example:
        >>> format(estimate(mean_interval(torch.ones(20, dtype=torch.bool))), ".2f")
        '1.00 [0.83, 1.00]'
    """
    values, ones = values.detach().cpu(), torch.ones(len(values))
    if values.dtype == torch.bool:
        return proportion_interval(values, ones)
    interval = ratio_interval(values, ones, seed)
    binary = ((values == 0) | (values == 1)).all(0)
    if values.is_floating_point():  # all zeros are then an effect that is exactly nil
        binary &= (values == 1).any(0)
    if not binary.any():
        return interval
    return proportion_interval(values == 1, ones).where(binary, interval)


def ratio_interval(
    top: Shaped[Tensor, "units ..."], bottom: Shaped[Tensor, "units ..."], seed: int = 0
) -> Float[Tensor, "3 ..."]:
    """Estimate Σ top / Σ bottom, with a 95% studentised bootstrap interval.

    Each resample's error is measured in its own standard error, by the delta method. That allows
    for skewed values, such as squared errors. Where the percentile interval reaches further, it
    sets that end. A ratio of terms that are never negative has no negative end.

    Args:
        top: Each unit's part of the numerator.
        bottom: Its part of the denominator. Missing trailing axes broadcast.
        seed: Seeds the resamples, which all figures share.

    Returns:
        Value, low and high, stacked on the first axis. A single unit gives no interval.

    Example:
        >>> errors, tokens = torch.tensor([1.0, 4, 2, 9] * 25), torch.tensor([5, 10, 5, 20] * 25)
        >>> format(estimate(ratio_interval(errors, tokens)), ".2f")
        '0.40 [0.38, 0.41]'
    """
    top, bottom = _paired(top, bottom)
    value = _finite(top.sum(0) / bottom.sum(0))
    if len(top) < 2 or not value.numel():
        return torch.stack([value, value * math.nan, value * math.nan])
    residuals = (top - value * bottom).reshape(len(top), -1)
    shares = bottom / bottom.sum(0)
    error = residuals.norm(dim=0).view(value.shape) / bottom.sum(0)
    residuals /= residuals.norm(dim=0).clamp_min(1e-300)
    shared = shares[0].numel() == 1
    shares = (shares if shared else shares.expand(len(top), *value.shape)).reshape(len(top), -1)
    parts = [
        _reach(part.float(), (shares if shared else shares[:, 512 * i :][:, :512]).float(), seed)
        for i, part in enumerate(residuals.split(512, 1))
    ]
    low, high = (value + error * torch.cat(parts, 1).double().view(2, *value.shape)).aminmax(dim=0)
    low = low.clamp_min(0).where(((top >= 0) & (bottom >= 0)).all(0), low)
    return torch.stack([value, low, high])


def _reach(
    e: Float[Tensor, "units figure"], b: Float[Tensor, "units #figure"], seed: int
) -> Float[Tensor, "2 figure"]:
    """The interval's ends in standard errors, for residuals of norm 1 and denominators of sum 1."""
    terms = e, e * e, e * b, b, b * b
    joined = torch.cat(terms, 1)
    sums = torch.cat([counts @ joined for counts in _resamples(len(e), seed)])
    total, ee, eb, size, bb = sums.T.contiguous().split([term.shape[1] for term in terms])
    shift = total / size
    variance = ee - 2 * shift * eb + shift**2 * bb
    # A resample of equal values has no error of its own. A third of the sample's gives about the
    # Poisson bound for values that are rarely other than 0.
    pivot = total * size.sign() / variance.where(variance > 1e-5 * ee, 1 / 9).sqrt()
    ends, rank = [], int(TAIL * (RESAMPLES + 1))
    for largest, outer in ((False, torch.minimum), (True, torch.maximum)):
        studentised, percentile = (
            draws.nan_to_num(0, 0, 0).topk(rank, largest=largest).values[:, -1]
            for draws in (-pivot, shift)
        )
        ends.append(outer(studentised, percentile))
    return torch.stack(ends)


def proportion_interval(
    hits: Shaped[Tensor, "units ..."], trials: Shaped[Tensor, "units ..."]
) -> Float[Tensor, "3 ..."]:
    """Estimate Σ hits / Σ trials, with a 95% interval that has a width even at 0 and 1.

    It is Clopper and Pearson's, for the number of independent trials that would give the observed
    variance. The trials of one unit may be correlated, so at 0 and 1 each unit counts as one trial.

    Args:
        hits: Each unit's successes.
        trials: Its attempts. Missing trailing axes broadcast.

    Returns:
        Value, low and high, stacked on the first axis.
    """
    hits, trials = _paired(hits, trials)
    require(not ((hits < 0) | (hits > trials * 1.001)).any(), "Each unit needs 0 ≤ hits ≤ trials.")
    hits = hits.minimum(trials)  # weights summed in another order can round above their total
    share, units = _finite(hits.sum(0) / trials.sum(0)), (trials > 0).sum(0)
    variance = (hits - share * trials).square().sum(0) / trials.sum(0) ** 2
    size = (share * (1 - share) / variance).minimum(trials.sum(0).maximum(units))
    # A variance that comes from few units is itself uncertain, as in Student's t.
    doubt = special.ndtri(TAIL) / torch.as_tensor(special.stdtrit(units.numpy() - 1, TAIL))
    size = (size * doubt**2).fmax(size.fmin(units))
    k, rest = (share * size).numpy(), ((1 - share) * size).numpy()
    low = torch.as_tensor(special.betaincinv(k, rest + 1, TAIL)).where(share != 0, 0)
    high = torch.as_tensor(special.betaincinv(k + 1, rest, 1 - TAIL)).where(share != 1, 1)
    return torch.stack([share, *(end.where(units > 1, math.nan) for end in (low, high))])


def share_interval(
    parts: Shaped[Tensor, "units ..."], wholes: Shaped[Tensor, "units ..."]
) -> Float[Tensor, "3 ..."]:
    """Estimate Σ parts / Σ wholes for amounts, such as attention, with a 95% interval inside [0, 1].

    A sample can lack the rare unit that lies at the other bound. So each end is that of the Bayesian
    bootstrap with one more unit at its own bound (Gaffke 2005), in a beta approximation. For ones
    and zeros that is Clopper and Pearson's interval.

    Args:
        parts: Each unit's part, from 0 to its whole.
        wholes: Its whole. Missing trailing axes broadcast.

    Returns:
        Value, low and high, stacked on the first axis. A single unit gives no interval.

    Example:
        >>> attention = torch.tensor([0.99] * 19 + [0.6])
        >>> format(estimate(share_interval(attention, torch.ones(20))), ".2f")
        '0.97 [0.81, 1.00]'
    """
    parts, wholes = _paired(parts, wholes)
    # Attention in half precision can add up to a little more than 1.
    require(not ((parts < 0) | (parts > wholes * 1.02)).any(), "Each unit needs 0 ≤ part ≤ whole.")
    parts, total, units = parts.minimum(wholes), wholes.sum(0), (wholes > 0).sum(0)
    share, extra = _finite(parts.sum(0) / total), wholes.square().sum(0) / total
    ends = []
    for bound, level, outer in ((0, TAIL, torch.minimum), (1, 1 - TAIL, torch.maximum)):
        mean = (share * total + bound * extra) / (total + extra)
        squares = (parts - mean * wholes).square().sum(0) + ((bound - mean) * extra) ** 2
        variance = squares / (total + extra) ** 2 * (units + 1) / (units + 2)
        size = mean * (1 - mean) / variance - 1
        shape = (mean * size).numpy(), ((1 - mean) * size).numpy()
        end = torch.as_tensor(special.betaincinv(*shape, level))
        ends.append(outer(end.where(variance > 1e-20, share), share).where(units > 1, math.nan))
    return torch.stack([share, *ends])


def median_interval(values: Shaped[Tensor, "units ..."]) -> Float[Tensor, "3 ..."]:
    """Estimate the median over the first axis, with an interval that covers for any distribution.

    Args:
        values: One entry for each unit.

    Returns:
        Value, low and high, stacked on the first axis. Fewer than six units give no interval.
    """
    require(len(values), "There are no values to take the median of.")
    ordered, units = values.detach().cpu().double().sort(0).values, len(values)
    ordered = ordered.where(~ordered.isnan().any(0), math.nan)
    middle = (ordered[(units - 1) // 2] + ordered[units // 2]) / 2
    outside = int((special.bdtr(range(units), units, 0.5) <= TAIL).sum())
    ends = ordered[[outside - 1, -outside]] if outside else [middle * math.nan] * 2
    return torch.stack([middle, *ends])


def caveat(values: Shaped[Tensor, " units"], units: str = "prompts") -> str:
    """Say whether the mean of these values is fragile, and give their median if it is.

    No interval covers a mean that a few units dominate, since a sample often lacks them.

    Args:
        values: One number for each unit, such as each prompt's error.
        units: What to call the units.

    Returns:
        A sentence, if there are fewer than 32 units or the largest 1% of the values make up a
        quarter of their total size. Otherwise the empty string.

    Example:
        >>> caveat(torch.tensor([1.0] * 99 + [901.0]))  # doctest: +NORMALIZE_WHITESPACE
        'The largest 1 of 100 prompts make up 90% of this mean, so its interval may be too narrow.
         The median is 1 [1, 1].'
    """
    require(values.ndim == 1, f"Give one number for each unit, not shape {list(values.shape)}.")
    sizes, few = values.detach().cpu().double().abs(), math.ceil(len(values) / 100)
    share = float(sizes.topk(few).values.sum() / sizes.sum())
    if 0 < len(values) < FEW_UNITS:
        reason = f"This mean rests on fewer than {FEW_UNITS} {units} ({len(values)})"
    elif share >= DOMINANCE:
        reason = f"The largest {few} of {len(values):,} {units} make up {share:.0%} of this mean"
    else:
        return ""
    median = estimate(median_interval(values))
    return f"{reason}, so its interval may be too narrow. The median is {median}."


def bootstrap(
    statistic: Callable[..., Tensor],
    *terms: Shaped[Tensor, "units ..."],
    seed: int = 0,
    resamples: int = RESAMPLES,
) -> Float[Tensor, "3 ..."]:
    """Estimate any function of sums, with a 95% percentile bootstrap interval.

    For a mean or a ratio, `ratio_interval` covers better.

    Args:
        statistic: Takes the sum of each term, with a leading axis of resamples.
        *terms: What to sum over units. All share the resamples, so differences are paired.
        seed: Seeds the resamples.
        resamples: How many to draw.

    Returns:
        Value, low and high, stacked on the first axis. A single unit gives no interval.
    """
    units = len(terms[0])
    require({*map(len, terms)} == {units}, "Every term needs one entry for each unit.")
    count("resamples", resamples, most=1_000_000)
    flat = [term.detach().cpu().double().reshape(units, -1) for term in terms]
    joined, widths = torch.cat(flat, 1), [part.shape[1] for part in flat]

    def evaluate(counts: Float[Tensor, "draws units"]) -> Float[Tensor, "draws ..."]:
        parts = zip((counts.double() @ joined).split(widths, 1), terms, strict=True)
        return _finite(statistic(*(part.reshape(-1, *term.shape[1:]) for part, term in parts)))

    value = evaluate(torch.ones(1, units))
    if units < 2:
        return torch.cat([value, value * math.nan, value * math.nan])
    draws = torch.cat([evaluate(counts) for counts in _resamples(units, seed, resamples)])
    return torch.cat([value, draws.nanquantile(draws.new_tensor([TAIL, 1 - TAIL]), dim=0)])


def _paired(top: Tensor, bottom: Tensor) -> tuple[Tensor, Tensor]:
    require(len(top) == len(bottom), f"There are {len(top)} values for {len(bottom)} units.")
    axes = max(top.ndim, bottom.ndim)
    top, bottom = (x.reshape(*x.shape, *[1] * (axes - x.ndim)) for x in (top, bottom))
    return top.detach().cpu().double(), bottom.detach().cpu().double()


def _finite(values: Tensor) -> Tensor:
    return values.where(values.isfinite(), math.nan)


def _resamples(units: int, seed: int, resamples: int = RESAMPLES) -> Iterator[Tensor]:
    """How often each resample takes each unit, 16 MB at a time."""
    step = max(1, 4_000_000 // units)
    for start in range(0, resamples, step):
        yield _counts(units, min(step, resamples - start), seed, start)


@functools.lru_cache(maxsize=2)  # a table's figures mostly share one matrix
def _counts(units: int, draws: int, seed: int, start: int) -> Float[Tensor, "draws units"]:
    picks = torch.randint(units, (draws, units), generator=seeded("bootstrap", seed, start))
    return torch.zeros(picks.shape, dtype=torch.float32).scatter_(1, picks, 1, reduce="add")


def rounded(coefficient: float) -> str:
    """A coefficient as equations give it."""
    return f"{coefficient:.2f}" if 0.1 <= abs(coefficient) < 1000 else f"{coefficient:.2g}"


convert_arguments(globals())
