"""Training, validation and test rows. No group is ever in two of them."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.probes.inputs.features import Features
from cfinterp.probes.inputs.labels import number

PARTS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
FEWEST_GROUPS, FEW_TEST_GROUPS = 8, 20
MAX_UNITS = 2048
"""Beyond this many groups, several are resampled as one, so memory no longer grows with the rows."""


@dataclass(frozen=True, eq=False)
class Split:
    """Each row's group, and its part: an index into `PARTS`, or -1 for padding."""

    groups: Int[Tensor, " rows"]
    parts: Int[Tensor, " rows"]
    mask: Bool[Tensor, "batch ..."]
    """The rows in use, in the shape of the features."""

    def rows(self, part: int, within: slice = slice(None)) -> Int[Tensor, " chosen"]:
        """The rows of one part, counted from the start of `within`."""
        return (self.parts[within] == part).nonzero()[:, 0]

    def units(self, rows: Int[Tensor, " chosen"]) -> Int[Tensor, " chosen"]:
        """The unit that each of these rows is resampled with."""
        return self.groups[rows].unique(return_inverse=True)[1] % MAX_UNITS

    def sum_by_unit(self, rows: Int[Tensor, " chosen"], values: Tensor) -> Tensor:
        """These rows' values, summed within each unit."""
        units = self.units(rows)
        sums = torch.zeros(int(units.max()) + 1, *values.shape[1:], dtype=torch.float64)
        return sums.index_add_(0, units, values.double())


def make_split(split: Any, groups: Any, mask: Bool[Tensor, "batch ..."], seed: int) -> Split:
    """From three shares, or from each row's part by name. By default each prompt is a group."""
    used = mask.flatten()
    require(used.any(), "Every row is padding or has the label -100; there is nothing to probe.")
    ids, names = number("groups", torch.arange(len(mask)) if groups is None else groups, mask)
    require(
        len(names) >= FEWEST_GROUPS,
        f"Too few rows: {len(names)} independent rows or groups cannot be split into training, "
        f"validation and test. Give at least {FEWEST_GROUPS}, and hundreds for a usable interval.",
    )
    if isinstance(split, tuple | list | np.ndarray) and len(split) <= len(PARTS):
        order = torch.randperm(len(names), generator=seeded("split", seed))
        parts = torch.bucketize(order, _edges(tuple(split), len(names)), right=True)[ids]
    else:
        codes, given = number("split", split, mask)
        for name in given:
            require_choice("part of a split", name, PARTS)
        parts = torch.tensor([PARTS.index(name) for name in given])[codes]
        require(
            len((ids * len(PARTS) + parts)[used].unique()) == len(names),
            "A group has rows in two parts of the split, which would leak. Split by whole groups.",
        )
    result = Split(ids, parts.where(used, -1), mask)
    trained, tested = (len(ids[result.rows(part)].unique()) for part in (TRAIN, TEST))
    require(
        min(trained, tested) >= 2,
        f"Too few rows: the split leaves {trained} groups to train on and {tested} to test on. "
        "Each needs at least 2.",
    )
    if tested < FEW_TEST_GROUPS:
        warnings.warn(
            f"Only {tested} groups are in the test split, so scores and intervals are unreliable.",
            stacklevel=2,
        )
    return result


def warn_of_copies(features: Features, split: Split) -> None:
    """Warn if over 5% of the test groups are exact copies of training groups, at every site."""
    rows = split.rows(TRAIN), split.rows(TEST)
    trained, tested = (split.groups[part].unique() for part in rows)
    keys, share = torch.zeros(int(split.groups.max()) + 1, dtype=torch.long), 0.0
    for hashes in features.hashes(torch.cat(rows)):
        keys.mul_(31).index_add_(0, split.groups[torch.cat(rows)], hashes)
        if (share := float(torch.isin(keys[tested], keys[trained]).double().mean())) <= 0.05:
            return
    if share and len(keys[trained].unique()) > 1:
        warnings.warn(
            f"{share:.0%} of the test rows or groups are duplicates of training ones, so a probe can "
            "score by memorising. Drop the duplicates, or give them the same value in groups=. If "
            "they are words that recur, pass types= for a control task.",
            stacklevel=2,
        )


def check_shares(shares: tuple[Any, ...]) -> None:
    """Refuse anything but three shares that add up to 1."""
    require(
        len(shares) == len(PARTS)
        and all(isinstance(share, Real) and float(share) >= 0 for share in shares)
        and math.isclose(sum(shares), 1, abs_tol=1e-6),
        f"Give three shares (train, validation, test) of 0 or more that add up to 1, not {shares}.",
    )


def _edges(shares: tuple[Any, ...], count: int) -> Int[Tensor, "2"]:
    check_shares(shares)
    validation, test = (
        max(round(share * count), least * (share > 0))
        for share, least in zip(shares[1:], (1, 2), strict=True)
    )
    return torch.tensor([count - validation - test, count - test])
