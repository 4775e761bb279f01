"""Choosing a device, and private random generators on it."""

import contextlib
import hashlib
import os
import platform
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch

from cfinterp.errors import unknown

__all__ = ["Device", "describe_device", "resolve_device", "seeded"]

Device = str | torch.device


def resolve_device(device: Device = "auto") -> torch.device:
    """Check a device's name against this machine.

    Args:
        device: "cpu", "cuda", "cuda:N" or "mps". "auto" takes CUDA if there is one, else the CPU.
            It never takes MPS, on which TransformerLens reports wrong results.

    Returns:
        The device.

    Example:
        >>> resolve_device("cpu")
        device(type='cpu')
    """
    present = []
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    present.append("cpu")
    if torch.backends.mps.is_available():
        present += ["mps", "mps:0"]
    name = present[0] if device == "auto" else str(device)
    if name not in present:
        raise unknown("or missing device", name, ["auto", *present])
    return torch.device(name)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.type == "cuda":
        several = torch.cuda.device_count() > 1  # torch answers for the current one
        with torch.cuda.device(device) if several else contextlib.nullcontext():
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextlib.contextmanager
def full_precision(grad: bool = False) -> Iterator[None]:
    """Run outside the caller's inference mode and autocast, with gradients only if `grad`."""
    with torch.inference_mode(False), torch.set_grad_enabled(grad), contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextlib.contextmanager
def products_in(precision: str) -> Iterator[None]:
    """Set `torch.set_float32_matmul_precision` for a block, however the caller had set it.

    torch has an older and a newer set of switches, and refuses to read the older once they
    disagree. The older setter sets both.
    """
    newer = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in newer]
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "highest"
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for switch, value in zip(newer, before, strict=True):
            switch.fp32_precision = value


_HURRIED = ContextVar("hurried", default=False)


@contextlib.contextmanager
def without_waiting() -> Iterator[None]:
    """Skip, for a block, the checks that would make the program wait for a GPU."""
    token = _HURRIED.set(True)
    try:
        yield
    finally:
        _HURRIED.reset(token)


def may_check(values: torch.Tensor) -> bool:
    """Whether to look at these values now. See `without_waiting`."""
    return values.is_cpu or not _HURRIED.get()


def total_memory(device: torch.device) -> int:
    """The bytes that the device has. In a container, the CPU's are the container's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total  # MPS shares it
    return min(total, int(text)) if text.isdecimal() else total


def describe_device(device: torch.device) -> str:
    """Name the hardware behind a device, for a result's provenance.

    Args:
        device: A device from `resolve_device`.

    Returns:
        The GPU's name, or the processor's with its number of cores.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    extra = ", with bfloat16" if has_fast_bfloat16(device) else ""
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores{extra}"


def seeded(*key: int | str, device: Device = "cpu") -> torch.Generator:
    """Make a private random generator, so that the global random state is never used.

    Args:
        *key: Words and numbers that together are the seed. ("train", 0) and ("sample", 0) give
            unrelated streams.
        device: Where it draws. One key gives other numbers on another kind of device.

    Returns:
        The generator.

    Example:
        >>> first, again = (torch.rand(3, generator=seeded("noise", 0)) for _ in range(2))
        >>> torch.equal(first, again)
        True
    """
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest) >> 1)
