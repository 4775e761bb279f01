"""The model and the task that an experiment is about."""

from collections.abc import Iterable
from typing import Any

import torch

from cfinterp.errors import require
from cfinterp.models import Adapter, Model
from cfinterp.tasks import Task
from cfinterp.training import Run


def model_and_task(run: Run | Any, task: Task | None) -> tuple[Any, Task]:
    """A run's model and task, or another model with the task as that model reads it."""
    if isinstance(run, Run):
        run = run if task is None else run.with_task(task)
        return run.model, run.task
    require(
        isinstance(run, torch.nn.Module),
        f"Pass a run, from cfinterp.load, or a TransformerLens model; {type(run).__name__} is neither.",
    )
    require(
        isinstance(task, Task), "A model without a run needs `task`, a task from cfinterp.tasks."
    )
    assert task is not None
    read = task.for_model(run)
    require(
        getattr(run, "tokenizer", None) is None or read is not task,
        f"The {task.name} task is not made of text, so a language model cannot read it. Make one "
        "with `tasks.from_template`.",
    )
    return run, read


def usual_pairs(model: Any, ours: int, pretrained: int) -> int:
    """How many pairs to use by default: pretrained models are far slower."""
    return ours if getattr(model, "tokenizer", None) is None else pretrained


def working_sites(adapter: Adapter, names: Iterable[str]) -> list[str]:
    """Those of the sites that the model has and uses. An MLP-only model's attention writes nothing."""
    model = adapter.model
    idle = ("z", "attn_out") if isinstance(model, Model) and not model.config.has_attention else ()
    return [name for name in names if name in adapter.sites and name not in idle]
