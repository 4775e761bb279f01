"""The engine under every tool: record a pass, then rerun it under interventions.

Nothing changes before an intervention's layer, and in a causal model nothing changes before its
position, so a rerun starts there. A user's own hooks and interventions apply to every pass. They may
keep state or look at any position, so with them every pass is whole.

Memory: the chunk's residual stream, keys and values at every layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.core.interventions import Intervention
from cfinterp.hooks.core.positions import Positions, locate
from cfinterp.hooks.core.sites import Site
from cfinterp.models.adapter import Adapter, apply_hooks
from cfinterp.models.direct import KeysValues
from cfinterp.models.hooking import Hook, Key
from cfinterp.models.seam.resuming import hugging_face_cache, recording_blocks, skipping_blocks
from cfinterp.tasks.batch import Batch, take

Cell = Sequence[Intervention]
"""The interventions of one pass. Those at one site are made in the order given."""


def run(
    adapter: Adapter, chunk: Batch, cell: Cell = (), grad: bool = False
) -> Float[Tensor, "batch ..."]:
    """The outputs of one whole pass that is not recorded. Gradients reach every weight."""
    return adapter.run(chunk, [each.hook() for each in cell], grad)


def observe(
    adapter: Adapter,
    chunk: Batch,
    keys: Iterable[Key],
    reduce: Callable[[str, Tensor], Any] = lambda _, activation: activation,
    cell: Cell = (),
    grad: bool = False,
) -> dict[Key, Any]:
    """`reduce(name, activation)` at each key, from a pass that stops at the last of them."""
    hooks = [each.hook() for each in cell]
    return adapter.observe(
        chunk, keys, reduce, lambda readers: adapter.run(chunk, [*hooks, *readers], grad)
    )


class Replay:
    """One pass over `chunk`, with its `outputs` and its `activations` at the keys in `keep`."""

    def __init__(
        self, adapter: Adapter, chunk: Batch, keep: Iterable[Key] = (), max_bytes: int | None = None
    ) -> None:
        self.adapter, self.chunk, self._max_bytes = adapter, chunk, max_bytes
        self.activations: dict[Key, Tensor] = {}
        self.hooked = any(adapter.attached_hooks())
        """Whether a user's hooks or interventions are in force."""
        self._located: dict[Positions, tuple[Tensor | None, int]] = {}
        self._streams: list[Any]
        """What enters each block and leaves the last; for a lens, the first is None."""
        hooks = [Hook(key, partial(self._keep, key)) for key in keep]
        with adapter.passing(chunk):
            self._direct = adapter.runs_directly() and adapter.n_heads > 0
            if self._direct:
                embedded = adapter.model.fused.read_in(adapter.model.checked(chunk))
                self.outputs, left = adapter.run_blocks(chunk, hooks, embedded)
                self._streams = [embedded, *(stream for stream, _ in left)]
                self._keys_values = [pair for _, pair in left]
            else:
                with recording_blocks(adapter.lens) as outputs:
                    self.outputs = adapter.run_lens(chunk, hooks)
                self._streams = [None, *outputs]

    def locate(self, site: Site) -> tuple[Int[Tensor, "batch ..."] | None, int]:
        """The site's positions in each prompt of the chunk, and the earliest of them all."""
        if site.positions not in self._located:
            self._note(site.positions, locate(self.chunk, site.positions))
        return self._located[site.positions]

    def pinned(self, site: Site, at: Int[Tensor, "batch ..."]) -> Site:
        """The site at positions that are already found in this chunk, with -1 for none."""
        self._note(at, at)
        return replace(site, positions=at)

    def replacing(self, site: Site, activation: Float[Tensor, "batch pos ..."]) -> Intervention:
        """The intervention that takes the site's part from another pass's whole activation."""
        return Intervention(site, lambda *_: site.read(activation, self.locate(site)[0]))

    def first_position(self, wanted: int) -> int:
        """`wanted` if a pass can start at that position, and otherwise 0."""
        wanted = min(wanted, self.chunk.length - 1)
        possible = wanted > 0 and not self.hooked and (self._direct or self._has_cache)
        return wanted if possible else 0

    def start(self, sites: Iterable[Site]) -> int:
        """The position at which a pass starts if it changes these sites."""
        return self.first_position(min((self.locate(site)[1] for site in sites), default=0))

    def room(self, first: int) -> int:
        """How many copies of the chunk fit in a pass that starts at this position."""
        if self.hooked:  # a user's hook may index or average over the prompts
            return 1
        size = self.adapter.chunk_size(self.chunk, self._max_bytes, first=first)
        return max(1, size // len(self.chunk))

    def rerun(
        self, cell: Cell, first: int | None = None, *, copies: int = 1, grad: bool = False
    ) -> Float[Tensor, "total ..."]:
        """The outputs under the cell's interventions.

        Args:
            cell: The interventions.
            first: Where the pass starts, from `first_position`; by default at the first change. A
                site that names no position then holds only those from `first` on.
            copies: Run this many copies of the chunk, one after another. A change sees them all.
            grad: Keep the graph, so that gradients reach any tensor that a change uses.
        """
        first = self.start(site for site, _ in cell) if first is None else first

        def change(each: Intervention, activation: Tensor, chunk: Batch) -> Tensor:
            at = self._seen_from(each.site, first)
            if at is not None and copies > 1:
                at = torch.cat([at] * copies)
            return each.apply(activation, chunk, at)

        hooks = [Hook(each.site.key, partial(change, each)) for each in cell]
        return self._pass(hooks, first, copies, grad)

    def gradients(
        self,
        totals: Callable[[Tensor], Sequence[Tensor]],
        sites: Sequence[Site],
        cell: Cell = (),
        first: int | None = None,
    ) -> list[list[Tensor]]:
        """The gradient at every site of each number in `totals(outputs)`, under the cell.

        There is one forward pass, and one backward pass for each number. A gradient has the shape of
        the site's part of the activation, and is 0 if the number does not depend on the site.
        """
        nudges: dict[int, Tensor] = {}

        def nudge(index: int, activation: Tensor, _: Batch) -> Tensor:
            nudges[index] = torch.zeros_like(activation, requires_grad=True)
            return activation + nudges[index]

        taps = [Intervention(site, partial(nudge, index)) for index, site in enumerate(sites)]
        with torch.inference_mode(False), torch.enable_grad():
            numbers = totals(self.rerun([*cell, *taps], first, grad=True))
            require(
                all(number.requires_grad for number in numbers),
                "This method needs a metric with a gradient, such as `metrics.logit_diff`. If yours "
                "has one, remove any hook that detaches an activation.",
            )
            inputs = [nudges[index] for index in range(len(sites))]
            return [
                list(torch.autograd.grad(number, inputs, retain_graph=True, materialize_grads=True))
                for number in numbers
            ]

    def slopes(
        self, cells: Sequence[Cell], metric: Callable[[Tensor], Tensor]
    ) -> Float[Tensor, "batch cell"]:
        """Each cell's effect on the metric to first order: the gradient times the change that it makes."""
        listed, moves = [each for cell in cells for each in cell], dict[int, Tensor]()

        def note(index: int, old: Tensor, chunk: Batch) -> Tensor:
            moves[index] = (listed[index].change(old.detach(), chunk) - old).detach()
            return old

        noting = [Intervention(each.site, partial(note, i)) for i, each in enumerate(listed)]
        sites = [each.site for each in listed]
        [gradients] = self.gradients(
            lambda outputs: [metric(outputs).sum()], sites, noting, first=0
        )
        own = torch.stack(
            [(g * moves[i]).reshape(len(g), -1).sum(1) for i, g in enumerate(gradients)], 1
        )
        return torch.stack([part.sum(1) for part in own.split(list(map(len, cells)), 1)], 1)

    def measure(
        self,
        cells: Sequence[Cell],
        metric: Callable[[Tensor], Tensor],
        advance: Callable[[float], Any] = lambda _: None,
    ) -> Float[Tensor, "batch cell ..."]:
        """`metric(outputs)` under each cell. In all, `advance` is given the number of prompts."""
        values: dict[int, Tensor] = {}
        for group, first in self._groups(cells, late=True):
            hooks = self._side_by_side([cells[index] for index in group], first)
            outputs = self._pass(hooks, first, len(group))
            values |= zip(group, map(metric, outputs.chunk(len(group))), strict=True)
            advance(len(self.chunk) * len(group) / len(cells))
        return torch.stack([values[index] for index in range(len(cells))], 1)

    def record(self, cells: Sequence[Cell], key: Key) -> list[Tensor]:
        """The whole activation at `key` under each cell."""

        def read(group: list[int], readers: list[Hook]) -> None:
            hooks = self._side_by_side([cells[index] for index in group], 0)
            self._pass([*hooks, *readers], 0, len(group))

        seen: dict[int, Tensor] = {}
        for group, _ in self._groups(cells, late=False):
            together = self.adapter.observe(self.chunk, [key], run=partial(read, group))[key]
            seen |= zip(group, together.chunk(len(group)), strict=True)
        return [seen[index] for index in range(len(cells))]

    def _groups(self, cells: Sequence[Cell], late: bool) -> Iterator[tuple[list[int], int]]:
        """The indices of the cells that share each batch, and the position at which it starts."""

        def start(cell: Cell) -> tuple[int, int]:
            sites = [site for site, _ in cell]
            return _first_layer(site.key for site in sites), self.start(sites) if late else 0

        starts, length = list(map(start, cells)), self.chunk.length
        waiting = sorted(range(len(cells)), key=starts.__getitem__)
        while waiting:
            layer, first = starts[waiting[0]]
            group = [  # a cell joins only if that at most doubles its work
                index
                for index in waiting[: self.room(first)]
                if starts[index][0] == layer and 2 * (length - starts[index][1]) >= length - first
            ]
            yield group, first
            del waiting[: len(group)]

    def _side_by_side(self, cells: Sequence[Cell], first: int) -> list[Hook]:
        """Hooks for a batch that holds one copy of the chunk for each cell, from `first` on."""
        by_key: dict[Key, list[tuple[int, Intervention]]] = defaultdict(list)
        for copy, cell in enumerate(cells):
            for each in cell:
                by_key[each.site.key].append((copy, each))

        def change(key: Key, activation: Tensor, _: Batch) -> Tensor:
            copies = list(activation.chunk(len(cells)))
            for copy, each in by_key[key]:
                at = self._seen_from(each.site, first)
                copies[copy] = each.apply(copies[copy], self.chunk, at)
            return torch.cat(copies) if len(copies) > 1 else copies[0]

        return [Hook(key, partial(change, key)) for key in by_key]

    def _pass(
        self, hooks: Sequence[Hook], first: int, copies: int = 1, grad: bool = False
    ) -> Float[Tensor, "total ..."]:
        """The outputs under hooks that see the positions from `first` on."""
        adapter, layer = self.adapter, 0 if self.hooked else _first_layer(h.key for h in hooks)
        picked = torch.arange(len(self.chunk), device=self.outputs.device).repeat(copies)
        chunk, known = self.chunk[picked], self._streams[layer]

        def past(index: int, which: Any = slice(None)) -> KeysValues:
            keys, values = self._keys_values[index]
            return keys[which, :, :first], values[which, :, :first]

        with adapter.passing(chunk, grad):
            if known is not None:
                x = (known if isinstance(known, Tensor) else known[0])[picked, first:]
                x = apply_hooks(hooks, chunk, layer - 1, "resid_post", x)
                known = x if isinstance(known, Tensor) else (x, *known[1:])
            if self._direct:
                outputs = adapter.run_blocks(chunk, hooks, known, layer, past if first else None)[0]
            else:
                options = {}
                if first:
                    entries = [past(index, picked) for index in range(adapter.n_layers)]
                    options["past_key_values"] = hugging_face_cache(entries)
                with skipping_blocks(adapter.lens, layer, known):
                    outputs = adapter.run_lens(chunk, hooks, first, **options)
        if first == 0:
            return outputs
        return outputs.where(chunk.read_at[..., None] >= first, self.outputs[picked])

    def _seen_from(self, site: Site, first: int) -> Int[Tensor, "batch ..."] | None:
        at = self.locate(site)[0]
        return None if at is None else (at - first).clamp_min(-1)

    def _note(self, positions: Positions, at: Int[Tensor, "batch ..."] | None) -> None:
        earliest = 0 if at is None else int(at.where(at >= 0, self.chunk.length).min())
        self._located[positions] = at, earliest

    def _keep(self, key: Key, activation: Tensor, _: Batch) -> None:
        self.activations[key] = activation

    @cached_property
    def _has_cache(self) -> bool:
        """Record a Hugging Face model's keys and values, and check that they give its outputs."""
        adapter, inner = self.adapter, getattr(self.adapter.model, "original_model", None)
        if not (adapter.is_causal and hasattr(inner, "config")):
            return False
        cache = hugging_face_cache()
        try:
            with adapter.passing(self.chunk):
                adapter.run_lens(self.chunk, (), past_key_values=cache)
            self._keys_values = [(layer.keys, layer.values) for layer in cache.layers]
            again = self._pass((), max(1, int(self.chunk.read_at.max()) // 2))
        except (AttributeError, IndexError, RuntimeError, TypeError):  # it has a cache of its own
            return False
        errors = (again - self.outputs).abs()[take(self.chunk.real_tokens, self.chunk.read_at)]
        return bool((errors <= 1e-4 * self.outputs.abs().max()).all())


def _first_layer(keys: Iterable[Key]) -> int:
    """The first block that must run for hooks at `keys`. `resid_post` needs only the next one."""
    return min((layer + (site == "resid_post") for site, layer in keys), default=0)
