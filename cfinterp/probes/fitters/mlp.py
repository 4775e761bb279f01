"""MLP probes of any depth. Settings of different widths train together, padded to the widest."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.probes.fitters.base import Params, Problem
from cfinterp.probes.fitters.descent import (
    DescentProbe,
    ProbeEnsemble,
    dropout_masks,
    dropped_linear,
    initial,
)
from cfinterp.probes.fitters.linear import linear

MAX_WIDTH = 8192


@dataclass(frozen=True)
class MLP(DescentProbe):
    """Each hidden layer is linear, ReLU, optional batch norm, dropout. Complexity is its size.

    It is trained by AdamW, and keeps the epoch with the least validation loss.

    Args:
        hidden: The width of each hidden layer; () is a linear probe.
        dropout: The share of hidden units dropped in training.
        batch_norm: Normalise each hidden layer over the minibatch.
        input_dropout: The share of inputs dropped in training.
        epochs: Passes over the training rows.
        batch_size: Rows in a step.
        lr: The learning rate.
        weight_decay: AdamW's decay.
        cuts: Shares of training at which the rate falls tenfold.
        mixed_precision: Use bfloat16 products where the device has them. It pays for wide layers.
    """

    name = "mlp"

    hidden: tuple[int, ...] = (128,)
    dropout: float = 0.0
    batch_norm: bool = False
    input_dropout: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(isinstance(width, int) and 1 <= width <= MAX_WIDTH for width in self.hidden),
            f"Each hidden width must be a whole number from 1 to {MAX_WIDTH}, not {self.hidden}.",
        )

    @property
    def structure(self) -> Hashable:
        """Widths share an ensemble up to 32, and beyond that within a factor of two."""
        return self.batch_norm, tuple(max(width - 1, 31).bit_length() for width in self.hidden)

    @classmethod
    def ensemble(cls, settings: Sequence[Any], problem: Problem) -> ProbeEnsemble:
        return _MLPEnsemble(settings, problem)

    def apply(
        self, params: Params, x: Float[Tensor, "site rows dim"]
    ) -> Float[Tensor, "site labelling output rows"]:
        return _forward(params, linear(params["weight0"], x), len(self.hidden), None)

    def describe(self, params: Params, site: int, labelling: int) -> str:
        return super().describe(params, site, labelling).removesuffix(" input_dropout=0")

    def weights(self, params: Params) -> Float[Tensor, "site labelling output dim"]:
        return super().weights(params) if self.hidden else params["weight0"]


def _forward(
    params: Params,
    h: Float[Tensor, "site member width rows"],
    depth: int,
    masks: list[Tensor | None] | None,
) -> Float[Tensor, "site member output rows"]:
    """All that follows the first product. Training mode if `masks`, one for each hidden layer, are given."""
    h = h.add_(params["bias0"])
    for layer in range(depth):
        h = h.relu_()
        if f"gain{layer}" in params:
            names = ("_mean", "_variance", "gain", "shift")
            mean, variance, gain, shift = (params[f"{name}{layer}"].reshape(-1) for name in names)
            flat = h.reshape(1, -1, h.shape[-1])
            training = masks is not None and h.shape[-1] > 1
            h = F.batch_norm(flat, mean, variance, gain, shift, training).view(h.shape)
        if masks is not None and (mask := masks[layer]) is not None:
            h = h * mask.to(h.dtype)
        h = (params[f"weight{layer + 1}"] @ h).add_(params[f"bias{layer + 1}"])
    return h


class _MLPEnsemble(ProbeEnsemble):
    """A padded unit has zero weights in and out, so it gets no gradient and stays silent."""

    def __init__(self, settings: Sequence[MLP], problem: Problem) -> None:
        (sites, _, dim), labellings = problem.x.shape, len(problem.y)
        self.depth = len(settings[0].hidden)
        rates = problem.x.new_tensor([probe.dropout for probe in settings])
        alike = len({probe.dropout for probe in settings}) == 1
        self.rates = rates[:1] if alike else rates.repeat_interleave(labellings)
        self.drops = any(probe.dropout for probe in settings)
        self.input_rates = problem.x.new_tensor([probe.input_dropout for probe in settings])
        self.drops_inputs = any(probe.input_dropout for probe in settings)
        starts = [_start(probe, dim, problem.outputs, problem.seed) for probe in settings]
        self.shapes = [{name: tensor.shape for name, tensor in start.items()} for start in starts]
        self.params = {}
        for name in starts[0]:
            rows, columns = (max(shapes[name][axis] for shapes in self.shapes) for axis in (0, 1))
            padded = [
                F.pad(s[name], (0, columns - s[name].shape[1], 0, rows - len(s[name])))
                for s in starts
            ]
            members = torch.stack(padded).repeat_interleave(labellings, 0)
            self.params[name] = members.to(problem.x).repeat(sites, 1, 1, 1)

    def forward(
        self, x: Float[Tensor, "site rows dim"], noise: torch.Generator | None
    ) -> Float[Tensor, "site member output rows"]:
        weight = self.params["weight0"]
        if noise is None:
            return _forward(self.params, linear(weight, x), self.depth, None)
        h = (
            dropped_linear(weight, x, dropout_masks(self.input_rates, noise, *x.shape[1:]))
            if self.drops_inputs
            else linear(weight, x)
        )
        widths = [self.params[f"bias{layer}"].shape[2] for layer in range(self.depth)]
        masks = [
            dropout_masks(self.rates, noise, w, x.shape[1]) if self.drops else None for w in widths
        ]
        return _forward(self.params, h, self.depth, masks)

    def separate(self, params: Params) -> list[Params]:
        parts = {name: tensor.chunk(len(self.shapes), 1) for name, tensor in params.items()}
        return [
            {
                name: parts[name][index][..., :rows, :columns]
                for name, (rows, columns) in shapes.items()
            }
            for index, shapes in enumerate(self.shapes)
        ]


def _start(probe: MLP, dim: int, outputs: int, seed: int) -> Params:
    generator, params = seeded("mlp", seed, *probe.hidden), {}
    for layer, (fan_in, width) in enumerate(itertools.pairwise((dim, *probe.hidden, outputs))):
        params[f"weight{layer}"] = initial(generator, fan_in, width, fan_in)
        params[f"bias{layer}"] = initial(generator, fan_in, width, 1)
        if probe.batch_norm and layer < len(probe.hidden):
            for name, value in (("_mean", 0.0), ("_variance", 1.0), ("gain", 1.0), ("shift", 0.0)):
                params[f"{name}{layer}"] = torch.full((width, 1), value)
    return params
