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

HELD_OUT_LATENT = "held_out"
"""A finite task's latent, [batch, 1], that marks the prompts on which to score and not to fit."""


class Relation(NamedTuple):
    """An attention pattern that `hooks.head_scores` scores.

    Attributes:
        kind: The name of the score, such as "abduction".
        query: The named position that attends.
        key: The named position that it should attend to.
    """

    kind: str
    query: str
    key: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Batch:
    """Prompts of one task, with the truth behind them. Every tensor's first axis is the batch.

    Only `inputs` and `read_at` are required. Indexing a batch selects prompts from every field.

    Attributes:
        inputs: Real values in the task's own units, [batch, pos, channel], or token ids, [batch,
            pos].
        read_at: The positions whose outputs are the prediction: [batch], or more axes for several.
        targets: The right answer at each of `read_at`; None where it is unknown.
        wrong_targets: A rival class at each of `read_at`, for `metrics.logit_diff`.
        candidates: The classes among which each prompt's answer lies, if that is not all of them.
        clean_outputs: The model's outputs before any intervention, for `metrics.kl`. The hook
            tools set them.
        weights: The weight of each of `read_at` in the error: 1 by default, 0 for padding.
        latents: The causal model's variables, by name.
        positions: Named positions, each [batch] or [batch, k], with -1 where a prompt has none.
        mask: False at padding.
        token_ids: For real-valued inputs, each token's type or learned vector (see `Spec`); 0 by
            default.
        position_ids: Each token's position, where positions restart or repeat; 0, 1, 2, ... by
            default.
        segment_ids: Selects further learned vectors, which are added to each token's own.
        visible: For packed training batches, the keys that each query sees in place of the causal
            mask.
        packing: In a packed batch, the number of tokens in the shared context and in each query.
        relations: The task's own attention relations, scored by `hooks.head_scores`.
        describe: The function that makes `labels` from a batch, when they are first asked for.
        encoding: `Spec.encoding` of the task that sampled it, so that another task's model can
            refuse it.
        task: The `Task` that sampled it, which can `vary` it.
        draw: Each prompt's number in the sample that it was drawn in. It tells a prompt that was
            drawn twice, which is new evidence, from a copy of a row, which is not.
        rows: In a chunk, each prompt's index in the batch that `chunks` cut it from.
        total: In a chunk, the number of prompts in that batch.

    Example:
        >>> from cfinterp import tasks
        >>> batch = tasks.Regression().sample(8, n=3)
        >>> batch[:2].positions["query"]
        tensor([7, 7])
    """

    inputs: Float[Tensor, "batch pos channel"] | Int[Tensor, "batch pos"]
    read_at: Int[Tensor, "batch *reads"]
    targets: Float[Tensor, "batch *reads output"] | Int[Tensor, "batch *reads"] | None = None
    wrong_targets: Int[Tensor, "batch *reads"] | None = None
    candidates: Int[Tensor, "batch candidate"] | None = None
    clean_outputs: Float[Tensor, "batch *reads output"] | None = None
    weights: Float[Tensor, "batch *reads"] | None = None
    latents: dict[str, Tensor] = field(default_factory=dict)
    positions: dict[str, Tensor] = field(default_factory=dict)
    mask: Bool[Tensor, "batch pos"] | None = None
    token_ids: Int[Tensor, "batch pos"] | None = None
    position_ids: Int[Tensor, "batch pos"] | None = None
    segment_ids: Int[Tensor, "batch pos segments"] | None = None
    visible: Bool[Tensor, "batch pos pos"] | None = None
    packing: tuple[int, int] | None = None
    relations: tuple[Relation, ...] = ()
    describe: Callable[[Any], list[list[str]]] | None = None
    encoding: tuple[int | str | None, ...] | None = None
    task: Any = None
    draw: Int[Tensor, " batch"] | None = None
    rows: Int[Tensor, " batch"] | None = None
    total: int | None = None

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
        """Return the same prompts on `device`."""
        return self._map(lambda tensor: tensor.to(device))

    def replace(self, **changes: Any) -> "Batch":
        """Return a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def chunks(self, size: int) -> Iterator["Batch"]:
        """Yield consecutive parts of at most `size` prompts, each with its `rows`."""
        numbered = self.replace(
            rows=torch.arange(len(self), device=self.inputs.device), total=len(self)
        )
        for start in range(0, len(self), size):
            yield numbered[start : start + size]

    @property
    def numbers(self) -> Int[Tensor, " batch"]:
        """`rows`, or 0, 1, 2, ... for a batch that is no chunk."""
        return (
            torch.arange(len(self), device=self.inputs.device) if self.rows is None else self.rows
        )

    def beside(self, chunk: "Batch") -> "Batch":
        """Return the prompts in the same rows as `chunk`, a part of another batch, on its device."""
        own = self[chunk.numbers.to(self.inputs.device)]
        return own.to(chunk.inputs.device).replace(rows=chunk.rows, total=chunk.total)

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
        """Return a named position as [batch, k], even if it has only one place."""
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


def mean_of_first(
    values: Float[Tensor, "batch n channel"], n: Int[Tensor, " batch"]
) -> Float[Tensor, "batch channel"]:
    """The mean of each prompt's first `n` examples."""
    seen = torch.arange(values.shape[1], device=n.device) < n[:, None]
    return values.where(seen[..., None], 0).sum(1) / n[:, None]
