"""The places in a model that hooks read and write."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.arguments import bounded
from cfinterp.errors import InputError, require, require_choice
from cfinterp.hooks.core.positions import NO_POSITION, Positions, plain_positions
from cfinterp.models import Adapter
from cfinterp.models.hooking import SITES
from cfinterp.models.hooking import Key as Key

SiteName = Literal[
    "resid_pre", "q", "k", "v", "pattern", "z", "attn_out",
    "resid_mid", "mlp_pre", "mlp_post", "mlp_out", "resid_post",
]  # fmt: skip
HEAD_SITES = ("q", "k", "v", "z")
"""The sites of shape [batch, pos, head, d_head]."""
_NOT_HERE = "This architecture has no tensor that means what that name means in other models."

Head = tuple[int, int]


@dataclass(frozen=True)
class Site:
    """A place in a model: one activation of one layer, perhaps at some positions, heads or neurons.

    Args:
        name: The activation, such as `"resid_post"`, `"z"` (the heads' outputs before `W_O`) or
            `"mlp_post"` (the MLP's neurons).
        layer: The block, counted from 0.
        positions: A named position such as `"query"`, an index (a negative one counts back from a
            prompt's last real token), a list of those, a tensor with a row for each prompt (where
            -1 means none), or a [batch, pos] mask. None is every position.
        head: One head or several, at `q`, `k`, `v` or `z`. None is every head.
        neurons: One neuron or several, at `mlp_post`. None is every neuron.

    Example:
        >>> from cfinterp import hooks
        >>> print(hooks.Site("z", layer=1, head=0, positions="index"))
        z of layer 1, head 0, at index
    """

    name: str
    layer: int
    positions: Positions = None
    head: int | Sequence[int] | None = None
    neurons: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        require_choice("site", self.name, SITES)
        require(
            self.head is None or self.name in HEAD_SITES,
            f"{self.name} has no heads; leave out head=.",
        )
        require(
            self.neurons is None or self.name == "mlp_post",
            f'{self.name} has no neurons; they are at "mlp_post".',
        )
        for field in ("layer", "head", "neurons"):
            object.__setattr__(self, field, _indices(field, getattr(self, field)))
        require(isinstance(self.layer, int), f"layer must be one number, not {self.layer}.")
        object.__setattr__(self, "positions", plain_positions(self.positions))

    def __str__(self) -> str:
        shown = "chosen positions" if isinstance(self.positions, Tensor) else self.positions
        parts = {"head": self.head, "neurons": self.neurons, "at": shown}
        named = [f"{word} {value}" for word, value in parts.items() if value is not None]
        return ", ".join([f"{self.name} of layer {self.layer}", *named])

    @property
    def key(self) -> Key:
        """The name and the layer."""
        return self.name, self.layer

    def read(
        self, activation: Float[Tensor, "batch pos ..."], at: Int[Tensor, "batch ..."] | None
    ) -> Float[Tensor, "batch ..."]:
        """This site's part of a whole activation, at the positions `at`. -1 reads as zero."""
        if at is not None:
            activation = activation[_prompts(at), at.clamp_min(0)]
            activation = activation.where(_widened(at >= 0, activation), 0)
        return activation[self._units(activation)]

    def written(
        self,
        activation: Float[Tensor, "batch pos ..."],
        at: Int[Tensor, "batch ..."] | None,
        values: Float[Tensor, "..."],
    ) -> Float[Tensor, "batch pos ..."]:
        """A copy of a whole activation in which `values` replace what `read` returns."""
        if at is None and self.head is None and self.neurons is None:
            whole = values.to(activation).expand_as(activation)
            return whole.clone(memory_format=torch.contiguous_format)
        part = activation.clone() if at is None else activation[_prompts(at), at.clamp_min(0)]
        part[self._units(part)] = values.to(activation)
        if at is None:
            return part
        if part.requires_grad and at.ndim == 2 and at.shape[1] > 1:
            # A position that is named twice would get its gradient twice.
            at = at.where(~(at[:, :, None] == at[:, None]).tril(-1).any(-1), -1)
        padded = torch.cat([activation, activation[:, :1]], 1)  # position -1 lands in the margin
        padded[_prompts(at), at] = part
        return padded[:, :-1].contiguous()

    def _units(self, activation: Float[Tensor, "..."]) -> tuple[Any, ...]:
        """The index of the heads or neurons."""
        by_head = self.head is not None
        chosen: Any = self.head if by_head else self.neurons
        if chosen is None:
            return (...,)
        count = activation.shape[-1 - by_head]
        require(
            max(chosen if isinstance(chosen, tuple) else [chosen]) < count,
            f"There is no {self}: this model has {'heads' if by_head else 'neurons'} 0 to "
            f"{count - 1} there.",
        )
        index = list(chosen) if isinstance(chosen, tuple) else chosen
        return (..., index, slice(None)) if by_head else (..., index)


def _index(given: Any) -> int:
    """A whole number. An entry of a boolean mask is none, though Python reads it as 0 or 1."""
    if isinstance(given, bool) or getattr(given, "dtype", None) == torch.bool:
        raise TypeError
    return operator.index(given)


def _indices(what: str, given: Any) -> int | tuple[int, ...] | None:
    if given is None:
        return None
    several = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
    try:
        chosen = tuple(dict.fromkeys(map(_index, bounded(what, given) if several else [given])))
    except TypeError:
        chosen = ()
    require(chosen and min(chosen) >= 0, f"Give {what} as whole numbers from 0, not {given!r}.")
    return chosen if several else chosen[0]


def _prompts(at: Int[Tensor, "batch ..."]) -> Int[Tensor, "batch ..."]:
    return _widened(torch.arange(len(at), device=at.device), at)


def _widened(leading: Tensor, like: Tensor) -> Tensor:
    return leading.reshape(*leading.shape, *[1] * (like.ndim - leading.ndim))


def check_sites(adapter: Adapter, names: Iterable[str]) -> None:
    """Refuse a site that this model lacks."""
    for name in names:
        require_choice("site", name, adapter.sites, _NOT_HERE if name in SITES else "")


def check_editable(adapter: Adapter, name: str) -> None:
    """Refuse a site that this model lacks, or at which an edit cannot be trusted."""
    hint = _NOT_HERE if name in SITES else ""
    if name in adapter.sites:
        hint = "An edit there would be lost, or reach only one branch."
    require_choice("site to edit", name, adapter.editable, hint)


def check_site(adapter: Adapter, site: Site) -> None:
    """Refuse a site that cannot be edited in this model."""
    require(isinstance(site, Site), f'Give a site like hooks.Site("z", layer=1), not {site!r}.')
    check_editable(adapter, site.name)
    check_layers(adapter, [site.layer])
    if isinstance(site.positions, Tensor) and site.positions.dtype != torch.bool:
        require((site.positions >= 0).any(), NO_POSITION)
    if site.head is not None:
        heads = [site.head] if isinstance(site.head, int) else site.head
        check_heads(adapter, [(site.layer, head) for head in heads])


def check_layers(adapter: Adapter, layers: Iterable[Any] | None) -> list[int]:
    """`layers` as distinct plain integers; None is every layer."""
    count = adapter.n_layers
    if layers is None:
        return list(range(count))
    try:
        chosen = [_index(layer) for layer in bounded("layers", layers)]
    except TypeError:
        raise InputError(f"Give layers as a list of numbers, like [0], not {layers!r}.") from None
    for layer in chosen:
        require(0 <= layer < count, f"No layer {layer}: this model has layers 0 to {count - 1}.")
    return list(dict.fromkeys(chosen))


def index_pairs(given: Iterable[Any], what: str) -> list[tuple[int, int]]:
    """Distinct (layer, head) or (layer, neuron) pairs, as plain integers."""
    if isinstance(given, pd.DataFrame) and {"layer", what} <= set(given):
        given = given[["layer", what]].to_numpy()
    try:
        return list(dict.fromkeys((_index(a), _index(b)) for a, b in given))
    except (TypeError, ValueError):
        raise InputError(
            f"Give {what}s as a list of (layer, {what}) pairs, like [(1, 3)], not {given!r}."
        ) from None


def check_heads(adapter: Adapter, heads: Iterable[Any] | None) -> list[Head]:
    """`heads` as distinct (layer, head) pairs; None is every head."""
    layers, count = adapter.n_layers, adapter.n_heads
    require(count or heads in ((), []), "A recurrent model has no heads. Probe its resid_post.")
    if heads is None:
        return [(layer, head) for layer in range(layers) for head in range(count)]
    chosen = index_pairs(heads, "head")
    for layer, head in chosen:
        require(
            0 <= layer < layers and 0 <= head < count,
            f"No head {layer}.{head}: this model has layers 0 to {layers - 1} "
            f"and heads 0 to {count - 1}.",
        )
    return chosen


def by_layer(pairs: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    """The heads or neurons of each layer that has any."""
    layers: dict[int, list[int]] = {}
    for layer, index in pairs:
        layers.setdefault(layer, []).append(index)
    return layers
