"""Hierarchical component analysis (Jin et al. 2025): causal factors shared by several bases."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.stats import normaltest
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning

from cfinterp.capabilities.groups import Groups, as_groups
from cfinterp.capabilities.search import EXHAUSTIVE_LIMIT, search
from cfinterp.errors import require, require_choice

GAUSSIAN_P = 0.001
"""A source looks Gaussian unless D'Agostino's test rejects that at this level."""
POOR_MIC, ALIKE = 0.1, 0.95
"""The MIC of unrelated bases is mostly above the first; factors correlated beyond the second are one."""


@dataclass(frozen=True, eq=False, repr=False)
class Hierarchy:
    """A fitted hierarchy, as `fit` returns it.

    Factors are listed root first, each in its own benchmark's units.
    """

    factors: tuple[str, ...]
    """The benchmark that names each factor."""
    r2: tuple[float, ...]
    """The R² of each factor, regressed on that benchmark and the earlier factors."""
    unmixing: Float[ndarray, "factor benchmark"]
    """Turns a row of scores into factor scores."""
    weights: Float[ndarray, "base target source"]
    """Each base's causal graph, strictly lower triangular."""
    inexactness: Mapping[str, float]
    """For each base, the share of its sources that the graph leaves mixed."""
    runner_up: float
    """The MIC of the next best order that was tried."""
    method: str
    """The search that found the order: "exhaustive" or "heuristic"."""
    sources: Float[ndarray, "base factor benchmark"]
    """Each base's ICA unmixing matrix, with its rows in the order found."""
    unconverged: tuple[str, ...]
    """The bases whose ICA did not converge."""
    groups: Groups
    """The data."""
    seed: int
    """The seed of ICA."""

    def __post_init__(self) -> None:
        for array in (self.unmixing, self.weights, self.sources):
            array.setflags(write=False)

    def __repr__(self) -> str:
        return f"Hierarchy({' → '.join(self.factors)}, MIC {self.mic:.4f}, {self.method})"

    @property
    def mic(self) -> float:
        """The largest inexactness of any base: 0 for an exact hierarchy."""
        return max(self.inexactness.values())

    @property
    def bases(self) -> list[str]:
        """The names of the bases, in the order of `weights`."""
        return list(self.groups.scores)

    @property
    def labels(self) -> list[str]:
        """`factors`, numbered where two have the same name."""
        return [
            f"{name} ({i + 1})" if self.factors.count(name) > 1 else name
            for i, name in enumerate(self.factors)
        ]

    @property
    def scores(self) -> pd.DataFrame:
        """Each model's factor scores, indexed by base and by its row's label in the table."""
        parts = {
            base: pd.DataFrame(x @ self.unmixing.T, self.groups.rows[base], self.labels)
            for base, x in self.groups.scores.items()
        }
        return pd.concat(parts, names=["base", "model"])

    @property
    def edges(self) -> pd.DataFrame:
        """One row for each edge of each graph: `base`, `source`, `target` and `weight`."""
        pairs = list(zip(*np.tril_indices(len(self.factors), -1), strict=True))
        rows = [
            (base, self.labels[j], self.labels[i], graph[i, j])
            for base, graph in zip(self.bases, self.weights, strict=True)
            for i, j in pairs
        ]
        return pd.DataFrame(rows, columns=["base", "source", "target", "weight"])

    @property
    def gaussian_bases(self) -> list[str]:
        """The bases with two or more sources that look Gaussian, which ICA cannot tell apart."""
        return [
            base
            for (base, x), own in zip(self.groups.scores.items(), self.sources, strict=True)
            if (normaltest(x @ own.T).pvalue > GAUSSIAN_P).sum() >= 2
        ]

    @property
    def cautions(self) -> list[str]:
        """Reasons not to read the factors, edges and interventions, as sentences."""
        x = np.concatenate(list(self.groups.scores.values()))
        likeness, spread = np.atleast_2d(np.corrcoef(self.unmixing @ x.T)), x.std(0)
        said = [
            f"The factors {self.labels[j]} and {self.labels[i]} are named alike or nearly the same "
            f"(correlation {likeness[i, j]:.2f}). Use fewer factors, or drop a repeated benchmark."
            for i, j in zip(*np.tril_indices(len(self.factors), -1), strict=True)
            if self.factors[i] == self.factors[j] or abs(likeness[i, j]) > ALIKE
        ]
        if self.mic > POOR_MIC:
            said.append(
                f"MIC is {self.mic:.2f}, which unrelated bases also reach. The fit is poor, so its "
                "edges and interventions mean little."
            )
        usual = np.median(spread)
        odd = (spread > 20 * usual) | ((spread > 1e-9 * usual) & (spread < usual / 20))
        if names := ", ".join(np.array(self.groups.benchmarks)[odd][:5]):
            said.append(
                f"The spread of {names} differs over 20-fold from the median benchmark's. Scores are "
                "not standardised, so wide ones dominate and narrow ones are ignored. Use one scale."
            )
        if gaussian := ", ".join(self.gaussian_bases):
            said.append(
                f"The sources of {gaussian} look Gaussian, so their order is not identified."
            )
        if self.unconverged:
            said.append(f"ICA did not converge for {', '.join(self.unconverged)}.")
        return said

    def intervene(self, factor: str | int, amount: float = 1.0) -> pd.DataFrame:
        """Predict how each benchmark moves in each base if one factor is raised.

        The change runs down that base's graph, then through its regression of benchmarks on factors.

        Args:
            factor: Its label, or its place counted from 0 at the root.
            amount: The rise, in points of the factor's own benchmark.

        Returns:
            The changes, with one row for each base and one column for each benchmark.
        """
        require_choice("factor", factor, [*self.labels, *range(len(self.factors))])
        identity = np.eye(len(self.factors))
        push = amount * identity[self.labels.index(factor) if isinstance(factor, str) else factor]
        moves = []
        for x, graph in zip(self.groups.scores.values(), self.weights, strict=True):
            centred = x - x.mean(0)
            loadings = np.linalg.lstsq(centred @ self.unmixing.T, centred, rcond=None)[0]
            moves.append(np.linalg.solve(identity - graph, push) @ loadings)
        return pd.DataFrame(moves, pd.Index(self.bases, name="base"), self.groups.benchmarks)


