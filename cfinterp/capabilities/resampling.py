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

from cfinterp.capabilities.evidence import FEWEST_DRAWS, LEVEL, Evidence, weigh
from cfinterp.capabilities.groups import Groups, as_groups, spans
from cfinterp.capabilities.hca import Hierarchy, fit_groups, interpret
from cfinterp.capabilities.search import EXHAUSTIVE_LIMIT, shared_rows
from cfinterp.errors import require

RESAMPLING_LIMIT = 1296
"""Resamples are searched exhaustively up to four bases of three factors."""


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
    """How far a hierarchy can be trusted, as `stability` returns it."""

    orders: pd.DataFrame
    """order, count, share: how often each sequence of factor names came out, commonest first."""
    places: pd.DataFrame
    """place, benchmark, share: how often each benchmark named the first factor, the second, ..."""
    survival: float
    """The share of resamples that gave the fitted order."""
    gap: float
    """The runner-up's MIC minus the fitted one."""
    shuffled: Float[ndarray, " resample"]
    """MIC with the base labels shuffled. Such bases fit any order, so this is no test by itself."""
    p_value: float
    """For the claim that the bases share a hierarchy: the largest p in `evidence`."""
    edges: pd.DataFrame
    """base, source, target, weight, low, high. The intervals take the fitted order as given."""
    method: str
    """The search that resamples used."""
    evidence: Evidence | None = None
    """The tests behind `p_value`."""

    @property
    def supported(self) -> bool:
        """Whether the bases share a hierarchy better than alike or unrelated ones do, at 5%."""
        return self.p_value <= LEVEL


def stability(hierarchy: Hierarchy, resamples: int = 200, seed: int = 0) -> Stability:
    """Test whether the bases share a hierarchy at all, and whether its order survives resampling.

    Args:
        hierarchy: What `fit` returned.
        resamples: Bootstrap resamples of each base's rows. The test takes as many draws of each
            kind of data without a hierarchy, and at least 39.
        seed: Seeds them all.

    Returns:
        The verdict in `supported`, the order's `survival`, and intervals for the `edges`.

    Example:
        >>> from cfinterp import capabilities
        >>> fitted = capabilities.fit(capabilities.synthetic(500).table)
        >>> capabilities.stability(fitted, resamples=10).supported
        True
    """
    require(seed >= 0, f"seed must be 0 or more, not {seed}.")
    require(10 <= resamples <= 10_000, f"resamples must be from 10 to 10,000, not {resamples}.")
    groups, factors, random = hierarchy.groups, len(hierarchy.factors), np.random.default_rng(seed)
    pooled = np.concatenate(list(groups.scores.values()))
    cuts = np.cumsum([len(x) for x in groups.scores.values()])[:-1]
    limit = RESAMPLING_LIMIT if hierarchy.method == "exhaustive" else 0

    def refit(parts: list[ndarray], limit: int) -> Hierarchy:
        require(
            all(spans(x, factors) for x in parts),
            "A base has so few distinct rows that a resample of it cannot be fitted. Leave it out.",
        )
        scores = dict(zip(groups.scores, parts, strict=True))
        return fit_groups(replace(groups, scores=scores), factors, limit, hierarchy.seed)

    def resample(generator: np.random.Generator, limit: int) -> Hierarchy:
        return refit([generator.choice(x, len(x)) for x in groups.scores.values()], limit)

    found, weights, shuffled, resampled = [], [], [], []
    further = np.random.default_rng([seed, 1])
    with threadpool_limits(1):  # the matrices are tiny
        for draw in range(max(resamples, FEWEST_DRAWS)):
            if draw < resamples:
                again = resample(random, limit)
                found.append(again.factors)
                weights.append(_in_fitted_order(hierarchy, again))
            resampled.append((again if draw < resamples else resample(further, 0)).sources)
            shuffled.append(refit(np.split(random.permutation(pooled), cuts), 0))
        alike = np.stack([each.sources for each in shuffled])
        evidence = weigh(
            hierarchy.sources, alike, _rescaled(hierarchy, np.stack(resampled)), random
        )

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
        shuffled=np.array([each.mic for each in shuffled[:resamples]]),
        p_value=max(evidence[1:]),
        evidence=evidence,
        edges=hierarchy.edges.assign(low=low.ravel(), high=high.ravel()),
        method=again.method,
    )


def _rescaled(
    fitted: Hierarchy, resampled: Float[ndarray, "draw base factor benchmark"]
) -> Float[ndarray, "draw base factor benchmark"]:
    """What ICA would give if all bases had the largest one's sources, each at its own size.

    Shuffling such bases makes the tails heavier and ICA more exact, so it understates their
    sampling noise. Here each base keeps the error of its own resample.
    """
    scores = list(fitted.groups.scores.values())
    common = fitted.sources[np.argmax([len(x) for x in scores])]
    sizes = np.stack([(x @ common.T).std(0) for x in scores]).clip(1e-12)
    return resampled @ np.linalg.pinv(fitted.sources) @ (common / sizes[..., None])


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
    """Refit without each base in turn, and with each of some others added.

    Args:
        hierarchy: What `fit` returned.
        others: The scores of further bases, by name.

    Returns:
        One row for each refit: `change` (drop or add), `base`, `mic`, `order` and `same_order`.
    """
    own, factors = hierarchy.groups, len(hierarchy.factors)
    trials: list[tuple[str, str, Groups]] = [
        ("drop", base, replace(own, scores={k: x for k, x in own.scores.items() if k != base}))
        for base in own.scores
        if len(own.scores) > 2
    ]
    tables = {base: pd.DataFrame(x, columns=own.benchmarks) for base, x in own.scores.items()}
    for base, rows in (others or {}).items():
        require(base not in tables, f"The base {base} is already in the fit.")
        require(
            isinstance(rows, pd.DataFrame) or np.shape(rows)[1:] == (len(own.benchmarks),),
            f"{base} needs one column for each of the {len(own.benchmarks)} benchmarks.",
        )
        extra = pd.DataFrame(rows, columns=own.benchmarks)
        trials.append(("add", base, as_groups(tables | {base: extra}, factors)))
    results = []
    for change, base, groups in trials:
        again = fit_groups(groups, factors, EXHAUSTIVE_LIMIT, hierarchy.seed)
        results.append(
            (change, base, again.mic, " → ".join(again.factors), again.factors == hierarchy.factors)
        )
    return pd.DataFrame(results, columns=["change", "base", "mic", "order", "same_order"])
