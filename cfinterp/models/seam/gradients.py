"""Training through hooks. A lens shares its model's memory, but has parameters of its own."""

import torch

from cfinterp.models.fused import FusedTransformer
from cfinterp.models.model import Model
from cfinterp.models.seam.lens import lens_parameters, lens_views


def _has_own_parameters(model: Model) -> bool:
    return model.built_lens is not None and isinstance(model.fused, FusedTransformer)


def clear_lens_gradients(model: Model) -> None:
    """Forget the gradients that hooked passes have left on the lens."""
    if _has_own_parameters(model):
        for parameter in lens_parameters(model.lens).values():
            parameter.grad = None


def collect_lens_gradients(model: Model) -> None:
    """Add the gradients that hooked passes have left on the lens to those of `model.fused`."""
    if _has_own_parameters(model):
        assert isinstance(model.fused, FusedTransformer)
        held, views = lens_parameters(model.lens), lens_views(model.fused, lambda weight: weight)
        names = [n for n, view in views.items() if view.requires_grad and held[n].grad is not None]
        torch.autograd.backward([views[n] for n in names], [held[n].grad for n in names])
