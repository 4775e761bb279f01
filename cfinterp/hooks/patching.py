"""Activation patching: put one set of prompts' activations into another's run, a cell at a time."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from cfinterp.errors import require, require_choice
from cfinterp.hooks.contrast import Moves, Twin, aligned, moves, twins
from cfinterp.hooks.edits import Edit
from cfinterp.hooks.replay import Metric
from cfinterp.hooks.sites import (
    HEAD_SITES,
    Places,
    Positions,
    check_editable,
    check_layers,
    resolve_positions,
)
from cfinterp.models import Model
from cfinterp.models.lens import Lens
from cfinterp.models.running import Prompts, lens_of
from cfinterp.tasks import Batch


class Grid:
    """The cells of a sweep over one site: layers × positions × heads, as `by` splits them."""

    def __init__(
        self,
        model: Model | Lens,
        batch: Batch,
        site: str,
        by: str | Iterable[str] | None,
        positions: Places,
        layers: Iterable[int] | None,
    ) -> None:
        check_editable(lens_of(model), site)
        self.site, self.layers = site, check_layers(lens_of(model), layers)
        require(self.layers, "layers is empty; give at least one, or None for all.")
        if by is None:
            by = "head" if site in HEAD_SITES else "position"
        self.by = [by] if isinstance(by, str) else list(by)
        for axis in self.by:
            require_choice(
                f"axis of {site}", axis, ["layer", "position", *["head"] * (site in HEAD_SITES)]
            )
        self.places = _places(batch, positions, "position" in self.by)
        self.index: list[tuple[int, Any, int | None]] = []

    def cells(self, twin: Twin) -> list[list[Edit]]:
        """One chunk's edits. Under grouped-query attention, k and v have fewer heads than z."""
        values = twin.source_values([(self.site, layer) for layer in self.layers])
        if self.site in ("q", "k", "v"):
            twin.replay.check_live(self.site, self.layers[0])
        heads = range(next(iter(values.values())).shape[2]) if "head" in self.by else [None]
        self.index = list(itertools.product(self.layers, self.places, heads))
        rows = twin.replay.chunk.numbers
        here = {
            name: None if at is None else at[rows.to(at.device)] for name, at in self.places.items()
        }
        return [
            [
                Edit(
                    self.site,
                    layer,
                    values[self.site, layer],
                    None if head is None else [head],
                    here[place],
                )
            ]
            for layer, place, head in self.index
        ]

    def table(self) -> pd.DataFrame:
        """site, layer, position and head of each cell."""
        table = pd.DataFrame(self.index, columns=["layer", "position", "head"])
        return table.astype({"head": "Int64"}).assign(site=self.site)[["site", *table.columns]]


def _places(
    batch: Batch, positions: Places, apart: bool
) -> dict[Any, Int[Tensor, "batch ..."] | None]:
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
        name = each if isinstance(each, int | str) else f"chosen {index}"
        places[name] = resolve_positions(batch, each).reshape(len(batch), -1)
    return places if apart or len(places) == 1 else {"chosen": torch.cat(list(places.values()), 1)}


def directed(
    model: Model | Lens,
    clean: Prompts,
    corrupt: Prompts,
    direction: str,
    read_at: Positions,
    metric: Metric | None,
) -> tuple[Batch, Batch, Metric | None]:
    """The prompts that run, those that lend activations, and a metric that sees the clean batch."""
    require_choice("direction", direction, ("denoise", "noise"))
    good, bad = aligned(model, clean, corrupt, read_at)
    if direction == "noise" or metric is None:
        return (good, bad, metric) if direction == "noise" else (bad, good, None)

    return bad, good, lambda outputs, chunk: metric(outputs, good.beside(chunk))


def with_effects(table: pd.DataFrame, found: Moves, direction: str, seed: int) -> pd.DataFrame:
    """Add the columns that every patching table has."""
    effect, low, high = found.effects(seed).numpy()
    ends = [found.base.mean().item(), found.source.mean().item()]
    clean, corrupt = ends if direction == "noise" else ends[::-1]
    value = found.values.mean(0).cpu().numpy()
    return table.assign(
        effect=effect, low=low, high=high, value=value, clean=clean, corrupt=corrupt
    )


def patch(
    model: Model | Lens,
    clean: Prompts,
    corrupt: Prompts,
    metric: Metric | None = None,
    *,
    site: str = "z",
    by: str | Iterable[str] | None = None,
    positions: Places = None,
    layers: Iterable[int] | None = None,
    direction: str = "denoise",
    read_at: Positions = None,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A row a cell: site, layer, position, head, effect, low, high, value, clean, corrupt.

    "denoise" runs `corrupt` with one cell from `clean`; "noise" does the reverse. `effect` is the
    share of the gap between the two that the cell closes, with a 95% interval over prompts, and
    `value` is the metric itself. `by` splits each layer by "head", "position", both, or, with
    "layer", not at all. The metric gets the outputs at `read_at` and the clean batch. By default
    it is the logit difference of the two targets, or the output's way from one end to the other.
    """
    base, source, measure = directed(model, clean, corrupt, direction, read_at, metric)
    grid = Grid(model, base, site, by, positions, layers)
    found = moves(twins(model, base, source, measure, max_bytes), grid.cells)
    return with_effects(grid.table(), found, direction, seed)
