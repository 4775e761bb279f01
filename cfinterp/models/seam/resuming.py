"""Starting a TransformerLens model part of the way through a pass that it has made before."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.models.direct import KeysValues
from cfinterp.models.hooking import require_thread
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks.batch import take


@contextlib.contextmanager
def recording_blocks(lens: Lens) -> Iterator[list[tuple[Any, ...] | Tensor]]:
    """Fill a list with each block's output: the residual stream, bare or first in a tuple."""
    outputs: list[Any] = []
    owner = threading.current_thread()

    def record(_: Any, __: Any, output: Any) -> None:
        require_thread(owner)
        bare = isinstance(output, Tensor)  # copied, since a later hook may edit it in place
        outputs.append(output.clone() if bare else (output[0].clone(), *output[1:]))

    with contextlib.ExitStack() as stack:
        for block in lens.blocks:
            stack.enter_context(block.register_forward_hook(record))
        yield outputs


@contextlib.contextmanager
def skipping_blocks(lens: Lens, count: int, output: Any) -> Iterator[None]:
    """Make the first `count` blocks return `output` without running.

    A bridge's own `start_at_layer` still runs those blocks, so it would save nothing.
    """
    skipped = [(block, vars(block).get("forward")) for block in list(lens.blocks)[:count]]
    owner = threading.current_thread()

    def known(*_: Any, **__: Any) -> Any:
        require_thread(owner)
        return output

    try:
        for block, _ in skipped:
            vars(block)["forward"] = known
        yield
    finally:
        for block, own_forward in skipped:
            vars(block).pop("forward", None)
            if own_forward is not None:
                vars(block)["forward"] = own_forward


def unembedding_only(
    lens: Lens, at: Int[Tensor, "batch reads"]
) -> contextlib.AbstractContextManager[Any]:
    """Send only the positions `at` through the unembedding, which is the largest product."""
    owner = threading.current_thread()

    def select(_: Any, inputs: tuple[Tensor]) -> tuple[Float[Tensor, "batch ..."]]:
        require_thread(owner)
        return (take(inputs[0], at),) if inputs[0].ndim == 3 else inputs  # or it pools the tokens

    if not hasattr(lens, "unembed"):
        return contextlib.nullcontext()
    return lens.unembed.register_forward_pre_hook(select)


def hugging_face_cache(layers: Sequence[KeysValues] = ()) -> Any:
    """A key-value cache in the form that a Hugging Face model reads and fills."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for layer, (keys, values) in enumerate(layers):
        cache.update(keys, values, layer)
    return cache
