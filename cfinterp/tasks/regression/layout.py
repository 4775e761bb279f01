"""Laying examples and queries out as tokens: x_0 y_0 ... x_n-1 y_n-1, the index, x_cf."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.tasks.batch import Batch, Relation

X, Y, X_CF, INDEX = range(4)
"""Token ids. A learned index z has the id INDEX + z."""

RELATIONS = tuple(
    Relation(kind, query, key)
    for kind, key in (("abduction", "y_z"), ("abduction_x", "x_z"))
    for query in ("index", "query")
)


def ordinary(
    x: Float[Tensor, "batch longest channel"],
    y: Float[Tensor, "batch longest channel"],
    n: Int[Tensor, " batch"],
    z: Int[Tensor, " batch"],
    x_cf: Float[Tensor, "batch channel"],
    learned_index: bool,
) -> Batch:
    """One query a prompt, straight after its first `n` examples; shorter prompts are padded."""
    values, ids = _tokens(x, y, z[:, None], x_cf[:, None], learned_index)
    place = torch.arange(ids.shape[1], device=x.device)
    past_context = place - 2 * n[:, None]
    source = torch.where(past_context < 0, place, place[-2] + past_context.clamp_max(1))
    mask = past_context < 2
    return Batch(
        inputs=values.take_along_dim(source[..., None], 1) * mask[..., None],
        token_ids=ids.gather(1, source),
        mask=mask,
        read_at=2 * n + 1,
        latents={"x": x, "y": y, "n": n, "z": z, "x_cf": x_cf},
        positions={"x_z": 2 * z, "y_z": 2 * z + 1, "index": 2 * n, "query": 2 * n + 1},
        relations=RELATIONS,
        describe=_labels,
    )


def packed(
    x: Float[Tensor, "batch longest channel"],
    y: Float[Tensor, "batch longest channel"],
    n: Int[Tensor, "batch queries"],
    z: Int[Tensor, "batch queries"],
    x_cf: Float[Tensor, "batch queries channel"],
    learned_index: bool,
) -> Batch:
    """Many queries after one context. Each sees its first `n` examples and itself, no more."""
    values, ids = _tokens(x, y, z, x_cf, learned_index)
    size, context = len(x), 2 * x.shape[1]
    place = torch.arange(ids.shape[1], device=x.device)
    query_places = torch.stack([2 * n, 2 * n + 1], -1).flatten(1)
    position_ids = torch.cat([place[:context].expand(size, -1), query_places], 1)
    own_pair = (place[:, None] // 2 == place // 2) & (place <= place[:, None])
    return Batch(
        inputs=values,
        token_ids=ids,
        position_ids=position_ids,
        visible=(place < (position_ids // 2 * 2)[..., None]) | own_pair,
        packing=(context, 2),
        read_at=place[context + 1 :: 2].expand(size, -1),
    )


def _tokens(
    x: Float[Tensor, "batch longest channel"],
    y: Float[Tensor, "batch longest channel"],
    z: Int[Tensor, "batch queries"],
    x_cf: Float[Tensor, "batch queries channel"],
    learned_index: bool,
) -> tuple[Float[Tensor, "batch pos channel"], Int[Tensor, "batch pos"]]:
    """The whole context, then each (index, x_cf) pair."""
    examples = torch.ones_like(x[..., 0], dtype=torch.long)
    first = torch.cat([x, z[..., None].expand_as(x_cf).to(x.dtype)], 1)
    first_ids = torch.cat([X * examples, INDEX + z * learned_index], 1)
    second_ids = torch.cat([Y * examples, torch.full_like(z, X_CF)], 1)
    values = torch.stack([first, torch.cat([y, x_cf], 1)], 2).flatten(1, 2)
    return values, torch.stack([first_ids, second_ids], 2).flatten(1)


def _labels(batch: Batch) -> list[list[str]]:
    labels = []
    for n, z in zip(batch.latents["n"].tolist(), batch.latents["z"].tolist(), strict=True):
        row = [f"{name}{j}" for j in range(n) for name in "xy"] + [f"z={z}", "x_cf"]
        labels.append(row + ["pad"] * (batch.length - len(row)))
    return labels
