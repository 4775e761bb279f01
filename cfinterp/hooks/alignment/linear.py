"""Fitting subspaces to a first-order model of the swap, with no further pass through the network.

Swapping the subspace B changes an output by about (g·B)(Bᵀd), where g is the output's gradient at
the site and d is the source's activation less the base's. One backward pass gives g at every site.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.alignment.fitting import descend, stacked
from cfinterp.hooks.alignment.objective import MetricObjective, Objective
from cfinterp.hooks.core.sites import Site
from cfinterp.hooks.core.swapping import Minibatches

STEPS, LR = 30, 0.3
MOST_OUTPUTS, MOST_BYTES = 64, 2**32
"""Each real output takes a backward pass, and every gradient is kept."""


class Tangent(NamedTuple):
    """The first-order model of swaps at one site."""

    gradients: Float[Tensor, "output pair k width"]
    gaps: Float[Tensor, "pair k width"]

    def changes(self, bases: Float[Tensor, "copy width rank"]) -> Float[Tensor, "output pair copy"]:
        """What swapping each subspace would do."""
        side_by_side = bases.transpose(0, 1).flatten(1)
        products = (self.gradients @ side_by_side) * (self.gaps @ side_by_side)
        return products.unflatten(-1, (len(bases), -1)).sum((2, 4))

    def directions(self, aim: Float[Tensor, "output pair"]) -> Float[Tensor, "width width"]:
        """Directions, from the one whose swap moves the outputs furthest along `aim` downwards."""
        pull = torch.einsum("op,opkw->pkw", aim, self.gradients).flatten(0, 1)
        moments = (pull.T @ self.gaps.flatten(0, 1)).cpu().double()
        require(
            moments.isfinite().all(), "The gradients are not finite. Load the model in float32."
        )
        return torch.linalg.eigh(moments + moments.T).eigenvectors.flip(1).float().to(pull.device)


class Linearised:
    """The gradients on the fitted pairs. Real outputs share them, and each set of classes has its own."""

    def __init__(self, parts: Minibatches) -> None:
        self._parts, self._rows = parts, parts.rows
        self._sites: dict[int, Site] = {}
        self._tangents: dict[tuple[int, Objective | None], Tangent] = {}
        self._margins: dict[Objective, Tensor] = {}

    def expect(self, sites: Sequence[Site]) -> None:
        """Name sites that will be fitted, so that one pass serves them all."""
        self._sites |= {id(site): site for site in sites}

    def fit(
        self, sites: Sequence[Site], fits: Sequence[tuple[Objective, int]]
    ) -> list[list[Tensor]]:
        """For each (objective, rank), a basis at every site."""
        self._measure(sites, list(dict.fromkeys(objective for objective, _ in fits)))
        groups: dict[Objective | None, list[int]] = {}
        for number, (objective, _) in enumerate(fits):
            groups.setdefault(_key(objective), []).append(number)
        found: dict[int, list[Tensor]] = {}
        for key, numbers in groups.items():
            tangents = [self._tangents[id(site), key] for site in sites]
            found |= zip(numbers, self._fit(tangents, [fits[i] for i in numbers]), strict=True)
        return [found[number] for number in range(len(fits))]

    def _fit(
        self, tangents: list[Tangent], fits: list[tuple[Objective, int]]
    ) -> list[list[Tensor]]:
        first, rows = fits[0][0], self._rows.to(tangents[0].gaps.device)
        aims = {each: _aim(each, rows) for each, _ in fits}
        directions = {each: [t.directions(aim) for t in tangents] for each, aim in aims.items()}
        bases = [
            stacked([directions[each][i][:, :rank] for each, rank in fits])
            for i in range(len(tangents))
        ]
        wanted = torch.stack([aims[each] for each, _ in fits], -1)

        def loss(_: int, inside: list[Tensor]) -> Tensor:
            change = torch.stack([t.changes(b) for t, b in zip(tangents, inside, strict=True)]).sum(
                0
            )
            if first.fits_change:
                return (change - wanted).square().sum()
            return F.softplus(-self._margins[first][:, None] - change[0]).sum()

        # If every pair should change its class, the leading directions are already the best.
        if first.fits_change or not (wanted.all() or isinstance(first, MetricObjective)):
            bases = descend(bases, loss, STEPS, LR)
        return [[b[i, :, :rank].contiguous() for b in bases] for i, (_, rank) in enumerate(fits)]

    def _measure(self, needed: Sequence[Site], objectives: list[Objective]) -> None:
        self.expect(needed)
        keys = list(dict.fromkeys(map(_key, objectives)))
        keys = [key for key in keys if any((id(s), key) not in self._tangents for s in needed)]
        if not keys:
            return
        sites = [
            s for s in self._sites.values() if any((id(s), k) not in self._tangents for k in keys)
        ]
        objectives = [key or objectives[0] for key in keys]
        outputs = objectives[0].wanted[0].numel() if objectives[0].fits_change else len(keys)
        widths = sum(self._parts[0].lent(site).values[0].numel() for site in sites)
        require(
            (outputs <= MOST_OUTPUTS or not objectives[0].fits_change)
            and 4 * (outputs + 1) * widths * len(self._rows) <= MOST_BYTES,
            f"The linear search keeps a gradient for each of {outputs} outputs at {len(sites)} sites "
            'for every pair, which is too many. Give fewer sites or pairs, or use method="trained".',
        )
        found, margins = [], []
        for part in self._parts:
            numbers = partial(_numbers, objectives, part.rows, part.replay.outputs)
            found.append(part.linearised(sites, numbers))
            margins.append(numbers(part.replay.outputs))
        for site, parts in zip(sites, zip(*found, strict=True), strict=True):
            gradients, gaps = torch.cat([p[0] for p in parts], 1), torch.cat([p[1] for p in parts])
            for key, own in zip(keys, gradients.chunk(len(keys)), strict=True):
                self._tangents[id(site), key] = Tangent(own, gaps)
        if not objectives[0].fits_change:
            self._margins |= zip(objectives, torch.cat(margins).T, strict=True)


def _key(objective: Objective) -> Objective | None:
    return None if objective.fits_change else objective


def _numbers(
    objectives: Sequence[Objective], rows: Tensor, unswapped: Tensor, outputs: Tensor
) -> Float[Tensor, "batch number"]:
    if objectives[0].fits_change:
        read = objectives[0].weights[rows][..., None] > 0
        return (outputs / objectives[0].scales).where(read, 0).flatten(1)
    return torch.stack([each.margin(outputs, unswapped, rows) for each in objectives], 1)


def _aim(objective: Objective, rows: Tensor) -> Float[Tensor, "output pair"]:
    """The change that each number should make; for a class, 1 where the margin should rise."""
    if objective.fits_change:
        return objective.wanted[rows].flatten(1).T
    return objective.changed[rows].float()[None]
