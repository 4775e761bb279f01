"""A model of ours, as analyses see it: our read-in, then a TransformerLens model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cfinterp.devices import seeded
from cfinterp.errors import InputError, require
from cfinterp.models.config import ModelConfig
from cfinterp.models.fused import FusedTransformer
from cfinterp.models.hooking import attached, state_of, users_hooks
from cfinterp.models.prompts import check_tokens
from cfinterp.models.read_in import position_ids, token_ids
from cfinterp.models.recurrent import FusedRecurrent
from cfinterp.models.seam.guard import Guard, edited_biases, fed, guard_of, protect, synchronise
from cfinterp.models.seam.lens import Lens, build_lens
from cfinterp.models.seam.standalone import standalone
from cfinterp.tasks import Batch, Spec


class Model(nn.Module):
    """Calling it runs `lens`, so every hook applies. Training runs `fused`, on the same weights."""

    def __init__(self, config: ModelConfig, spec: Spec, seed: int = 0) -> None:
        super().__init__()
        self.config, self.spec = config, spec
        kind = FusedRecurrent if config.recurrent else FusedTransformer
        self.fused: FusedRecurrent | FusedTransformer = kind(config, spec, seeded("weights", seed))

    @property
    def lens(self) -> Lens:
        """The TransformerLens model inside, over the same weights; hooks on it apply to this model.

        It is a `HookedTransformer` on TransformerLens 3.x and a `TransformerBridge` on 4.x. It runs
        by itself only if the task's tokens are plain ids. For every other task, use `to_lens`.
        """
        state = state_of(self.fused)
        with state.lock:
            if (lens := self.built_lens) is None:
                if isinstance(self.fused, FusedRecurrent):
                    from cfinterp.models.seam.recurrent_lens import HookedRecurrent  # a slow import

                    lens = HookedRecurrent(self.fused)
                else:
                    lens = build_lens(self.fused)
                vars(self)["lens"] = protect(lens, Guard(self.fused))
                state.wire_open_blocks(lens)
        return lens

    @property
    def built_lens(self) -> Lens | None:
        """`lens` if it has been built since the weights last moved, and otherwise None."""
        lens = vars(self).get("lens")
        return lens if lens is not None and guard_of(lens).current else None

    def needs_lens(self) -> bool:
        """Whether a pass must go through the lens, for a user's hooks or weights of its own."""
        self._synchronise()
        lens = self.built_lens
        return lens is not None and bool(
            guard_of(lens).processed or users_hooks(lens) or edited_biases(lens)
        )

    def to_lens(self, batch: Batch, *others: Batch) -> tuple[Any, ...]:
        """Copy this model into a standalone TransformerLens model, for TransformerLens's own tools.

        The copy has no hooks, and nothing done to it affects this model. Its final norm and the
        task's output scale are folded into `W_U` and `b_U`. Unless the task's tokens are plain
        ids, it can read only the prompts given here.

        Args:
            batch: Prompts from the model's task.
            *others: More batches for the same copy to read, such as corrupt prompts.

        Returns:
            The lens, then one tensor of token ids, [batch, pos], for each batch. `lens(tokens)`
            equals `model(batch)`.

        Example:
            >>> import cfinterp, torch
            >>> run = cfinterp.load("regression", device="cpu")
            >>> batch = run.task.sample(4, n=8)
            >>> lens, tokens = run.model.to_lens(batch)
            >>> torch.allclose(lens(tokens), run.model(batch), atol=1e-3)
            True
        """
        if isinstance(self.fused, FusedRecurrent):
            raise InputError(
                f"TransformerLens has no {self.config.kind} model. Use `run.model.run_with_cache`, "
                "`run.model.run_with_hooks` or the tools in `cfinterp.hooks`."
            )
        self._require_whole()
        return standalone(self.fused, [self.checked(each) for each in (batch, *others)])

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
        self._require_whole()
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
        batch = self.checked(batch)
        with state_of(self.fused).running(batch), self._feeding(batch), fed(self.lens):
            return call(token_ids(batch), **options)

    def checked(self, batch: Batch) -> Batch:
        """The batch on this model's device, if the model can read it."""
        require(
            isinstance(batch, Batch),
            f"Pass a Batch from `run.task.sample` or `run.task.prompt`, not {type(batch).__name__}.",
        )
        require(len(batch) > 0, "The batch is empty; give at least one prompt.")
        batch = batch.to(self.device)
        self.fused.read_in.check(batch)
        check_tokens(token_ids(batch), self.spec.n_ctx, self.spec.n_tokens)
        real = batch.real_tokens
        require(
            real[:, 0].all() and not (real[:, 1:] & ~real[:, :-1]).any(),
            "cfinterp's own models take padding on the right only; move it there.",
        )
        require(
            self.config.positions == "learned"
            or (position_ids(batch) == torch.arange(batch.length, device=self.device)).all(),
            "A rotary model numbers its positions 0, 1, 2, ...; leave position_ids out.",
        )
        return batch

    def _feeding(self, batch: Batch) -> AbstractContextManager[None]:
        """Put our embeddings in place of the lens's own, ahead of any user's hook."""
        if guard_of(self.lens).processed is not None:  # it runs alone, on centred embeddings
            self._synchronise()
            return nullcontext()
        read_in = self.fused.read_in
        hooks = [("hook_embed", lambda _, hook: read_in.content(batch))]
        if (position := read_in.position(batch)) is not None:
            hooks.append(("hook_pos_embed", lambda _, hook: position.clone()))
        return attached(self.lens, hooks, first=True)

    def _synchronise(self) -> None:
        if (lens := self.built_lens) is not None:
            synchronise(lens)

    def _require_whole(self) -> None:
        """Refuse to work from the fused weights if they lack an edit that was made to the lens."""
        self._synchronise()
        edited = [] if (lens := self.built_lens) is None else edited_biases(lens)
        require(
            not edited,
            f"Only `run.model.lens` has {', '.join(edited)}, so your edit there would be left out. "
            "Use `hooks.predict`, or set it back to zero and edit the copy from `to_lens`.",
        )

    def __getstate__(self) -> dict[str, Any]:
        """Copies leave the lens out: a bridge cannot be pickled, and each copy needs its own."""
        return {key: value for key, value in super().__getstate__().items() if key != "lens"}
