"""Finding the prompts and pairs that are the same, which must not count as evidence twice."""

import warnings
from collections.abc import Hashable, Iterable, Sequence

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from cfinterp.tasks import Batch

PROMPT_FIELDS = ("inputs", "read_at", "mask", "token_ids", "position_ids", "segment_ids")


def prompt_keys(batch: Batch, *more: str) -> list[bytes]:
    """A key for each row, which rows of batches of one shape share if they are the same prompt."""
    columns = [
        value.detach().cpu().double().reshape(len(batch), -1)
        for value in (
            *(getattr(batch, name) for name in (*PROMPT_FIELDS, *more)),
            *batch.positions.values(),
        )
        if value is not None
    ]
    rows = torch.cat(columns, 1).nan_to_num() + 0.0  # which turns -0.0 into 0.0
    return [row.tobytes() for row in rows.numpy()]


def informative(clean: Batch, corrupt: Batch) -> Bool[Tensor, " batch"]:
    """Which pairs are new and have two different prompts. It warns of the others."""
    twins = [a == b for a, b in zip(prompt_keys(clean), prompt_keys(corrupt), strict=True)]
    both = (
        prompt_keys(each, "targets", "wrong_targets", "weights", "draw")
        for each in (clean, corrupt)
    )
    first: dict[tuple[bytes, bytes], int] = {}
    new = [first.setdefault(pair, row) == row for row, pair in enumerate(zip(*both, strict=True))]
    kept = torch.tensor(new, dtype=torch.bool)
    if not all(twins):  # if all are, the tool says that there is no effect to find
        kept &= ~torch.tensor(twins)
    if not kept.all():
        warnings.warn(
            f"{int((~kept).sum()):,} of the {len(kept):,} pairs are left out, since each repeats an "
            "earlier pair or has the same prompt twice.",
            stacklevel=2,
        )
    return kept


def pooled(
    batches: Sequence[Batch], *values: Shaped[Tensor, "batch ..."]
) -> list[Shaped[Tensor, "units ..."]]:
    """The values summed over rows that are copies in every batch, so that those are one unit."""
    keys = zip(*(prompt_keys(batch, "targets", "draw") for batch in batches), strict=True)
    units = _numbered(keys)
    size = len(units.unique())
    return [
        each.new_zeros(size, *each.shape[1:]).index_add(0, units.to(each.device), each)
        for each in values
    ]


def prompt_numbers(*batches: Batch) -> Int[Tensor, "batches batch"]:
    """The different prompts of equally long batches, numbered from 0 as they first occur."""
    keys = (key for batch in batches for key in prompt_keys(batch))
    return _numbered(keys).view(len(batches), len(batches[0]))


def _numbered(keys: Iterable[Hashable]) -> Int[Tensor, " keys"]:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys])


def prompt_groups(batch: Batch) -> Int[Tensor, " batch"] | None:
    """A number for each different prompt, so that a probe's split keeps repeats together, if any."""
    groups = prompt_numbers(batch)[0]
    return groups if 20 <= groups.max() + 1 < len(batch) else None
