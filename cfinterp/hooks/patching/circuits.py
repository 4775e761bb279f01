"""Finding a small set of heads that keeps a behaviour when all the others are resampled.

The behaviour is the model's response to one variable. A head is resampled by giving it its value
in the paired prompt, where only that variable differs. Memory: every head's z for all the pairs.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.core.engine import Cell
from cfinterp.hooks.core.paired import Contrast, PairedChunk, PatchResults
from cfinterp.hooks.core.sites import Head, Site, by_layer, check_heads
from cfinterp.hooks.patching.paths import path_patch
from cfinterp.metrics import Metric
from cfinterp.models import Adapter, Model
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import ratio_interval
from cfinterp.tasks import Pairs


class Resampler:
    """Measures how much of the behaviour is lost when sets of heads are resampled."""

    def __init__(self, model: Model | Lens, pairs: Pairs, metric: Metric | None = None) -> None:
        adapter = Adapter(model)
        self.heads, self.contrast = check_heads(adapter, None), Contrast(adapter, pairs, metric)
        self._chunks = list(self.contrast.chunks([("z", i) for i in range(adapter.n_layers)]))

    def values(self, sets: Sequence[Iterable[Head]]) -> PatchResults:
        """The metric of each pair with each set resampled."""
        sites = [[Site("z", i, head=own) for i, own in by_layer(heads).items()] for heads in sets]

        def cells(chunk: PairedChunk) -> list[Cell]:
            return [[chunk.base.replacing(s, chunk.source[s.key]) for s in cell] for cell in sites]

        return self.contrast.sweep(self._chunks, cells)

    def lost(self, sets: Sequence[Iterable[Head]], seed: int = 0) -> Float[Tensor, "3 set"]:
        """The share of the behaviour lost with each set resampled, with intervals."""
        return self.values(sets).effects(seed)

    def outside(self, heads: Iterable[Head]) -> list[Head]:
        """Every other head."""
        return sorted(set(self.heads) - set(heads))


def find_circuit(
    model: Model | Lens, pairs: Pairs, keep: float = 0.9, metric: Metric | None = None
) -> list[Head]:
    """Find heads that keep the response to the pairs' variable when all others are resampled.

    The search is greedy. It drops the heads that matter least, measures again and repeats, so a
    head that only stands in for another is kept once that other has gone. The whole 95% interval
    must stay within `keep`. Measure the result on fresh pairs all the same.

    Args:
        model: `run.model`, or a TransformerLens model.
        pairs: Prompts that differ in one variable, from `run.task.pairs`.
        keep: The share of the gap between the base and the source that the heads must keep.
        metric: What the gap is measured by, as in `patch`.

    Returns:
        (layer, head) pairs, none of which can be dropped. All MLPs stay in the model.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("repeat")
        >>> circuit = hooks.find_circuit(run.model, run.task.pairs(16))
        >>> sorted({layer for layer, head in circuit})
        [0, 1]
    """
    require(0 < keep < 1, f"keep is a share between 0 and 1, not {keep}.")
    resampler = Resampler(model, pairs, metric)
    circuit = resampler.heads

    def harm(circuits: list[list[Head]]) -> Float[Tensor, " set"]:
        return (
            resampler.lost([resampler.outside(heads) for heads in circuits])
            .abs()
            .nan_to_num()
            .amax(0)
        )

    while circuit:
        alone = harm([[other for other in circuit if other != head] for head in circuit])
        if alone.min() > 1 - keep:
            break
        ranked = [circuit[index] for index in alone.argsort(stable=True)]
        # Many may go at once only while that costs little, so that the budget lasts to the end.
        counts = sorted({max(1, len(ranked) * eighths // 8) for eighths in (0, 1, 2, 4, 6, 7)})
        cheap = harm([ranked[count:] for count in counts]) <= torch.lerp(
            alone.min(), alone.new_tensor(1 - keep), 0.25
        )
        circuit = sorted(
            ranked[max((c for c, ok in zip(counts, cheap, strict=True) if ok), default=1) :]
        )
    return circuit


def resample_heads(
    model: Model | Lens,
    pairs: Pairs,
    sets: Sequence[Iterable[Head]],
    metric: Metric | None = None,
    *,
    within: Iterable[Head] | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Measure whether each set of heads is enough for a behaviour, and whether it is needed.

    A head is resampled by giving it its output on the source prompt. All MLPs stay in the model.

    Args:
        model: `run.model`, or a TransformerLens model.
        pairs: Clean (base) and corrupt (source) prompts.
        sets: The sets to measure, each a list of (layer, head) pairs.
        metric: What the gap between the base and the source is measured by, as in `patch`.
        within: A circuit. Every head outside it is resampled throughout, so that `lost` is what a
            set adds to that circuit.
        seed: Seeds the intervals.

    Returns:
        One row per set: heads, kept, kept_low, kept_high, lost, lost_low, lost_high, metric,
        direction. `kept` is the share of the gap that remains when all other heads are resampled,
        and `lost` is the share that goes when the set itself is. Intervals are 95%, over prompts.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> table = hooks.resample_heads(run.model, run.task.pairs(32, n=8), [[(1, 0)], [(1, 1)]])
        >>> (table["lost"] > 0.9).tolist()
        [True, False]
    """
    adapter = Adapter(model)
    chosen = [check_heads(adapter, heads) for heads in sets]
    require(chosen, "sets is empty; give at least one list of heads.")
    circuit, resampler = check_heads(adapter, within), Resampler(model, pairs, metric)
    outside = resampler.outside(circuit)
    others = [resampler.outside(set(heads) & set(circuit)) for heads in chosen]
    kept = 1 - resampler.lost(others, seed)[[0, 2, 1]]
    found = resampler.values([outside, *({*outside, *heads} for heads in chosen)])
    lost = ratio_interval(found.values - found.values[:, :1], found.source - found.base, seed)
    columns = [f"{name}{end}" for name in ("kept", "lost") for end in ("", "_low", "_high")]
    table = pd.DataFrame(torch.cat([kept, lost[:, 1:]]).T.numpy(), columns=columns)
    table.insert(0, "heads", pd.Series(chosen))
    return table.assign(**resampler.contrast.columns)


