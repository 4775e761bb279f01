"""Finding a small set of heads that keeps a behaviour when all the others are resampled.

The behaviour is the model's response to one variable. A head is resampled by giving it its value
in the paired prompt, where only that variable differs. Memory: every head's z for all the pairs.
"""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.hooks.contrast import Moves, aligned, moves, twins
from cfinterp.hooks.edits import Edit
from cfinterp.hooks.replay import Metric
from cfinterp.hooks.sites import Head, check_heads
from cfinterp.models import Model
from cfinterp.models.lens import Lens
from cfinterp.models.running import lens_of
from cfinterp.tasks import Pairs


class Resampler:
    """Measures how much of the behaviour is lost when sets of heads are resampled."""

    def __init__(self, model: Model | Lens, pairs: Pairs, metric: Metric | None = None) -> None:
        self.heads = check_heads(lens_of(model), None)
        keys = [("z", layer) for layer in range(lens_of(model).cfg.n_layers)]
        parts = twins(model, *aligned(model, pairs.base, pairs.source), metric)
        self._lent = {twin: twin.source_values(keys) for twin in parts}

    def values(self, sets: Sequence[Iterable[Head]]) -> Moves:
        """The metric of each pair with each set resampled."""
        by_layer = [
            {layer: [h for other, h in heads if other == layer] for layer, _ in heads}
            for heads in map(list, sets)
        ]
        return moves(
            list(self._lent),
            lambda twin: [
                [
                    Edit("z", layer, self._lent[twin]["z", layer], heads)
                    for layer, heads in cell.items()
                ]
                for cell in by_layer
            ],
        )

    def lost(self, sets: Sequence[Iterable[Head]], seed: int = 0) -> Float[Tensor, "3 set"]:
        """The share of the behaviour lost with each set resampled, with intervals."""
        return self.values(sets).effects(seed)

    def outside(self, heads: Iterable[Head]) -> list[Head]:
        """Every other head."""
        return sorted(set(self.heads) - set(heads))


def find_circuit(model: Model | Lens, pairs: Pairs, keep: float = 0.9) -> list[Head]:
    """Heads that keep `keep` of the response to the pairs' variable, none of which can be dropped.

    The search is greedy. It drops the heads that matter least, measures again and repeats, so a
    head that only stands in for another is kept once that other has gone. The whole 95% interval
    must stay within `keep`. Measure the result on fresh pairs all the same.
    """
    require(0 < keep < 1, f"keep is a share between 0 and 1, not {keep}.")
    resampler = Resampler(model, pairs)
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
