"""Path patching (Wang et al. 2022): a head's effect along one edge, with other heads held fixed."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from cfinterp.errors import require, require_choice
from cfinterp.hooks.core.engine import Cell
from cfinterp.hooks.core.paired import Contrast, Direction, PairedChunk
from cfinterp.hooks.core.positions import Positions, resolve_positions
from cfinterp.hooks.core.sites import Head, Site, by_layer, check_editable, check_heads
from cfinterp.hooks.patching.patch import with_effects
from cfinterp.metrics import Metric
from cfinterp.models import Adapter, Model
from cfinterp.models.prompts import Prompts
from cfinterp.models.seam.lens import Lens


def path_patch(
    model: Model | Lens,
    clean: Prompts,
    corrupt: Prompts | Metric | None = None,
    metric: Metric | None = None,
    *,
    receiver: Head | Sequence[Head] | None = None,
    input: Literal["q", "k", "v"] = "v",
    senders: Iterable[Head] | None = None,
    positions: Positions = None,
    through_mlps: bool = True,
    direction: Direction = "noise",
    read_at: Positions = None,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Patch only what each sender head passes to the receiver, with all other heads held fixed.

    Args:
        model: `run.model`, or a TransformerLens model.
        clean: The clean prompts, or `Pairs`, whose base prompts are the clean ones.
        corrupt: The corrupt prompts, row for row. With `Pairs`, leave it out or give the metric.
        metric: As in `patch`.
        receiver: A (layer, head), or a list of them to patch together. With None, the path leads
            straight to the output.
        input: The receivers' input that the path enters.
        senders: The heads to try; by default every head before the last receiver.
        positions: The positions at which a sender's output is patched; all by default.
        through_mlps: Whether the path may run through the MLPs in between.
        direction: As in `patch`, but the default is `"noise"`.
        read_at: As in `patch`.
        max_bytes: As in `patch`.
        seed: Seeds the intervals.

    Returns:
        One row per sender: layer, head, and the columns of `patch` from `effect` on.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> pairs = run.task.pairs(32, "index", n=8)
        >>> paths = hooks.path_patch(run.model, pairs, receiver=[(3, 3), (3, 2)], positions="index")
        >>> len(paths)  # the heads of layers 0 to 2
        12
    """
    adapter = Adapter(model)
    require_choice("input", input, ("q", "k", "v"))
    listed: Any = (
        [] if receiver is None else [receiver] if np.isscalar([*receiver, 0][0]) else receiver
    )
    receivers = dict(sorted(by_layer(check_heads(adapter, listed)).items()))
    held = ["z", "mlp_out"] if adapter.has_mlps and not through_mlps else ["z"]
    for name in [*held, input] if receivers else held:
        check_editable(adapter, name)
    end = max(receivers, default=adapter.n_layers)
    chosen = [
        head for head in check_heads(adapter, senders) if senders is not None or head[0] < end
    ]
    require(
        chosen and all(layer < end for layer, _ in chosen),
        f"A sender must lie in an earlier layer than the receiver, which is in layer {end}.",
    )
    contrast = Contrast(adapter, clean, corrupt, metric, direction, read_at, max_bytes)
    at = None if positions is None else resolve_positions(contrast.base, positions)
    frozen = [Site(name, layer) for layer in range(end) for name in held]

    def cells(chunk: PairedChunk) -> Sequence[Cell]:
        base = chunk.base
        direct = [
            [
                base.replacing(site, base.activations[site.key])
                for site in frozen
                if site.layer >= layer
            ]
            + [base.replacing(Site("z", layer, at, head), chunk.source["z", layer])]
            for layer, head in chosen
        ]
        # A receiver's z is what gets patched, since a key or value may serve several heads.
        patched: list[Cell] = [[] for _ in chosen]
        for layer, heads in receivers.items():
            arriving = zip(patched, base.record(direct, (input, layer)), strict=True)
            fed = [[*cell, base.replacing(Site(input, layer), each)] for cell, each in arriving]
            leaving = zip(patched, base.record(fed, ("z", layer)), strict=True)
            patched = [
                [*cell, base.replacing(Site("z", layer, head=heads), z)] for cell, z in leaving
            ]
        return patched if receivers else direct

    chunks = contrast.chunks([("z", layer) for layer in range(end)], [site.key for site in frozen])
    table = pd.DataFrame(chosen, columns=["layer", "head"])
    return with_effects(table, contrast.sweep(chunks, cells), contrast, seed)
