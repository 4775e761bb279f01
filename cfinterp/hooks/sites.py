"""Names for the places in a model that hooks read and write."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from cfinterp.errors import InputError, require, require_choice
from cfinterp.models.lens import Lens
from cfinterp.tasks import Batch

SITES = {
    "resid_pre": "hook_resid_pre",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "mlp_pre": "mlp.hook_pre",
    "mlp_post": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
"""Each site's TransformerLens hook within a block."""
HEAD_SITES = ("q", "k", "v", "z")
"""The sites of shape [batch, pos, head, d_head]."""
READ_ONLY = ("pattern", "resid_mid", "mlp_pre")
"""Some TransformerLens models discard an edit here, or pass it along one branch only."""

Head = tuple[int, int]
Positions = str | int | Sequence[int | str] | Shaped[Tensor, "..."] | None
"""Names or indices shared by all prompts, a [batch, k] tensor, a [batch, pos] mask, or None for all."""
Places = Positions | Sequence[Positions]
"""One choice of positions, or a list of them for a sweep to take in turn."""


def sites_of(lens: Lens) -> list[str]:
    """The sites that this model has."""
    points, bare = lens.hook_dict, getattr(lens.cfg, "attn_only", False)
    return [
        site
        for site, hook in SITES.items()
        if f"blocks.0.{hook}" in points and not (bare and site.startswith(("mlp", "resid_mid")))
    ]


def check_sites(lens: Lens, sites: Iterable[str]) -> None:
    """Refuse a site that this model lacks."""
    present = sites_of(lens)
    for site in sites:
        require_choice("site", site, present)


def check_editable(lens: Lens, site: str) -> None:
    """Refuse a site that this model lacks, or at which an edit cannot be trusted."""
    require_choice("site to edit", site, [name for name in sites_of(lens) if name not in READ_ONLY])


def hook_name(site: str, layer: int) -> str:
    """The site's full TransformerLens name."""
    return f"blocks.{layer}.{SITES[site]}"


def check_layers(lens: Lens, layers: Iterable[Any] | None) -> list[int]:
    """`layers` as distinct plain integers; None is every layer."""
    count = lens.cfg.n_layers
    if layers is None:
        return list(range(count))
    try:
        chosen = [operator.index(layer) for layer in layers]
    except TypeError:
        raise InputError(f"Give layers as a list of numbers, like [0], not {layers!r}.") from None
    for layer in chosen:
        require(0 <= layer < count, f"No layer {layer}: this model has layers 0 to {count - 1}.")
    return list(dict.fromkeys(chosen))


def check_heads(lens: Lens, heads: Iterable[Any] | None) -> list[Head]:
    """`heads` as distinct (layer, head) pairs; None is every head."""
    layers, count = lens.cfg.n_layers, lens.cfg.n_heads
    require(count or heads in ((), []), "A recurrent model has no heads. Probe its resid_post.")
    if heads is None:
        return [(layer, head) for layer in range(layers) for head in range(count)]
    try:
        chosen = [(operator.index(layer), operator.index(head)) for layer, head in heads]
    except (TypeError, ValueError):
        raise InputError(
            f"Give heads as a list of (layer, head) pairs, like [(1, 3)], not {heads!r}."
        ) from None
    for layer, head in chosen:
        require(
            0 <= layer < layers and 0 <= head < count,
            f"No head {layer}.{head}: this model has layers 0 to {layers - 1} "
            f"and heads 0 to {count - 1}.",
        )
    return list(dict.fromkeys(chosen))


def resolve_positions(batch: Batch, positions: Positions) -> Int[Tensor, "batch ..."]:
    """Indices into each prompt, [batch] or [batch, k], with -1 where there is no real token.

    A negative integer counts back from a prompt's last real token. In a tensor, -1 means none.
    """
    real = batch.real_tokens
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
        require(
            batch.rows is not None or (at >= 0).any(),  # a chunk may well have none
            "This tensor chooses no position: in a tensor -1 means none. For each prompt's last "
            "token give the plain number -1.",
        )
    else:
        at = torch.as_tensor(positions, device=real.device)
        require(at.numel() > 0, "positions is empty; give at least one, or None for all.")
        require(
            at.ndim <= 1 and not at.is_floating_point() and at.dtype != torch.bool,
            f"Give positions as names, whole numbers or a tensor with a row a prompt, not {positions}.",
        )
        end = (place * real).amax(1).reshape(-1, *[1] * at.ndim) + 1
        at = torch.where(at < 0, end + at, at)
        require((at >= 0).all(), f"Position {positions} lies before the start of a prompt.")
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
