"""Compiling a model's training pass over a few fixed shapes, as CUDA graphs need."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp.tasks import Batch

Forward = Callable[[Batch, bool], Tensor]


def rounded_up(length: int) -> int:
    """The next of 32, 48, 64, 96, 128, 192, ..., so that a run meets only a few lengths."""
    step = max(16, 2 ** ((length - 1).bit_length() - 2))
    return max(32, -(-length // step) * step)


def padded(batch: Batch) -> Batch:
    """Only what a model reads, with tokens and reads added at the end, where no real token looks."""
    extra = rounded_up(batch.length) - batch.length

    def longer(tensor: Shaped[Tensor, "batch pos ..."] | None) -> Tensor | None:
        return None if tensor is None else F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, extra))

    reads, visible = batch.read_at.reshape(len(batch), -1), batch.visible
    place = torch.arange(batch.length + extra, device=reads.device)
    if visible is not None:  # a row with no key at all would give NaN
        visible = F.pad(visible, (0, extra, 0, extra)) | (place[:, None] == place)
    positions = batch.position_ids
    if positions is None:
        positions = place[: batch.length].expand(len(batch), -1)
    return Batch(
        inputs=F.pad(batch.inputs, (0, 0) * (batch.inputs.ndim - 2) + (0, extra)),
        read_at=F.pad(reads, (0, 2 ** (reads.shape[1] - 1).bit_length() - reads.shape[1])),
        token_ids=longer(batch.token_ids),
        position_ids=longer(positions),
        segment_ids=longer(batch.segment_ids),
        visible=visible,
    )


def compiled(forward: Forward, cuda_graphs: bool, whole: bool = True) -> Forward:
    """`forward` through `torch.compile`. If `whole`, a graph break is an error."""
    mode = "reduce-overhead" if cuda_graphs else None
    # On first use, so that every way in which compiling can fail shows in a step.
    graph = functools.cache(
        lambda: torch.compile(forward, fullgraph=whole, dynamic=False, mode=mode)
    )

    def run(batch: Batch, half: bool) -> Float[Tensor, "batch ..."]:
        torch.compiler.cudagraph_mark_step_begin()
        # Every run in a process compiles the same function, and torch stops at 8 versions of one.
        with torch._dynamo.config.patch(recompile_limit=256):
            outputs = graph()(padded(batch), half)
        return outputs[:, : batch.read_at[0].numel()].reshape(*batch.read_at.shape, -1)

    return run
