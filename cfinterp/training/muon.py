"""Muon (Jordan et al. 2024): momentum whose update is made nearly orthogonal.

`torch.optim.Muon` always iterates in bfloat16, one matrix at a time, which is slow on many CPUs.
This one does so only if asked, and takes all matrices of one shape together.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

MOMENTUM = 0.95


def orthogonalise(
    stack: Float[Tensor, "count rows columns"],
) -> Float[Tensor, "count rows columns"]:
    """Push every singular value of each matrix towards 1, by five Newton-Schulz steps."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if tall else stack
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.mT if tall else x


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
        for group in self.param_groups:
            params = group["params"]
            grads = torch.stack([param.grad for param in params])
            state = self.state[params[0]]
            if not state:
                state["momentum"] = torch.zeros_like(grads)
            momentum = state["momentum"].lerp_(grads, 1 - MOMENTUM)
            updates = orthogonalise(grads.lerp_(momentum, MOMENTUM).to(self.dtype)).to(grads.dtype)
            rate = group["lr"] * max(1, grads.shape[1] / grads.shape[2]) ** 0.5
            if group["weight_decay"]:
                torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(params, updates.unbind(), alpha=-rate)
