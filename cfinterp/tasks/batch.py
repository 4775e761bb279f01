"""A batch of prompts, with the truth behind them."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from cfinterp.devices import Device
from cfinterp.errors import require_choice


class Relation(NamedTuple):
    """An attention pattern to score: from the named position `query` to the one named `key`."""

    kind: str
    query: str
    key: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Batch:
    """Prompts of one task. Every tensor has the batch as its first axis."""

    inputs: Float[Tensor, "batch pos channel"] | Int[Tensor, "batch pos"]
    """Real values in the task's own units, or token ids."""
    read_at: Int[Tensor, "batch *reads"]
    """The positions whose outputs are the prediction."""
    targets: Float[Tensor, "batch *reads output"] | Int[Tensor, "batch *reads"] | None = None
    """The right answer at each of `read_at`; None where it is unknown."""
    weights: Float[Tensor, "batch *reads"] | None = None
    """The weight of each of `read_at` in the error: 1 by default, 0 for padding."""
    latents: dict[str, Tensor] = field(default_factory=dict)
    """The variables of the causal model."""
    positions: dict[str, Tensor] = field(default_factory=dict)
    """Named positions, each [batch] or [batch, k]; -1 where a prompt has none."""
    mask: Bool[Tensor, "batch pos"] | None = None
    """False at padding."""
    token_ids: Int[Tensor, "batch pos"] | None = None
    """For real-valued inputs, each token's type or learned vector (see `Spec`); 0 by default."""
    position_ids: Int[Tensor, "batch pos"] | None = None
    """Positions that restart or repeat; 0, 1, 2, ... by default."""
    segment_ids: Int[Tensor, "batch pos segments"] | None = None
    """Selects further learned vectors, which are added to each token's own."""
    visible: Bool[Tensor, "batch pos pos"] | None = None
    """For packed training batches, the keys that each query sees in place of the causal mask."""
    packing: tuple[int, int] | None = None
    """For recurrent models, a packed batch's tokens of shared context, and of each query after it."""
    relations: tuple[Relation, ...] = ()
    """The task's own attention relations, scored by `hooks.head_scores`."""
    describe: Callable[[Any], list[list[str]]] | None = None
    """Makes `labels` from a batch when they are first asked for."""
    encoding: tuple[int | None, ...] | None = None
    """`Spec.encoding` of the task that sampled it, so that another task's model can refuse it."""
    rows: Int[Tensor, " batch"] | None = None
    """In a chunk, each prompt's index in the batch that `chunks` cut it from."""

    def __len__(self) -> int:
        return len(self.inputs)

    def __repr__(self) -> str:
        return (
            f"Batch(inputs={list(self.inputs.shape)}, latents={list(self.latents)}, "
            f"positions={list(self.positions)})"
        )

    def __getitem__(self, rows: int | slice | list[int] | Shaped[Tensor, " rows"]) -> "Batch":
        """The chosen prompts, always as a batch."""
        chosen = [rows] if isinstance(rows, int) else rows
        return self._map(lambda tensor: tensor[chosen])

    def to(self, device: Device) -> "Batch":
        """The same batch on `device`."""
        return self._map(lambda tensor: tensor.to(device))

    def replace(self, **changes: Any) -> "Batch":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def chunks(self, size: int) -> Iterator["Batch"]:
        """Consecutive parts of at most `size` prompts."""
        numbered = self.replace(rows=torch.arange(len(self), device=self.inputs.device))
        for start in range(0, len(self), size):
            yield numbered[start : start + size]

    @property
    def numbers(self) -> Int[Tensor, " batch"]:
        """`rows`, or 0, 1, 2, ... for a batch that is no chunk."""
        return (
            torch.arange(len(self), device=self.inputs.device) if self.rows is None else self.rows
        )

    def beside(self, chunk: "Batch") -> "Batch":
        """The prompts that stand in the same rows as a chunk of another batch, on its device."""
        own = self[chunk.numbers.to(self.inputs.device)]
        return own.to(chunk.inputs.device).replace(rows=chunk.rows)

    @property
    def length(self) -> int:
        """The number of positions, padding included."""
        return self.inputs.shape[1]

    @property
    def real_tokens(self) -> Bool[Tensor, "batch pos"]:
        """`mask`, or all True where there is no padding."""
        if self.mask is not None:
            return self.mask
        return torch.ones(self.inputs.shape[:2], dtype=torch.bool, device=self.inputs.device)

    @property
    def read_weights(self) -> Float[Tensor, "batch *reads"]:
        """`weights`, or all ones."""
        return torch.ones_like(self.read_at).float() if self.weights is None else self.weights

    @property
    def total_weights(self) -> Float[Tensor, " batch"]:
        """Each prompt's weight in a mean over reads: without weights, its number of reads."""
        return self.read_weights.reshape(len(self), -1).sum(1)

    def position(self, name: str) -> Int[Tensor, "batch k"]:
        """A named position with an axis for its places, even if it has only one."""
        require_choice("position", name, self.positions)
        return self.positions[name].reshape(len(self), -1)

    @cached_property
    def labels(self) -> list[list[str]]:
        """A short text for each token of each prompt."""
        if self.describe is not None:
            return self.describe(self)
        if self.inputs.is_floating_point():
            return [[f"{value:.3g}" for value in row] for row in self.inputs[..., 0].tolist()]
        return [[str(token) for token in row] for row in self.inputs.tolist()]

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changes: dict[str, Any] = {}
        for item in dataclasses.fields(self):
            value = getattr(self, item.name)
            if isinstance(value, Tensor):
                changes[item.name] = change(value)
            elif isinstance(value, dict):
                changes[item.name] = {name: change(tensor) for name, tensor in value.items()}
        return self.replace(**changes)


def take(
    values: Shaped[Tensor, "batch pos *rest"], at: Int[Tensor, "batch *reads"]
) -> Shaped[Tensor, "batch ..."]:
    """`values[b, at[b]]` for every prompt b: [batch, *reads, *rest]."""
    rows = torch.arange(len(at), device=at.device).reshape(-1, *[1] * (at.ndim - 1))
    return values[rows, at]
