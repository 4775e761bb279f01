"""Muon (Jordan et al. 2024): momentum whose update is made nearly orthogonal.

`torch.optim.Muon` always iterates in bfloat16, one matrix at a time, which is slow on many CPUs.
This one does so only if asked, and takes matrices of similar shapes together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

MOMENTUM = 0.95


def orthogonalise(
    stack: Float[Tensor, "count rows columns"],
) -> Float[Tensor, "count rows columns"]:
    """Push every singular value of each matrix towards 1, by five Newton-Schulz steps."""
    if stack.shape[1] < stack.shape[2]:
        return orthogonalise(stack.mT).mT
    x = stack / stack.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x.mT.bmm(x)
        x = torch.baddbmm(
            x, x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), beta=3.4445
        )
    return x


def _orthogonalise_all(stacks: Sequence[Tensor], dtype: torch.dtype) -> None:
    """`orthogonalise` each stack in place, in as few calls as need little padding.

    Small products cost more to start than to compute. Rows of zeros change nothing, so matrices
    with the same short side share a call while each is over half as long as the longest.
    """
    tall = [stack.mT if stack.shape[1] < stack.shape[2] else stack for stack in stacks]
    calls: list[list[Tensor]] = []
    for stack in sorted(tall, key=lambda each: (each.shape[2], -each.shape[1])):
        first = calls[-1][0] if calls else None
        if (
            first is None
            or stack.shape[2] != first.shape[2]
            or 2 * stack.shape[1] <= first.shape[1]
        ):
            calls.append([])
        calls[-1].append(stack)
    for members in calls:
        counts = [len(stack) for stack in members]
        padded = members[0].new_zeros(sum(counts), *members[0].shape[1:], dtype=dtype)
        for stack, slot in zip(members, padded.split(counts), strict=True):
            slot[:, : stack.shape[1]] = stack
        for stack, slot in zip(members, orthogonalise(padded).split(counts), strict=True):
            stack.copy_(slot[:, : stack.shape[1]])


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum, for two-dimensional parameters."""

    def __init__(
        self, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0, half: bool = False
    ) -> None:
        self.dtype = torch.bfloat16 if half else torch.float32
        by_shape = defaultdict(list)
        for param in params:
            by_shape[param.shape].append(param)
        groups = [{"params": same} for same in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        updates = []
        for group in self.param_groups:
            grads = torch.stack([param.grad for param in group["params"]])
            state = self.state[group["params"][0]]
            if not state:
                state["momentum"] = torch.zeros_like(grads)
            momentum = state["momentum"].lerp_(grads, 1 - MOMENTUM)
            updates.append(grads.lerp_(momentum, MOMENTUM))
        _orthogonalise_all(updates, self.dtype)
        for group, update in zip(self.param_groups, updates, strict=True):
            rate = group["lr"] * max(1, update.shape[1] / update.shape[2]) ** 0.5
            if group["weight_decay"]:
                torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(group["params"], update.unbind(), alpha=-rate)
