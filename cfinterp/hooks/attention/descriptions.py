"""Describing every head without a hypothesis. Memory: one mean pattern a head, plus one chunk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.attention.relations import uniform_attention
from cfinterp.hooks.attention.tables import head_table, interval_table
from cfinterp.hooks.core.collection import MAX_BYTES
from cfinterp.hooks.core.engine import observe
from cfinterp.hooks.core.positions import rows_for
from cfinterp.hooks.core.repeats import pooled
from cfinterp.hooks.core.sites import check_heads, check_sites
from cfinterp.models import Adapter, Model
from cfinterp.models.prompts import Prompts, check_tokens
from cfinterp.models.read_in import token_ids
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import ratio_interval, share_interval
from cfinterp.tasks import Batch


@dataclass(frozen=True, eq=False)
class AttentionSummary:
    """What `describe_attention` returns. `chance` is always the value under uniform attention."""

    heads: pd.DataFrame
    """layer, head, measure, value, low, high, chance: `entropy` in bits, `distance` in tokens."""
    roles: pd.DataFrame
    """layer, head, query_role, key_role, attention, low, high, chance."""
    mean_patterns: Float[Tensor, "layer head query key"]
    """Each head's pattern, averaged over the prompts that have the query."""


def describe_attention(
    model: Model | Lens,
    batch: Prompts,
    roles: tuple[Sequence[str], Int[Tensor, "batch pos"]] | None = None,
    *,
    attention_mask: Shaped[Tensor, "..."] | None = None,
    seed: int = 0,
) -> AttentionSummary:
    """Describe every head's attention without a hypothesis: its entropy, distance and targets.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: A task's batch, token ids or texts.
        roles: What `task.roles(batch)` returns: names for the parts that tokens play, and each
            token's index among them. By default the first token has one role and the rest another.
        attention_mask: For token ids, 0 at padding.
        seed: Seeds the intervals.

    Returns:
        `.heads` has each head's entropy in bits and distance in tokens, `.roles` its attention from
        each role to each other, and `.mean_patterns` its mean pattern, [layer, head, query, key].
    """
    adapter = Adapter(model)
    prompts = adapter.as_batch(batch, attention_mask)
    check_heads(adapter, None)
    check_sites(adapter, ["pattern"])
    require(
        4 * adapter.n_layers * adapter.n_heads * prompts.length**2 <= MAX_BYTES,
        f"Mean patterns of {prompts.length} tokens would take over 4 GiB. Shorten the prompts.",
    )
    names, ids = roles or (["first", "other"], (prompts.real_tokens.cumsum(1) > 1).long())
    require(
        ids.shape == prompts.real_tokens.shape and ids.min() >= 0 and ids.max() < len(names),
        "roles must give every token of every prompt an index into the list of names.",
    )
    keys = [("pattern", layer) for layer in range(adapter.n_layers)]
    check_tokens(token_ids(prompts), adapter.n_ctx, adapter.d_vocab)
    total, visible = torch.zeros(()), adapter.visible_keys(prompts.length)
    sums, chances = [], []
    for chunk in adapter.chunks(prompts, outputs=False):
        member = F.one_hot(rows_for(chunk, ids, "roles").to(adapter.device), len(names)).float()
        seen = observe(adapter, chunk, keys, lambda _, p: _measure(chunk, member, p))  # noqa: B023
        sums.append(torch.stack([measures for measures, _ in seen.values()], 1))
        total = total + torch.stack([pattern for _, pattern in seen.values()])
        chances.append(_measure(chunk, member, uniform_attention(visible, chunk))[0])

    real = prompts.real_tokens.cpu()
    by_role = (F.one_hot(ids.cpu(), len(names)) * real[..., None]).sum(1)
    counts = torch.cat(
        [real.sum(1, True).expand(-1, 2), by_role.repeat_interleave(len(names), 1)], 1
    )
    measured, queries = pooled([prompts], torch.cat(sums), counts[:, None, None])
    most = torch.tensor([math.log2(prompts.length), prompts.length - 1], dtype=torch.float64)
    intervals = ratio_interval(measured[..., :2], queries[..., :2], seed).minimum(most)
    shares = share_interval(measured[..., 2:], queries[..., 2:])
    chance = (torch.cat(chances).sum(0) / counts.sum(0)).repeat_interleave(adapter.n_heads, 0)
    heads = [
        head_table(intervals[..., i], "value").assign(
            measure=name, chance=chance[:, i].double().numpy()
        )
        for i, name in enumerate(("entropy", "distance"))
    ]
    axes = {"layer": range(adapter.n_layers), "head": range(adapter.n_heads)}
    between = interval_table(shares, "attention", **axes, query_role=names, key_role=names)
    return AttentionSummary(
        pd.concat(heads, ignore_index=True)[
            ["layer", "head", "measure", "value", "low", "high", "chance"]
        ],
        between.assign(chance=chance[:, 2:].flatten().numpy()),
        total / real.sum(0)[:, None],
    )


def _measure(
    chunk: Batch,
    member: Float[Tensor, "batch query role"],
    pattern: Float[Tensor, "batch head query key"],
) -> tuple[Float[Tensor, "batch head measure"], Float[Tensor, "head query key"]]:
    """Sums over each prompt's queries (entropy, distance, role pairs), and over the prompts."""
    pattern = pattern.float().where(chunk.real_tokens[:, None, :, None], 0)
    place = torch.arange(chunk.length, device=pattern.device)
    entropy = torch.special.entr(pattern).sum((2, 3)) / math.log(2)
    distance = (pattern * (place[:, None] - place).abs()).sum((2, 3))
    between = (member[:, None].mT @ pattern @ member[:, None]).flatten(2)
    measures = torch.cat([entropy[..., None], distance[..., None], between], -1)
    return measures.cpu(), pattern.sum(0).cpu()
