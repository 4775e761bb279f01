"""Fitting probes on features held in memory, a block of sites at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.errors import require
from cfinterp.probes.fitters.base import Fitted, Probe, Problem, gain_for, row_losses
from cfinterp.probes.fitters.descent import VALIDATION_ROWS, DescentProbe
from cfinterp.probes.inputs.features import Features, Origin
from cfinterp.probes.inputs.labels import Targets, labellings, leaders


def site_blocks(
    settings: Sequence[Probe], features: Features, targets: Targets, rows: int
) -> list[tuple[Origin, ...]]:
    """The groups of sites that these settings are fitted on together."""
    count = len(targets) * len(targets[0].values)
    if isinstance(settings[0], DescentProbe):  # works on minibatches, but has many parameters
        return features.blocks(min(rows, 4096), most=max(1, 64 // (len(settings) * count)))
    return features.blocks(rows, most=max(1, 2**22 // (rows * count * targets[0].outputs)))


def fit_block(
    settings: Sequence[Probe],
    features: Features,
    block: tuple[Origin, ...],
    targets: Targets,
    train: Int[Tensor, " train"],
    validation: Int[Tensor, " validation"],
    seed: int,
) -> Iterator[tuple[Fitted, Float[Tensor, "site labelling"]]]:
    """Settings of one kind of probe, each fitted and with its validation loss."""
    kind, device, outputs = type(settings[0]), features.device, targets[0].outputs
    x, x_val = (features.gather(features.whole(), block, rows) for rows in (train, validation))
    frame = {"centre": torch.zeros_like(x[:, :1]), "gain": torch.ones_like(x[:, :1])}
    if kind.standardise:
        origin = x[:, :1].clone()  # so that a constant feature becomes exactly zero
        mean = x.sub_(origin).mean(1, keepdim=True)
        variance = x.sub_(mean).square().mean(1, keepdim=True)
        frame = {"centre": origin + mean, "gain": gain_for(origin + mean, variance)}
        x.mul_(frame["gain"])
        x_val.sub_(frame["centre"]).mul_(frame["gain"])

    y, y_val = labellings(targets, train), labellings(targets, validation)
    if targets[0].classes is None:
        require(
            kind.takes_real_values,
            f"A {kind.name} probe predicts classes, and {targets[0].name!r} is real-valued. Use "
            "ridge or mlp, or give the classes as integers.",
        )
        scale, centre = torch.std_mean(y.mT, 2, keepdim=True)
        scale = scale.where(scale > 0, 1)
        frame |= {"y_centre": centre[None], "y_scale": scale[None]}
        y, y_val = (((part.mT - centre) / scale).float() for part in (y, y_val))
    elif (unseen := ~F.one_hot(y, outputs).any(1)).any():
        # Laplace's rule: a class with no training row keeps a small, stated probability.
        frame["unseen"] = (unseen / (len(train) + outputs))[None, ..., None].to(device)

    validated = torch.ones(len(y), dtype=torch.bool)
    validated.view(len(targets), -1)[:, 1:] = targets[0].control != "memorisation"
    problem = Problem(
        x,
        y.to(device),
        x_val,
        y_val.to(device),
        outputs,
        leaders(targets),
        validated.to(device),
        seed,
    )
    for probe, params in zip(settings, kind.fit_all(settings, problem), strict=True):
        loss = torch.zeros(len(block), len(y))
        if len(settings) > 1:
            parts = zip(
                x_val.split(VALIDATION_ROWS, 1),
                problem.y_val.split(VALIDATION_ROWS, -1),
                strict=True,
            )
            loss += sum(
                row_losses(probe.apply(params, rows), labels).sum(-1).cpu()
                for rows, labels in parts
            )
        yield Fitted(probe, block, targets, params, frame), loss
