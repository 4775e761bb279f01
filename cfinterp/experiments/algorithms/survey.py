"""Alignment search for every variable of every algorithm, site by site and across sites."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from cfinterp import causal
from cfinterp.errors import require_choice
from cfinterp.experiments.subject import working_sites
from cfinterp.hooks import Alignment, Alignments, Site
from cfinterp.hooks.alignment.fitting import Recipe
from cfinterp.hooks.alignment.objective import differs
from cfinterp.hooks.alignment.search import Search
from cfinterp.hooks.core.positions import named_positions
from cfinterp.hooks.core.sweeps import progress
from cfinterp.models import Adapter
from cfinterp.tasks import Batch, Task

FOUND, ABOVE_CONTROLS = 0.5, 0.25
PROMISING, SETTLED, SETTLED_CLASSES = 0.35, 0.65, 0.95
"""A linear fit is trained further if it, or the whole site, scores above the first of these, while
its variable's best is below the second. The first-order model is poorer for classes."""
PRUNING = 0.01
"""The validation score that may be given up to name fewer sites."""


class Variable(NamedTuple):
    """A node of one algorithm."""

    algorithm: str
    name: str

    def __str__(self) -> str:
        return f"{self.algorithm}.{self.name}"


@dataclass(frozen=True)
class Design:
    """What is fixed throughout one comparison."""

    model: Any
    task: Task
    untrained: Any
    """The model of that control, or None for a copy with its weights shuffled."""
    algorithms: Mapping[str, causal.Graph]
    n: int
    pairs: int
    recipe: Recipe
    fit_controls: bool

    @property
    def variables(self) -> list[Variable]:
        """Every algorithm's intermediate variables."""
        return [Variable(a, v) for a, graph in self.algorithms.items() for v in graph.variables]

    def inputs(self, variable: Variable) -> set[str]:
        """The inputs from which the variable is computed."""
        graph = self.algorithms[variable.algorithm]
        return graph.ancestors(variable.name).intersection(graph.inputs)

    def search(self, source: str) -> Search:
        """A search on one kind of source, whose objectives are named `str(variable)`."""
        task, seed = self.task, self.recipe.seed
        draw = partial(causal.swaps, task, n=self.n, hold=task.sources[source], seed=seed)
        pairs = [
            draw(self.algorithms[v.algorithm], v.name, self.pairs)._replace(variable=str(v))
            for v in self.variables
        ]
        return Search(self.model, pairs, self.recipe, self.untrained)


@dataclass(frozen=True)
class Survey:
    """The results under one kind of source."""

    found: dict[Variable, list[Alignment]]
    """Each variable's results. One whose swap changes no answer has no entry."""
    same_as: dict[Variable, Variable]
    """For each of those, the first variable whose swaps have the same answers."""
    wanted: dict[Variable, Tensor]
    """What each swap should do, on the scored pairs."""

    def apart(self, one: Variable, other: Variable) -> Bool[Tensor, " pairs"]:
        """The scored pairs on which two swaps should do different things."""
        unequal = differs(self.wanted[one], self.wanted[other])
        return unequal.reshape(len(unequal), -1).any(1)


def stream_sites(adapter: Adapter, base: Batch, positions: Iterable[str]) -> list[Site]:
    """The residual stream at these positions, after each layer that a later layer can still read.

    After the last layer only the read-out follows. A subspace there can score high just as a probe
    does, by reading the variable from a direction that the model ignores, so it is searched only
    in a model that has no other layer.
    """
    listed = list(positions)
    for name in listed:
        require_choice("position", name, named_positions(base))
    layers = range(max(1, adapter.n_layers - 1))
    return [Site("resid_post", layer, name) for name in listed for layer in layers]


def writing_sites(adapter: Adapter, positions: Sequence[str]) -> tuple[Site, ...]:
    """What each attention layer and MLP adds to the residual stream at these positions."""
    names = working_sites(adapter, ("attn_out", "mlp_out"))
    return tuple(
        Site(name, layer, position)
        for position in positions
        for layer in range(adapter.n_layers)
        for name in names or ["resid_post"]
    )


