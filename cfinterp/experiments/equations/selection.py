"""Choosing a few columns that predict a target, and scoring them on other pairs.

Columns are [pair, channel, term] and targets [pair, channel]. The channels of one pair are not
independent, so every test and interval treats a pair as one observation.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import seeded

GAIN, KEEP = 0.01, 0.005
"""The share of the target's sum of squares that a term must add to enter, and to stay."""
FALSE_ALARMS = 0.01
"""The chance that any term enters when none is related to the target."""
MOST_TERMS, NEIGHBOURS, RESAMPLES, SHORTLIST = 10, 48, 20, 16
TIE = 1e-4
"""What each factor costs, so that the shorter of two equal terms is chosen."""

Array = np.ndarray


class Candidates:
    """The terms on the pairs that choose, with the products that every site's search shares."""

    def __init__(self, columns: Float[Tensor, "pair channel term"], factors: Sequence[int]) -> None:
        self.columns = columns / columns.square().sum((0, 1)).sqrt().clamp_min(1e-300)
        self.factors = list(factors)
        flat = self.columns.flatten(0, 1)
        gram = flat.T @ flat
        self._near = gram.abs().topk(min(NEIGHBOURS, len(gram))).indices.numpy()
        self._gram, self._cost = gram.numpy(), TIE * np.array(factors)

    def select(self, target: Float[Tensor, "pair channel"], tested: bool = True) -> list[int]:
        """Add, exchange and drop terms until none of these helps.

        Two terms may enter together, since neither y nor b·x alone predicts y - b·x.
        """
        moments, chosen = self._moments(target), list[int]()
        for _ in range(6 * MOST_TERMS * bool(len(moments))):
            state = self._given(chosen, moments)
            if chosen:
                better = state.exchanges() - self._cost + self._cost[chosen, None]
                place, term = np.unravel_index(better.argmax(), better.shape)
                if state.losses.min() < KEEP:
                    del chosen[state.losses.argmin()]
                    continue
                if better[place, term] > TIE / 2:
                    chosen[place] = int(term)
                    continue
            steps = (s for s in self._steps(chosen, state) if len(chosen) + len(s) <= MOST_TERMS)
            new = next((s for s in steps if not tested or self._is_real(target, chosen, s)), None)
            if new is None:
                break
            chosen += new
        return chosen

    def substitutes(self, target: Tensor, chosen: list[int], most: int) -> list[list[int]]:
        """For each chosen term, the others that do best in its place."""
        gains = self._given(chosen, self._moments(target)).exchanges() - self._cost
        order = np.argsort(-gains, 1, kind="stable")[:, : most + len(chosen)].tolist()
        return [[term for term in row if term not in chosen][:most] for row in order]

    def stability(self, target: Tensor, chosen: list[int], seed: int) -> list[float]:
        """The share of resamples in which each term is chosen again over its closest substitutes."""
        near = {term for row in self.substitutes(target, chosen, SHORTLIST) for term in row}
        short = chosen + sorted(near)
        columns, factors = self.columns[..., short], [self.factors[term] for term in short]
        size = len(target)
        draws = torch.randint(size, (RESAMPLES, size), generator=seeded("stability", seed))
        again = [Candidates(columns[rows], factors).select(target[rows], False) for rows in draws]
        return [sum(place in each for each in again) / RESAMPLES for place in range(len(chosen))]

    def _moments(self, target: Tensor) -> Array:
        unit = target.flatten() / target.norm().clamp_min(1e-300)
        return (unit @ self.columns.flatten(0, 1)).numpy()

    def _given(self, chosen: list[int], moments: Array) -> "_State":
        cross = self._gram[chosen]
        inverse = np.linalg.pinv(cross[:, chosen], hermitian=True) if chosen else np.zeros((0, 0))
        weights = inverse @ cross
        return _State(
            weights,
            self._gram.diagonal() - (cross * weights).sum(0),
            moments - moments[chosen] @ weights,
            inverse @ moments[chosen],
            inverse.diagonal(),
        )

    def _steps(self, chosen: list[int], state: "_State") -> list[list[int]]:
        """The best single term and the best two, where they gain enough, the better step first."""
        norm, moment, near = state.norms, state.moments, self._near
        single = _share(moment**2, norm) - self._cost
        cross = np.take_along_axis(self._gram, near, 1)
        cross = cross - np.einsum("kt,ktn->tn", self._gram[chosen], state.weights[:, near])
        along = _share(cross, norm[:, None])
        second = _share((moment[near] - along * moment[:, None]) ** 2, norm[near] - along * cross)
        double = single[:, None] + second - self._cost[near]
        first, place = np.unravel_index(double.argmax(), double.shape)
        steps = [
            (single.max(), [int(single.argmax())]),
            (double.max() / 2, [int(first), int(near[first, place])]),
        ]
        return [step for gain, step in sorted(steps, reverse=True) if gain >= GAIN]

    def _is_real(self, target: Tensor, chosen: list[int], new: list[int]) -> bool:
        """A score test that allows for heavy tails, and for the number of terms that were tried."""
        old = self.columns[..., chosen]
        before = _residuals(old, target)
        step = before - _residuals(self.columns[..., chosen + new], target)
        tried = len(self.factors) * NEIGHBOURS ** (len(new) - 1)
        limit = -NormalDist().inv_cdf(FALSE_ALARMS / 8 / tried)
        # A few huge pairs can hide a fit from the values, and not from their signs.
        views = (step, before), (step.sign(), before.sign())
        products = (((a - a.mean()) * (b - b.mean())).sum(1) for a, b in views)
        return any(each.sum() > limit * each.norm() for each in products)


