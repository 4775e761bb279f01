"""How attention falls with distance, and a score for heads whose attention decays."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.hooks.attention.tables import head_table, interval_table
from cfinterp.hooks.core.collection import stream
from cfinterp.hooks.core.positions import resolve_positions
from cfinterp.hooks.core.repeats import pooled
from cfinterp.models import Model
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import share_interval
from cfinterp.tasks import Batch

RATES = (0.6, 0.7, 0.8, 0.9)
REACH = 16


def attention_decay(
    model: Model | Lens, batch: Batch, queries: str, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Measure how each head's attention falls with distance, and score how geometric the fall is.

    A query scores the overlap of its attention with a geometric decay from its own position, at
    the best rate from 0.6 to 0.9, and 0 unless its own position has the most. Positions that
    tie for the most share the score, so uniform attention, which sets `chance`, scores near 0.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: A task's batch.
        queries: The named position whose attention is measured.
        seed: Has no effect, since these intervals draw nothing at random.

    Returns:
        The `decaying` scores, with the columns of `head_scores`. Then the profile, with one row per
        head and distance up to 15: layer, head, distance, attention, low, high.
    """
    at = resolve_positions(batch, queries).reshape(len(batch), -1).cpu()
    distance = torch.arange(batch.length)
    scores, profiles, start = [], [], 0
    for part in stream(model, batch, "pattern", at):
        own = at[start : (start := start + len(part.mask)), None, None, :, None]
        pattern, seen = torch.stack(list(part.values()), 1).float().cpu(), distance <= own
        back = pattern.gather(-1, (own - distance).clamp_min(0).expand_as(pattern)) * seen
        scores.append(_overlap(back, seen).sum(-1))
        profiles.append(back[..., :REACH].sum(-2))
    counts, seen = (at >= 0).sum(1), distance <= at[..., None]
    chance = _overlap(seen / seen.sum(-1, keepdim=True).clamp_min(1), seen).sum() / counts.sum()
    overlaps, reached, counts = pooled([batch], torch.cat(scores), torch.cat(profiles), counts)
    table = head_table(share_interval(overlaps, counts), "score")
    profile = share_interval(reached, counts)
    axes = dict(zip(("layer", "head", "distance"), map(range, profile.shape[1:]), strict=True))
    return (
        table.assign(kind="decaying", query=queries, chance=chance.item()),
        interval_table(profile, "attention", **axes),
    )


def _overlap(back: Float[Tensor, "*rows distance"], seen: Tensor) -> Float[Tensor, "*rows"]:
    kernels = (rate ** torch.arange(back.shape[-1]) * seen for rate in RATES)
    overlaps = [back.minimum(k / k.sum(-1, keepdim=True).clamp_min(1)).sum(-1) for k in kernels]
    most = back == back.amax(-1, keepdim=True)
    return torch.stack(overlaps).amax(0) * most[..., 0] / most.sum(-1)
