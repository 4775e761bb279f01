"""A recorded pass over a chunk, from which edited passes start late and so compute little.

Nothing changes before an edit's layer, and in a causal model nothing changes before its position.
A user's own hooks and interventions may keep state or look at any position, so with them every pass
is whole. Memory: the chunk's residual stream, keys and values at every layer.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.models.adapter import Adapter, apply_hooks
from cfinterp.models.direct import KeysValues
from cfinterp.models.hooking import Hook, Key
from cfinterp.models.seam.resuming import hugging_face_cache, recording_blocks, skipping_blocks
from cfinterp.tasks.batch import Batch, take


def first_layer(keys: Iterable[Key]) -> int:
    """The first block that must run for hooks at `keys`. `resid_post` needs only the next one."""
    return min((layer + (site == "resid_post") for site, layer in keys), default=0)


class Trace:
    """One pass over `chunk`: its `outputs`, and its `activations` at the keys in `keep`."""

    def __init__(self, adapter: Adapter, chunk: Batch, keep: Iterable[Key] = ()) -> None:
        self.adapter, self.chunk = adapter, chunk
        self.activations: dict[Key, Tensor] = {}
        hooks = [Hook(key, partial(self._keep, key)) for key in keep]
        self.hooked = any(adapter.attached_hooks())
        """Whether hooks other than those given here are in force."""
        self._streams: list[Any]
        """What enters each block and leaves the last; for a lens, the first is None."""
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

    def first_position(self, wanted: int) -> int:
        """`wanted` if a pass can start at that position, and otherwise 0."""
        wanted = min(wanted, self.chunk.length - 1)
        possible = wanted > 0 and not self.hooked and (self._direct or self._has_cache)
        return wanted if possible else 0

    def rerun(
        self,
        hooks: Sequence[Hook],
        first: int = 0,
        *,
        copies: int = 1,
        grad: bool = False,
    ) -> Float[Tensor, "total ..."]:
        """The outputs under `hooks`, which see only the positions from `first` on.

        `first` comes from `first_position`. The batch is `copies` of the chunk, one after another.
        """
        adapter, layer = self.adapter, 0 if self.hooked else first_layer(h.key for h in hooks)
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
            again = self.rerun((), max(1, int(self.chunk.read_at.max()) // 2))
        except (AttributeError, IndexError, RuntimeError, TypeError):  # it has a cache of its own
            return False
        errors = (again - self.outputs).abs()[take(self.chunk.real_tokens, self.chunk.read_at)]
        return bool((errors <= 1e-4 * self.outputs.abs().max()).all())
