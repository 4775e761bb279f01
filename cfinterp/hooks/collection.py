"""Collecting activations. Memory: the chosen sites at the chosen positions, plus one chunk."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp.activations import Activations, ActivationStream
from cfinterp.errors import require
from cfinterp.hooks.sites import (
    Positions,
    check_layers,
    check_sites,
    hook_name,
    resolve_positions,
)
from cfinterp.models import Model
from cfinterp.models.lens import Lens, attached, hooks_on
from cfinterp.models.running import Prompts, as_batch, chunks, forward, lens_of
from cfinterp.tasks.batch import Batch, take

MAX_BYTES = 2**32
Key = tuple[str, int]


class _Seen(Exception):
    """Ends a pass once every site has been read."""


def observe(
    model: Model | Lens, chunk: Batch, keys: list[Key], reduce: Callable[[str, Tensor], Any]
) -> dict[Key, Any]:
    """`reduce(site, activation)` for each (site, layer), from a pass that stops at the last."""
    seen: dict[Key, Any] = {}

    def reader(key: Key) -> Callable[..., None]:
        def read(activation: Float[Tensor, "..."], hook: Any) -> None:
            seen[key] = reduce(key[0], activation)
            if len(seen) == len(keys):
                raise _Seen

        return read

    try:
        with attached(lens_of(model), [(hook_name(*key), reader(key)) for key in keys]):
            forward(model, chunk)
    except _Seen:
        pass
    missing = [hook_name(*key) for key in keys if key not in seen]
    require(not missing, f"This model never runs {', '.join(missing)}. Choose other sites.")
    return {key: seen[key] for key in keys}


def stream(
    model: Model | Lens,
    batch: Prompts,
    sites: str | Iterable[str] = ("resid_post",),
    positions: Positions = None,
    *,
    layers: Iterable[int] | None = None,
    attention_mask: Shaped[Tensor, "..."] | None = None,
) -> ActivationStream:
    """What `collect` returns, a chunk of prompts at a time. No hook is attached between chunks.

    The model runs as the stream is read, so read it inside the same `with` blocks as it was made.
    """
    lens, prompts = lens_of(model), as_batch(model, batch, attention_mask)
    names = [sites] if isinstance(sites, str) else list(dict.fromkeys(sites))
    check_sites(lens, names)
    keys = [(site, layer) for layer in check_layers(lens, layers) for site in names]
    require(keys, "Ask for at least one site and one layer.")
    label = positions if isinstance(positions, str) else "all" if positions is None else "chosen"
    marked = prompts.replace(latents={"kept": resolve_positions(prompts, positions)})
    hooked = hooks_on(lens)

    def part(chunk: Batch) -> Activations:
        require(
            hooks_on(lens) == hooked,
            "The model's hooks have changed since this stream was made, and it runs the model only "
            "as it is read. Make and read it inside the same `with` block, or use hooks.collect.",
        )
        at = chunk.latents["kept"]

        def keep(site: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
            kept = take(activation.transpose(1, 2) if site == "pattern" else activation, at)
            kept[at < 0] = 0
            return kept.transpose(1, 2) if site == "pattern" and at.ndim == 2 else kept

        return Activations(observe(model, chunk, keys, keep), at >= 0, label)

    return ActivationStream(
        lambda: map(part, chunks(model, marked, outputs=False)),
        marked.latents["kept"] >= 0,
        label,
    )


def collect(
    model: Model | Lens,
    batch: Prompts,
    sites: str | Iterable[str] = ("resid_post",),
    positions: Positions = None,
    *,
    layers: Iterable[int] | None = None,
    attention_mask: Shaped[Tensor, "..."] | None = None,
    max_bytes: int = MAX_BYTES,
) -> Activations:
    """The activations at `sites` and `positions`, by (site, layer), on the model's device.

    Shapes are TransformerLens's, with the position axis cut to `positions`, or dropped if that is
    a single one. Padding reads as zero, and `mask` marks it.
    """
    prompts = as_batch(model, batch, attention_mask)
    whole: dict[Key, Tensor] = {}
    parts, row = stream(model, prompts, sites, positions, layers=layers), 0
    for part in parts:
        if not whole:
            needed = len(prompts) * sum(tensor[0].nbytes for tensor in part.values())
            require(
                needed <= max_bytes,
                f"These activations take {needed / 2**30:.3g} GiB, over the limit of "
                f"{max_bytes / 2**30:.3g}. Ask for fewer sites, layers or positions, use "
                "hooks.stream, or raise max_bytes.",
            )
            whole = {key: t.new_empty(len(prompts), *t.shape[1:]) for key, t in part.items()}
        for key, tensor in part.items():
            whole[key][row : row + len(tensor)] = tensor
        row += len(part.mask)
    return Activations(whole, parts.mask.to(part.mask.device), parts.position)
