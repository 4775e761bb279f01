"""Prompts made of a context and a query: ordinary ones, and packed ones for training."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.tasks.batch import Batch


class Tokens(NamedTuple):
    """Real-valued tokens, with the id that says what each is."""

    values: Float[Tensor, "batch pos channel"]
    ids: Int[Tensor, "batch pos"]


def ordinary(context: Tokens, query: Tokens, seen: Int[Tensor, " batch"]) -> Batch:
    """Put each prompt's query straight after its first `seen` tokens, and pad shorter prompts."""
    values, ids = (torch.cat(parts, 1) for parts in zip(context, query, strict=True))
    start, length = context.ids.shape[1], query.ids.shape[1]
    place = torch.arange(start + length, device=seen.device)
    past_context = place - seen[:, None]
    source = torch.where(past_context < 0, place, start + past_context.clamp_max(length - 1))
    mask = past_context < length
    return Batch(
        inputs=values.take_along_dim(source[..., None], 1) * mask[..., None],
        token_ids=ids.gather(1, source),
        mask=mask,
        read_at=seen + length - 1,
    )


def packed(context: Tokens, queries: Tokens, seen: Int[Tensor, "batch queries"]) -> Batch:
    """Put many queries after one context. Each sees its first `seen` tokens and itself, no more."""
    values, ids = (torch.cat(parts, 1) for parts in zip(context, queries, strict=True))
    size, start = context.ids.shape
    length = queries.ids.shape[1] // seen.shape[1]
    place = torch.arange(ids.shape[1], device=seen.device)
    in_context = place[:start].expand(size, -1)
    before = torch.cat([in_context, seen.repeat_interleave(length, 1)], 1)
    within = torch.where(place < start, 0, (place - start) % length)
    own = (place <= place[:, None]) & (place >= (place - within)[:, None])
    return Batch(
        inputs=values,
        token_ids=ids,
        position_ids=before + within,
        visible=(place < before[..., None]) | own,
        packing=(start, length),
        read_at=place[start + length - 1 :: length].expand(size, -1),
    )
