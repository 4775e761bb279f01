"""Data-parallel training under `torchrun`. With one process, everything here does nothing."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that train one run."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes and prints."""
        return self.rank == 0

    def wait(self) -> None:
        """Wait until every process is here."""
        if self.size > 1:
            dist.barrier()

    def mean(self, value: Float[Tensor, ""]) -> float:
        """The mean over the processes."""
        if self.size > 1:
            dist.all_reduce(value)
        return value.item() / self.size


Team = ProcessGroup
"""Its former name, for programs that import it."""


def launched_rank() -> int | None:
    """This process's rank if `torchrun` started several, else None."""
    several = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    return int(os.environ["RANK"]) if several else None


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[ProcessGroup]:
    """Join the other processes for the length of the block, each on its own GPU."""
    if launched_rank() is None:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    ours = not dist.is_initialized()
    if ours:
        nccl = device.type == "cuda" and dist.is_nccl_available()  # Windows has none
        dist.init_process_group("nccl" if nccl else "gloo")
    try:
        yield ProcessGroup(device, dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
