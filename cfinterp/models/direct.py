"""One of our transformers, run from its weights with hooks at every site.

It computes what the model's lens computes, site for site, without importing TransformerLens. It
can also start at a later layer and position, from the keys and values of an earlier pass.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.models.fused import ROTARY_BASE, Block, rotate
from cfinterp.tasks.batch import take

Tap = Callable[[str, Tensor], Tensor]
"""`tap(site, activation)` runs one block's hooks at that site, and returns the activation."""
KeysValues = tuple[Float[Tensor, "_ head _ d_head"], Float[Tensor, "_ head _ d_head"]]
"""One layer's keys and values, each [batch, head, pos, d_head]."""


def run_block(
    block: Block,
    x: Float[Tensor, "batch pos d_model"],
    tap: Tap,
    watched: Sequence[str],
    past: KeysValues | None = None,
    only: Int[Tensor, " batch"] | None = None,
) -> tuple[Float[Tensor, "batch _ d_model"], KeysValues]:
    """The residual stream after `block`, and the keys and values of these positions.

    `watched` names the sites that have hooks. `past` holds the keys and values of the positions
    before these, for which `x` may hold several copies of the prompts, one after another. With
    `past`, `only` may name the one position of each prompt at which the stream is wanted.
    """
    config, x = block.config, tap("resid_pre", x)
    parts = block.qkv(block.ln1(x)).unflatten(-1, (3, config.n_heads, -1)).unbind(2)
    q, k, v = map(tap, "qkv", parts)
    if config.positions == "rotary":
        first = 0 if past is None else past[0].shape[2]
        steps = torch.arange(0, config.head_width, 2, device=x.device) / config.head_width
        places = torch.arange(first, first + x.shape[1], device=x.device)
        q, k = (rotate(part, places[None, :, None, None] * ROTARY_BASE**-steps) for part in (q, k))
    if only is not None:
        x, q = take(x, only[:, None]), take(q, only[:, None])
    q, k, v = (part.transpose(1, 2).contiguous() for part in (q, k, v))
    if past is not None:
        z = _attend_after(q, k, v, past, only)
    elif "pattern" in watched:
        z = tap("pattern", _scores(q, k).softmax(-1)) @ v
    else:
        z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + tap("attn_out", block.attn_out(tap("z", z.transpose(1, 2)).flatten(2)))
    if config.kind != "attn_only":
        x = tap("resid_mid", x)
        hidden, *linear = block.mlp_in(block.ln2(x)).split(config.d_mlp, -1)
        hidden = F.gelu(tap("mlp_pre", hidden.contiguous()))
        hidden = tap("mlp_post", hidden * linear[0] if linear else hidden)
        x = x + tap("mlp_out", block.mlp_out(hidden))
    return tap("resid_post", x), (k, v)


def _scores(
    q: Float[Tensor, "batch head pos d_head"], k: Float[Tensor, "batch head pos d_head"]
) -> Float[Tensor, "batch head pos pos"]:
    later = torch.full((q.shape[2],) * 2, -torch.inf, device=q.device, dtype=q.dtype).triu(1)
    return (q * q.shape[3] ** -0.5) @ k.mT + later


def _attend_after(
    q: Float[Tensor, "batch head query d_head"],
    k: Float[Tensor, "batch head pos d_head"],
    v: Float[Tensor, "batch head pos d_head"],
    past: KeysValues,
    only: Int[Tensor, " batch"] | None,
) -> Float[Tensor, "batch head query d_head"]:
    """Attention to the past too. A prompt's copies count as more queries, so it is never copied."""
    sizes = {"b": len(past[0]), "p": q.shape[2]}

    def times(rows: Tensor, matrix: Tensor) -> Tensor:
        product = rearrange(rows, "(c b) h p d -> b h (c p) d", **sizes) @ matrix
        return rearrange(product, "b h (c p) d -> (c b) h p d", **sizes)

    if only is None:
        recent = _scores(q, k)
    else:
        later = torch.arange(k.shape[2], device=k.device) > only[:, None, None, None]
        recent = ((q * q.shape[3] ** -0.5) @ k.mT).masked_fill(later, -torch.inf)
    scores = torch.cat([times(q * q.shape[3] ** -0.5, past[0].mT), recent], -1)
    earlier, own = scores.softmax(-1).split([past[0].shape[2], k.shape[2]], -1)
    return times(earlier, past[1]) + own @ v
