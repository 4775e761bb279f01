"""Random draws on a generator's own device, and checks on arrays that users hand to a task."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp import arguments
from cfinterp.devices import Device, seeded
from cfinterp.errors import InputError, require, require_choice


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
    high = 2**31 - 2 if generator.device.type == "mps" else 2**40  # MPS draws 32-bit integers
    return integers(generator, *bound.shape, low=0, high=high) % bound


def poisson(generator: torch.Generator, mean: float, size: int) -> Int[Tensor, " size"]:
    """Poisson counts. MPS has no kernel for them, so there the distribution function is inverted."""
    if generator.device.type != "mps":
        return torch.poisson(torch.full((size,), mean, device=generator.device), generator).long()
    counts = torch.arange(4.0 * mean + 20)
    cumulative = torch.special.gammaincc(counts + 1, torch.tensor(mean)).to(generator.device)
    return (uniform(generator, size, 1) >= cumulative).sum(1)


def other_index(
    z: Int[Tensor, " batch"], n: Int[Tensor, " batch"], seed: int
) -> Int[Tensor, " batch"]:
    """An index below `n` that is not `z`, where there is one."""
    generator = seeded("other index", seed, device=n.device)
    return (z + 1 + below(generator, (n - 1).clamp_min(1))) % n


def with_changes(
    latents: Mapping[str, Tensor], changes: Mapping[str, Any], settable: Iterable[str], longest: int
) -> dict[str, Tensor]:
    """`latents` with a user's changes, which must keep their shapes and leave a valid n and index."""
    values = dict(latents)
    for name, value in changes.items():
        require_choice("latent to set", name, settable)
        old = latents[name]
        shape = dict(zip(("batch", "axis 1", "axis 2"), old.shape, strict=False))
        new = user_array(name, value, dict(shape), old.device)
        require(
            old.is_floating_point() or (new == new.round()).all(), f"{name} must be whole numbers."
        )
        values[name] = new.to(old.dtype)
    n, z = values["n"], values.get("index", values.get("z"))
    require(((n >= 1) & (n <= longest)).all(), f"n must be from 1 to {longest} in these prompts.")
    if z is not None and not z.is_floating_point():  # a graph may have a node called z
        require(((z >= 0) & (z < n)).all(), "The index is out of range: it runs from 0 to n - 1.")
    return values


def user_index(z: Any, size: int, n: int, device: Device) -> Int[Tensor, " batch"]:
    """`z` as the index of one of each prompt's `n` examples."""
    z = user_array("z", z, {"batch": size}, device)
    if wrong := z[(z < 0) | (z >= n) | (z != z.round())].tolist():
        raise InputError(
            f"z = {wrong[0]:g} is out of range: with {n} examples, z is a whole number "
            f"from 0 to {n - 1}."
        )
    return z.long()


def user_array(
    name: str, value: Any, shape: dict[str, int | None], device: Device
) -> Shaped[Tensor, "..."]:
    """`value` as a finite float32 tensor whose axes match `shape`; None allows any length."""
    wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in shape.items())
    tensor = arguments.tensor(name, value, torch.float32, device)
    fits = tensor.ndim == len(shape) and all(
        have > 0 and size in (None, have)
        for have, size in zip(tensor.shape, shape.values(), strict=True)
    )
    require(fits, f"{name} must have shape [{wanted}], not {list(tensor.shape)}.")
    if len(bad := (~tensor.isfinite()).nonzero()):
        raise InputError(f"{name}{bad[0].tolist()} is NaN or infinite. Drop or fill that prompt.")
    return tensor
