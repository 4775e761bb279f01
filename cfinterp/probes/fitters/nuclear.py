"""The linear probe of Pimentel et al. (2020), whose complexity is its nuclear norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.options import at_least
from cfinterp.probes.fitters.base import Params, Probe, Problem
from cfinterp.probes.fitters.descent import (
    DescentProbe,
    ProbeEnsemble,
    dropout_masks,
    dropped_linear,
    initial,
)
from cfinterp.probes.fitters.linear import linear, nuclear_norm


@dataclass(frozen=True)
class Nuclear(DescentProbe):
    """Inputs scaled to unit length; mean cross-entropy in bits + penalty × ‖[W | b]‖⁎.

    Args:
        penalty: The weight of the nuclear norm, which is the sum of the singular values.
        dropout: The share of inputs dropped in training.
        epochs: Passes over the training rows. This and Adam's other options are as in `MLP`.
    """

    name = "nuclear"
    standardise = False
    takes_real_values = False

    penalty: float = 0.0
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 0, "penalty")

    @classmethod
    def grid(cls) -> list[Probe]:
        return [cls(penalty, lr=0.03) for penalty in (0.0, 2.0**-10, 2.0**-7, 2.0**-4)]

    @classmethod
    def ensemble(cls, settings: Sequence[Any], problem: Problem) -> ProbeEnsemble:
        return _NuclearEnsemble(settings, problem)

    def apply(
        self, params: Params, x: Float[Tensor, "site rows dim"]
    ) -> Float[Tensor, "site labelling output rows"]:
        return linear(params["weight"], _inputs(x))

    def complexity(self, params: Params) -> Float[Tensor, "site labelling"]:
        return nuclear_norm(params["weight"])

    def weights(self, params: Params) -> Float[Tensor, "site labelling output dim"]:
        return params["weight"][..., :-1]


def _inputs(x: Float[Tensor, "site rows dim"]) -> Float[Tensor, "site rows wide"]:
    """Unit length, and a last column of ones for the bias."""
    return F.pad(F.normalize(x, dim=-1), (0, 1), value=1.0)


class _NuclearEnsemble(ProbeEnsemble):
    def __init__(self, settings: Sequence[Nuclear], problem: Problem) -> None:
        (sites, _, dim), labellings = problem.x.shape, len(problem.y)
        self.rates = problem.x.new_tensor([probe.dropout for probe in settings])
        self.drops = any(probe.dropout for probe in settings)
        # The engine's loss is in nats, so the penalty is scaled to match.
        penalties = problem.x.new_tensor([math.log(2) * probe.penalty for probe in settings])
        self.penalties = penalties.repeat_interleave(labellings)[:, None]
        start = initial(seeded("nuclear", problem.seed), dim, problem.outputs, dim + 1)
        self.params = {"weight": start.to(problem.x).repeat(sites, len(self.penalties), 1, 1)}

    def forward(
        self, x: Float[Tensor, "site rows dim"], noise: torch.Generator | None
    ) -> Float[Tensor, "site member output rows"]:
        weight, x = self.params["weight"], _inputs(x)
        if noise is None or not self.drops:
            return linear(weight, x)
        masks = dropout_masks(self.rates, noise, *x.shape[1:])
        masks[..., -1] = 1
        return dropped_linear(weight, x, masks)

    def regularise(self) -> None:
        """The nuclear norm's gradient is U Vᵀ = (W Wᵀ)^(-1/2) W, which needs no full SVD."""
        weight = self.params["weight"]
        gram = weight @ weight.mT
        parts = torch.linalg.eigh(gram.cpu() if gram.is_mps else gram)  # MPS has no kernel for it
        values, vectors = (part.to(weight.device) for part in parts)
        scales = self.penalties * values.maximum(1e-6 * values[..., -1:] + 1e-20).rsqrt()
        whiten = (vectors * scales[..., None, :]) @ vectors.mT
        if weight.grad is not None:
            weight.grad.flatten(0, 1).baddbmm_(whiten.flatten(0, 1), weight.flatten(0, 1))

    def separate(self, params: Params) -> list[Params]:
        return [{"weight": part} for part in params["weight"].chunk(len(self.rates), 1)]
