"""The weights of a transformer, and the fast way through them that training takes.

It has no hooks. It differs from TransformerLens's pass in one product for Q, K and V, fused
attention, packed queries, and a last block computed only where there is loss.
"""

import contextlib

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from cfinterp.errors import require
from cfinterp.models.config import ModelConfig
from cfinterp.models.products import linear
from cfinterp.models.read_in import OutputUnits, ReadIn, exact_product, gaussian, position_ids
from cfinterp.tasks import Batch, Spec

ROTARY_BASE = 10_000


class Affine(nn.Module):
    """`nn.Linear`, initialised from a private generator."""

    def __init__(
        self, d_in: int, d_out: int, generator: torch.Generator, gain: float, bias: bool = True
    ) -> None:
        super().__init__()
        self.weight = gaussian(generator, gain / d_in**0.5, d_out, d_in)
        self.bias = nn.Parameter(torch.zeros(d_out)) if bias else None

    def forward(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        return linear(x, self.weight, self.bias)


class Block(nn.Module):
    """Pre-norm attention, then a pre-norm MLP."""

    def __init__(self, config: ModelConfig, generator: torch.Generator) -> None:
        super().__init__()
        self.config = config
        width, heads = config.d_model, config.n_heads * config.head_width
        gain = 0.6  # with much smaller output weights, the index lookup is slow to appear
        self.ln1 = nn.LayerNorm(width)
        self.qkv = Affine(width, 3 * heads, generator, gain)
        self.attn_out = Affine(heads, width, generator, gain * (config.kind != "mlp_only"))
        if config.kind == "mlp_only":
            self.requires_grad_(False)
        if config.kind != "attn_only":
            gated = config.gated_mlp  # TransformerLens 4 gives gated MLPs no biases
            self.ln2 = nn.LayerNorm(width)
            self.mlp_in = Affine(width, (1 + gated) * config.d_mlp, generator, gain, not gated)
            self.mlp_out = Affine(config.d_mlp, width, generator, gain / 2, not gated)

    def forward(
        self,
        x: Float[Tensor, "batch pos d_model"],
        visible: Shaped[Tensor, "#batch 1 query pos"] | None,
        angles: Float[Tensor, "#batch pos 1 half"] | None,
        keep: Int[Tensor, "batch query"] | None = None,
    ) -> Float[Tensor, "batch query d_model"]:
        """The residual stream after this block, at `keep` only if that is given."""
        if self.config.kind == "mlp_only":
            x = _rows(x, keep)
        else:
            q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, self.config.n_heads, -1)).unbind(2)
            if angles is not None:
                q, k = rotate(q, angles), rotate(k, angles)
            q, k, v = (part.transpose(1, 2) for part in (_rows(q, keep), k, v))
            z = _attend(q, k, v, visible)
            x = _rows(x, keep) + self.attn_out(z.transpose(1, 2).flatten(2))
        if self.config.kind == "attn_only":
            return x
        hidden = self.mlp_in(self.ln2(x))
        if self.config.gated_mlp:
            gate, value = hidden.chunk(2, -1)
            # On a CPU, GELU is five times as fast if its bfloat16 input is contiguous.
            return x + self.mlp_out(F.gelu(gate.contiguous()) * value)
        return x + self.mlp_out(F.gelu(hidden))


class FusedTransformer(nn.Module):
    """Holds the weights under the names that a run folder stores."""

    def __init__(self, config: ModelConfig, spec: Spec, generator: torch.Generator) -> None:
        super().__init__()
        require(
            spec.plain_positions or config.positions == "learned",
            "This task's positions restart or repeat, which needs learned positions, not rotary.",
        )
        self.config, self.spec = config, spec
        self.read_in = ReadIn(config, spec, generator)
        self.blocks = nn.ModuleList(Block(config, generator) for _ in range(config.n_layers))
        self.ln_final = nn.LayerNorm(config.d_model)
        self.read_out = Affine(config.d_model, spec.d_output, generator, 0.1, bias=False)
        self.output_units = OutputUnits(spec)

    def forward(self, batch: Batch, half: bool = False) -> Float[Tensor, "batch ... d_output"]:
        """The outputs at the batch's `read_at`, in the task's units.

        `half` runs the blocks' products in bfloat16. Read-in, residual stream and read-out stay
        in float32, since a signal of 1 must survive beside values of 50.
        """
        x = self.read_in(batch)
        keep = batch.read_at.reshape(len(batch), -1)
        if batch.visible is None:
            visible, last = None, torch.arange(batch.length, device=x.device) <= keep[..., None]
        else:
            visible, last = batch.visible[:, None], _rows(batch.visible, keep)
        angles = None
        if self.config.positions == "rotary":
            steps = torch.arange(0, self.config.head_width, 2, device=x.device, dtype=x.dtype)
            rates = ROTARY_BASE ** (-steps / self.config.head_width)
            angles = position_ids(batch)[..., None, None] * rates
        *early, final = self.blocks
        last = last[:, None]
        if half and x.is_cpu:
            if visible is None:
                visible = torch.ones(1, 1, batch.length, batch.length, dtype=torch.bool).tril()
            visible, last = (torch.where(m, 0, -torch.inf).bfloat16() for m in (visible, last))
        with torch.autocast(x.device.type, torch.bfloat16) if half else contextlib.nullcontext():
            for block in early:
                x = block(x, visible, angles)
            x = final(x, last, angles, keep)
        outputs = self.output_units(exact_product(self.ln_final(x), self.read_out.weight.T))
        return outputs.view(*batch.read_at.shape, -1)


def _attend(
    q: Float[Tensor, "batch head query d_head"],
    k: Float[Tensor, "batch head pos d_head"],
    v: Float[Tensor, "batch head pos d_head"],
    visible: Shaped[Tensor, "#batch 1 query pos"] | None,
) -> Float[Tensor, "batch head query d_head"]:
    """Fused attention, or plain products if `visible` is a term to add to the scores.

    In bfloat16 on a CPU, plain products are several times faster.
    """
    if visible is None or visible.dtype == torch.bool:
        return F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None)
    return ((q * q.shape[3] ** -0.5) @ k.mT).add_(visible).softmax(-1) @ v


def _rows(
    x: Shaped[Tensor, "batch pos *rest"], keep: Int[Tensor, "batch query"] | None
) -> Shaped[Tensor, "batch _ *rest"]:
    if keep is None:
        return x
    return x.gather(1, keep.view(*keep.shape, *[1] * (x.ndim - 2)).expand(-1, -1, *x.shape[2:]))


def rotate(
    x: Float[Tensor, "batch pos head d_head"], angles: Float[Tensor, "#batch pos 1 half"]
) -> Float[Tensor, "batch pos head d_head"]:
    """Rotary positions: turn each pair of channels by its angle."""
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)