def survey(
    design: Design,
    search: Search,
    ranks: Sequence[int],
    sites: Sequence[Site],
    lost: Collection[str],
) -> Survey:
    """Search every site by the linear method, and train further where that could change a standing.

    Nothing can change that of an algorithm which has `lost` on outputs.
    """
    same_as = _equivalents(search, design.variables)
    wanted = [(str(v), rank) for v in dict.fromkeys(same_as.values()) for rank in ranks]
    results: list[Alignment] = []
    least = FOUND if design.fit_controls else math.inf
    refining = search.following(search.recipe._replace(method="refined"))
    if wanted:
        with progress("Aligning at single sites", 2 * len(sites)) as advance:
            search.prepare(sites)
            # A pass from an early token costs ten times as much, so its lower ranks wait for a sign.
            fits, widest = [], [each for each in wanted if each[1] == ranks[-1]]
            late = list(dict.fromkeys(site.positions for site in sites))[-2:]
            for site in sites:
                fits.append(search.align((site,), wanted if site.positions in late else widest))
                promising = {x.variable for x in fits[-1] if x.validation > PROMISING}
                if lower := [
                    w
                    for w in wanted
                    if w[0] in promising and site.positions not in late and w not in widest
                ]:
                    fits[-1] += search.align((site,), lower)
                advance(1)
            best = {
                name: max(x.validation for own in fits for x in own if x.variable == name)
                for name, _ in wanted
            }
            if strong := [
                own[0].sites[0] for own in fits if any(x.validation >= least for x in own)
            ]:
                search.untrained.expect(strong)
            open_ = {str(first) for v, first in same_as.items() if v.algorithm not in lost}
            for own in fits:
                again = _worth_training(search, [x for x in own if x.variable in open_], best)
                results += _with_controls(search, [x for x in own if x not in again], least)
                if again:
                    trained = refining.align(own[0].sites, [(x.variable, x.rank) for x in again])
                    results += _with_controls(refining, trained, least)
                advance(1)
    rows = search.scoring.rows
    return Survey(
        _shared_out(results, same_as),
        same_as,
        {v: search.objectives[str(v)].wanted.cpu()[rows] for v in same_as},
    )


def survey_spread(
    search: Search, variables: Sequence[Variable], sites: tuple[Site, ...], rank: int
) -> dict[Variable, Alignment]:
    """Fit each variable at all the sites at once, then keep the sites that it needs."""
    search = search.following(
        search.recipe._replace(steps=4 * search.recipe.steps, lr=0.25, method="refined")
    )
    same_as = _equivalents(search, variables)
    wanted = [(str(variable), rank) for variable in dict.fromkeys(same_as.values())]
    results: list[Alignment] = []
    with progress("Aligning across sites", 3 * len(wanted)) as advance:
        for found in search.align(sites, wanted, advance):
            results += _with_controls(search, [search.pruned(found, PRUNING)], FOUND)
            advance(2)
    return {variable: each[0] for variable, each in _shared_out(results, same_as).items()}


def is_found(result: Alignment) -> bool:
    """Whether a score's interval lies above 0.5, and 0.25 above each control that should fail."""
    return result.validation > FOUND and result.score.low > _floor(result)


def best_of(results: Sequence[Alignment]) -> Alignment:
    """One variable's best result by the validation pairs, at the lowest rank that does about as well.

    One that clears its controls goes before a higher one that does not.
    """
    clear = [each for each in results if each.validation > _floor(each)]
    return Alignments(tuple(clear or results)).best()


def _worth_training(
    search: Search, fits: Sequence[Alignment], best: Mapping[str, float]
) -> list[Alignment]:
    real = next(iter(search.objectives.values())).real
    unsettled = [x for x in fits if best[x.variable] < (SETTLED if real else SETTLED_CLASSES)]
    names = list(dict.fromkeys(each.variable for each in unsettled))
    whole = search.whole_site_validation(fits[0].sites, names) if names else {}
    return [x for x in unsettled if max(x.validation, whole[x.variable]) > PROMISING]


def _floor(result: Alignment) -> float:
    controls = [result.controls.get(name) for name in ("untrained", "shuffled", "random")]
    return max([FOUND, *(each.value + ABOVE_CONTROLS for each in controls if each)])


def _with_controls(search: Search, found: Sequence[Alignment], least: float) -> list[Alignment]:
    """The controls that take a fit are added only where the validation score is at least `least`."""
    results = []
    for refit in (True, False):
        group = [each for each in found if (each.validation >= least) == refit]
        results += search.with_controls(group, refit) if group else []
    return sorted(results, key=lambda each: each.rank)


def _equivalents(search: Search, variables: Iterable[Variable]) -> dict[Variable, Variable]:
    wanted = {v: search.objectives[str(v)].wanted for v in variables if search.testable(str(v))}
    return {
        variable: next(first for first in wanted if _agree(wanted[first], own))
        for variable, own in wanted.items()
    }


def _agree(one: Tensor, other: Tensor) -> bool:
    """Equal changes differ by the rounding of the answers that they were computed from."""
    if one.is_floating_point():
        return bool((one - other).norm() <= 1e-2 * one.norm())
    return torch.equal(one, other)


def _shared_out(
    results: Sequence[Alignment], same_as: Mapping[Variable, Variable]
) -> dict[Variable, list[Alignment]]:
    return {
        variable: [replace(r, variable=variable.name) for r in results if r.variable == str(first)]
        for variable, first in same_as.items()
    }
