"""The ways of choosing positions in prompts."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from cfinterp.errors import require, require_choice
from cfinterp.tasks import Batch

Positions = str | int | Sequence[int | str] | Shaped[Tensor, "..."] | None
"""Names or indices shared by all prompts, a [batch, k] tensor, a [batch, pos] mask, or None for all."""
Places = Positions | Sequence[Positions]
"""One choice of positions, or a list of them for a sweep to take in turn."""
NO_POSITION = (
    "This tensor chooses no position: in a tensor -1 means none. For each prompt's last token give "
    "the plain number -1."
)


def plain_positions(positions: Any) -> Positions:
    """Positions as plain values, which can be hashed and saved. Only a table stays a tensor."""
    if isinstance(positions, Tensor) and positions.ndim:
        return positions
    given: Any = positions.tolist() if hasattr(positions, "tolist") else positions
    if isinstance(given, list | tuple | range):
        given = tuple(map(plain_positions, given))
    return given


def locate(chunk: Batch, positions: Positions) -> Int[Tensor, "batch ..."] | None:
    """`resolve_positions` for a chunk of the prompts that `positions` is for. None stays None."""
    if positions is None:
        return None
    continues = chunk.length == 1 or (chunk.task is None and "new" in chunk.positions)
    require(
        not continues
        or chunk.rows is not None
        or (isinstance(positions, int | str) and positions in (-1, "last", "new")),
        "The model is continuing from a cache, as `generate` does, so its tokens' positions are "
        "unknown. Pass use_past_kv_cache=False, or leave positions out.",
    )
    if isinstance(positions, Tensor) and positions.ndim:
        positions = rows_for(chunk, positions, "A tensor of positions")
    return resolve_positions(chunk, positions)


def rows_for(
    chunk: Batch, values: Shaped[Tensor, "prompts ..."], what: str
) -> Shaped[Tensor, "batch ..."]:
    """The chunk's rows of a tensor that has a row for each prompt of the whole batch."""
    total = len(chunk) if chunk.rows is None else chunk.total
    require(
        len(values) == total,
        f"{what} needs a row for every prompt: it has {len(values)}, and the model is running "
        f"{total} prompts.",
    )
    return values if chunk.rows is None else values[chunk.rows.to(values.device)]


def resolve_positions(batch: Batch, positions: Positions) -> Int[Tensor, "batch ..."]:
    """Indices into each prompt, [batch] or [batch, k], with -1 where there is no real token.

    A negative integer counts back from a prompt's last real token. In a tensor, -1 means none.
    """
    real, positions = batch.real_tokens, plain_positions(positions)
    place = torch.arange(batch.length, device=real.device).expand_as(real)
    if positions is None:
        at = place
    elif isinstance(positions, str):
        require_choice("position", positions, batch.positions)
        at = batch.positions[positions]
    elif isinstance(positions, list | tuple) and any(isinstance(each, str) for each in positions):
        parts = [resolve_positions(batch, each).reshape(len(batch), -1) for each in positions]
        at = torch.cat(parts, 1)
    elif isinstance(positions, Tensor):
        at = _per_prompt(positions.to(real.device), place)
        require(batch.rows is not None or (at >= 0).any(), NO_POSITION)  # a chunk may have none
    else:
        at = torch.as_tensor(positions, device=real.device)
        require(at.numel() > 0, "positions is empty; give at least one, or None for all.")
        require(
            at.ndim <= 1 and not at.is_floating_point() and at.dtype != torch.bool,
            f"Give positions as names, whole numbers or a tensor with a row a prompt, not {positions}.",
        )
        if (at >= 0).any() and not real[:, 0].all():
            warnings.warn(
                "These prompts are padded on the left, so a position from 0 counts the padding and "
                "is another token in each. Use negative positions, or pad on the right.",
                stacklevel=2,
            )
        end = (place * real).amax(1).reshape(-1, *[1] * at.ndim) + 1
        at = torch.where(at < 0, end + at, at)
        begins = (~real).long().cumprod(1).sum(1).reshape(end.shape)
        require(
            (at >= begins * (torch.as_tensor(positions, device=real.device) < 0)).all(),
            f"Position {positions} lies before the start of a prompt.",
        )
    require(
        ((at >= -1) & (at < batch.length)).all(),
        f"A position is out of range: these prompts have positions 0 to {batch.length - 1}.",
    )
    return at.where(real.gather(1, at.reshape(len(batch), -1).clamp_min(0)).view(at.shape), -1)


def _per_prompt(
    given: Shaped[Tensor, "..."], place: Int[Tensor, "batch pos"]
) -> Int[Tensor, "batch ..."]:
    if given.dtype == torch.bool:
        require(
            given.shape == place.shape,
            f"A mask of positions must be [batch, pos] = {list(place.shape)}, not {list(given.shape)}.",
        )
        return place.where(given, -1)
    require(
        given.ndim in (1, 2) and len(given) == len(place),
        f"A tensor of positions must be [batch] or [batch, k] with batch = {len(place)}, not "
        f"{list(given.shape)}. Give a list for positions that all prompts share.",
    )
    require(not given.is_floating_point(), f"Positions must be integers, not {given.dtype}.")
    return given.long()


def named_positions(base: Batch) -> list[str]:
    """The positions that name one token in each prompt, in the order in which they come."""
    means = {name: float(at.float().mean()) for name, at in base.positions.items() if at.ndim == 1}
    require(means, "This needs named positions. Give the task's batches `positions`.")
    return sorted(means, key=means.__getitem__)