class _State(NamedTuple):
    """Every term and the target, less their projections on the chosen terms."""

    weights: Array
    norms: Array
    moments: Array
    coefficients: Array
    precisions: Array

    @property
    def losses(self) -> Array:
        """What dropping each chosen term would lose."""
        return _share(self.coefficients**2, self.precisions)

    def exchanges(self) -> Array:
        """[chosen, term]: the gain from putting a term in the place of a chosen one."""
        freed = _share(self.weights, self.precisions[:, None])
        moments = self.moments + freed * self.coefficients[:, None]
        return _share(moments**2, self.norms + freed * self.weights) - self.losses[:, None]


class Fit(NamedTuple):
    """Least squares on pairs that did not choose the terms."""

    coefficients: Float[Tensor, " term"]
    margins: Float[Tensor, " term"]
    """Half the width of each 95% interval."""
    errors: Float[Tensor, " pair"]
    """Each pair's squared error under the coefficients that the other pairs give."""

    def beats(self, other: "Fit") -> bool:
        """Whether the other's errors are larger, by more than chance and rounding allow."""
        worse = other.errors - self.errors
        return bool(worse.sum() > 2 * (worse - worse.mean()).norm() + 1e-3 * self.errors.sum())


def fit(columns: Float[Tensor, "pair channel term"], target: Float[Tensor, "pair channel"]) -> Fit:
    """Fit the coefficients. Their intervals are the jackknife's, which allows unequal variances."""
    scales = columns.square().sum((0, 1)).sqrt().clamp_min(1e-300)
    unit = columns / scales
    inverse = torch.linalg.pinv(torch.einsum("pct,pcu->tu", unit, unit), hermitian=True)
    influence = unit @ inverse
    coefficients = torch.einsum("pct,pc->t", influence, target)
    leverage = (influence * unit).sum(2).clamp_max(1 - 1e-6)
    left_out = (target - unit @ coefficients) / (1 - leverage)
    spread = torch.einsum("pct,pc->pt", influence, left_out).square().sum(0).sqrt()
    return Fit(coefficients / scales, 1.96 * spread / scales, left_out.square().sum(1))


def _residuals(columns: Tensor, target: Tensor) -> Float[Tensor, "pair channel"]:
    return target - columns @ fit(columns, target).coefficients


def _share(top: Array, bottom: Array) -> Array:
    """top / bottom, and 0 for a term that the chosen ones already contain."""
    return top / np.where(bottom > 1e-9, bottom, np.inf)
