"""Sweeps over pairs of prompts: the base prompts run, with activations from the source prompts."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp import metrics
from cfinterp.errors import InputError, require, require_choice
from cfinterp.hooks.core.engine import Cell, Replay
from cfinterp.hooks.core.positions import Positions, resolve_positions
from cfinterp.hooks.core.repeats import informative
from cfinterp.hooks.core.sweeps import progress, with_clean
from cfinterp.models import Adapter
from cfinterp.models.hooking import Key
from cfinterp.models.prompts import Prompts
from cfinterp.stats import mean_interval, ratio_interval
from cfinterp.tasks import Batch, Pairs
from cfinterp.tasks.scoring import sum_over_reads

Direction = Literal["denoise", "noise"]


class PairedChunk(NamedTuple):
    """One chunk of both sets of prompts, each run once."""

    base: Replay
    source: dict[Key, Tensor]
    """The source's activations."""
    metric: Callable[[Tensor], Tensor]
    """The metric of this chunk's outputs."""
    ends: Float[Tensor, "batch 2"]
    """The metric of the base and of the source."""
    source_outputs: Float[Tensor, "batch ..."]


@dataclass(frozen=True, eq=False)
class PatchResults:
    """The metric of each prompt under each cell, and for the base and the source as they are."""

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


class Contrast:
    """Clean and corrupt prompts, row for row, with the metric and the direction of patching.

    Under "noise" the clean prompts are the base, and under "denoise" the corrupt ones are.
    `clean` may be `Pairs`, and then a function in the place of `corrupt` is the metric.
    """

    def __init__(
        self,
        adapter: Adapter,
        clean: Prompts,
        corrupt: Prompts | metrics.Metric | None = None,
        metric: metrics.Metric | None = None,
        direction: Direction = "noise",
        read_at: Positions = None,
        max_bytes: int | None = None,
    ) -> None:
        require_choice("direction", direction, ("denoise", "noise"))
        if isinstance(clean, Pairs):
            if callable(corrupt) and metric is None:
                corrupt, metric = None, corrupt
            require(corrupt is None, "Pairs hold their own corrupt prompts; leave corrupt out.")
            corrupt, clean = clean.source, clean.base
        if corrupt is None or callable(corrupt):
            raise InputError("Give clean and corrupt prompts, or Pairs in place of both.")
        self.adapter, self.direction, self.max_bytes = adapter, direction, max_bytes
        self.clean, self.corrupt = _aligned(adapter, clean, corrupt, read_at)
        right, rival = self.clean.targets, self.corrupt.targets
        self._classes = right is not None and rival is not None and not right.is_floating_point()
        self._sign = 1
        if self.clean.wrong_targets is not None:
            metric = metric or metrics.logit_diff
        elif self._classes and not torch.equal(right, rival):  # type: ignore[arg-type]
            self.clean = self.clean.replace(wrong_targets=rival)
            if metric is None:  # this default rises towards the source in either direction
                metric, self._sign = metrics.logit_diff, -1 if direction == "noise" else 1
        self._metric = metric
        self.kept = informative(self.clean, self.corrupt)
        """Which of the pairs run."""

    def __len__(self) -> int:
        return int(self.kept.sum())

    @property
    def base(self) -> Batch:
        """The prompts that run, in which named positions are looked up."""
        return self.clean if self.direction == "noise" else self.corrupt

    @property
    def columns(self) -> dict[str, str]:
        """The `metric` and `direction` columns of a table."""
        name = "projection" if self._metric is None else metrics.name_of(self._metric, self.clean)
        return {
            "metric": f"negative_{name}" if self._sign < 0 else name,
            "direction": self.direction,
        }

    def metric_for(
        self, clean: Batch, outputs: Float[Tensor, "batch ..."], corrupt: Float[Tensor, "batch ..."]
    ) -> Callable[[Tensor], Tensor]:
        """The metric for a chunk of the clean prompts, given its clean and corrupt outputs."""
        if self._metric is not None:
            measure = partial(metrics.measure, self._metric, batch=with_clean(clean, outputs))
            return lambda patched: self._sign * measure(patched)
        start, end = (outputs, corrupt) if self.direction == "noise" else (corrupt, outputs)
        way = end - start
        # Without targets, only a model that writes its own vocabulary is known to give logits.
        if self._classes or (clean.targets is None and way.shape[-1] == self.adapter.d_vocab):
            way = way - way.mean(-1, keepdim=True)  # they mean the same whatever is added to all

        def projection(patched: Tensor, chunk: Batch) -> Tensor:
            return sum_over_reads(((patched - start) * way).sum(-1), chunk)

        return partial(metrics.measure, projection, batch=clean)

    def chunks(
        self, source_keys: Iterable[Key], base_keys: Iterable[Key] = ()
    ) -> Iterator[PairedChunk]:
        """Each chunk, with the activations of the source and of the base at these keys."""
        order = slice(None, None, 1 if self.direction == "noise" else -1)
        for chunk in self.adapter.chunks(self.clean, self.max_bytes):
            if not len(clean := chunk[self.kept.to(chunk.inputs.device)[chunk.numbers]]):
                continue
            running, lending = [clean, self.corrupt.beside(clean)][order]
            base = Replay(self.adapter, running, base_keys, self.max_bytes)
            source = Replay(self.adapter, lending, source_keys)
            metric = self.metric_for(clean, *(base.outputs, source.outputs)[order])
            ends = torch.stack([metric(base.outputs), metric(source.outputs)], 1)
            yield PairedChunk(base, source.activations, metric, ends, source.outputs)

    def sweep(
        self, chunks: Iterable[PairedChunk], cells: Callable[[PairedChunk], Sequence[Cell]]
    ) -> PatchResults:
        """Run each of the chunks under its cells."""
        with progress("Patching", len(self)) as advance:
            found = [(c.base.measure(cells(c), c.metric, advance), c.ends) for c in chunks]
        values, ends = map(torch.cat, zip(*found, strict=True))
        return PatchResults(values, *ends.T)


