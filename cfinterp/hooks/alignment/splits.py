"""Keeping the pairs that are scored apart from those that are fitted."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.hooks.core.repeats import PROMPT_FIELDS, prompt_keys, prompt_numbers
from cfinterp.tasks import Batch
from cfinterp.tasks.batch import HELD_OUT_LATENT

FEWEST_PAIRS = 16
MOST_REUSED = 0.1
"""The share of the scored pairs that may have a prompt of the fitted ones, without a warning."""


def distinct_rows(base: Batch, sources: Sequence[Batch], seed: int) -> Int[Tensor, " rows"]:
    """The pairs in a random order, without repeats, so that none is both fitted and scored."""
    sizes = [len(each) for each in sources]
    require(
        len(base) and set(sizes) == {len(base)},
        f"Give a source for each base prompt. There are {len(base)} bases, and sources for {sizes}.",
    )
    groups = list(zip(*map(prompt_keys, (base, *sources)), strict=True))
    order = torch.randperm(len(base), generator=seeded("alignment split", seed)).tolist()
    return torch.tensor(list({groups[row]: row for row in order}.values()))


def three_parts(batches: Sequence[Batch], order: Int[Tensor, " rows"]) -> tuple[Tensor, ...]:
    """Five eighths of the pairs to fit, an eighth to choose and a quarter to score.

    The scored pairs share no prompt with the rest, if the task holds prompts out or if prompts recur
    only within small groups of pairs.
    """
    apart = _held_out(batches, order)
    apart = _small_groups(batches, order) if apart is None else apart
    if apart is not None and len(order) / 10 <= apart.sum() <= len(order) / 2:
        rest = order[~apart]
        return *rest.tensor_split([5 * len(rest) // 6]), order[apart]
    parts = order.tensor_split([5 * len(order) // 8, 3 * len(order) // 4])
    _warn_of_reuse(batches, parts[0], parts[2])
    return tuple(parts)


def _held_out(batches: Sequence[Batch], order: Tensor) -> Tensor | None:
    marks = [batch.latents.get(HELD_OUT_LATENT) for batch in batches]
    if marks[0] is None or not all(m is not None and torch.equal(m, marks[0]) for m in marks):
        return None
    return marks[0].cpu().reshape(len(batches[0]), -1).any(1)[order]


def _small_groups(batches: Sequence[Batch], order: Tensor) -> Tensor | None:
    """A quarter of the pairs, in whole groups. Large groups would make it unlike the rest."""
    ends = prompt_numbers(*batches).numpy()
    base, *sources = ends[:, order.numpy()]
    joined = np.tile(base, len(sources)), np.concatenate(sources)
    links = coo_array((np.ones(len(joined[0])), joined), shape=(ends.max() + 1,) * 2)
    groups = connected_components(links, directed=False)[1][base]
    sizes = np.bincount(groups)
    if not 1 < sizes.max() <= max(2, len(order) / 50):
        return None
    shuffled = torch.randperm(len(sizes), generator=seeded("groups", int(order[0]))).numpy()
    return torch.from_numpy(np.isin(groups, shuffled[sizes[shuffled].cumsum() <= len(order) / 4]))


def _warn_of_reuse(
    batches: Sequence[Batch], fitted: Int[Tensor, " fitted"], scored: Int[Tensor, " scored"]
) -> None:
    """A subspace can learn each prompt's value by heart, and score well on new pairings of them."""
    prompts = list(zip(*map(prompt_keys, batches), strict=True))
    seen = {key for row in fitted.tolist() for key in prompts[row]}
    reused = [not seen.isdisjoint(prompts[row]) for row in scored.tolist()]
    if (share := sum(reused) / len(reused)) > MOST_REUSED:
        warnings.warn(
            f"{share:.0%} of the scored pairs have a base or a source that is also in a fitted pair, "
            "so the score may not hold for new prompts. Use each prompt once, or score other prompts "
            "with `hooks.swap_score`.",
            stacklevel=2,
        )


def same_prompts(one: Batch, other: Batch) -> bool:
    """Whether the model cannot tell two batches apart, and their positions have the same names."""
    both = [(getattr(one, name), getattr(other, name)) for name in PROMPT_FIELDS]
    both += [
        (one.positions.get(n), other.positions.get(n)) for n in one.positions | other.positions
    ]
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in both)
