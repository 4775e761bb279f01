"""Interchange scores: patching held against what the task's causal model says should happen."""

from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.hooks.contrast import aligned, moves, twins
from cfinterp.hooks.patching import Grid
from cfinterp.hooks.sites import Places
from cfinterp.models import Model
from cfinterp.models.lens import Lens
from cfinterp.stats import ratio_interval
from cfinterp.tasks import Batch, Pairs
from cfinterp.tasks.scoring import sum_over_reads


def interchange(
    model: Model | Lens,
    pairs: Pairs,
    site: str = "resid_post",
    *,
    by: str | Iterable[str] | None = None,
    positions: Places = None,
    layers: Iterable[int] | None = None,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """A row a cell: variable, site, layer, position, head, score, low, high, ceiling.

    The score is how far patching the cell from `pairs.source` moves the output to `pairs.answer`:
    1 if it carries the variable, 0 if none of it. For real values that is the slope of the change
    in output on the change in the answer; for classes, the share of the answer's missing
    probability that it gains. `ceiling` is the score of the source prompt itself.
    """
    require(
        isinstance(pairs, Pairs), "Give pairs of prompts from `run.task.pairs(size, variable)`."
    )
    base, source = aligned(model, pairs.base, pairs.source)
    if base.targets is None:
        raise InputError("The base prompts need targets, to measure the answer from.")
    changed = sum_over_reads(_differs(pairs.answer, base.targets), base)
    require(
        changed.any(), f"Changing {pairs.variable} changes no answer, so nothing can be scored."
    )
    base = base.replace(latents={"answer": pairs.answer})
    grid = Grid(model, base, site, by, positions, layers)
    found = moves(twins(model, base, source, _towards_answer, max_bytes), grid.cells)
    if base.targets is not None and base.targets.is_floating_point():
        room = sum_over_reads((pairs.answer - base.targets).square().sum(-1), base)
    else:
        room = changed.to(found.base.device) - found.base
    gains = torch.cat([found.values, found.source[:, None]], 1) - found.base[:, None]
    scores = ratio_interval(gains, room, seed).numpy()
    table = grid.table().assign(
        score=scores[0, :-1], low=scores[1, :-1], high=scores[2, :-1], ceiling=scores[0, -1]
    )
    table.insert(0, "variable", pairs.variable)
    return table


def _differs(answer: Tensor, targets: Tensor) -> Tensor:
    return (answer != targets).any(-1) if targets.is_floating_point() else answer != targets


def _towards_answer(outputs: Float[Tensor, "batch ..."], chunk: Batch) -> Float[Tensor, " batch"]:
    answer, targets = chunk.latents["answer"], chunk.targets
    assert targets is not None
    if targets.is_floating_point():
        return sum_over_reads(((outputs - targets) * (answer - targets)).sum(-1), chunk)
    chance = outputs.softmax(-1).gather(-1, answer[..., None])[..., 0]
    return sum_over_reads(chance * _differs(answer, targets), chunk)
