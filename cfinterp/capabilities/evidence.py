"""Whether the bases share a hierarchy, against three kinds of data that hold none.

MIC alone cannot tell: bases that are all alike fit every order, and so have a MIC near 0. The
statistic is therefore MIC as a share of how much the bases' sources differ.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy import ndarray
from scipy.optimize import linear_sum_assignment
from scipy.stats import ortho_group

from cfinterp.capabilities.search import search

LEVEL, FEWEST_DRAWS = 0.05, 39


class Evidence(NamedTuple):
    """The tests behind `Stability.supported`. Each p is the share of draws that do as well.

    Attributes:
        unexplained: MIC over the mean difference between two bases' sources; 0 if a hierarchy
            explains all of that difference.
        differ_p: For that difference, against shuffled base labels, and against bases that differ
            only in the sizes of their sources, and so have no graph. It is the larger of the two.
        alike_p: For `unexplained`, against shuffled base labels, which make the bases alike.
        unrelated_p: For `unexplained`, against each base's sources rotated at random, which keeps
            its covariance and makes the bases unrelated.
    """

    unexplained: float
    differ_p: float
    alike_p: float
    unrelated_p: float


def weigh(
    sources: Float[ndarray, "base factor benchmark"],
    shuffled: Float[ndarray, "draw base factor benchmark"],
    rescaled: Float[ndarray, "draw base factor benchmark"],
    random: np.random.Generator,
) -> Evidence:
    """Compare the bases' unmixing matrices with those of shuffled, rescaled and rotated bases."""
    bases, factors, _ = sources.shape
    if factors == 1:  # there is no graph
        return Evidence(np.nan, 1.0, 1.0, 1.0)
    rotated = [ortho_group.rvs(factors, bases, random) @ sources for _ in shuffled]
    own, alike, unrelated = (
        np.array([_measure(each) for each in draws]).T for draws in ([sources], shuffled, rotated)
    )
    sizes_only = np.array([_difference(each) for each in rescaled])
    as_different = max(alike[0] >= own[0], sizes_only >= own[0], key=np.sum)
    as_good = as_different, alike[1] <= own[1], unrelated[1] <= own[1]
    return Evidence(own[1].item(), *(float(1 + each.sum()) / (1 + len(each)) for each in as_good))


def _difference(sources: Float[ndarray, "base factor benchmark"]) -> float:
    """The mean share of a base's source that another's best match lacks."""
    squares = (sources[:, None] @ np.linalg.pinv(sources))[~np.eye(len(sources), dtype=bool)] ** 2
    shares = squares / squares.sum(-1, keepdims=True).clip(1e-300)
    return 1 - float(np.mean([each[linear_sum_assignment(-each)] for each in shares]))


def _measure(sources: Float[ndarray, "base factor benchmark"]) -> tuple[float, float]:
    """How much the bases' sources differ, and MIC over that."""
    difference, mic = _difference(sources), float(search(sources, limit=0).inexactness.max())
    return difference, max(mic, 1e-12) / max(difference, 1e-12)
