"""One change to an activation, and the hooks that apply such changes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cfinterp.hooks.sites import hook_name


class Edit(NamedTuple):
    """Put `values` in place of a site's activation, at some heads and positions or at all."""

    site: str
    layer: int
    values: Float[Tensor, "..."]
    """Broadcasts to the whole activation."""
    heads: Sequence[int] | None = None
    at: Int[Tensor, "batch ..."] | None = None
    """Positions in each prompt; -1 is none."""

    def apply(self, activation: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos ..."]:
        """The edited activation, as a new tensor."""
        chosen = position_mask(self.at, activation)
        if self.heads is not None:
            in_heads = torch.zeros(activation.shape[2], 1, dtype=torch.bool)
            in_heads[list(self.heads)] = True
            chosen = chosen & in_heads.to(activation.device, non_blocking=True)
        return torch.where(chosen, self.values.to(activation), activation)


def position_mask(
    at: Int[Tensor, "batch ..."] | None, activation: Float[Tensor, "batch pos ..."]
) -> Bool[Tensor, "..."]:
    """True at the positions `at`, or everywhere for None, shaped to broadcast to the activation."""
    if at is None:
        return torch.ones((), dtype=torch.bool, device=activation.device)
    size, length = activation.shape[:2]
    marks = F.pad(torch.zeros(size, length, dtype=torch.bool, device=at.device), (1, 0))
    marks = marks.scatter(1, at.reshape(size, -1) + 1, True)[:, 1:]
    return marks.to(activation.device).reshape(size, length, *[1] * (activation.ndim - 2))


def edit_hooks(cells: Sequence[Sequence[Edit]]) -> list[tuple[str, Callable[..., Tensor]]]:
    """Hooks for a batch made of one copy of the prompts for each cell, each with its own edits."""
    by_hook: dict[str, list[tuple[int, Edit]]] = defaultdict(list)
    for copy, cell in enumerate(cells):
        for edit in cell:
            by_hook[hook_name(edit.site, edit.layer)].append((copy, edit))

    def hook_for(edits: list[tuple[int, Edit]]) -> Callable[..., Tensor]:
        def change(activation: Float[Tensor, "batch ..."], hook: Any) -> Float[Tensor, "batch ..."]:
            copies = list(activation.chunk(len(cells)))
            for copy, edit in edits:
                copies[copy] = edit.apply(copies[copy])
            return torch.cat(copies)

        return change

    return [(name, hook_for(edits)) for name, edits in by_hook.items()]
