"""The online code of Voita and Titov (2020): the bits it takes to send the training labels."""

import itertools
import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.probes.fitters.base import Fitted, row_losses
from cfinterp.probes.fitters.fitting import fit_block
from cfinterp.probes.inputs.features import Features
from cfinterp.probes.inputs.labels import labellings
from cfinterp.probes.inputs.splits import TRAIN, VALIDATION, Split
from cfinterp.stats import ratio_interval

PERCENTS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.25, 12.5, 25, 50, 100)


def transmission(split: Split, seed: int) -> tuple[Int[Tensor, " rows"], list[int]]:
    """The training rows in the order they are sent, and where each block ends.

    Blocks end between groups, so no row is made cheap by a near copy of it. None is empty.
    """
    rows = split.rows(TRAIN)
    ranks = torch.randperm(int(split.groups.max()) + 1, generator=seeded("online code", seed))
    keys, order = ranks[split.groups[rows]].sort(stable=True)
    last = torch.tensor([max(int(len(rows) * percent / 100), 1) - 1 for percent in PERCENTS])
    return rows[order], torch.searchsorted(keys, keys[last], right=True).unique().tolist()


def online_code(
    fitted: Fitted, features: Features, split: Split, seed: int
) -> dict[str, Float[Tensor, "3 site labelling"]]:
    """Intervals of the description length in bits, and of the compression over a uniform code.

    Each block of rows is coded by a probe that is fitted afresh on the blocks before it.
    """
    rows, ends = transmission(split, seed)
    targets, sites, uniform = fitted.targets, fitted.sites, math.log2(fitted.targets[0].outputs)
    bits = [torch.full((len(sites), len(targets) * fitted.versions, ends[0]), uniform)]
    for start, stop in itertools.pairwise(ends):
        [(early, _)] = fit_block(
            [fitted.probe], features, sites, targets, rows[:start], split.rows(VALIDATION), seed
        )
        outputs = early.outputs(features.gather(features.whole(), sites, rows[start:stop])).cpu()
        bits.append(row_losses(outputs, labellings(targets, rows[start:stop])) / math.log(2))
    sums = split.sum_by_unit(rows, torch.cat(bits, 2).movedim(2, 0))
    a_row = ratio_interval(sums, split.units(rows).bincount(), seed)
    return {"description_length": a_row * len(rows), "compression": uniform / a_row[[0, 2, 1]]}
