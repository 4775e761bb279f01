"""Benchmark tables drawn from a known hierarchy."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy import ndarray

from cfinterp.capabilities.hca import Hierarchy
from cfinterp.errors import require, require_choice


class Synthetic(NamedTuple):
    """A table with a `base` column, and the truth behind it."""

    table: pd.DataFrame
    unmixing: Float[ndarray, "factor benchmark"]
    weights: Float[ndarray, "base target source"]

    def cosines(self, hierarchy: Hierarchy) -> Float[ndarray, " factor"]:
        """Measure how well a fit recovers each factor's direction.

        Args:
            hierarchy: A fit to `table`.

        Returns:
            Each factor's cosine with the true one, once the earlier factors are removed from both.
        """
        true, found = (np.linalg.qr(h.T)[0] for h in (self.unmixing, hierarchy.unmixing))
        return np.abs((true * found).sum(0))

    def true_weights(self, hierarchy: Hierarchy) -> Float[ndarray, "base target source"]:
        """Express the true graphs in the factors as a fit scaled and named them.

        Args:
            hierarchy: A fit to `table`.

        Returns:
            The weights that its `weights` should equal.
        """
        change = np.tril(hierarchy.unmixing @ np.linalg.pinv(self.unmixing))
        b = (np.eye(len(change)) - self.weights) @ np.linalg.inv(change)
        return np.tril(-b / np.diagonal(b, 0, 1, 2)[..., None], -1)


def synthetic(
    rows: int = 5000,
    bases: int = 4,
    factors: int = 3,
    benchmarks: int = 6,
    sources: Literal["laplace", "uniform", "gaussian"] = "laplace",
    seed: int = 0,
) -> Synthetic:
    """Draw a table from a known hierarchy: one graph for each base, and one map to the benchmarks.

    Args:
        rows: Models in each base.
        bases: The number of bases.
        factors: The number of factors.
        benchmarks: The number of benchmarks.
        sources: The distribution of the factors' noise. ICA cannot separate Gaussian ones.
        seed: Seeds the truth and the rows.

    Returns:
        The `table`, with the true `unmixing` and `weights`.
    """
    require_choice("kind of source", sources, ("laplace", "uniform", "gaussian"))
    require(1 <= factors <= benchmarks, f"factors must be from 1 to the {benchmarks} benchmarks.")
    require(
        min(rows, bases) >= 1 and rows * bases * benchmarks <= 10**8,
        "Ask for 1 to 100 million scores.",
    )
    random = np.random.default_rng(seed)
    loadings = np.eye(factors, benchmarks) + random.uniform(0, 0.3, (factors, benchmarks))
    # Edges are spread evenly over the bases: were they alike, no order could be told from another.
    levels = np.broadcast_to(np.linspace(-1, 1.4, bases)[:, None, None], (bases, factors, factors))
    weights = np.tril(random.permuted(levels, axis=0), -1)
    draws: dict[str, Callable[..., ndarray]] = {
        "laplace": random.laplace,
        "uniform": random.uniform,
        "gaussian": random.normal,
    }
    noise = draws[sources](size=(bases, rows, factors))
    noise = (noise - noise.mean()) / noise.std() * random.uniform(3, 6, (bases, 1, factors))
    x = 40 + noise @ np.linalg.inv(np.eye(factors) - weights).swapaxes(1, 2) @ loadings
    table = pd.DataFrame(
        x.reshape(-1, benchmarks), columns=[f"test {i + 1}" for i in range(benchmarks)]
    )
    table.insert(0, "base", np.repeat([f"base {i + 1}" for i in range(bases)], rows))
    return Synthetic(table, np.linalg.pinv(loadings).T, weights)
