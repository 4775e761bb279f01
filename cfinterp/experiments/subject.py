"""The model and the task that an experiment is about."""

from typing import Any

from cfinterp.errors import require
from cfinterp.tasks import Task
from cfinterp.training import Run


def model_and_task(run: Run | Any, task: Task | None) -> tuple[Any, Task]:
    """A run's model and task, or another model with the task as that model reads it."""
    if isinstance(run, Run):
        return run.model, run.task if task is None else task
    require(
        hasattr(run, "hook_dict"),
        f"Pass a run, from cfinterp.load, or a TransformerLens model; {type(run).__name__} is neither.",
    )
    require(
        isinstance(task, Task), "A model without a run needs `task`, a task from cfinterp.tasks."
    )
    assert task is not None
    return run, task.for_model(run)
