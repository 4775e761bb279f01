"""The online code of Voita and Titov (2020): the bits it takes to send the training labels."""

import itertools
import math

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.probes.base import Fitted, row_losses
from cfinterp.probes.features import Features
from cfinterp.probes.fitting import fit_block
from cfinterp.probes.splits import TRAIN, VALIDATION, Split

PERCENTS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.25, 12.5, 25, 50, 100)


def transmission(split: Split, seed: int) -> tuple[Int[Tensor, " rows"], list[int]]:
    """The training rows in the order they are sent, and where each block ends.

    Blocks end between groups, so a near copy never pays less for its twin. None is empty.
    """
    rows = split.rows(TRAIN)
    ranks = torch.randperm(int(split.groups.max()) + 1, generator=seeded("online code", seed))
    keys, order = ranks[split.groups[rows]].sort(stable=True)
    last = torch.tensor([max(int(len(rows) * percent / 100), 1) - 1 for percent in PERCENTS])
    return rows[order], torch.searchsorted(keys, keys[last], right=True).unique().tolist()


def code_lengths(
    fitted: Fitted, features: Features, split: Split, seed: int
) -> tuple[Int[Tensor, " rows"], Float[Tensor, "rows site labelling"]]:
    """The training rows, and what each costs under a probe fitted afresh on the blocks before it."""
    rows, ends = transmission(split, seed)
    family, sites = fitted.labellings, fitted.sites
    bits = [torch.full((len(sites), len(family), ends[0]), math.log2(family[0].outputs))]
    for start, stop in itertools.pairwise(ends):
        [(early, _)] = fit_block(
            [fitted.probe], features, sites, family, rows[:start], split.rows(VALIDATION), seed
        )
        outputs = early.outputs(features.gather(features.whole(), sites, rows[start:stop])).cpu()
        labels = torch.stack([each.values[rows[start:stop]] for each in family])
        bits.append(row_losses(outputs, labels) / math.log(2))
    return rows, torch.cat(bits, 2).movedim(2, 0)
