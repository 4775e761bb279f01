"""The engine of every sweep: many passes over the same prompts, each under its own interventions.

One such set of interventions is a cell. A pass starts at the first layer and position that its cell
changes, and cells that start together share a batch.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm import tqdm

from cfinterp import metrics
from cfinterp.hooks.core.interventions import Intervention
from cfinterp.hooks.core.positions import Positions, locate
from cfinterp.hooks.core.sites import Site
from cfinterp.hooks.core.trace import Trace, first_layer
from cfinterp.models import Adapter
from cfinterp.models.hooking import Hook, Key
from cfinterp.tasks import Batch

Cell = Sequence[Intervention]
Advance = Callable[[float], Any]

PROGRESS_AFTER = 3.0
"""The seconds that a sweep runs before it shows a progress bar."""


@contextlib.contextmanager
def progress(what: str, total: float) -> Iterator[Advance]:
    """Yield `advance(amount)`, which drives a bar on stderr once the work proves slow."""
    # A terminal or a notebook redraws the bar in place. A log file keeps every line of it.
    live = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    with tqdm(
        desc=what,
        total=total,
        delay=PROGRESS_AFTER,
        mininterval=0.2 if live else 3 * PROGRESS_AFTER,
        miniters=0,
        leave=False,
        bar_format="{l_bar}{bar}| {elapsed} elapsed, {remaining} left",
    ) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))


class Replay(Trace):
    """One chunk, run once as it is and then again under each cell."""

    def __init__(
        self, adapter: Adapter, chunk: Batch, keep: Iterable[Key] = (), max_bytes: int | None = None
    ) -> None:
        super().__init__(adapter, chunk, keep)
        self._max_bytes = max_bytes
        self._located: dict[Positions, tuple[Tensor | None, int]] = {}

    def locate(self, site: Site) -> tuple[Int[Tensor, "batch ..."] | None, int]:
        """The site's positions in each prompt of the chunk, and the earliest of them all."""
        if site.positions not in self._located:
            at = locate(self.chunk, site.positions)
            earliest = 0 if at is None else int(at.where(at >= 0, self.chunk.length).min())
            self._located[site.positions] = at, earliest
        return self._located[site.positions]

    def replacing(self, site: Site, activation: Float[Tensor, "batch pos ..."]) -> Intervention:
        """The intervention that takes the site's part from another pass's whole activation."""
        return Intervention(site, lambda *_: site.read(activation, self.locate(site)[0]))

    def measure(
        self,
        cells: Sequence[Cell],
        metric: Callable[[Tensor], Tensor],
        advance: Advance = lambda _: None,
    ) -> Float[Tensor, "batch cell"]:
        """`metric(outputs)` under each cell. In all, `advance` is given the number of prompts."""
        values: dict[int, Tensor] = {}
        for group, first in self._groups(cells, late=True):
            hooks = self._hooks([cells[index] for index in group], first)
            outputs = self.rerun(hooks, first, copies=len(group))
            values |= zip(group, map(metric, outputs.chunk(len(group))), strict=True)
            advance(len(self.chunk) * len(group) / len(cells))
        return torch.stack([values[index] for index in range(len(cells))], 1)

    def record(self, cells: Sequence[Cell], key: Key) -> list[Tensor]:
        """The whole activation at `key` under each cell."""
        seen: dict[int, Tensor] = {}
        for group, _ in self._groups(cells, late=False):
            hooks = self._hooks([cells[index] for index in group], 0)
            run = partial(self._rerun_with, hooks, len(group))
            together = self.adapter.observe(self.chunk, [key], run=run)[key]
            seen |= zip(group, together.chunk(len(group)), strict=True)
        return [seen[index] for index in range(len(cells))]

    def _rerun_with(self, hooks: list[Hook], copies: int, readers: list[Hook]) -> None:
        self.rerun([*hooks, *readers], copies=copies)

    def _groups(self, cells: Sequence[Cell], late: bool) -> Iterator[tuple[list[int], int]]:
        """The indices of the cells that share each batch, and the position at which it starts."""

        def start(cell: Cell) -> tuple[int, int]:
            earliest = min((self.locate(site)[1] for site, _ in cell), default=0)
            return first_layer(site.key for site, _ in cell), self.first_position(earliest * late)

        starts, length = list(map(start, cells)), self.chunk.length
        waiting = sorted(range(len(cells)), key=starts.__getitem__)
        while waiting:
            layer, first = starts[waiting[0]]
            room = self.adapter.chunk_size(self.chunk, self._max_bytes, first=first)
            room *= not self.hooked  # a user's hook may index or average over the prompts
            group = [  # a cell joins only if that at most doubles its work
                index
                for index in waiting[: max(1, room // len(self.chunk))]
                if starts[index][0] == layer and 2 * (length - starts[index][1]) >= length - first
            ]
            yield group, first
            del waiting[: len(group)]

    def _hooks(self, cells: Sequence[Cell], first: int) -> list[Hook]:
        """Hooks for a batch that holds one copy of the chunk for each cell, from `first` on."""
        by_key: dict[Key, list[tuple[int, Intervention]]] = defaultdict(list)
        for copy, cell in enumerate(cells):
            for intervention in cell:
                by_key[intervention.site.key].append((copy, intervention))

        def change(key: Key, activation: Tensor, _: Batch) -> Tensor:
            copies = list(activation.chunk(len(cells)))
            for copy, intervention in by_key[key]:
                at = self.locate(intervention.site)[0]
                at = None if at is None else (at - first).clamp_min(-1)
                copies[copy] = intervention.apply(copies[copy], self.chunk, at)
            return torch.cat(copies) if len(copies) > 1 else copies[0]

        return [Hook(key, partial(change, key)) for key in by_key]


def sweep(
    adapter: Adapter,
    batch: Batch,
    cells: Sequence[Cell],
    metric: metrics.Metric,
    what: str,
    max_bytes: int | None = None,
) -> tuple[Float[Tensor, " batch"], Float[Tensor, "batch cell"]]:
    """Each prompt's metric as it is, and under each cell. `what` labels the progress bar."""
    intact, changed = [], []
    with progress(what, len(batch)) as advance:
        for chunk in adapter.chunks(batch, max_bytes):
            replay = Replay(adapter, chunk, max_bytes=max_bytes)
            measure = partial(metrics.measure, metric, batch=with_clean(chunk, replay.outputs))
            intact.append(measure(replay.outputs))
            changed.append(replay.measure(cells, measure, advance))
    return torch.cat(intact), torch.cat(changed)


def with_clean(chunk: Batch, outputs: Float[Tensor, "batch ..."]) -> Batch:
    """The chunk as a metric sees it: with `outputs` as its clean ones, unless it has its own."""
    return chunk if chunk.clean_outputs is not None else chunk.replace(clean_outputs=outputs)