def find_core(
    model: Model | Lens,
    pairs: Pairs,
    heads: Iterable[Head] | None = None,
    share: float = 0.95,
    metric: Metric | None = None,
) -> list[Head]:
    """Find a few heads through which nearly all of a variable's effect passes.

    `find_circuit` finds heads that are enough, and this finds heads that are needed. The search is
    greedy: it adds the head whose resampling, along with those chosen so far, loses most.

    Args:
        model: `run.model`, or a TransformerLens model.
        pairs: Clean (base) and corrupt (source) prompts.
        heads: The (layer, head) pairs to choose from, such as a circuit; all by default.
        share: The share of the gap between the base and the source that must be lost.
        metric: What the gap is measured by, as in `patch`.

    Returns:
        (layer, head) pairs. If no subset reaches `share`, they are all of `heads`.
    """
    require(0 < share < 1, f"share lies between 0 and 1, not {share}.")
    candidates, resampler = check_heads(Adapter(model), heads), Resampler(model, pairs, metric)
    core: list[Head] = []
    while rest := [head for head in candidates if head not in core]:
        carried = resampler.lost([[*core, head] for head in rest])[0]
        core.append(rest[int(carried.argmax())])
        if carried.max() >= share:
            break
    return sorted(core)


def circuit_paths(
    model: Model | Lens,
    pairs: Pairs,
    heads: Iterable[Head],
    metric: Metric | None = None,
    *,
    seed: int = 0,
) -> pd.DataFrame:
    """Path patch from each of some heads into each later one, and into the output.

    Args:
        model: `run.model`, or a TransformerLens model.
        pairs: Clean (base) and corrupt (source) prompts.
        heads: (layer, head) pairs, such as those from `find_circuit`.
        metric: As in `patch`.
        seed: Seeds the intervals.

    Returns:
        One row per path: source, target, input, effect, low, high, metric, direction. Head 0 of
        layer 1 is "1.0", and `input` is q, k or v, or empty for the target "output". Unlike the
        edges of `attribute`, a path may run through MLPs.
    """
    chosen, parts = check_heads(Adapter(model), heads), []
    require(chosen, "heads is empty; give at least one.")
    for receiver in [*chosen, None]:
        senders = [head for head in chosen if receiver is None or head[0] < receiver[0]]
        for name in ("qkv" if receiver else "v") if senders else "":
            ends: dict[str, Any] = {"receiver": receiver, "input": name, "senders": senders}
            found = path_patch(model, pairs, metric, **ends, seed=seed)
            names = {
                "source": ["{}.{}".format(*head) for head in senders],
                "target": "{}.{}".format(*receiver) if receiver else "output",
                "input": name if receiver else None,
            }
            parts.append(found.assign(**names))
    columns = ["source", "target", "input", "effect", "low", "high", "metric", "direction"]
    return pd.concat(parts, ignore_index=True)[columns]
