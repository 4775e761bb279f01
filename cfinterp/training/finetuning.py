"""Starting from a trained model's weights, also on another task with the same encoding."""

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from cfinterp.errors import InputError
from cfinterp.models import Adapter, Model
from cfinterp.training.config import Config
from cfinterp.training.run import Run, check_encoding, current_weights


def finetuning_config(config: Config, init: Run, overrides: Mapping[str, Any]) -> Config:
    """`config` with the architecture of `init`, and the task's curriculum where `init` left it."""
    taken = {"model": init.config.model, "curriculum_from": init.config.progress(init.step)}
    config = config.override(**taken, extended_from=()).override(**overrides)
    if differences := config.override(model=init.config.model).differences(config):
        raise InputError(
            f"Fine-tuning keeps the architecture of {init.path}, where {'; '.join(differences)}. "
            "Leave the model's options out."
        )
    check_encoding(config.task, init.model)
    if any(Adapter(init.model).attached_hooks()):
        warnings.warn("Fine-tuning takes this model's weights, but not its hooks.", stacklevel=3)
    return config


def origin(init: Run) -> dict[str, Any]:
    """What provenance.json says of the weights that a run started from."""
    digest = hashlib.sha256(safetensors.torch.save(current_weights(init.model))).hexdigest()
    return {"run": str(init.path), "step": init.step, "sha256": digest}


@torch.no_grad()
def take_weights(model: Model, source: Model) -> None:
    """Make `model` compute what `source` does. Tokens and positions that `source` lacks stay new."""
    weights, old, new = current_weights(source), source.spec, model.spec
    weights["read_out.weight"] *= old.output_scale / new.output_scale
    ratios = torch.tensor(new.scales) / torch.tensor(old.scales)
    exact = (old.input_units, old.output_units) == (new.input_units, new.output_units)
    if new.d_input:
        if model.config.read_in == "shared":
            exact, ratios = exact and torch.allclose(ratios, ratios[0]), ratios[:1]
        weights["read_in.values"] *= ratios.repeat_interleave(new.d_input)[:, None]
    if not exact:
        warnings.warn(
            "The new task standardises its values differently, so the first outputs differ from "
            "those of the model that fine-tuning starts from.",
            stacklevel=3,
        )
    for name, weight in model.fused.state_dict().items():
        rows = min(len(weight), len(weights[name]))
        weight[:rows].copy_(weights[name][:rows])
