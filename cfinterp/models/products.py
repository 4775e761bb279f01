"""Faster float32 matrix products on a CPU, for large models and for large batches.

PyTorch sends float32 products to MKL, which does not use AVX-512 on AMD processors. oneDNN, which
PyTorch also ships, does, and is about twice as fast there. The results agree up to rounding.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

SMALLEST_WIDTH = 256
"""In a narrower model, watching every call costs more than the products gain."""
FEWEST_ROWS = 4096
"""On fewer tokens, a narrow layer gains less than it costs to prepare the product."""


def fast_products(width: int, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Send this thread's linear layers through oneDNN, where that can help a model of this width."""
    helps = device.type == "cpu" and width >= SMALLEST_WIDTH and _can_help()
    return _ThroughOneDNN() if helps else contextlib.nullcontext()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for our own layers, which gain from oneDNN at any width if there are many rows."""
    if _can_help() and x.numel() >= FEWEST_ROWS * x.shape[-1] and _suits(x, weight, bias):
        return _linear(x, weight, bias)
    return F.linear(x, weight, bias)


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from giving each pass's activations back, for the next pass to fault in again.

    It keeps blocks up to the largest that it has seen freed (mallopt(3), "dynamic mmap threshold").
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _can_help() -> bool:
    return bool(
        not torch.is_grad_enabled()
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


class _ThroughOneDNN(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and len(args) == 3 and not kwargs and _suits(*args):
            return _linear(*args)
        if func is torch.addmm and not kwargs and _suits(args[1], args[2].T, args[0]):
            return _linear(args[1], args[2].T, args[0])  # GPT-2 stores its weights transposed
        return func(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    given = [x, weight] if bias is None else [x, weight, bias]
    return (
        all(isinstance(t, Tensor) and t.dtype == torch.float32 and t.is_cpu for t in given)
        and all(type(t) in (Tensor, torch.nn.Parameter) and not t.is_sparse for t in given)
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and x.ndim >= 2
        and x.numel() > 0
        and weight.shape[1:] == x.shape[-1:]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    keep_freed_memory()
    dense = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, bias, "none", [], "")
