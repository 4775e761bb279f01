"""Alignment search for one variable at one site, and for many."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd
import torch

from cfinterp.arguments import bounded
from cfinterp.errors import require, require_choice
from cfinterp.hooks.alignment.fitting import BATCH_SIZE, LR, STEPS, checked_recipe
from cfinterp.hooks.alignment.objective import Scoring
from cfinterp.hooks.alignment.result import Alignment
from cfinterp.hooks.alignment.search import Search, Sites
from cfinterp.hooks.alignment.splits import same_prompts
from cfinterp.hooks.core.sites import Site, check_site
from cfinterp.hooks.core.sweeps import progress
from cfinterp.models import Adapter, Model
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Pairs


@dataclass(frozen=True, repr=False)
class Alignments:
    """What `align_sweep` returns. Iterate over it for each `Alignment`.

    Attributes:
        found: One result for each variable, site and rank, in that order.
    """

    found: tuple[Alignment, ...]

    def __iter__(self) -> Iterator[Alignment]:
        return iter(self.found)

    def __repr__(self) -> str:
        return repr(self.table)

    @property
    def table(self) -> pd.DataFrame:
        """One row for each result, as in `Alignment.row`."""
        return pd.DataFrame([each.row() for each in self.found])

    def best(self, variable: str | None = None) -> Alignment:
        """Choose a site and a rank by the validation pairs, so that `.score` is still held out.

        Args:
            variable: The variable; it may be left out if there is only one.

        Returns:
            The result of the lowest rank among those within 0.01 of the best.
        """
        names = list(dict.fromkeys(each.variable for each in self.found))
        variable = names[0] if variable is None and len(names) == 1 else variable
        require_choice("variable", variable, names)
        own = [each for each in self.found if each.variable == variable]
        top = max(each.validation for each in own)
        near = [each for each in own if each.validation >= top - 0.01]
        return min(near, key=lambda each: (each.rank, -each.validation))


def align(
    model: Model | Lens,
    pairs: Pairs,
    site: Site | Sequence[Site],
    rank: int = 1,
    *,
    method: Literal["trained", "linear"] = "trained",
    metric: Scoring = None,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    lr: float = LR,
    controls: bool | Literal["unfitted"] = True,
    untrained: Model | Lens | None = None,
    seed: int = 0,
) -> Alignment:
    """Learn the subspace that carries a variable, by distributed alignment search.

    The base prompts run with the subspace's values taken from the source prompts. The subspace is
    trained so that the output becomes the answer that the algorithm gives after the same swap
    (Geiger et al. 2024). The model is not changed. A quarter of the pairs is held out for the score.
    A pair that is given twice counts once, and prompts that recur in other pairs give a warning.

    Args:
        model: `run.model`, or a TransformerLens model.
        pairs: Prompts and answers, from `causal.swaps` or `hooks.text_pairs`.
        site: Where to look. A site's positions share one subspace, and its heads stand side by
            side. With a list of sites, each has its own subspace and all are swapped at once.
        rank: The number of directions at each site.
        method: `"trained"` trains the subspace through the model. `"linear"` fits it to the
            gradients from one backward pass and ignores `steps` and `lr`. It is far faster, and can
            miss what acts through a strong non-linearity. Either way the score comes from real swaps.
        metric: How classes are fitted and scored. By default the model's answer is the likeliest of
            the `"candidates"`, where the pairs have rival answers. With `"top_token"` it is the
            likeliest of all. With a function such as `metrics.logit_diff`, the score is its mean
            gain under the swap, with the answer after the swap as right and the base's as wrong.
            For a loss, which is lower at that answer, the gain is its fall.
        steps: The steps of Adam. Raise it if that raises the score.
        batch_size: The pairs in each step.
        lr: About how far the first steps move each basis vector.
        controls: Also measure the controls. `"unfitted"` leaves out the two that take a fit each.
        untrained: The model for the untrained control. By default one of ours is initialised
            afresh, and any other is copied with the entries of each weight matrix shuffled.
        seed: Seeds the split of the pairs, the starting basis, the controls and the intervals.

    Returns:
        The subspace, with its held-out score and its controls.

    Example:
        >>> import cfinterp
        >>> from cfinterp import causal, hooks
        >>> run = cfinterp.load("regression")
        >>> pairs = causal.swaps(run.task, "abduct", "noise", 512, n=8, hold=["theta"])
        >>> site = hooks.Site("resid_post", layer=2, positions="index")
        >>> found = hooks.align(run.model, pairs, site, rank=2, steps=40)
        >>> found.basis.shape, found.score.value > 0.7, found.controls["untrained"].value < 0.05
        (torch.Size([64, 2]), True, True)
    """
    require(isinstance(pairs, Pairs), "Give the pairs of one variable, from `causal.swaps`.")
    return align_sweep(
        model,
        pairs,
        [site],
        [rank],
        method=method,
        metric=metric,
        steps=steps,
        batch_size=batch_size,
        lr=lr,
        controls=controls,
        untrained=untrained,
        seed=seed,
    ).found[0]


@torch.inference_mode(False)
def align_sweep(
    model: Model | Lens,
    pairs: Pairs | Sequence[Pairs],
    sites: Iterable[Site | Sequence[Site]],
    ranks: Iterable[int] = (1, 4),
    *,
    method: Literal["trained", "linear"] = "trained",
    metric: Scoring = None,
    steps: int = STEPS,
    batch_size: int = BATCH_SIZE,
    lr: float = LR,
    controls: bool | Literal["unfitted"] = True,
    untrained: Model | Lens | None = None,
    seed: int = 0,
) -> Alignments:
    """Run `align` for every variable, site and rank, with the fits sharing their passes.

    Args:
        model: `run.model`, or a TransformerLens model.
        pairs: The pairs of one variable, or a list with those of several. Variables whose prompts
            are the same, as from `causal.swaps` with one seed, are fitted together.
        sites: The sites to try in turn. An entry that is a list is swapped at once.
        ranks: The ranks to try.
        method: As in `align`. With `"linear"`, one backward pass serves every site.
        metric: As in `align`.
        steps: As in `align`.
        batch_size: As in `align`.
        lr: As in `align`.
        controls: As in `align`.
        untrained: As in `align`.
        seed: As in `align`.

    Returns:
        All the results, with a `.table` of them and a way to choose the `.best`.

    Example:
        >>> import cfinterp
        >>> from cfinterp import causal, hooks
        >>> run = cfinterp.load("regression")
        >>> pairs = causal.swaps(run.task, "shift", "example", 256, n=8, hold=["theta"])
        >>> sites = [hooks.Site("resid_post", layer, "index") for layer in (1, 2)]
        >>> found = hooks.align_sweep(run.model, pairs, sites, [2], steps=30, controls=False)
        >>> found.best().site.layer
        1
    """
    listed = [pairs] if isinstance(pairs, Pairs) else list(pairs)
    require(
        listed and all(isinstance(each, Pairs) for each in listed),
        "Give pairs from `causal.swaps` or `hooks.text_pairs`, or a list of them.",
    )
    names = [each.variable for each in listed]
    require(len(set(names)) == len(names), f"Give each variable once, not {names}.")
    adapter, recipe = (
        Adapter(model),
        checked_recipe(steps, batch_size, lr, seed, method)._replace(metric=metric),
    )
    ours = isinstance(adapter.model, Model)
    if ours and any(each.base.task and each.answer is each.source.targets for each in listed):
        warnings.warn(
            "These pairs differ in one variable alone, as those of `task.pairs` do, so the whole "
            "site is the best subspace and nothing is isolated. Use `causal.swaps`.",
            stacklevel=2,
        )
    places = [_together(adapter, each) for each in ([sites] if isinstance(sites, Site) else sites)]
    require(places, "Give at least one site.")
    sizes = checked_ranks(ranks)
    if isinstance(controls, str):
        require_choice("controls", controls, ["unfitted"], "Or give True or False.")
    refit = bool(controls) and controls != "unfitted"
    groups: list[list[Pairs]] = []
    for each in listed:
        for group in groups:
            if same_prompts(group[0].base, each.base) and same_prompts(
                group[0].source, each.source
            ):
                group.append(each)
                break
        else:
            groups.append([each])
    found: list[Alignment] = []
    with progress("Aligning", len(names) * len(places) * len(sizes) * (1 + 2 * refit)) as advance:
        for group in groups:
            search = Search(model, group, recipe, untrained)
            for name in search.objectives:
                require(
                    search.testable(name),
                    f"Swapping {name} changes too few answers to fit and score a subspace. Give "
                    "more pairs, or sources that differ from the base in this variable.",
                )
            search.prepare(site for place in places for site in place)
            for place in places:
                wanted = [(name, rank) for name in search.objectives for rank in sizes]
                results = search.align(place, wanted, advance)
                found += search.with_controls(results, refit, advance) if controls else results
    return Alignments(tuple(sorted(found, key=lambda each: names.index(each.variable))))


def checked_ranks(ranks: Iterable[int]) -> list[int]:
    """Distinct ranks in rising order, or a refusal."""
    listed = bounded("ranks", ranks) if isinstance(ranks, Iterable) else [ranks]
    require(
        listed
        and all(
            hasattr(rank, "__index__") and not isinstance(rank, bool) and rank >= 1
            for rank in listed
        ),
        f"A rank is a whole number from 1, not {listed}. To try several, use `hooks.align_sweep`.",
    )
    return sorted(set(map(int, listed)))


def _together(adapter: Adapter, given: Site | Sequence[Site]) -> Sites:
    sites = tuple(given) if isinstance(given, list | tuple) else (given,)
    require(sites, "Give at least one site.")
    for site in sites:
        check_site(adapter, site)
    return sites
