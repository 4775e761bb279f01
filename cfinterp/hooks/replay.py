"""The engine of every sweep: many edited passes over the same prompts.

A pass starts at the first layer that its edits change, and passes that start together share a
batch. Memory: one chunk's activations, plus its residual stream at every layer.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.collection import Key, observe
from cfinterp.hooks.edits import Edit, edit_hooks
from cfinterp.models import Model
from cfinterp.models.lens import Lens, attached
from cfinterp.models.running import chunk_size, device_of, lens_of, read_chunk
from cfinterp.tasks import Batch
from cfinterp.tasks.scoring import sequence_errors

Metric = Callable[[Tensor, Batch], Tensor]
"""`metric(outputs, batch)`: one number a prompt, from the outputs at `batch.read_at`.

It is called on a chunk at a time; `batch.rows` says which prompts those are.
"""


class Replay:
    """One chunk, run once as it is and then again under each cell of edits."""

    def __init__(self, model: Model | Lens, chunk: Batch, copies: int) -> None:
        self.model, self.lens, self.chunk, self.copies = model, lens_of(model), chunk, copies
        self._block_outputs: list[Any] = []
        with contextlib.ExitStack() as stack:
            for block in self.lens.blocks:
                handle = block.register_forward_hook(
                    lambda _, __, output: self._block_outputs.append(_tiled(output, 1))
                )
                stack.callback(handle.remove)
            self.outputs = read_chunk(model, chunk)

    def measure(
        self, cells: Sequence[Sequence[Edit]], metric: Metric
    ) -> Float[Tensor, "batch cell ..."]:
        """The metric under each cell."""
        values = self._each(
            cells,
            lambda tiled: read_chunk(self.model, tiled),
            lambda outputs: metric(outputs, self.chunk),
        )
        return torch.stack(values, 1)

    def record(self, cells: Sequence[Sequence[Edit]], key: Key) -> list[Tensor]:
        """The activation at `key` under each cell, whose edits must not lie in a later layer."""
        return self._each(
            cells, lambda tiled: observe(self.model, tiled, [key], lambda _, a: a)[key], torch.clone
        )

    def check_live(self, site: str, layer: int) -> None:
        """Refuse a q, k or v whose edits this model discards, which would read as no effect."""
        before, after = self.record(
            [[Edit(site, layer, torch.tensor(v))] for v in (0.0, 1.0)], ("z", layer)
        )
        if site == "k":  # equal keys all give uniform attention, so compare with the real ones
            [before] = self.record([[]], ("z", layer))
        require(
            not torch.equal(before, after) or self.chunk.length == 1,
            f"This model discards edits to {site}. Patch z or the residual stream instead.",
        )

    def _each(
        self,
        cells: Sequence[Sequence[Edit]],
        run: Callable[[Batch], Tensor],
        reduce: Callable[[Tensor], Tensor],
    ) -> list[Tensor]:
        def first_layer(index: int) -> int:
            return min((edit.layer for edit in cells[index]), default=0)

        results: dict[int, Tensor] = {}
        rows = torch.arange(len(self.chunk), device=self.chunk.inputs.device)
        for layer, same_start in itertools.groupby(
            sorted(range(len(cells)), key=first_layer), first_layer
        ):
            while group := list(itertools.islice(same_start, self.copies)):
                hooks = edit_hooks([cells[index] for index in group])
                with self._starting_at(layer, len(group)), attached(self.lens, hooks):
                    together = run(self.chunk[rows.repeat(len(group))])
                results |= dict(zip(group, map(reduce, together.chunk(len(group))), strict=True))
        return [results[index] for index in range(len(cells))]

    @contextlib.contextmanager
    def _starting_at(self, layer: int, copies: int) -> Iterator[None]:
        """Make the earlier blocks hand on what they computed before.

        A bridge's own `start_at_layer` still runs those blocks, so it would save nothing.
        """
        known = _tiled(self._block_outputs[layer - 1], copies) if layer else None
        skipped = [(block, vars(block).get("forward")) for block in list(self.lens.blocks)[:layer]]
        try:
            for block, _ in skipped:
                vars(block)["forward"] = lambda *_, **__: known
            yield
        finally:
            for block, own_forward in skipped:
                vars(block).pop("forward", None)
                if own_forward is not None:
                    vars(block)["forward"] = own_forward


def _tiled(output: Any, copies: int) -> Any:
    """A block's output, bare or first in a tuple, copied along the batch."""
    if isinstance(output, tuple):
        return (_tiled(output[0], copies), *output[1:])
    return output.repeat(copies, 1, 1)


def replays(model: Model | Lens, batch: Batch, max_bytes: int | None = None) -> Iterator[Replay]:
    """A `Replay` for each chunk of the batch, each within `max_bytes` a pass."""
    room = chunk_size(model, batch, max_bytes)
    for chunk in batch.chunks(room):
        yield Replay(model, chunk.to(device_of(model)), max(1, room // len(chunk)))


def checked(metric: Metric | None) -> Metric:
    """The user's metric, held to one finite number a prompt; by default the prompt's error."""

    def measure(outputs: Float[Tensor, "batch ..."], chunk: Batch) -> Float[Tensor, " batch"]:
        values = torch.as_tensor((metric or sequence_errors)(outputs, chunk))
        require(
            values.shape == (len(chunk),),
            f"The metric must return one number a prompt, shape [{len(chunk)}], not "
            f"{list(values.shape)}: intervals are taken over prompts. Leave out the last mean.",
        )
        require(
            values.isfinite().all(),
            "The metric is NaN or infinite for some prompt. Each needs a target to score.",
        )
        return values.float()

    return measure