def _aligned(
    adapter: Adapter, first: Prompts, second: Prompts, read_at: Positions
) -> tuple[Batch, Batch]:
    """Both sets as batches that read the same positions. Plain tokens are read at their last."""
    one, other = adapter.as_batch(first), adapter.as_batch(second)
    other = other.to(one.inputs.device)
    require(
        len(one) == len(other),
        f"Patching pairs the prompts row for row, and there are {len(one)} clean and {len(other)} "
        "corrupt ones.",
    )
    lengths = torch.stack([one.real_tokens.sum(1), other.real_tokens.sum(1)], 1)
    for row in lengths.diff().nonzero()[:1, 0].tolist():
        tokenizer = getattr(adapter.model, "tokenizer", None)
        shown = [
            f" {name}: {[tokenizer.decode([i]) for i in each.inputs[row, each.real_tokens[row]].tolist()]}."
            for name, each in (("Clean", one), ("Corrupt", other))
            if tokenizer is not None
        ]
        raise InputError(
            "Patching needs prompts of equal length, and pair {} has {} and {} tokens.".format(
                row, *lengths[row].tolist()
            )
            + "".join(shown)
            + (" Reword one of them." if shown else " `task.pairs` makes such prompts.")
        )
    require(
        one.inputs.shape == other.inputs.shape and torch.equal(one.real_tokens, other.real_tokens),
        "The clean and corrupt prompts are padded differently. Pad both alike, or pass the texts.",
    )
    if read_at is None and isinstance(first, Batch):
        require(
            torch.equal(one.read_at, other.read_at), "The two batches must share their read_at."
        )
        return one, other
    at = resolve_positions(one, -1 if read_at is None else read_at)
    reading = {"read_at": at.clamp_min(0), "weights": (at >= 0).float()}
    unknown = dict.fromkeys(("targets", "wrong_targets", "clean_outputs"))
    return one.replace(**reading, **unknown), other.replace(**reading, **unknown)
