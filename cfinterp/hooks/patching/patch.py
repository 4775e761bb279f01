"""Activation patching: put one set of prompts' activations into another's run, a cell at a time."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch

from cfinterp.errors import require, require_choice
from cfinterp.hooks.core.engine import Cell
from cfinterp.hooks.core.paired import Contrast, Direction, PairedChunk, PatchResults
from cfinterp.hooks.core.positions import Places, Positions, resolve_positions
from cfinterp.hooks.core.sites import HEAD_SITES, Site, SiteName, check_editable, check_layers
from cfinterp.metrics import Metric
from cfinterp.models import Adapter, Model
from cfinterp.models.prompts import Prompts
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Batch


def patch_grid(
    contrast: Contrast,
    site: str,
    by: str | Iterable[str] | None,
    positions: Places,
    layers: Iterable[int] | None,
) -> tuple[pd.DataFrame, PatchResults]:
    """Patch each layer, position, and head or neuron of a site, as `by` splits them."""
    check_editable(contrast.adapter, site)
    chosen = check_layers(contrast.adapter, layers)
    require(chosen, "layers is empty; give at least one, or None for all.")
    if by is None:
        by = "head" if site in HEAD_SITES else "position"
    axes = [by] if isinstance(by, str) else list(by)
    units = ["head"] if site in HEAD_SITES else ["neuron"] if site == "mlp_post" else []
    for axis in axes:
        require_choice(f"axis of {site}", axis, ["layer", "position", *units])
    places = _places(contrast.base, positions, "position" in axes)
    unit = "neuron" if "neuron" in axes else "head"
    index: list[tuple[int, Any, Any]] = []

    def cells(chunk: PairedChunk) -> list[Cell]:
        # Under grouped-query attention, k and v have fewer heads than z.
        each = range(chunk.source[site, chosen[0]].shape[2]) if unit in axes else [None]
        index[:] = itertools.product(chosen, places, each)
        field = "head" if unit == "head" else "neurons"
        sites = [Site(site, layer, places[place], **{field: i}) for layer, place, i in index]
        return [[chunk.base.replacing(one, chunk.source[one.key])] for one in sites]

    found = contrast.sweep(contrast.chunks([(site, layer) for layer in chosen]), cells)
    table = pd.DataFrame(index, columns=["layer", "position", unit]).assign(site=site)
    columns = list(dict.fromkeys(["site", "layer", "position", "head", unit]))
    return table.reindex(columns=columns).astype({"head": "Int64"}), found


def _places(batch: Batch, positions: Places, apart: bool) -> dict[Any, Positions]:
    """The positions of each cell, by their name in the table."""
    if positions is None and not apart:
        return {"all": None}
    if positions is None:
        positions = range(batch.length)
    if isinstance(positions, np.ndarray):
        positions = positions.tolist()
    listed: list[Any] = (
        list(positions) if isinstance(positions, list | tuple | range) else [positions]
    )
    require(listed, "positions is empty; give at least one, or None for all.")
    places: dict[Any, Any] = {}
    for index, each in enumerate(listed):
        name = each if isinstance(each, int | np.integer | str) else f"chosen {index}"
        places[name] = resolve_positions(batch, each).reshape(len(batch), -1)
    return places if apart or len(places) == 1 else {"chosen": torch.cat(list(places.values()), 1)}


def with_effects(
    table: pd.DataFrame, found: PatchResults, contrast: Contrast, seed: int
) -> pd.DataFrame:
    """Add the columns that every patching table has."""
    effect, low, high = found.effects(seed).numpy()
    ends = [found.base.mean().item(), found.source.mean().item()]
    clean, corrupt = ends if contrast.direction == "noise" else ends[::-1]
    value = found.values.mean(0).cpu().numpy()
    figures = {"value": value, "clean": clean, "corrupt": corrupt}
    return table.assign(effect=effect, low=low, high=high, **figures, **contrast.columns)


def patch(
    model: Model | Lens,
    clean: Prompts,
    corrupt: Prompts | Metric | None = None,
    metric: Metric | None = None,
    *,
    site: SiteName = "z",
    by: str | Iterable[str] | None = None,
    positions: Places = None,
    layers: Iterable[int] | None = None,
    direction: Direction = "denoise",
    read_at: Positions = None,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Patch each component of a site in turn, with its activation from the paired prompt.

    Args:
        model: `run.model`, or a TransformerLens model.
        clean: The clean prompts, or `Pairs`, whose base prompts are the clean ones.
        corrupt: The corrupt prompts, row for row. With `Pairs`, leave it out or give the metric.
        metric: `metric(outputs, batch)`, which is given the clean batch. The default is the logit
            difference where there are two rival answers. Otherwise it is the `projection` of the
            output onto the difference between the clean and corrupt outputs.
        site: The activation to patch.
        by: How to split each layer into components: by `"head"`, `"neuron"` (at `mlp_post`) or
            `"position"`, by a list of those, or with `"layer"` not at all. The default is by head
            where the site has heads, and by position elsewhere.
        positions: The positions to patch, together or, when split by position, one at a time. A name
            means its place in the prompts that run, and the same place is read in the others.
        layers: The layers to patch; all by default.
        direction: `"denoise"` runs the corrupt prompts with one component from the clean ones.
            `"noise"` does the reverse.
        read_at: The positions whose outputs the metric gets. By default they are a batch's own, or
            the last token of ids and texts.
        max_bytes: About how much memory one layer of a pass may take.
        seed: Seeds the intervals.

    Returns:
        One row per patched component: site, layer, position, head (and neuron), effect, low, high,
        value, clean, corrupt, metric, direction. `effect` is the share of the gap between the clean
        and corrupt metric that the patch closes, with a 95% interval over prompts. `value`, `clean`
        and `corrupt` are the mean metric with the patch and on each set of prompts.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> table = hooks.patch(run.model, run.task.pairs(32, "index", n=8), positions="index")
        >>> table.nlargest(1, "effect")[["layer", "head", "metric"]].values.tolist()
        [[1, 0, 'projection']]
    """
    contrast = Contrast(Adapter(model), clean, corrupt, metric, direction, read_at, max_bytes)
    return with_effects(*patch_grid(contrast, site, by, positions, layers), contrast, seed)
