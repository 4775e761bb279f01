"""Timing, and printing what was timed."""

import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pandas as pd
import torch

from cfinterp.devices import describe_device, resolve_device
from cfinterp.plots import print_table

T = TypeVar("T")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """Seconds until the device has finished, and the result."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else tuple
    wait()
    start, result = time.perf_counter(), work()
    wait()
    return time.perf_counter() - start, result


def median_seconds(work: Callable[[], Any], repeats: int = 3) -> float:
    """The median of several calls, after one to warm up."""
    work()
    return statistics.median(timed(work)[0] for _ in range(repeats))


def show(rows: list[dict[str, Any]], device: str = "cpu") -> None:
    """Print results under the hardware that gave them."""
    print(
        f"{describe_device(resolve_device(device))}; {torch.get_num_threads()} threads; "
        f"torch {torch.__version__}"
    )
    print_table(pd.DataFrame(rows))
