"""Labels as users give them, turned into one value or class a row."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from cfinterp.errors import InputError, require

MAX_CLASSES, FEW_VALUES = 2000, 64
IGNORE = -100
"""PyTorch's and Hugging Face's label for a row that is not to be scored."""


@dataclass(frozen=True, eq=False)
class Target:
    """What a probe predicts. Version 0 holds the true labels, and version 1 any control's."""

    name: str
    values: Float[Tensor, "version rows channel"] | Int[Tensor, "version rows"]
    classes: tuple[Any, ...] | None
    """What each class number stands for; None for real values."""
    control: str | None = None
    """The kind of control. Without one, further versions are labels in their own right."""

    @property
    def outputs(self) -> int:
        """The number of classes or channels."""
        return self.values.shape[2] if self.classes is None else len(self.classes)


Targets = tuple[Target, ...]
"""Targets of one shape, fitted together. Each version of each is one labelling."""


def labellings(targets: Targets, rows: Int[Tensor, " rows"]) -> Shaped[Tensor, "_ rows ..."]:
    """Some rows of every labelling."""
    return torch.cat([target.values[:, rows] for target in targets])


def leaders(targets: Targets) -> list[int]:
    """For each labelling, the one that picks its setting: a control takes its target's."""
    places = torch.arange(len(targets) * len(targets[0].values)).view(len(targets), -1)
    return (places[:, :1].expand_as(places) if targets[0].control else places).flatten().tolist()


def by_row(name: str, values: Any, mask: Bool[Tensor, "batch ..."]) -> np.ndarray:
    """`values` with one entry for each row of features. A prompt's value serves all its positions."""
    require(not np.ma.is_masked(values), f"{name} has masked entries. Drop or fill those rows.")
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array with one entry a row: {error}") from None
    if array.dtype.kind in "US":  # NumPy would spell a NaN among texts as "nan"
        array = np.asarray(values, dtype=object)
    elif array.dtype.kind == "O" and pd.api.types.infer_dtype(array.ravel()) in _REAL:
        array = array.astype(float)
    require(
        array.ndim > 0 and len(array) == len(mask),
        f"{name} has {len(array) if array.ndim else 0:,} rows and the features have {len(mask):,}. "
        "Give one for each.",
    )
    if array.shape[: mask.ndim] == mask.shape:
        return array.reshape(mask.numel(), *array.shape[mask.ndim :])
    width = array.shape[1] if array.ndim > 1 else 1
    if width > 1 and (array.ndim > 2 or abs(width - mask.shape[1]) <= 2):
        warnings.warn(
            f"{name} has shape {list(array.shape)} and the features have {mask.shape[1]} positions, "
            "so it is read as one vector for each prompt. Give a value for each position, or if "
            "the vector is meant, the shape [prompts, 1, channels].",
            stacklevel=2,
        )
    return array.repeat(mask.shape[1], 0)


_REAL = ("floating", "mixed-integer-float", "decimal")


def without_ignored(
    named: Iterable[tuple[Any, Any]], mask: Bool[Tensor, "batch ..."]
) -> Bool[Tensor, "batch ..."]:
    """`mask`, less the rows that any of these labels mark with -100."""
    kept = mask
    for name, values in named:
        array = by_row(f"The target {name!r}", values, mask)
        if array.size > len(array) or (array.dtype.kind == "f" and not _class_numbers(array)):
            continue
        marked = torch.tensor(pd.Index(array.ravel()).isin([IGNORE, str(IGNORE)]))
        marked = marked.view(mask.shape) & mask
        if marked.any():
            warnings.warn(
                f"{int(marked.sum()):,} rows of {name!r} have the label -100, which means 'do not "
                "score'. They are left out, for every target. If it is a class, rename it.",
                stacklevel=2,
            )
            kept = kept & ~marked
    return kept


def number(
    name: str, values: Any, mask: Bool[Tensor, "batch ..."]
) -> tuple[Tensor, tuple[Any, ...]]:
    """Each row's index among the distinct values, and those values in order. Padding gets 0."""
    array, used = by_row(name, values, mask), mask.flatten().numpy()
    require(
        array.size == len(array),
        f"{name} must have one value a row, not shape {list(array.shape)}. Give real-valued "
        "targets as floats.",
    )
    codes = np.zeros(len(array), np.int64)
    codes[used], distinct = pd.factorize(array.ravel()[used], sort=True)
    require(codes.min() >= 0, f"{name} is missing (NaN or None) in row {codes.argmin()}.")
    return torch.from_numpy(codes), tuple(distinct.tolist())


def read_target(target: str, values: Any, mask: Bool[Tensor, "batch ..."]) -> Target:
    """Floats are real values to regress on; integers, booleans and texts are classes."""
    name, used = f"The target {target!r}", mask.flatten()
    array = by_row(name, values, mask)
    if array.dtype.kind != "f":
        require(array.dtype.kind != "c", f"{name} is complex. Give its two parts as channels.")
        codes, classes = number(name, array, used)
        require(len(classes) > 1, f"{name} has a single class, so there is nothing to predict.")
        require(
            len(classes) <= MAX_CLASSES,
            f"{name} has {len(classes):,} classes and the limit is {MAX_CLASSES:,}. If it is a "
            "quantity, give it as floats.",
        )
        warn_of_spellings(name, classes)
        return Target(target, codes[None], classes)
    real = torch.from_numpy(array.reshape(len(array), -1).astype(np.float64))
    if len(bad := (~real.isfinite().all(1) & used).nonzero()):
        raise InputError(f"{name} is NaN or infinite in row {int(bad[0])}. Drop or fill that row.")
    span = real[used].amax(0) - real[used].amin(0)
    require(
        span.all(),
        f"{name} is constant in at least one channel, so its R² is undefined. Leave that out.",
    )
    require(
        span.log10().abs().max() < 30,
        f"{name} varies on a scale that float32 cannot hold. Rescale it, or take its logarithm.",
    )
    if (real[used].amin(0) == IGNORE).any():
        warnings.warn(
            f"{name} has the value -100, which is regressed on like any other. If it means 'do not "
            "score', drop those rows.",
            stacklevel=2,
        )
    if _few_and_whole(real[used].numpy()):
        warnings.warn(
            f"{name} holds a few whole numbers as floats, so it is regressed on as a quantity. If "
            "they are classes, give one integer a row.",
            stacklevel=2,
        )
    return Target(target, real.where(used[:, None], 0)[None], None)


def _few_and_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all()) and len(np.unique(values)) <= FEW_VALUES


def _class_numbers(values: np.ndarray) -> bool:
    """Whether floats look like classes and -100, and not like a quantity that reaches -100."""
    return _few_and_whole(values) and bool((abs(values[values != IGNORE]) < FEW_VALUES).all())


def warn_of_spellings(name: str, classes: Iterable[Any]) -> None:
    """Name the classes that may be one class in two spellings, or a missing label."""
    alike = defaultdict(list)
    for each in classes:
        alike[" ".join(str(each).casefold().split()).lstrip("0")].append(each)
    if pairs := [" and ".join(map(repr, names)) for names in alike.values() if len(names) > 1]:
        warnings.warn(
            f"{name} has classes that differ only in spelling: {'; '.join(pairs[:3])}. They are "
            "kept apart. If they are one class, spell them alike.",
            stacklevel=2,
        )
    if marks := [each for key in ("nan", "na", "n/a", "null", "<na>") for each in alike[key]]:
        warnings.warn(
            f"{name} has the class {marks[0]!r}. If that marks a missing label, drop its rows.",
            stacklevel=2,
        )
