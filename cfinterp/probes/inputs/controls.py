"""Control labels, which show what a probe scores when the features hold nothing about them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from jaxtyping import Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.probes.inputs.labels import Target, number, read_target
from cfinterp.probes.inputs.splits import Split

Control = Literal["auto", "permutation", "memorisation"] | Mapping[str, Any] | None


def with_control(target: Target, control: Control, types: Any, split: Split, seed: int) -> Target:
    """The target, with its control's labels as a second version."""
    if control is None:
        return target
    true, name = target.values[0], target.name
    if isinstance(control, Mapping):
        control = {str(key): labels for key, labels in control.items()}
        require(name in control, f"control has no labels for {name!r}.")
        given = read_target(f"control of {name}", control[name], split.mask)
        require(
            (given.outputs <= target.outputs if given.classes else given.outputs == target.outputs)
            and bool(given.classes) == bool(target.classes),
            f"The control of {name!r} must be like it: real values in as many channels, or at most "
            f"as many classes ({target.outputs}, not {given.outputs}).",
        )
        return replace(target, values=torch.stack([true, given.values[0]]), control="supplied")
    require(
        isinstance(control, str),
        f"Give your own control labels by target: control={{{name!r}: labels}}.",
    )
    require_choice("control", control, ("auto", "permutation", "memorisation", None))
    if control == "memorisation":  # Probe-Ably's default, which is scored on the training rows
        require(target.classes, 'control="memorisation" is for classes, not real values.')
        kind = "memorisation"
        values = torch.randint(target.outputs, true.shape, generator=seeded("memorise", seed))
    elif control == "auto" and types is not None:  # Hewitt and Liang's
        kind, pool = "control_task", true[split.mask.flatten()]
        codes, names = number("types", types, split.mask)
        picks = torch.randint(len(pool), (len(names),), generator=seeded("control task", seed))
        values = pool[picks][codes]
    else:
        kind, values = "permutation", true[_donors(true, split, seed)]
    return replace(target, values=torch.stack([true, values]), control=kind)


def _donors(labels: Tensor, split: Split, seed: int) -> Int[Tensor, " rows"]:
    """Each group takes another's labels, so rows that shared a label still do."""
    rows = split.mask.flatten().nonzero()[:, 0]
    rows = rows[split.groups[rows].argsort(stable=True)]
    own, count = split.groups[rows], int(split.groups.max()) + 1
    shuffle = torch.randperm(count, generator=seeded("permutation", seed))
    firsts, donors = rows[torch.searchsorted(own, torch.arange(count))], torch.arange(len(labels))
    if torch.equal(labels[rows], labels[firsts[own]]):
        donors[rows] = firsts[shuffle[own]]
    else:  # lay the groups end to end in a new order, which keeps each label's frequency
        donors[rows] = rows[shuffle[own].argsort(stable=True)]
    return donors
