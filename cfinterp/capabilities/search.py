"""Finding the order of each base's sources under which all bases share one hierarchy.

`unmixing` is always [base, factor, benchmark], and an order lists a base's rows, root first.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray

EXHAUSTIVE_LIMIT = 50_000
"""The most choices of orders that are all tried: six bases of three factors."""
HEURISTIC_WORK = 200_000
"""The heuristic takes as many starts as keep a round under this many small products."""


class Solution(NamedTuple):
    """Orders, and what follows from them."""

    orders: Int[ndarray, "base factor"]
    h: Float[ndarray, "factor benchmark"]
    inexactness: Float[ndarray, " base"]
    runner_up: float
    """The MIC of the next best choice that was tried."""
    method: str


def shared_rows(
    ordered: Float[ndarray, "choice base factor benchmark"],
) -> Float[ndarray, "choice factor benchmark"]:
    """H, a row at a time: the main direction of the bases' rows once the earlier ones are removed."""
    h = np.zeros((len(ordered), *ordered.shape[2:]))
    for i in range(ordered.shape[2]):
        rows = ordered[:, :, i]
        residuals = rows - rows @ h.swapaxes(1, 2) @ h
        top = np.linalg.eigh(residuals @ residuals.swapaxes(1, 2))[1][..., -1]
        direction = (top[:, None] @ residuals)[:, 0]
        h[:, i] = direction / np.linalg.norm(direction, axis=1, keepdims=True)
    return h


def _off_diagonal(
    mh: Float[ndarray, "*many d d"], back: Float[ndarray, "*many d d"]
) -> Float[ndarray, "*many"]:
    """The inexactness, from M Hᵀ and H pinv(M)."""
    squares = (np.tril(mh) @ back) ** 2
    return (1 - np.diagonal(squares, 0, -2, -1) / squares.sum(-1).clip(1e-300)).mean(-1).clip(0)


def evaluate(
    unmixing: Float[ndarray, "base factor benchmark"], choices: Int[ndarray, "choice base factor"]
) -> tuple[Float[ndarray, "choice factor benchmark"], Float[ndarray, "choice base"]]:
    """H and each base's inexactness, for each choice of orders."""
    bases, inverse = np.arange(len(unmixing))[:, None], np.linalg.pinv(unmixing).swapaxes(1, 2)
    results = []
    for part in np.array_split(
        choices, min(len(choices), 1 + len(choices) * unmixing.size // 2**22)
    ):
        ordered = unmixing[bases, part]
        h = shared_rows(ordered)
        columns = h[:, None].swapaxes(2, 3)
        results.append(
            (h, _off_diagonal(ordered @ columns, (inverse[bases, part] @ columns).swapaxes(2, 3)))
        )
    return np.concatenate([h for h, _ in results]), np.concatenate([each for _, each in results])


def search(
    unmixing: Float[ndarray, "base factor benchmark"], limit: int = EXHAUSTIVE_LIMIT
) -> Solution:
    """The orders of least MIC: among all if there are at most `limit`, else by the heuristic."""
    bases, factors, _ = unmixing.shape
    orders = np.array(list(itertools.permutations(range(factors))))
    exhaustive = math.factorial(factors) ** bases <= limit
    picks = (
        np.array(list(itertools.product(range(len(orders)), repeat=bases)))
        if exhaustive
        else _candidates(unmixing, orders)
    )
    h, inexactness = evaluate(unmixing, orders[picks])
    mic = inexactness.max(1)
    best, *rest = mic.argsort(kind="stable")[:2]
    runner_up = float(mic[rest[0]]) if rest else math.nan
    return Solution(
        orders[picks[best]],
        h[best],
        inexactness[best],
        runner_up,
        "exhaustive" if exhaustive else "heuristic",
    )


def _candidates(
    unmixing: Float[ndarray, "base factor benchmark"], orders: Int[ndarray, "order factor"]
) -> Int[ndarray, "choice base"]:
    """Start H from each order of each single base; let every base pick its best order; refit; repeat."""
    ordered = unmixing[:, orders]
    inverse = np.linalg.pinv(unmixing).swapaxes(1, 2)[:, orders]
    starts = ordered.reshape(-1, 1, *unmixing.shape[1:])
    h = shared_rows(starts[:: math.ceil(len(starts) ** 2 / HEURISTIC_WORK)])
    seen: set[tuple[int, ...]] = set()
    for _ in range(20):
        mh, back = (
            np.einsum("koim,sjm->skoij", each, h, optimize=True) for each in (ordered, inverse)
        )
        picks = _off_diagonal(mh, back.swapaxes(3, 4)).argmin(2)
        fresh = sorted(set(map(tuple, picks.tolist())) - seen)
        if not fresh:
            break
        seen.update(fresh)
        h = evaluate(unmixing, orders[np.array(fresh)])[0]
    # The best one's neighbours supply the runner-up, and now and then an improvement.
    found = np.array(sorted(seen))
    best = found[evaluate(unmixing, orders[found])[1].max(1).argmin()].tolist()
    seen.update(
        (*best[:k], o, *best[k + 1 :]) for k in range(len(best)) for o in range(len(orders))
    )
    return np.array(sorted(seen))
