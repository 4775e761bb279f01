"""Scoring fitted subspaces on new prompts, one variable at a time or several at once."""

from collections.abc import Sequence
from functools import partial

import torch

from cfinterp.arguments import count
from cfinterp.errors import require
from cfinterp.hooks.alignment.fitting import (
    BATCH_SIZE,
    LR,
    checked_recipe,
    random_basis,
    train_swaps,
)
from cfinterp.hooks.alignment.objective import TOP_TOKEN, Objective, Scoring
from cfinterp.hooks.alignment.result import Alignment
from cfinterp.hooks.alignment.splits import FEWEST_PAIRS, distinct_rows, three_parts
from cfinterp.hooks.core.sites import check_site
from cfinterp.hooks.core.swapping import Minibatches, Swap
from cfinterp.models import Adapter, Model
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import Estimate
from cfinterp.tasks import JointSwaps, Pairs


@torch.inference_mode(False)
def swap_score(
    model: Model | Lens,
    swaps: Pairs | JointSwaps,
    alignments: Alignment | Sequence[Alignment],
    *,
    refit: int = 0,
    metric: Scoring = None,
    seed: int = 0,
) -> Estimate:
    """Score subspaces that are already fitted on other pairs, or on several swaps at once.

    Use prompts that the search has not seen. A pair that is given twice counts once.

    Args:
        model: `run.model`, or a TransformerLens model.
        swaps: Pairs, or the result of `causal.joint_swaps`.
        alignments: One for each swapped variable. Where two share a site, the later one in the
            list is swapped last.
        refit: The steps for which to train copies of the subspaces together first, on three
            quarters of these prompts. Subspaces that were fitted apart may overlap.
        metric: As in `align`. A function that a subspace was fitted with must be given again.
        seed: Seeds the split and the interval.

    Returns:
        The score that `align` reports, on all the prompts that were not used to refit.

    Example:
        >>> import cfinterp
        >>> from cfinterp import causal, hooks
        >>> run, site = cfinterp.load("regression"), hooks.Site("resid_post", 2, "index")
        >>> short, long = (causal.swaps(run.task, "abduct", "noise", 256, n=n) for n in (8, 24))
        >>> found = hooks.align(run.model, short, site, steps=30, controls=False)
        >>> hooks.swap_score(run.model, long, found).value > 0.5
        True
    """
    refit = count("refit", refit, 0)
    found = [alignments] if isinstance(alignments, Alignment) else list(alignments)
    swapper = Swapper(model, swaps, found, seed, bool(refit), metric)
    return swapper.refitted(refit) if refit else swapper.as_fitted()


class Swapper:
    """Each variable's subspaces, swapped from its own source. `held_out` keeps prompts to refit on."""

    def __init__(
        self,
        model: Model | Lens,
        swaps: Pairs | JointSwaps,
        found: Sequence[Alignment],
        seed: int,
        held_out: bool,
        metric: Scoring = None,
    ) -> None:
        adapter = Adapter(model)
        require(
            isinstance(swaps, Pairs | JointSwaps) and all(isinstance(a, Alignment) for a in found),
            "Give the result of `causal.swaps` or `causal.joint_swaps`, then that of `hooks.align`.",
        )
        sources = {swaps.variable: swaps.source} if isinstance(swaps, Pairs) else swaps.sources
        names = [each.variable for each in found]
        require(
            sorted(names) == sorted(sources),
            f"Give one alignment for each swapped variable, {list(sources)}, not for {names}.",
        )
        self._swaps = [
            Swap(site, basis[None].to(adapter.device), number)
            for number, each in enumerate(found)
            for site, basis in zip(each.sites, each.bases, strict=True)
        ]
        for swap in self._swaps:
            check_site(adapter, swap.site)
        metric = "top_token" if metric is None and found[0].metric == TOP_TOKEN else metric
        self._objective, self._seed = Objective.of(swaps.base, swaps.answer, adapter, metric), seed
        parts = partial(Minibatches, adapter, swaps.base, [sources[name] for name in names])
        rows = distinct_rows(swaps.base, list(sources.values()), seed)
        if held_out:
            require(
                len(rows) >= FEWEST_PAIRS,
                f"Refitting needs at least {FEWEST_PAIRS} different pairs.",
            )
            *seen, rows = three_parts([swaps.base, *sources.values()], rows)
            self._fitting = parts(torch.cat(seen), BATCH_SIZE)
        require(
            self._objective.changed.cpu()[rows].any(),
            "These swaps change no answer, so nothing can be scored.",
        )
        self._scoring = parts(rows, adapter.chunk_size(swaps.base))

    def as_fitted(self) -> Estimate:
        """The score of the subspaces as they were given."""
        return self._score([swap.bases for swap in self._swaps])

    def refitted(self, steps: int) -> Estimate:
        """The score once they have been trained together."""
        recipe = checked_recipe(steps, BATCH_SIZE, LR / 2, self._seed)
        return self._score(train_swaps(self._fitting, self._swaps, [self._objective], recipe))

    def at_random(self) -> Estimate:
        """The score of random subspaces of the same ranks."""
        given = [swap.bases for swap in self._swaps if swap.bases is not None]
        return self._score(
            [
                random_basis(b.shape[1], b.shape[2], "random subspace", self._seed, i)[None].to(b)
                for i, b in enumerate(given)
            ]
        )

    def _score(self, bases: Sequence[torch.Tensor | None]) -> Estimate:
        swaps = [swap._replace(bases=own) for swap, own in zip(self._swaps, bases, strict=True)]
        terms = [self._objective.terms(part.run(swaps)[0], part) for part in self._scoring]
        return self._objective.score(torch.cat(terms), self._seed)
