"""How much of a fitted hierarchy survives resampling, shuffling, and a change of bases."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

from cfinterp.capabilities.groups import Groups, as_groups, spans
from cfinterp.capabilities.hca import Hierarchy, fit_groups, interpret
from cfinterp.capabilities.search import EXHAUSTIVE_LIMIT, shared_rows
from cfinterp.errors import require

RESAMPLING_LIMIT = 1296
"""Resamples are searched exhaustively up to four bases of three factors."""


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """What `stability` returns."""

    orders: pd.DataFrame
    """order, count, share: how often each sequence of factor names came out, commonest first."""
    places: pd.DataFrame
    """place, benchmark, share: how often each benchmark named the first factor, the second, ..."""
    survival: float
    """The share of resamples that gave the fitted order."""
    gap: float
    """The runner-up's MIC minus the fitted one."""
    shuffled: Float[ndarray, " resample"]
    """MIC with the base labels shuffled, when no base differs from another."""
    p_value: float
    """The chance of a MIC this low with shuffled labels."""
    edges: pd.DataFrame
    """base, source, target, weight, low, high. The intervals take the fitted order as given."""
    method: str
    """The search that resamples used."""


def stability(hierarchy: Hierarchy, resamples: int = 200, seed: int = 0) -> Stability:
    """Refit on bootstrap resamples of each base's rows, and with the base labels shuffled."""
    require(10 <= resamples <= 10_000, f"resamples must be from 10 to 10,000, not {resamples}.")
    groups, factors, random = hierarchy.groups, len(hierarchy.factors), np.random.default_rng(seed)
    pooled = np.concatenate(list(groups.scores.values()))
    cuts = np.cumsum([len(x) for x in groups.scores.values()])[:-1]
    limit = RESAMPLING_LIMIT if hierarchy.method == "exhaustive" else 0

    def refit(parts: list[ndarray]) -> Hierarchy:
        require(
            all(spans(x, factors) for x in parts),
            "A base has so few distinct rows that a resample of it cannot be fitted. Leave it out.",
        )
        scores = dict(zip(groups.scores, parts, strict=True))
        return fit_groups(replace(groups, scores=scores), factors, limit, hierarchy.seed)

    found, weights, shuffled = [], [], []
    with threadpool_limits(1):  # the matrices are tiny
        for _ in range(resamples):
            again = refit([random.choice(x, len(x)) for x in groups.scores.values()])
            found.append(again.factors)
            weights.append(_in_fitted_order(hierarchy, again))
            shuffled.append(refit(np.split(random.permutation(pooled), cuts)).mic)

    observed = refit(list(groups.scores.values())).mic  # by the same search as the shuffles
    low, high = np.quantile(weights, [0.025, 0.975], axis=0)[:, :, *np.tril_indices(factors, -1)]
    orders = [(" → ".join(order), n, n / resamples) for order, n in Counter(found).most_common()]
    places = Counter((place, name) for order in found for place, name in enumerate(order, start=1))
    return Stability(
        orders=pd.DataFrame(orders, columns=["order", "count", "share"]),
        places=pd.DataFrame(
            [(*key, n / resamples) for key, n in sorted(places.items())],
            columns=["place", "benchmark", "share"],
        ),
        survival=found.count(hierarchy.factors) / resamples,
        gap=hierarchy.runner_up - hierarchy.mic,
        shuffled=np.array(shuffled),
        p_value=(1 + sum(mic <= observed for mic in shuffled)) / (1 + resamples),
        edges=hierarchy.edges.assign(low=low.ravel(), high=high.ravel()),
        method=again.method,
    )


def _in_fitted_order(fitted: Hierarchy, again: Hierarchy) -> Float[ndarray, "base factor factor"]:
    """A resample's graphs once each of its sources takes the place of the one it most resembles."""
    matched = []
    for x, old, new in zip(
        fitted.groups.scores.values(), fitted.sources, again.sources, strict=True
    ):
        likeness = np.abs(np.corrcoef(old @ x.T, new @ x.T)[: len(old), len(old) :])
        matched.append(new[linear_sum_assignment(likeness, maximize=True)[1]])
    sources = np.stack(matched)
    names = [fitted.groups.benchmarks.index(name) for name in fitted.factors]
    return interpret(again.groups, sources, shared_rows(sources[None])[0], names)[3]


def sensitivity(hierarchy: Hierarchy, others: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """change, base, mic, order, same_order: refits without each base, and with each of `others`."""
    own, factors = hierarchy.groups, len(hierarchy.factors)
    trials: list[tuple[str, str, Groups]] = [
        ("drop", base, replace(own, scores={k: x for k, x in own.scores.items() if k != base}))
        for base in own.scores
        if len(own.scores) > 2
    ]
    tables = {base: pd.DataFrame(x, columns=own.benchmarks) for base, x in own.scores.items()}
    for base, rows in (others or {}).items():
        extra = pd.DataFrame(rows, columns=own.benchmarks)
        trials.append(("add", base, as_groups(tables | {base: extra}, factors)))
    results = []
    for change, base, groups in trials:
        again = fit_groups(groups, factors, EXHAUSTIVE_LIMIT, hierarchy.seed)
        results.append(
            (change, base, again.mic, " → ".join(again.factors), again.factors == hierarchy.factors)
        )
    return pd.DataFrame(results, columns=["change", "base", "mic", "order", "same_order"])
