"""The search itself: fit on one part of the pairs, choose on a second, and score on a third."""

import copy
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.hooks.alignment.fitting import Recipe, fit_bases, orthonormal, random_basis, stacked
from cfinterp.hooks.alignment.linear import Linearised
from cfinterp.hooks.alignment.objective import Objective
from cfinterp.hooks.alignment.result import Alignment
from cfinterp.hooks.alignment.splits import FEWEST_PAIRS, distinct_rows, three_parts
from cfinterp.hooks.core.sites import Site, check_site
from cfinterp.hooks.core.swapping import Minibatches, Swap
from cfinterp.hooks.core.sweeps import Advance
from cfinterp.models import Adapter, Model, untrained_copy
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import Estimate
from cfinterp.tasks import Pairs

Sites = tuple[Site, ...]


class Search:
    """One model on one set of base and source prompts, with the answers of several variables.

    Five eighths of the distinct pairs fit, one eighth chooses, and a quarter scores. Which pair goes
    where depends only on the prompts and the seed, so results for rival variables are paired.
    """

    def __init__(
        self,
        model: Model | Lens,
        pairs: Sequence[Pairs],
        recipe: Recipe,
        untrained: Model | Lens | None = None,
    ) -> None:
        self.adapter, self.pairs, self.recipe = Adapter(model), pairs, recipe

        @cache
        def control() -> Search:
            blank = untrained_copy(model, recipe.seed) if untrained is None else untrained
            return Search(blank, pairs, recipe)

        self._control = control
        self._centres: dict[int, tuple[Site, Tensor]] = {}
        base, source = pairs[0].base, pairs[0].source
        order = distinct_rows(base, [source], recipe.seed)
        require(
            len(order) >= FEWEST_PAIRS,
            f"Alignment needs at least {FEWEST_PAIRS} pairs, and a few hundred to be precise. There "
            f"are {len(order)} different ones.",
        )
        self.objectives = {
            each.variable: Objective.of(each.base, each.answer, self.adapter, recipe.metric)
            for each in pairs
        }
        parts = three_parts([base, source], order)
        scored = recipe.batch_size * (3 if isinstance(self.adapter.model, Model) else 1)
        self.fitting, self.choosing, self.scoring = (
            Minibatches(self.adapter, base, [source], rows, size)
            for rows, size in zip(parts, (recipe.batch_size, scored, scored), strict=True)
        )
        self._linear = Linearised(self.fitting)
        self._dealt = {
            name: objective.shuffled(seeded("shuffle", recipe.seed))
            for name, objective in self.objectives.items()
        }

    def testable(self, variable: str) -> bool:
        """Whether swapping the variable changes an answer in each part of the pairs."""
        changed = self.objectives[variable].changed.cpu()
        return all(changed[part.rows].any() for part in (self.fitting, self.choosing, self.scoring))

    def expect(self, sites: Sequence[Site]) -> None:
        """Read what fitting and scoring need at all these sites, in one pass. A control needs no more."""
        self.fitting.prepare(sites)
        self.scoring.prepare(sites)
        self._linear.expect(sites)

    def prepare(self, sites: Iterable[Site]) -> None:
        """Read the sources at all these sites in one pass, before they are fitted one by one."""
        listed = list(sites)
        for site in listed:
            check_site(self.adapter, site)
        self.expect(listed)
        self.choosing.prepare(listed)
        new = [site for site in listed if id(site) not in self._centres]
        seen: list[list[Tensor]] = []
        for part in itertools.islice(self.fitting, 8 if new else 0):
            seen += [part.base_vectors(new), [part.source_vectors(site) for site in new]]
        for site, each in zip(new, zip(*seen, strict=True), strict=True):
            self._centres[id(site)] = site, torch.cat(each).mean(0)

    def align(
        self, sites: Sites, wanted: Sequence[tuple[str, int]], advance: Advance = lambda _: None
    ) -> list[Alignment]:
        """Fit and score a subspace for each (variable, rank), without controls."""
        self.prepare(sites)
        centres = tuple(self._centres[id(site)][1] for site in sites)
        for site, centre in zip(sites, centres, strict=True):
            require(centre.isfinite().all(), f"No pair has a token for {site}.")
            require(
                max(rank for _, rank in wanted) <= len(centre),
                f"{site} has {len(centre)} dimensions, so the rank can be at most that.",
            )
        objectives = [self.objectives[variable] for variable, _ in wanted]
        fitted = self._fit(sites, objectives, [rank for _, rank in wanted], advance)
        return self._results(sites, centres, [variable for variable, _ in wanted], fitted)

    def pruned(self, found: Alignment, tolerance: float) -> Alignment:
        """Drop the least useful sites while that costs at most `tolerance` on the choosing pairs."""
        objective = self.objectives[found.variable]

        def without(*choices: Collection[int]) -> list[float]:
            bases = [[b * (i not in gone) for i, b in enumerate(found.bases)] for gone in choices]
            terms = terms_of(self.choosing, found.sites, bases, [objective] * len(bases))
            return list(map(ratio, terms))

        numbers, gone = range(len(found.sites)), list[int]()
        alone = without(*([i] for i in numbers))
        for number in sorted(numbers, key=lambda i: -alone[i])[:-1]:
            if without([*gone, number])[0] >= found.validation - tolerance:
                gone.append(number)
        kept = [i for i in numbers if i not in gone]
        sites, centres = tuple(found.sites[i] for i in kept), tuple(found.centres[i] for i in kept)
        return self._results(sites, centres, [found.variable], [[found.bases[i] for i in kept]])[0]

    def with_controls(
        self, found: Sequence[Alignment], refit: bool = True, advance: Advance = lambda _: None
    ) -> list[Alignment]:
        """Add controls to results at the same sites. Without `refit`, only those that need no fit."""
        sites, seed = found[0].sites, self.recipe.seed
        objectives = [self.objectives[each.variable] for each in found]
        ranks, controls = [each.rank for each in found], {}
        if refit:
            blank = self.untrained
            blank.expect(sites)
            aims = [blank.objectives[each.variable] for each in found]
            controls["untrained"] = blank._scores(
                sites, blank._fit(sites, aims, ranks, advance), aims
            )
            dealt = [self._dealt[each.variable] for each in found]
            controls["shuffled"] = self._scores(
                sites, self._fit(sites, dealt, ranks, advance), dealt
            )
        random = {
            rank: [
                random_basis(len(basis), rank, "random subspace", seed, number).to(basis.device)
                for number, basis in enumerate(found[0].bases)
            ]
            for rank in set(ranks)
        }
        controls["random"] = self._scores(sites, [random[rank] for rank in ranks], objectives)
        controls["whole_site"] = self._scores(sites, [None] * len(found), objectives)
        if any(site.name == "mlp_post" for site in sites):
            read = [list(map(self._read_out, sites, each.bases)) for each in found]
            controls["read_out"] = self._scores(sites, read, objectives)
        return [
            replace(each, controls={name: scores[i] for name, scores in controls.items()})
            for i, each in enumerate(found)
        ]

    def whole_site_validation(self, sites: Sites, variables: Sequence[str]) -> dict[str, float]:
        """Each variable's score on the choosing pairs when the sites are swapped whole."""
        objectives = [self.objectives[variable] for variable in variables]
        terms = terms_of(self.choosing, sites, [None] * len(variables), objectives)
        return dict(zip(variables, map(ratio, terms), strict=True))

    def following(self, recipe: Recipe) -> "Search":
        """The same search, on the same recorded passes, with other steps and learning rate."""
        other = copy.copy(self)
        other.recipe = recipe
        return other

    @property
    def untrained(self) -> "Search":
        """The same search in a model that has learned nothing."""
        return self._control().following(self.recipe)

    def _results(
        self,
        sites: Sites,
        centres: tuple[Tensor, ...],
        variables: Sequence[str],
        fitted: Sequence[Sequence[Tensor]],
    ) -> list[Alignment]:
        objectives = [self.objectives[variable] for variable in variables]
        chosen, scored = (
            terms_of(parts, sites, fitted, objectives) for parts in (self.choosing, self.scoring)
        )
        return [
            Alignment(
                variable=variables[i],
                sites=sites,
                bases=tuple(fitted[i]),
                centres=centres,
                score=objective.score(scored[i], self.recipe.seed),
                metric=objective.metric,
                validation=ratio(chosen[i]),
                controls={},
                terms=scored[i],
            )
            for i, objective in enumerate(objectives)
        ]

    def _fit(
        self, sites: Sites, objectives: Sequence[Objective], ranks: Sequence[int], advance: Advance
    ) -> list[list[Tensor]]:
        recipe, part = self.recipe, self.fitting[0]
        if recipe.method == "trained":
            widths = [part.source_vectors(site).shape[1] for site in sites]
            random = [
                random_basis(width, max(ranks), "alignment", recipe.seed, number).to(
                    part.rows.device
                )
                for number, width in enumerate(widths)
            ]
            starts = [[basis[:, :rank] for basis in random] for rank in ranks]
        else:
            starts = self._linear.fit(sites, list(zip(objectives, ranks, strict=True)))
        if recipe.method == "linear":
            advance(len(ranks))
            return starts
        fits = list(zip(objectives, starts, strict=True))
        room = part.room([Swap(site, None) for site in sites])
        return [
            bases
            for start in range(0, len(fits), room)
            for bases in fit_bases(self.fitting, sites, fits[start:][:room], recipe, advance)
        ]

    def _scores(
        self, sites: Sites, bases: Sequence[Sequence[Tensor] | None], aims: Sequence[Objective]
    ) -> list[Estimate]:
        terms = terms_of(self.scoring, sites, bases, aims)
        return [aim.score(each, self.recipe.seed) for aim, each in zip(aims, terms, strict=True)]

    def _read_out(self, site: Site, basis: Float[Tensor, "width rank"]) -> Float[Tensor, "width _"]:
        """The basis with what the MLP's output weights ignore taken out (Makelov et al. 2023)."""
        if site.name != "mlp_post":
            return basis
        model = self.adapter.model
        if isinstance(model, Model):
            weights = model.fused.get_parameter(f"blocks.{site.layer}.mlp_out.weight").T
        else:
            weights = model.blocks[site.layer].mlp.W_out
        own = site.read(weights.detach().float().T[None], None).reshape(weights.shape[1], -1)
        _, sizes, rows = torch.linalg.svd(own.cpu(), full_matrices=False)
        rows = rows[sizes > 1e-5 * sizes[0]].to(basis.device)
        return orthonormal(rows.T @ (rows @ basis))[:, : len(rows)]


def terms_of(
    parts: Minibatches,
    sites: Sites,
    bases: Sequence[Sequence[Tensor] | None],
    objectives: Sequence[Objective],
) -> list[Float[Tensor, "pairs 2"]]:
    """Each objective's terms under its own bases. Those that are one object share a copy."""
    distinct = list({id(each): each for each in bases}.values())
    room = parts[0].room([Swap(site, None) for site in sites])
    terms: list[list[Tensor]] = [[] for _ in bases]
    for index in range(len(parts)):
        part, outputs = parts[index], dict[int, Tensor]()
        for start in range(0, len(distinct), room):
            group = distinct[start:][:room]
            swaps = [
                Swap(site, None if group[0] is None else stacked([g[i] for g in group if g]))
                for i, site in enumerate(sites)
            ]
            outputs |= dict(zip(map(id, group), part.run(swaps), strict=True))
        for own, each, objective in zip(terms, bases, objectives, strict=True):
            own.append(objective.terms(outputs[id(each)], part))
    return [torch.cat(own).cpu() for own in terms]


def ratio(terms: Float[Tensor, "pairs 2"]) -> float:
    """The score that these terms add up to."""
    top, bottom = terms.sum(0)
    return float(top / bottom)
