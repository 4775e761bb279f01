"""Labels as users give them, turned into one value or class a row, and their controls."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import InputError, require

MAX_CLASSES = 2000


@dataclass(frozen=True, eq=False)
class Labelling:
    """A target's labels, or a control's."""

    target: str
    values: Float[Tensor, "rows channel"] | Int[Tensor, " rows"]
    classes: tuple[Any, ...] | None
    """What each class number stands for; None for real values."""
    control: str | None = None
    """The kind of control; None for the true labels."""

    @property
    def outputs(self) -> int:
        """The number of classes or channels."""
        return self.values.shape[1] if self.classes is None else len(self.classes)


def leaders(family: tuple[Labelling, ...]) -> list[int]:
    """For each labelling, the place of its target's true labels, which come just before a control."""
    return [index - (labels.control is not None) for index, labels in enumerate(family)]


def by_row(name: str, values: Any, mask: Bool[Tensor, "batch ..."]) -> np.ndarray:
    """`values` with one entry for each row of features. A prompt's value serves all its positions."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        array = (values.float() if values.is_floating_point() else values).numpy()
    else:
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise InputError(f"{name} must be an array with one entry a row: {error}") from None
        if array.dtype.kind in "US":  # NumPy would spell a NaN among texts as "nan"
            array = np.asarray(values, dtype=object)
    require(
        array.ndim > 0 and len(array) == len(mask),
        f"{name} has {len(array) if array.ndim else 0:,} rows and the features have {len(mask):,}. "
        "Give one for each.",
    )
    if array.shape[: mask.ndim] == mask.shape:
        return array.reshape(mask.numel(), *array.shape[mask.ndim :])
    return array.repeat(mask.shape[1], 0)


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
    found, distinct = pd.factorize(array.ravel()[used], sort=True)
    if (found < 0).any():
        raise InputError(
            f"{name} is missing (NaN or None) in row {used.nonzero()[0][found.argmin()]}."
        )
    codes = torch.zeros(len(array), dtype=torch.long)
    codes[mask.flatten()] = torch.from_numpy(found).long()
    return codes, tuple(distinct.tolist())


def labelling(target: str, values: Any, mask: Bool[Tensor, "batch ..."]) -> Labelling:
    """Floats are real values to regress on; integers, booleans and texts are classes."""
    name, used = f"The target {target!r}", mask.flatten()
    array = by_row(name, values, mask)
    if array.dtype.kind == "O" and pd.api.types.infer_dtype(array.ravel()) == "floating":
        array = array.astype(float)
    if array.dtype.kind != "f":
        codes, classes = number(name, values, mask)
        require(len(classes) > 1, f"{name} has a single class, so there is nothing to predict.")
        require(
            len(classes) <= MAX_CLASSES,
            f"{name} has {len(classes):,} classes and the limit is {MAX_CLASSES:,}. If it is a "
            "quantity, give it as floats.",
        )
        return Labelling(target, codes, classes)
    real = torch.tensor(array.reshape(len(array), -1), dtype=torch.float64)
    if len(bad := (~real.isfinite().all(1) & used).nonzero()):
        raise InputError(f"{name} is NaN or infinite in row {int(bad[0])}. Drop or fill that row.")
    require(
        (real[used].amax(0) > real[used].amin(0)).all(),
        f"{name} is constant in at least one channel, so its R² is undefined. Leave that out.",
    )
    return Labelling(target, real.where(used[:, None], 0), None)


def warn_of_rare_classes(
    labels: Labelling, train: Int[Tensor, " rows"], used: Bool[Tensor, " all"]
) -> None:
    """Say which classes no probe can learn."""
    if labels.classes is None:
        return
    unseen = set(labels.values[used].tolist()) - set(labels.values[train].tolist())
    if unseen:
        names = ", ".join(repr(labels.classes[index]) for index in sorted(unseen)[:5])
        warnings.warn(
            f"{len(unseen)} of the classes of {labels.target!r} ({names}) have no training row. "
            "They count as errors wherever they are scored.",
            stacklevel=2,
        )


def permutation_control(
    labels: Labelling, groups: Int[Tensor, " rows"], used: Bool[Tensor, " rows"], seed: int
) -> Labelling:
    """Each group takes another's labels, so rows that shared a label still do."""
    rows = used.nonzero()[:, 0]
    rows = rows[groups[rows].argsort(stable=True)]
    own, count = groups[rows], int(groups.max()) + 1
    shuffle = torch.randperm(count, generator=seeded("permutation", seed))
    firsts = rows[torch.searchsorted(own, torch.arange(count))]
    if torch.equal(labels.values[rows], labels.values[firsts[own]]):
        donors = firsts[shuffle[own]]
    else:  # lay the groups end to end in a new order, which keeps each label's frequency
        donors = rows[shuffle[own].argsort(stable=True)]
    values = labels.values.clone()
    values[rows] = labels.values[donors]
    return replace(labels, values=values, control="permutation")


def type_control(
    labels: Labelling, types: Int[Tensor, " rows"], used: Bool[Tensor, " rows"], seed: int
) -> Labelling:
    """Hewitt and Liang's control task: each type keeps one label, drawn as the true ones fall."""
    pool = labels.values[used]
    picks = torch.randint(
        len(pool), (int(types.max()) + 1,), generator=seeded("control task", seed)
    )
    return replace(labels, values=pool[picks][types], control="control_task")


def memorisation_control(labels: Labelling, seed: int) -> Labelling:
    """Probe-Ably's default: a uniform random class a row, to be scored on the training split."""
    require(labels.classes, 'control="memorisation" is for classes, not real values.')
    values = torch.randint(labels.outputs, labels.values.shape, generator=seeded("memorise", seed))
    return replace(labels, values=values, control="memorisation")
