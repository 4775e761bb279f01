"""A model of the same shape that has learned nothing, as a control."""

import copy

import torch

from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.models.adapter import Adapter
from cfinterp.models.model import Model
from cfinterp.models.seam.lens import Lens


def untrained_copy(model: Model | Lens, seed: int = 0) -> Model | Lens:
    """Make a control that has learned nothing.

    Args:
        model: `run.model`, or a TransformerLens model.
        seed: Seeds the weights.

    Returns:
        One of our models newly initialised, or a copy of any other with each matrix shuffled.
    """
    adapter = Adapter(model)
    model = adapter.model
    if isinstance(model, Model):
        return Model(model.config, model.spec, seed).to(adapter.device).eval()
    require(
        not any(adapter.attached_hooks()),
        "A model with hooks attached cannot be copied for the untrained control. Give one as "
        "untrained=, or pass controls=False.",
    )
    fresh, generator = copy.deepcopy(model), seeded("untrained", seed)
    with torch.no_grad():
        for weights in getattr(fresh, "original_model", fresh).parameters():
            if weights.ndim > 1:
                order = torch.randperm(weights.numel(), generator=generator).to(weights.device)
                weights.copy_(weights.flatten()[order].view_as(weights))
    return fresh
