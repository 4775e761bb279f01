"""Choosing a device, and private random generators on it."""

import hashlib
import os
import platform
import re
from pathlib import Path

import torch

from cfinterp.errors import unknown

Device = str | torch.device


def resolve_device(device: Device = "auto") -> torch.device:
    """The named device if it exists here; "auto" takes CUDA, then MPS, then the CPU."""
    present = []
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present += ["mps", "mps:0"]
    present.append("cpu")
    name = present[0] if device == "auto" else str(device)
    if name not in present:
        raise unknown("or missing device", name, ["auto", *present])
    return torch.device(name)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def describe_device(device: torch.device) -> str:
    """The hardware, for a result's provenance."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    extra = ", with bfloat16" if has_fast_bfloat16(device) else ""
    return f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores{extra}"


def seeded(*key: int | str, device: Device = "cpu") -> torch.Generator:
    """A generator seeded by the whole key, so ("train", 0) and ("sample", 0) are unrelated."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest) >> 1)
