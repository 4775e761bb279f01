"""Fitting many subspaces in the same passes, by Adam on orthonormal bases."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.arguments import count
from cfinterp.devices import seeded
from cfinterp.errors import DivergenceError, require, require_choice
from cfinterp.hooks.alignment.objective import Objective, Scoring
from cfinterp.hooks.core.sites import Site
from cfinterp.hooks.core.swapping import Bases, Minibatches, Swap
from cfinterp.hooks.core.sweeps import Advance

STEPS, BATCH_SIZE, LR = 100, 64, 0.6


class Recipe(NamedTuple):
    """The settings of every fit."""

    steps: int
    batch_size: int
    lr: float
    """About how far a step moves each basis vector, whatever the site's width."""
    seed: int
    method: str = "trained"
    """`trained` through the model from a random start, `linear`, or `refined`: one, then the other."""
    metric: Scoring = None


def checked_recipe(
    steps: int, batch_size: int, lr: float, seed: int, method: str = "trained"
) -> Recipe:
    """The settings of a search, or a refusal."""
    steps, batch_size = count("steps", steps, most=10**7), count("batch_size", batch_size)
    require_choice("method", method, ("trained", "linear"))
    require(0 < lr < torch.inf, f"lr must be a positive number, not {lr!r}.")
    return Recipe(steps, batch_size, lr, seed, method)


def orthonormal(vectors: Float[Tensor, "*copy width rank"]) -> Float[Tensor, "*copy width rank"]:
    """The Gram-Schmidt basis, whose first k columns span the first k vectors."""
    basis, triangle = torch.linalg.qr(vectors.cpu() if vectors.is_mps else vectors)
    flipped = triangle.diagonal(dim1=-2, dim2=-1)[..., None, :] < 0
    return (-basis).where(flipped, basis).to(vectors.device)


def random_basis(width: int, rank: int, *key: int | str) -> Float[Tensor, "width rank"]:
    """A uniformly random subspace. Its first columns do not depend on the rank."""
    columns = [torch.randn(width, generator=seeded(*key, column)) for column in range(rank)]
    return orthonormal(torch.stack(columns, 1))


def stacked(bases: Sequence[Float[Tensor, "width _"]]) -> Bases:
    """Bases of any ranks as the copies of one pass."""
    return torch.nn.utils.rnn.pad_sequence([basis.T for basis in bases], batch_first=True).mT


def fit_bases(
    parts: Minibatches,
    sites: Sequence[Site],
    fits: Sequence[tuple[Objective, Sequence[Tensor]]],
    recipe: Recipe,
    advance: Advance = lambda _: None,
) -> list[list[Tensor]]:
    """Train each (objective, starting basis at every site). No fit depends on the others."""
    starts = [Swap(site, stacked([own[i] for _, own in fits])) for i, site in enumerate(sites)]
    bases = train_swaps(parts, starts, [objective for objective, _ in fits], recipe, advance)
    return [
        [basis[i, :, : own[0].shape[1]].contiguous() for basis in bases]
        for i, (_, own) in enumerate(fits)
    ]


def train_swaps(
    parts: Minibatches,
    starts: Sequence[Swap],
    objectives: Sequence[Objective],
    recipe: Recipe,
    advance: Advance = lambda _: None,
) -> list[Tensor]:
    """Train the bases of these swaps through the model, each copy on its own objective."""

    def loss(step: int, bases: list[Tensor]) -> Tensor:
        part = parts[step % len(parts)]
        outputs = part.run([s._replace(bases=b) for s, b in zip(starts, bases, strict=True)], True)
        advance(len(objectives) / recipe.steps)
        return torch.stack(
            [o.loss(x, part) for o, x in zip(objectives, outputs, strict=True)]
        ).sum()

    given = [start.bases for start in starts if start.bases is not None]
    return descend(given, loss, recipe.steps, recipe.lr)


def descend(
    starts: Sequence[Bases], loss: Callable[[int, list[Tensor]], Tensor], steps: int, lr: float
) -> list[Tensor]:
    """Minimise `loss(step, bases)` by Adam, keeping the bases orthonormal."""
    shapes = [start.shape for start in starts]
    # Bases of one shape are stacked, so that a step costs no more for many sites than for one.
    groups = {shape: [i for i, own in enumerate(shapes) if own == shape] for shape in shapes}
    bases = [torch.stack([starts[i] for i in own]).requires_grad_() for own in groups.values()]
    used = [basis.detach().any(-2, keepdim=True) for basis in bases]
    optimiser = torch.optim.Adam([{"params": [basis]} for basis in bases], 0, (0.8, 0.95), 1e-30)

    def in_order(stacks: Sequence[Tensor]) -> list[Tensor]:
        found = dict(zip(itertools.chain(*groups.values()), itertools.chain(*stacks), strict=True))
        return [found[i] for i in range(len(starts))]

    for step in range(steps):
        with torch.enable_grad():
            inside = [basis * columns for basis, columns in zip(bases, used, strict=True)]
            # Asking for these alone leaves the weights' gradients uncomputed and untouched.
            total = loss(step, in_order(inside))
            gradients = torch.autograd.grad(total, bases, materialize_grads=True)
        rate = lr * min(1, 1.5 * (1 - step / steps))
        with torch.no_grad():
            for group, own, gradient in zip(optimiser.param_groups, inside, gradients, strict=True):
                group["lr"] = rate * own.shape[-2] ** -0.5
                # The part of the gradient inside the subspace would only rotate its basis.
                group["params"][0].grad = gradient - own @ (own.mT @ gradient)
            optimiser.step()
            for basis in bases:
                basis.copy_(orthonormal(basis))
    if not all(basis.isfinite().all() for basis in bases):
        raise DivergenceError(
            "The gradients of the search are not finite. Load the model in float32, and check that "
            "its outputs on these prompts are finite."
        )
    return in_order([b.detach() * columns for b, columns in zip(bases, used, strict=True)])
