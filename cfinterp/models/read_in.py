"""The input embedding: real values, learned tokens, segments and positions."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from cfinterp.errors import InputError, require
from cfinterp.models.config import ModelConfig
from cfinterp.tasks import Batch, Spec

EMBEDDING_STD = 0.3


def gaussian(generator: torch.Generator, std: float, *shape: int) -> nn.Parameter:
    """A parameter drawn without touching the global random state."""
    return nn.Parameter(std * torch.randn(shape, generator=generator))


def exact_product(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "*batch d_out"]:
    """A product that TF32 cannot round: on CUDA it is taken in float64."""
    return (x.double() @ weight.double()).to(x.dtype) if x.is_cuda else x @ weight


class OutputUnits(nn.Module):
    """Takes the read-out's values to the task's units: `outputs * scale + location`."""

    location: Tensor
    scale: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        location, scale = torch.tensor(spec.output_units or [(0.0, 1.0)]).T
        self.register_buffer("location", location.clone(), persistent=False)
        self.register_buffer("scale", scale * spec.output_scale, persistent=False)

    def forward(self, outputs: Float[Tensor, "*batch output"]) -> Float[Tensor, "*batch output"]:
        return torch.addcmul(self.location, outputs, self.scale)


class ReadIn(nn.Module):
    """Turns a batch into the two terms whose sum enters the first block."""

    inverse_scales: Tensor
    units: Tensor

    def __init__(self, config: ModelConfig, spec: Spec, generator: torch.Generator) -> None:
        super().__init__()
        self.spec, self.shared = spec, config.read_in == "shared"
        width, std = config.d_model, EMBEDDING_STD
        self.tokens = gaussian(generator, std, spec.n_tokens, width)
        self.positions = self.segments = self.values = None
        if config.positions == "learned":
            self.positions = gaussian(generator, std, spec.n_ctx, width)
        if spec.n_segments:
            self.segments = gaussian(generator, std, spec.n_segments, width)
        if spec.d_input:
            maps = 1 if self.shared else len(spec.scales)
            self.values = gaussian(generator, std / spec.d_input**0.5, maps * spec.d_input, width)
        if config.embedding_init == "sinusoidal":
            self._start_as_sinusoids(width // 8)
        # Row i scales a value of token id i into its own slot; learned tokens have a row of zeros.
        slots = torch.eye(spec.n_tokens, len(spec.scales)) / torch.tensor(spec.scales)
        slots = slots.sum(1, keepdim=True) if self.shared else slots
        self.register_buffer("inverse_scales", slots, persistent=False)
        if spec.input_units:
            plain = [((0.0, 1.0),) * spec.d_input] * (spec.n_tokens - len(spec.input_units))
            units = torch.tensor([*spec.input_units, *plain])
            self.register_buffer("units", units, persistent=False)

    @torch.no_grad()
    def _start_as_sinusoids(self, waves: int) -> None:
        """Give steps and counting tokens a smooth code each, in separate channels.

        What a head learns about looking up one number then carries over to its neighbours. No
        head starts out linking the two codes, and both go on learning.
        """
        rates = torch.logspace(math.log10(2), math.log10(0.03), waves)

        def code(numbers: Int[Tensor, " count"]) -> Float[Tensor, "count channel"]:
            angles = numbers[:, None] * rates
            return 2 * EMBEDDING_STD * torch.cat([angles.sin(), angles.cos()], 1)

        self.tokens[:, : 4 * waves] = 0
        if self.spec.counting_from is not None:
            counting = self.tokens[self.spec.counting_from :]
            counting.copy_(counting[0] + counting / 2)
            counting[:, 2 * waves : 4 * waves] = code(torch.arange(len(counting)))
        if self.positions is not None:
            self.positions.div_(2)
            self.positions[:, : 2 * waves] = code(torch.arange(self.spec.n_ctx) // self.spec.stride)
            self.positions[:, 2 * waves : 4 * waves] = 0

    def content(self, batch: Batch) -> Float[Tensor, "batch pos d_model"]:
        """Everything but the position: what TransformerLens calls `hook_embed`."""
        ids = token_ids(batch)
        if self.values is None:
            embedded = F.embedding(ids, self.tokens)
        else:
            inputs = batch.inputs
            if self.spec.input_units:
                location, scale = self.units[ids].unbind(-1)
                inputs = (inputs - location) / scale
            slotted = self.inverse_scales[ids][..., None] * inputs[..., None, :]
            if self.shared:
                ids = ids * (ids >= len(self.spec.scales))
            values = exact_product(slotted.flatten(-2).to(self.values.dtype), self.values)
            embedded = F.embedding(ids, self.tokens) + values
        if self.segments is not None and batch.segment_ids is not None:
            embedded = embedded + F.embedding(batch.segment_ids, self.segments).sum(2)
        return embedded

    def position(self, batch: Batch) -> Float[Tensor, "batch pos d_model"] | None:
        """`hook_pos_embed`; None for a rotary model."""
        if self.positions is None:
            return None
        return F.embedding(position_ids(batch), self.positions).expand(len(batch), -1, -1)

    def forward(self, batch: Batch) -> Float[Tensor, "batch pos d_model"]:
        content, position = self.content(batch), self.position(batch)
        return content if position is None else content + position

    def check(self, batch: Batch) -> None:
        """Refuse inputs of a kind that this model does not read."""
        shape, real = list(batch.inputs.shape), batch.inputs.is_floating_point()
        if not self.spec.d_input:
            require(not real, "This model reads token ids, [batch, pos], not real values.")
        elif not real or shape[2:] != [self.spec.d_input]:
            raise InputError(
                f"This model reads real values, [batch, pos, {self.spec.d_input}], not {shape}. "
                "Make the batch with its own task: `run.task.sample` or `run.task.prompt`."
            )
        require(
            batch.encoding is None or batch.encoding[:-1] == self.spec.encoding[:-1],
            "These prompts come from a task with other tokens or outputs than this model's. Make "
            "the batch with its own task: `run.task.sample` or `run.task.prompt`.",
        )
        self.spec.check_meaning(batch.encoding or self.spec.encoding)
        require(batch.inputs.isfinite().all(), "The inputs hold NaN or infinity; remove them.")
        require(
            batch.visible is None,
            "Packed batches are for training only; `task.sample` makes ordinary prompts.",
        )


def token_ids(batch: Batch) -> Int[Tensor, "batch pos"]:
    """The id that selects each token's learned vector."""
    if not batch.inputs.is_floating_point():
        return batch.inputs
    if batch.token_ids is not None:
        return batch.token_ids
    return torch.zeros_like(batch.inputs[..., 0], dtype=torch.long)


def position_ids(batch: Batch) -> Int[Tensor, "#batch pos"]:
    """Each token's position."""
    if batch.position_ids is not None:
        return batch.position_ids
    return torch.arange(batch.length, device=batch.inputs.device)[None]
