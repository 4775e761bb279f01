"""Probes that users define as a PyTorch module, batched for them with `torch.vmap`."""

import contextlib
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from cfinterp.probes.fitters.base import Params, Problem
from cfinterp.probes.fitters.descent import DescentProbe, ProbeEnsemble


@dataclass(frozen=True)
class ModuleProbe(DescentProbe):
    """Subclass as a frozen dataclass with a `name` and `build`. Complexity is the module's size.

    Your own fields are its options. It also takes `epochs`, `lr` and Adam's other options, as `MLP`
    does. docs/probes.md has an example.
    """

    @abstractmethod
    def build(self, dim: int, outputs: int) -> nn.Module:
        """A new module from [rows, dim] to [rows, outputs]. Its initialisation is seeded for you.

        Args:
            dim: The number of features.
            outputs: The number of classes or channels.

        Returns:
            The untrained module.
        """

    @property
    def structure(self) -> Hashable:
        return self

    @classmethod
    def ensemble(cls, settings: Sequence[Any], problem: Problem) -> ProbeEnsemble:
        return _ModuleEnsemble(settings, problem)

    def apply(
        self, params: Params, x: Float[Tensor, "site rows dim"]
    ) -> Float[Tensor, "site labelling output rows"]:
        with _private_randomness(0, x.device):
            module = self.build(x.shape[2], int(params["_outputs"][0, 0])).eval()
            return _call(module, params, x)


@contextlib.contextmanager
def _private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Modules draw from the global generators, so seed a fork of them that is then thrown away."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


def _call(
    module: nn.Module, params: Params, x: Float[Tensor, "site rows dim"]
) -> Float[Tensor, "site member output rows"]:
    tensors = {name.partition(":")[2]: tensor for name, tensor in params.items() if ":" in name}

    def one(own: Params, rows: Float[Tensor, "rows dim"]) -> Float[Tensor, "rows output"]:
        return torch.func.functional_call(module, own, rows)

    over_members = torch.vmap(one, (0, None), randomness="different")
    return torch.vmap(over_members, randomness="different")(tensors, x).mT


class _ModuleEnsemble(ProbeEnsemble):
    def __init__(self, settings: Sequence[ModuleProbe], problem: Problem) -> None:
        self.count = len(settings)
        with _private_randomness(problem.seed, problem.x.device):
            self.module = settings[0].build(problem.x.shape[2], problem.outputs)
        start = {"_outputs": torch.tensor(problem.outputs)}
        start |= {f"_buffer:{name}": tensor for name, tensor in self.module.named_buffers()}
        start |= {
            f"weight:{name}": tensor.detach() for name, tensor in self.module.named_parameters()
        }
        members = (len(problem.x), self.count * len(problem.y))
        self.params = {
            name: t.to(problem.x.device).expand(*members, *t.shape).clone()
            for name, t in start.items()
        }

    def forward(
        self, x: Float[Tensor, "site rows dim"], noise: torch.Generator | None
    ) -> Float[Tensor, "site member output rows"]:
        high = 2**31 - 1 if x.is_mps else 2**62  # MPS draws 32-bit integers
        seed = (
            0 if noise is None else int(torch.randint(high, (), generator=noise, device=x.device))
        )
        with _private_randomness(seed, x.device):
            return _call(self.module.train(noise is not None), self.params, x)

    def separate(self, params: Params) -> list[Params]:
        return [
            {name: t.chunk(self.count, 1)[i] for name, t in params.items()}
            for i in range(self.count)
        ]
