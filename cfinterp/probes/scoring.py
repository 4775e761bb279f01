"""Scoring fitted probes on held-out rows, streamed, with intervals over groups.

Terms are summed by group. Beyond `MAX_UNITS` groups, several share a sum: that is still a valid
bootstrap, and memory no longer grows with the rows.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.probes.base import Fitted
from cfinterp.probes.description_length import code_lengths
from cfinterp.probes.features import Features
from cfinterp.probes.labels import leaders
from cfinterp.probes.metrics import Metric
from cfinterp.probes.splits import Split
from cfinterp.stats import bootstrap

MAX_UNITS = 2048
Sums = dict[Fitted, dict[str, list[Tensor]]]
"""For each fitted probe and metric, its terms summed by unit."""


def units_of(split: Split, rows: Int[Tensor, " rows"]) -> Int[Tensor, " rows"]:
    """The unit that each of these rows is resampled with."""
    return split.groups[rows].unique(return_inverse=True)[1] % MAX_UNITS


def tally(
    metrics: Mapping[Fitted, Sequence[Metric]], features: Features, split: Split, part: int
) -> Sums:
    """One pass over the features, summing each probe's metrics on one part of the split."""
    units = torch.zeros_like(split.groups)
    units[split.rows(part)] = units_of(split, split.rows(part))
    count = int(units.max()) + 1
    by_block = defaultdict(list)
    for fitted in metrics:
        by_block[fitted.sites].append(fitted)
    sums: Sums = {fitted: {} for fitted in metrics}
    for within, arrays in features.chunks() if metrics else ():
        local = split.rows(part, within)
        rows = local + within.start
        for block, members in by_block.items() if len(rows) else ():
            x = features.gather(arrays, block, local)
            for fitted in members:
                outputs = fitted.outputs(x).cpu().movedim(-1, 0)
                labels = torch.stack([each.values[rows] for each in fitted.labellings], 1)[:, None]
                for metric in metrics[fitted]:
                    terms = [term.double() for term in metric.terms(outputs, labels)]
                    empty = [term.new_zeros(count, *term.shape[1:]) for term in terms]
                    for total, term in zip(
                        sums[fitted].setdefault(metric.name, empty), terms, strict=True
                    ):
                        total.index_add_(0, units[rows], term)
    return sums


def selectivity(
    fitted: Fitted, accuracy: list[Tensor], seed: int
) -> Float[Tensor, "3 site labelling"]:
    """In each control's place, its target's accuracy minus its own, paired by group."""
    right, count = accuracy
    return bootstrap(torch.div, right[..., leaders(fitted.labellings)] - right, count, seed=seed)


def online_code(fitted: Fitted, features: Features, split: Split, seed: int) -> dict[str, Tensor]:
    """Intervals of the description length in bits, and of the compression over a uniform code."""
    rows, bits = code_lengths(fitted, features, split, seed)
    units = units_of(split, rows)
    sums = (
        torch.zeros(int(units.max()) + 1, *bits.shape[1:])
        .double()
        .index_add_(0, units, bits.double())
    )
    a_row = bootstrap(torch.div, sums, units.bincount()[:, None, None], seed=seed)
    uniform = math.log2(fitted.labellings[0].outputs)
    return {"description_length": a_row * len(rows), "compression": uniform / a_row[[0, 2, 1]]}
