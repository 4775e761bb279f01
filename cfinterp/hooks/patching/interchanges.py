"""Interchange scores: patching held against what the task's causal model says should happen."""

from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import InputError, require, require_choice
from cfinterp.hooks.core.paired import Contrast
from cfinterp.hooks.core.positions import Places, rows_for
from cfinterp.hooks.core.sites import SiteName
from cfinterp.hooks.patching.patch import patch_grid
from cfinterp.models import Adapter, Model
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import ratio_interval
from cfinterp.tasks import Batch, Pairs
from cfinterp.tasks.scoring import sum_over_reads


def interchange(
    model: Model | Lens,
    pairs: Pairs,
    site: SiteName = "resid_post",
    *,
    by: str | Iterable[str] | None = None,
    positions: Places = None,
    layers: Iterable[int] | None = None,
    part: str | None = None,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Score how far patching each component moves the output to the causal model's answer.

    For real values the score is the slope of the change in the output on the change in the answer.
    For classes it is the share of the answer's missing probability that the patch restores.

    Args:
        model: `run.model`, or a TransformerLens model.
        pairs: Prompts that differ in one variable, from `run.task.pairs`. The base prompts run.
        site: The activation to patch.
        by: As in `patch`.
        positions: As in `patch`.
        layers: The layers to patch; all by default.
        part: Score one part of a composite class alone, such as the grid world's `"heading"`.
        max_bytes: As in `patch`.
        seed: Seeds the intervals.

    Returns:
        One row per patched component: variable, site, layer, position, head, score, low, high,
        ceiling, metric, direction. The score is 1 if the component carries the variable, and 0 if
        it carries none of it. `ceiling` is the score of the source prompt itself.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> pairs = run.task.pairs(64, "u_z", n=8)
        >>> table = hooks.interchange(run.model, pairs, positions=["index"], layers=[0, 2])
        >>> table["score"].round().abs().tolist()
        [0.0, 1.0]
    """
    require(
        isinstance(pairs, Pairs), "Give pairs of prompts from `run.task.pairs(size, variable)`."
    )
    if (targets := pairs.base.targets) is None:
        raise InputError("The base prompts need targets, to measure the answer from.")
    real = targets.is_floating_point()

    def pick(classes: Tensor) -> Tensor:
        if part is None:
            return classes
        parts = pairs.base.task.answer_parts(classes) if pairs.base.task and not real else {}
        require_choice("part of the answer", part, parts)
        return parts[part]

    differs = pick(pairs.answer) != pick(targets)
    differs = differs.any(-1) if real else differs
    changed = sum_over_reads(differs, pairs.base)
    require(
        changed.any(), f"Changing {pairs.variable} changes no answer, so nothing can be scored."
    )

    def towards_answer(
        outputs: Float[Tensor, "batch ..."], chunk: Batch
    ) -> Float[Tensor, " batch"]:
        answer, own = (
            rows_for(chunk, t, "answer").to(outputs.device) for t in (pairs.answer, targets)
        )
        if real:
            return sum_over_reads(((outputs - own) * (answer - own)).sum(-1), chunk)
        right = (
            pick(torch.arange(outputs.shape[-1], device=outputs.device)) == pick(answer)[..., None]
        )
        return sum_over_reads(
            (outputs.softmax(-1) * right).sum(-1) * (pick(answer) != pick(own)), chunk
        )

    contrast = Contrast(Adapter(model), pairs, towards_answer, max_bytes=max_bytes)
    table, found = patch_grid(contrast, site, by, positions, layers)
    if real:
        room = sum_over_reads((pairs.answer - targets).square().sum(-1), pairs.base)
        room = room.cpu()[contrast.kept]
    else:
        room = changed.cpu()[contrast.kept] - found.base.cpu()
    gains = torch.cat([found.values, found.source[:, None]], 1) - found.base[:, None]
    scores = ratio_interval(gains, room, seed).numpy()
    table.insert(0, "variable", pairs.variable)
    return table.assign(
        **dict(zip(("score", "low", "high"), scores[:, :-1], strict=True)),
        ceiling=scores[0, -1],
        metric="answer_slope" if real else "answer_probability",
        direction=contrast.direction,
    )
