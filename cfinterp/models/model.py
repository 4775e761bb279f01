"""A model of ours, as analyses see it: our read-in, then a TransformerLens model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from cfinterp.devices import seeded
from cfinterp.errors import InputError, require
from cfinterp.models.config import ModelConfig
from cfinterp.models.fused import FusedTransformer
from cfinterp.models.lens import Lens, attached, build_lens
from cfinterp.models.read_in import token_ids
from cfinterp.models.recurrent import FusedRecurrent
from cfinterp.tasks import Batch, Spec

RUNNING: ContextVar[Batch | None] = ContextVar("running", default=None)
"""The prompts now in a model, so that a hook can tell which it is looking at."""


class Model(nn.Module):
    """Calling it runs `lens`, so every hook applies. Training runs `fused`, on the same weights."""

    def __init__(self, config: ModelConfig, spec: Spec, seed: int = 0) -> None:
        super().__init__()
        self.config, self.spec = config, spec
        kind = FusedRecurrent if config.recurrent else FusedTransformer
        self.fused: FusedRecurrent | FusedTransformer = kind(config, spec, seeded("weights", seed))

    @cached_property
    def lens(self) -> Lens:
        """A `HookedTransformer` on TransformerLens 3.x, a `TransformerBridge` on 4.x."""
        if isinstance(self.fused, FusedRecurrent):
            from cfinterp.models.recurrent_lens import HookedRecurrent  # imports TransformerLens

            return HookedRecurrent(self.fused)
        return build_lens(self.fused)

    @property
    def n_parameters(self) -> int:
        """The number of trained weights."""
        return sum(weight.numel() for weight in self.parameters() if weight.requires_grad)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.fused.read_out.weight.device

    def forward(self, batch: Batch, **options: Any) -> Float[Tensor, "batch pos width"]:
        """Outputs at every position, in the task's units. `options` go to the lens."""
        return self._through(self.lens, batch, options)

    @torch.no_grad()
    def read_unhooked(self, batch: Batch) -> Float[Tensor, "batch ..."]:
        """The outputs at `batch.read_at` by the fused path: faster, and blind to every hook."""
        size = max(1, 2**21 // (batch.length * self.config.d_model))
        return torch.cat([self.fused(chunk.to(self.device)) for chunk in batch.chunks(size)])

    def run_with_cache(self, batch: Batch, **options: Any) -> tuple[Tensor, Any]:
        """Outputs and an `ActivationCache`; takes TransformerLens's options."""
        return self._through(self.lens.run_with_cache, batch, options)

    def run_with_hooks(
        self, batch: Batch, fwd_hooks: Sequence[tuple[Any, Any]] = (), **options: Any
    ) -> Float[Tensor, "batch pos width"]:
        """Outputs with `fwd_hooks` attached for this call; takes TransformerLens's options."""
        return self._through(
            self.lens.run_with_hooks, batch, {"fwd_hooks": list(fwd_hooks), **options}
        )

    def _through(self, call: Callable[..., Any], batch: Batch, options: dict[str, Any]) -> Any:
        require(
            isinstance(batch, Batch),
            f"Pass a Batch from `run.task.sample` or `run.task.prompt`, not {type(batch).__name__}.",
        )
        batch = batch.to(self.device)
        self.fused.read_in.check(batch)
        ids = token_ids(batch)
        check_tokens(self.lens, ids)
        if not batch.real_tokens[:, 0].all():
            raise InputError("cfinterp's own models take padding on the right only; move it there.")
        token = RUNNING.set(batch)
        try:
            with self._feeding(batch):
                result = call(ids, **options)
        finally:
            RUNNING.reset(token)
        scale = self.spec.output_scale if options.get("stop_at_layer") is None else 1.0
        if isinstance(result, tuple):
            return (result[0] * scale, *result[1:])
        return result if result is None else result * scale

    def _feeding(self, batch: Batch) -> AbstractContextManager[None]:
        """Put our embeddings in place of the lens's own, ahead of any user's hook."""
        read_in = self.fused.read_in
        hooks = [("hook_embed", lambda _, hook: read_in.content(batch))]
        if (position := read_in.position(batch)) is not None:
            hooks.append(("hook_pos_embed", lambda _, hook: position.clone()))
        return attached(self.lens, hooks, first=True)

    def _apply(self, fn: Any, recurse: bool = True) -> "Model":
        """Moving or casting gives the weights new memory, so the lens is built anew."""
        before = self.fused.read_out.weight.data_ptr()
        super()._apply(fn, recurse)
        if self.fused.read_out.weight.data_ptr() != before:
            self.__dict__.pop("lens", None)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Copies leave the lens out: a bridge cannot be pickled, and each copy needs its own."""
        return {key: value for key, value in super().__getstate__().items() if key != "lens"}


def check_tokens(lens: Lens, ids: Int[Tensor, "batch pos"]) -> None:
    """Refuse a prompt that is too long for the model, or a token that it does not know."""
    require(
        ids.shape[1] <= lens.cfg.n_ctx,
        f"The prompt has {ids.shape[1]} tokens and the model's context holds {lens.cfg.n_ctx}. "
        "Shorten it, or train with a longer context.",
    )
    require(
        ((ids >= 0) & (ids < lens.cfg.d_vocab)).all(),
        f"A token id is out of range: this model knows 0 to {lens.cfg.d_vocab - 1}.",
    )
