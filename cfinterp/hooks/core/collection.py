"""Collecting activations. Memory: the chosen sites at the chosen positions, plus one chunk."""

from collections.abc import Iterable

from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp import arguments
from cfinterp.activations import Activations, ActivationStream
from cfinterp.errors import require
from cfinterp.hooks.core.engine import observe
from cfinterp.hooks.core.positions import Positions, resolve_positions, rows_for
from cfinterp.hooks.core.sites import check_layers, check_sites
from cfinterp.models import Adapter, Model
from cfinterp.models.hooking import Key
from cfinterp.models.prompts import Prompts
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks.batch import Batch, take

MAX_BYTES = 2**32


def stream(
    model: Model | Lens,
    batch: Prompts,
    sites: str | Iterable[str] = ("resid_post",),
    positions: Positions = None,
    *,
    layers: Iterable[int] | None = None,
    attention_mask: Shaped[Tensor, "..."] | None = None,
) -> ActivationStream:
    """Yield what `collect` returns a chunk of prompts at a time, so that memory stays flat.

    The model runs as the stream is read, so read it inside the same `with` blocks as it was made.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: A task's batch, token ids or texts.
        sites: As in `collect`.
        positions: As in `collect`.
        layers: As in `collect`.
        attention_mask: For token ids, 0 at padding.

    Returns:
        An iterable of `Activations`, which `probes.fit` also accepts.
    """
    adapter = Adapter(model)
    prompts = adapter.as_batch(batch, attention_mask)
    names = arguments.names(sites)
    check_sites(adapter, names)
    keys = [(site, layer) for layer in check_layers(adapter, layers) for site in names]
    require(keys, "Ask for at least one site and one layer.")
    label = positions if isinstance(positions, str) else "all" if positions is None else "chosen"
    kept_at, hooked = resolve_positions(prompts, positions), adapter.attached_hooks()

    def part(chunk: Batch) -> Activations:
        require(
            adapter.attached_hooks() == hooked,
            "The model's hooks have changed since this stream was made, and it runs the model only "
            "as it is read. Make and read it inside the same `with` block, or use hooks.collect.",
        )
        at = rows_for(chunk, kept_at, "positions").to(adapter.device)

        def keep(site: str, activation: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
            kept = take(activation.transpose(1, 2) if site == "pattern" else activation, at)
            kept[at < 0] = 0
            return kept.transpose(1, 2) if site == "pattern" and at.ndim == 2 else kept

        return Activations(observe(adapter, chunk, keys, keep), at >= 0, label)

    return ActivationStream(
        lambda: map(part, adapter.chunks(prompts, outputs=False)), kept_at >= 0, label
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
    """Run the model and keep its activations at some sites and positions.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: A task's batch, token ids or texts.
        sites: One or more site names, such as `"resid_post"`, `"z"` or `"pattern"`.
        positions: The positions to keep, as in `Site`; all by default.
        layers: The layers to keep; all by default.
        attention_mask: For token ids, 0 at padding.
        max_bytes: A larger result is refused.

    Returns:
        Tensors by (site, layer), on the model's device. Their shapes are TransformerLens's, with the
        position axis cut to `positions`, or dropped if that is a single one. Padding reads as zero,
        and `.mask` marks it.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> hooks.collect(run.model, run.task.sample(8), "z", positions="query")["z", 1].shape
        torch.Size([8, 4, 16])
    """
    prompts = Adapter(model).as_batch(batch, attention_mask)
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
