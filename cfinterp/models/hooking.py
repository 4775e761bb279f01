"""Which hooks a model runs under, and which thread may run it.

Every pass holds its model's lock. A hook that outlasts a pass belongs to the thread that attached
it, and other threads are refused meanwhile, since they could not tell which hooks they would get.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cfinterp.errors import require
from cfinterp.models.prompts import padding_mask
from cfinterp.models.seam.lens import Lens, modules_of
from cfinterp.tasks import Batch

SITES = {
    "resid_pre": "hook_resid_pre",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "mlp_pre": "mlp.hook_pre",
    "mlp_post": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
"""Each site's TransformerLens hook within a block."""
READ_ONLY = ("pattern", "resid_mid", "mlp_pre")
"""Some TransformerLens models discard an edit here, or pass it along one branch only."""

Key = tuple[str, int]
"""A site's name and its layer."""


_INTERNAL = ("cfinterp.models.", "transformer_lens.model_bridge.", "transformers.")
"""The modules whose hooks are part of a model, and not a user's."""


class Hook(NamedTuple):
    """`function(activation, batch)` at a site. It returns the new activation, or None to keep it."""

    key: Key
    function: Callable[[Tensor, Batch], Tensor | None]


def hook_name(site: str, layer: int) -> str:
    """The site's full TransformerLens name."""
    return f"blocks.{layer}.{SITES[site]}"


def require_thread(owner: threading.Thread) -> None:
    """Refuse a pass through hooks that another thread attached."""
    require(
        owner is threading.current_thread(),
        "Another thread has hooks on this model, and they would change this thread's result. Use "
        "the model from one thread at a time, or load a copy for each thread.",
    )


@contextlib.contextmanager
def attached(lens: Lens, hooks: list[tuple[str, Any]], first: bool = False) -> Iterator[None]:
    """Attach `(name, fn(activation, hook))` pairs for this thread, then remove exactly those.

    They are marked permanent, so a `run_with_cache` or `reset_hooks` inside does not clear them.
    """
    points, added, owner = lens.hook_dict if hooks else {}, [], threading.current_thread()

    def guarded(function: Any, activation: Any, hook: Any) -> Any:
        require_thread(owner)
        return function(activation, hook)

    try:
        for name, function in hooks:
            point = points[name]
            point.add_hook(partial(guarded, function), is_permanent=True, prepend=first)
            handle = point.fwd_hooks[0 if first else -1]
            point._forward_hooks[handle.hook.id].__module__ = __name__  # see `is_internal`
            added.append((point, handle))
        yield
    finally:
        for point, handle in added:
            handle.hook.remove()
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def is_internal(function: Any) -> bool:
    """Whether a PyTorch hook is ours or part of the model, and not the user's."""
    return str(getattr(function, "func", function).__module__).startswith(_INTERNAL)


def users_hooks(lens: Lens) -> set[int]:
    """An id for each TransformerLens or PyTorch hook that the user attached."""
    return {
        number
        for module in modules_of(lens)
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
        for number, function in hooks.items()
        if not is_internal(function)
    }


