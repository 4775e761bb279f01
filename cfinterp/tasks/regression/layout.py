"""Laying examples and queries out as tokens: x_0 y_0 ... x_n-1 y_n-1, the index, x_cf."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.tasks import layout
from cfinterp.tasks.batch import Batch, Relation
from cfinterp.tasks.layout import Tokens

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
    tokens = _tokens(x, y, z[:, None], x_cf[:, None], learned_index)
    return layout.ordinary(*tokens, 2 * n).replace(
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
    return layout.packed(*_tokens(x, y, z, x_cf, learned_index), 2 * n)


def _tokens(
    x: Float[Tensor, "batch longest channel"],
    y: Float[Tensor, "batch longest channel"],
    z: Int[Tensor, "batch queries"],
    x_cf: Float[Tensor, "batch queries channel"],
    learned_index: bool,
) -> tuple[Tokens, Tokens]:
    """The whole context, and the (index, x_cf) pairs."""
    kinds = (torch.arange(2 * x.shape[1], device=x.device) % 2).expand(len(x), -1)
    index = z[..., None].expand_as(x_cf).to(x.dtype)
    ids = torch.stack([INDEX + z * learned_index, torch.full_like(z, X_CF)], 2)
    return (
        Tokens(torch.stack([x, y], 2).flatten(1, 2), kinds),
        Tokens(torch.stack([index, x_cf], 2).flatten(1, 2), ids.flatten(1)),
    )


def _labels(batch: Batch) -> list[list[str]]:
    labels = []
    for n, z in zip(batch.latents["n"].tolist(), batch.latents["z"].tolist(), strict=True):
        row = [f"{name}{j}" for j in range(n) for name in "xy"] + [f"z={z}", "x_cf"]
        labels.append(row + ["pad"] * (batch.length - len(row)))
    return labels
