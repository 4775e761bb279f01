"""Attention relations as masks: which keys each query of a prompt is expected to look at."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from cfinterp.models import Adapter, Model
from cfinterp.models.read_in import token_ids
from cfinterp.tasks import Batch

TOKEN_KINDS = ("previous_token", "duplicate_token", "induction")


def relation_masks(
    adapter: Adapter, batch: Batch
) -> dict[tuple[str, str], Bool[Tensor, "batch query key"]]:
    """A mask for each (kind, name of its queries). A query with no key is not scored."""
    real = batch.real_tokens
    both_real = real[:, :, None] & real[:, None]
    place = torch.arange(batch.length, device=real.device)
    earlier = _same_token(adapter, batch).tril(-1) & both_real
    masks = {
        ("previous_token", "all"): (place[:, None] - 1 == place) & both_real,
        ("duplicate_token", "repeated"): earlier,
        ("induction", "repeated"): F.pad(earlier[..., :-1], (1, 0)) & both_real,
    }
    rows = torch.arange(len(batch), device=real.device)[:, None]
    for kind, query, key in batch.relations:
        mask = F.pad(torch.zeros_like(both_real), (0, 1, 0, 1))  # position -1 lands in the margin
        mask[rows, batch.position(query), batch.position(key)] = True
        masks[kind, query] = masks.get((kind, query), False) | (mask[:, :-1, :-1] & both_real)
    return masks


def uniform_attention(
    visible: Bool[Tensor, "layer query key"], batch: Batch
) -> Float[Tensor, "batch layer query key"]:
    """Equal attention to every real token that a query can see: the chance level."""
    real = batch.real_tokens[:, None]
    seen = (visible & real[..., None] & real[:, :, None]).float()
    return seen / seen.sum(-1, keepdim=True).clamp_min(1)


def _same_token(adapter: Adapter, batch: Batch) -> Bool[Tensor, "batch pos pos"]:
    """Equal ids; for real-valued tokens, equal values in every channel."""
    ids = token_ids(batch)
    same_id = ids[:, :, None] == ids[:, None]
    if not (isinstance(adapter.model, Model) and batch.inputs.is_floating_point()):
        return same_id
    valued = ids < len(adapter.model.spec.scales)
    same_value = (batch.inputs[:, :, None] == batch.inputs[:, None]).all(-1)
    return torch.where(valued[:, :, None] & valued[:, None], same_value, same_id)
