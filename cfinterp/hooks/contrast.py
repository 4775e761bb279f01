"""Two sets of prompts, row for row, and how far edits move the first's output to the second's."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.collection import Key, observe
from cfinterp.hooks.edits import Edit
from cfinterp.hooks.replay import Metric, Replay, checked, replays
from cfinterp.hooks.sites import Positions, resolve_positions
from cfinterp.models import Model
from cfinterp.models.lens import Lens
from cfinterp.models.running import Prompts, as_batch, lens_of, read_chunk
from cfinterp.stats import mean_interval, ratio_interval
from cfinterp.tasks.batch import Batch
from cfinterp.tasks.scoring import sum_over_reads


@dataclass(frozen=True, eq=False)
class Twin:
    """One chunk of both sets. `replay` runs the base, and edits draw on the source."""

    replay: Replay
    source: Batch
    metric: Metric
    ends: Float[Tensor, "batch 2"]
    """The metric of the base and of the source."""

    def base_values(self, keys: list[Key]) -> dict[Key, Tensor]:
        """The base's activations."""
        return observe(self.replay.model, self.replay.chunk, keys, lambda _, a: a) if keys else {}

    def source_values(self, keys: list[Key]) -> dict[Key, Tensor]:
        """The source's activations."""
        return observe(self.replay.model, self.source, keys, lambda _, a: a) if keys else {}


Cells = Callable[[Twin], Sequence[Sequence[Edit]]]


@dataclass(frozen=True, eq=False)
class Moves:
    """The metric of each prompt under each cell of edits, and at both ends."""

    values: Float[Tensor, "batch cell"]
    base: Float[Tensor, " batch"]
    source: Float[Tensor, " batch"]

    def effects(self, seed: int = 0) -> Float[Tensor, "3 cell"]:
        """0 where the metric stays the base's and 1 where it reaches the source's, with intervals."""
        gap = self.source - self.base
        require(
            gap.sum().abs() > 1e-6 * gap.abs().sum(),
            "The metric is the same on both sets of prompts, so there is no effect to find. Give "
            "prompts or a metric on which the model's outputs differ.",
        )
        _, low, high = mean_interval(gap, seed)
        if low < 0 < high:
            warnings.warn(
                "The metric does not clearly differ between the two sets of prompts, so the effects, "
                "which are shares of that gap, mean little.",
                stacklevel=2,
            )
        return ratio_interval(self.values - self.base[:, None], gap, seed)


def aligned(
    model: Model | Lens, first: Prompts, second: Prompts, read_at: Positions = None
) -> tuple[Batch, Batch]:
    """Both sets as batches that read the same positions. Plain tokens are read at their last."""
    one, other = as_batch(model, first), as_batch(model, second)
    other = other.to(one.inputs.device)
    require(
        one.inputs.shape == other.inputs.shape and torch.equal(one.real_tokens, other.real_tokens),
        f"Patching needs prompts of equal length, row for row; got {list(one.inputs.shape)} and "
        f"{list(other.inputs.shape)}, or their padding differs. `task.pairs` makes such prompts.",
    )
    if read_at is None and isinstance(first, Batch):
        require(
            torch.equal(one.read_at, other.read_at), "The two batches must share their read_at."
        )
        return one, other
    at = resolve_positions(one, -1 if read_at is None else read_at)
    reading = {"read_at": at.clamp_min(0), "weights": (at >= 0).float(), "targets": None}
    return one.replace(**reading), other.replace(**reading)


def twins(
    model: Model | Lens,
    base: Batch,
    source: Batch,
    metric: Metric | None = None,
    max_bytes: int | None = None,
) -> Iterator[Twin]:
    """The chunks of two aligned batches."""
    first, second = base.targets, source.targets
    classes = first is not None and second is not None and not first.is_floating_point()
    rival_classes = classes and not torch.equal(first, second)  # type: ignore[arg-type]
    for replay in replays(model, base, max_bytes):
        chunk = replay.chunk
        other = source.beside(chunk)
        outputs = read_chunk(model, other)
        # Without targets, only a model that writes its own vocabulary is known to give logits.
        logits = classes or (first is None and outputs.shape[-1] == lens_of(model).cfg.d_vocab)
        default = (
            _logit_difference(other) if rival_classes else _towards(replay.outputs, outputs, logits)
        )
        measure = checked(metric or default)
        ends = torch.stack([measure(each, chunk) for each in (replay.outputs, outputs)], 1)
        yield Twin(replay, other, measure, ends)


def moves(parts: Iterator[Twin] | Sequence[Twin], cells: Cells) -> Moves:
    """Run each chunk under its cells."""
    found = [(twin.replay.measure(cells(twin), twin.metric), twin.ends) for twin in parts]
    values, ends = map(torch.cat, zip(*found, strict=True))
    return Moves(values, *ends.T)


def _logit_difference(source: Batch) -> Metric:
    """The source's target against the base's."""

    def measure(outputs: Float[Tensor, "batch ..."], base: Batch) -> Float[Tensor, " batch"]:
        assert base.targets is not None and source.targets is not None
        both = outputs.gather(-1, torch.stack([base.targets, source.targets], -1))
        return sum_over_reads(both.diff()[..., 0], base)

    return measure


def _towards(
    start: Float[Tensor, "batch ..."], end: Float[Tensor, "batch ..."], logits: bool
) -> Metric:
    """The output along the way from `start` to `end`."""
    way = end - start
    if logits:  # they mean the same whatever is added to them all
        way = way - way.mean(-1, keepdim=True)
    return lambda out, chunk: sum_over_reads(((out - start) * way).sum(-1), chunk)