class HookState:
    """The lock, the running prompts and the standing hooks of one model and its lens."""

    def __init__(self) -> None:
        self.standing: list[Hook] = []
        """The hooks of every open `with` block, outermost first."""
        self.anatomy: Any = None
        """For a pretrained model, its `Anatomy` once that is known."""
        self.lock = threading.RLock()
        self._owner = threading.current_thread()
        self._blocks: list[tuple[list[Hook], contextlib.ExitStack]] = []
        self._chunk: Batch | None = None
        self._call: dict[str, Any] = {}

    @contextlib.contextmanager
    def running(self, chunk: Batch | None) -> Iterator[None]:
        """Hold the model for one pass over `chunk`."""
        with self.lock:
            if self._blocks:
                require_thread(self._owner)
            before, self._chunk = self._chunk, chunk
            try:
                yield
            finally:
                self._chunk = before

    @contextlib.contextmanager
    def holding(self, hooks: list[Hook], lens: Lens | None) -> Iterator[None]:
        """Apply `hooks` to every pass in the block. `lens` is None while a model has built none."""
        stack = contextlib.ExitStack()
        with self.running(None):
            self._owner = threading.current_thread()
            self._blocks.append((hooks, stack))
            self.standing = [*self.standing, *hooks]
        try:
            if lens is not None:
                self._wire(lens, hooks, stack)
            yield
        finally:
            with self.lock:
                stack.close()
                self._blocks = [block for block in self._blocks if block[1] is not stack]
                self.standing = [hook for held, _ in self._blocks for hook in held]

    def wire_open_blocks(self, lens: Lens) -> None:
        """Attach the standing hooks to a lens that the model has just built."""
        for hooks, stack in self._blocks:
            self._wire(lens, hooks, stack)

    def on_lens(self, lens: Lens, hooks: Iterable[Hook]) -> contextlib.AbstractContextManager[None]:
        """`hooks` as TransformerLens hooks, each of which is told the running prompts."""

        def call(function: Any, activation: Any, hook: Any) -> Any:
            return function(activation, self._prompts(lens, activation))

        return attached(lens, [(self._hook_name(*key), partial(call, each)) for key, each in hooks])

    def _hook_name(self, site: str, layer: int) -> str:
        if self.anatomy is None:
            return hook_name(site, layer)
        require(
            (site, layer) in self.anatomy.hooks,
            f"Layer {layer} of this model has no {site} in the sense that other models have one. "
            "Choose other layers or sites.",
        )
        return self.anatomy.hooks[site, layer]

    def _wire(self, lens: Lens, hooks: list[Hook], stack: contextlib.ExitStack) -> None:
        """Attach standing hooks, and note the tokens and mask of calls made straight to the lens."""

        def note_tokens(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            self._call["tokens"] = arguments[0] if arguments else None

        def note_mask(_: nn.Module, __: Any, options: dict[str, Any]) -> None:
            self._call["mask"] = options.get("attention_mask")
            self._call["continues"] = _continues(options)

        inner = getattr(lens, "original_model", lens.blocks[0])
        stack.enter_context(
            inner.register_forward_pre_hook(note_mask, with_kwargs=True, prepend=True)
        )
        if hasattr(lens, "embed"):
            stack.enter_context(lens.embed.register_forward_pre_hook(note_tokens))
        stack.callback(self._call.clear)
        stack.enter_context(self.on_lens(lens, hooks))

    def _prompts(self, lens: Lens, activation: Tensor) -> Batch:
        """The running prompts. A call made straight to a lens has the named position "last".

        If it continues from a key-value cache, it has only its own tokens, which are named "new".
        """
        if self._chunk is not None:
            return self._chunk
        tokens, mask = self._call.get("tokens"), self._call.get("mask")
        if tokens is None or tokens.shape != activation.shape[:2]:  # it started from embeddings
            tokens = activation.new_zeros(activation.shape[:2], dtype=torch.long)
        elif mask is None and tokens.shape[1] > 1:
            mask = self._call["mask"] = padding_mask(lens, tokens)
        real = torch.ones_like(tokens, dtype=torch.bool)
        if (
            isinstance(mask, Tensor) and mask.ndim == 2
        ):  # with a cache, it covers earlier tokens too
            real = real & (mask[:, -tokens.shape[1] :] != 0).to(real.device)
        place = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        named = {"last": (place * real).argmax(1)}
        if self._call.get("continues"):
            named["new"] = place
        return Batch(inputs=tokens, mask=real, read_at=place, positions=named)


def _continues(options: dict[str, Any]) -> bool:
    """Whether a call to a Hugging Face model or a `HookedTransformer` block has earlier tokens."""
    if (entry := options.get("past_kv_cache_entry")) is not None:
        return entry.past_keys.shape[1] > 0
    cache = options.get("past_key_values")
    return hasattr(cache, "get_seq_length") and bool(cache.get_seq_length())  # type: ignore[union-attr]


_STATES: weakref.WeakKeyDictionary[nn.Module, HookState] = weakref.WeakKeyDictionary()
_STATES_LOCK = threading.Lock()


def state_of(model: nn.Module) -> HookState:
    """The state of some weights or a lens. It is kept outside them, so that copies ignore it."""
    if (guard := vars(model).get("_guard")) is not None and guard.current:
        model = guard.net  # a model and its lens share one
    with _STATES_LOCK:
        if model not in _STATES:
            _STATES[model] = HookState()
        return _STATES[model]