def fit(
    data: pd.DataFrame | Mapping[Any, Any],
    factors: int = 3,
    *,
    group: str = "base",
    benchmarks: Sequence[str] | None = None,
    bases: Sequence[str] | None = None,
    limit: int = EXHAUSTIVE_LIMIT,
    seed: int = 0,
) -> Hierarchy:
    """Find a few causal factors that all bases share, and each base's graph over them.

    Some order always comes out. Pass the result to `stability` before you quote it.

    Args:
        data: A table with a row for each model, or [rows, dim] arrays by base or environment.
            Scores are not standardised.
        factors: The number of factors.
        group: The table's column of bases.
        benchmarks: Its columns of scores. By default every column of numbers that is not metadata.
        bases: The bases to use. By default all.
        limit: Every order is tried while there are at most this many choices.
        seed: Seeds ICA.

    Returns:
        The hierarchy. Each of its `cautions` is also given as a warning.

    Example:
        >>> from cfinterp import capabilities
        >>> capabilities.fit(capabilities.synthetic(2000).table).factors
        ('test 1', 'test 2', 'test 3')
    """
    result = fit_groups(as_groups(data, factors, group, benchmarks, bases), factors, limit, seed)
    for caution in result.cautions:
        warnings.warn(caution, stacklevel=2)
    return result


def fit_groups(groups: Groups, factors: int, limit: int, seed: int) -> Hierarchy:
    """`fit`, on data that is already checked."""
    require(0 <= seed < 2**32, f"seed must be from 0 to 2**32 - 1, not {seed}.")
    found = {base: _ica(x, factors, seed) for base, x in groups.scores.items()}
    unmixing = np.stack([matrix for matrix, _ in found.values()])
    solution = search(unmixing, limit)
    sources = np.take_along_axis(unmixing, solution.orders[..., None], 1)
    names, r2, h, weights = interpret(groups, sources, solution.h)
    return Hierarchy(
        factors=tuple(groups.benchmarks[index] for index in names),
        r2=tuple(r2),
        unmixing=h,
        weights=weights,
        inexactness=dict(zip(found, solution.inexactness.tolist(), strict=True)),
        runner_up=solution.runner_up,
        method=solution.method,
        sources=sources,
        unconverged=tuple(base for base, (_, converged) in found.items() if not converged),
        groups=groups,
        seed=seed,
    )


def _ica(
    x: Float[ndarray, "rows benchmark"], factors: int, seed: int
) -> tuple[Float[ndarray, "factor benchmark"], bool]:
    ica = FastICA(factors, whiten="unit-variance", max_iter=1000, random_state=seed)
    with warnings.catch_warnings(), np.errstate(divide="ignore", invalid="ignore"):
        warnings.simplefilter("ignore", ConvergenceWarning)
        ica.fit(x)
    return np.linalg.pinv(ica.mixing_), bool(ica.n_iter_ < ica.max_iter)


def interpret(
    groups: Groups,
    sources: Float[ndarray, "base factor benchmark"],
    h: Float[ndarray, "factor benchmark"],
    names: Sequence[int] | Int[ndarray, " factor"] | None = None,
) -> tuple[
    list[int], list[float], Float[ndarray, "factor benchmark"], Float[ndarray, "base factor factor"]
]:
    """Each factor's benchmark, unless `names` fixes them, with its R²; H in their units; the graphs."""
    x = np.concatenate(list(groups.scores.values()))
    x = x - x.mean(0)
    z, change, chosen, r2 = x @ h.T, np.eye(len(h)), [], []
    for i in range(len(h)):
        # Regressing on one benchmark and the earlier factors, for all benchmarks at once.
        both = np.column_stack([z[:, i], x])
        earlier = np.linalg.lstsq(z[:, :i], both, rcond=None)[0]
        rest = both - z[:, :i] @ earlier
        cross, sizes = rest[:, 0] @ rest[:, 1:], (rest[:, 1:] ** 2).sum(0)
        slopes = cross / np.where(sizes > 1e-12 * (x**2).sum(0), sizes, np.inf)
        # With no noise several benchmarks fit exactly; then the one most made of this factor names it.
        exact = slopes * cross >= (1 - 1e-9) * (slopes * cross).max()
        best = int(
            (exact * sizes / (x**2).sum(0).clip(1e-300)).argmax() if names is None else names[i]
        )
        change[i, :i] = slopes[best] * earlier[:, 1 + best] - earlier[:, 0]
        change[i] /= slopes[best]
        chosen.append(best)
        residual = rest[:, 0] / slopes[best] - rest[:, 1 + best]
        r2.append(float(1 - residual.var() / (z @ change[i]).var()))
    b = np.tril(sources @ h.T) @ np.linalg.inv(change)
    return chosen, r2, change @ h, np.tril(-b / np.diagonal(b, 0, 1, 2)[..., None], -1)
