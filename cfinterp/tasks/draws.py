"""Random draws on a generator's own device, and checks on arrays that users hand to a task."""

from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp.devices import Device
from cfinterp.errors import InputError, require


def uniform(
    generator: torch.Generator, *shape: int, low: float = 0.0, high: float = 1.0
) -> Float[Tensor, "..."]:
    """Uniform on [low, high)."""
    return low + (high - low) * torch.rand(shape, generator=generator, device=generator.device)


def normal(generator: torch.Generator, *shape: int) -> Float[Tensor, "..."]:
    """Standard normal."""
    return torch.randn(shape, generator=generator, device=generator.device)


def integers(generator: torch.Generator, *shape: int, low: int, high: int) -> Int[Tensor, "..."]:
    """Uniform on low..high, both included."""
    return torch.randint(low, high + 1, shape, generator=generator, device=generator.device)


def below(generator: torch.Generator, bound: Int[Tensor, "*shape"]) -> Int[Tensor, "*shape"]:
    """Uniform on 0..bound - 1, for each entry of `bound`."""
    return integers(generator, *bound.shape, low=0, high=2**40) % bound


def user_array(
    name: str, value: Any, shape: dict[str, int | None], device: Device
) -> Shaped[Tensor, "..."]:
    """`value` as a finite float32 tensor whose axes match `shape`; None allows any length."""
    wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in shape.items())
    try:
        tensor = torch.as_tensor(value, dtype=torch.float32, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers, [{wanted}]: {error}") from None
    fits = tensor.ndim == len(shape) and all(
        have > 0 and size in (None, have)
        for have, size in zip(tensor.shape, shape.values(), strict=True)
    )
    require(fits, f"{name} must have shape [{wanted}], not {list(tensor.shape)}.")
    if len(bad := (~tensor.isfinite()).nonzero()):
        raise InputError(f"{name}{bad[0].tolist()} is NaN or infinite. Drop or fill that prompt.")
    return tensor
