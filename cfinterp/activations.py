"""Collected activations: what `hooks` hands to `probes`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from jaxtyping import Bool, Float
from torch import Tensor

from cfinterp.errors import unknown


@dataclass(frozen=True, eq=False, repr=False)
class Activations(Mapping[tuple[str, int], Tensor]):
    """Tensors by (site, layer), as in `acts["z", 1]`."""

    tensors: dict[tuple[str, int], Tensor]
    mask: Bool[Tensor, "batch ..."]
    """[batch] or [batch, positions]; False where a prompt has no token at the position."""
    position: str = "all"
    """The name of the positions that were kept."""

    def __getitem__(self, key: tuple[str, int]) -> Float[Tensor, "batch ..."]:
        if key not in self.tensors:
            raise KeyError(str(unknown("(site, layer)", key, self.tensors)))
        return self.tensors[key]

    def __iter__(self) -> Iterator[tuple[str, int]]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        shapes = {site: list(tensor.shape) for (site, _), tensor in self.items()}
        layers = sorted({layer for _, layer in self})
        return f"Activations({shapes}, layers={layers}, position={self.position!r})"


@dataclass(frozen=True, eq=False)
class ActivationStream:
    """Activations a chunk of prompts at a time. Each loop over it runs the model again."""

    start: Callable[[], Iterator[Activations]]
    mask: Bool[Tensor, "batch ..."]
    """As in `Activations`, for all the prompts."""
    position: str = "all"

    def __iter__(self) -> Iterator[Activations]:
        return self.start()
