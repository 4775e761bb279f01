"""Training, validation and test rows. No group is ever in two of them."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.probes.labels import number

PARTS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
FEWEST_GROUPS, FEW_TEST_GROUPS = 8, 20


@dataclass(frozen=True, eq=False)
class Split:
    """Each row's group, and its part: an index into `PARTS`, or -1 for padding."""

    groups: Int[Tensor, " rows"]
    parts: Int[Tensor, " rows"]

    def rows(self, part: int, within: slice = slice(None)) -> Int[Tensor, " chosen"]:
        """The rows of one part, counted from the start of `within`."""
        return (self.parts[within] == part).nonzero()[:, 0]


def make_split(split: Any, groups: Any, mask: Bool[Tensor, "batch ..."], seed: int) -> Split:
    """From three shares, or from each row's part by name. By default each prompt is a group."""
    used = mask.flatten()
    require(used.any(), "Every row is padding; there is nothing to probe.")
    ids, names = number("groups", torch.arange(len(mask)) if groups is None else groups, mask)
    require(
        len(names) >= FEWEST_GROUPS,
        f"Too few rows: {len(names)} independent rows or groups cannot be split into training, "
        f"validation and test. Give at least {FEWEST_GROUPS}, and hundreds for a usable interval.",
    )
    if isinstance(split, tuple | list) and len(split) == len(PARTS):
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
    result = Split(ids, parts.where(used, -1))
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


def check_shares(shares: tuple[Any, ...]) -> None:
    """Refuse shares that are negative or do not add up to 1."""
    require(
        all(isinstance(share, int | float) and share >= 0 for share in shares)
        and math.isclose(sum(shares), 1, abs_tol=1e-6),
        f"The train, validation and test shares must be 0 or more and add up to 1, not {shares}.",
    )


def _edges(shares: tuple[Any, ...], count: int) -> Int[Tensor, "2"]:
    check_shares(shares)
    validation, test = (
        max(round(share * count), least * (share > 0))
        for share, least in zip(shares[1:], (1, 2), strict=True)
    )
    return torch.tensor([count - validation - test, count - test])
