"""Refusing a model or a batch that is too large before any memory is taken, and naming the cause."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from cfinterp.devices import total_memory
from cfinterp.errors import InputError
from cfinterp.models import ModelConfig
from cfinterp.tasks import Task
from cfinterp.tasks.base import MAX_VALUES

Cost = Callable[[Task, ModelConfig, int], float]
"""Maps a task, a model and a batch size to an amount."""

USUAL_BATCH_SIZE = 16
BYTES_OF_A_BLOCK = 20_000
"""What a block's Python objects take, however narrow it is."""


def weight_bytes(task: Task, model: ModelConfig, batch_size: int = 0) -> float:
    """The size of the weights, from the options alone."""
    spec, width = task.spec, model.d_model
    block = width * {"lstm": 8, "gru": 6, "elman": 2}.get(model.kind, 0)
    if not model.recurrent:
        block = 4 * model.n_heads * model.head_width
        block += (model.kind != "attn_only") * (2 + model.gated_mlp) * model.d_mlp
    ends = spec.n_tokens + spec.d_input + spec.d_output
    ends += spec.n_ctx * (model.positions == "learned")
    return 4 * width * (model.n_layers * block + ends) + model.n_layers * BYTES_OF_A_BLOCK


def training_bytes(task: Task, model: ModelConfig, batch_size: int) -> float:
    """A low estimate of a step's memory, so that nothing which would fit is refused.

    It counts the weights, their gradients and one moment, the activations that the backward pass
    keeps as if they were in bfloat16, and the attention mask of a packed batch.
    """
    length = task.training_length
    hidden = 0 if model.recurrent or model.kind == "attn_only" else model.d_mlp
    token = model.n_layers * (16 * model.d_model + 4 * hidden) + 8 * task.spec.d_input
    token += 3 * length * (length > task.spec.n_ctx)
    return 3 * weight_bytes(task, model) + batch_size * length * token


def check_memory(
    cost: Cost, task: Task, model: ModelConfig, batch_size: int, device: torch.device
) -> None:
    """Refuse what needs more bytes than the device has."""
    needed, present = cost(task, model, batch_size), total_memory(device)
    if needed > present:
        raise InputError(
            f"This run needs at least {needed / 2**30:,.1f} GiB, and {device} has "
            f"{present / 2**30:,.1f} GiB. {_remedy(cost, task, model, batch_size)}"
        )


def check_prompts(task: Task, model: ModelConfig, batch_size: int, at_least: int = 1) -> None:
    """Refuse batches, of `at_least` prompts, that hold more values than a task makes at once."""

    def values(task: Task, _: ModelConfig, batch_size: int) -> float:
        return max(batch_size, at_least) * task.spec.n_ctx * max(task.spec.d_input, 1)

    if (count := values(task, model, batch_size)) > MAX_VALUES:
        raise InputError(
            f"{max(batch_size, at_least):,} prompts would hold {count:,} values, and the limit is "
            f"{MAX_VALUES:,}. {_remedy(values, task, model, batch_size)}"
        )


def _remedy(cost: Cost, task: Task, model: ModelConfig, batch_size: int) -> str:
    """Name the option whose return to its default would save the most."""
    trials = {f"batch_size = {batch_size:,}": cost(task, model, USUAL_BATCH_SIZE)}
    parts: dict[str, Any] = {"task": task, "model": model}
    for owner, options in parts.items():
        for item in dataclasses.fields(options):
            value = getattr(options, item.name)
            if type(value) in (int, float) and item.default is not dataclasses.MISSING:
                with contextlib.suppress(InputError):  # the default may not suit the other options
                    changed = parts | {
                        owner: dataclasses.replace(options, **{item.name: item.default})
                    }
                    trials[f"{owner}.{item.name} = {value:,}"] = cost(
                        changed["task"], changed["model"], batch_size
                    )
    culprit = min(trials, key=trials.__getitem__)
    if trials[culprit] >= cost(task, model, batch_size):
        return "Choose a smaller task or model."
    return f"The main cause is {culprit}; lower it."
