"""Tasks by name. A run folder stores the name, never code or an import path."""

import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from cfinterp.errors import InputError, require, require_choice
from cfinterp.options import build
from cfinterp.tasks.base import Task

ENTRY_POINT_GROUP = "cfinterp.tasks"

T = TypeVar("T", bound=type[Task])
_TASKS: dict[str, type[Task]] = {}
_PLUGINS: list[Path] = []


def register(cls: T) -> T:
    """Make a task known under its `name`. Use it as a class decorator.

    Args:
        cls: A subclass of `Task`. Registering it again, as a notebook cell may, replaces it.

    Returns:
        The same class.
    """
    name = getattr(cls, "name", None)
    require(isinstance(name, str), f'Give {cls.__name__} a class attribute `name = "..."`.')
    known = _TASKS.get(cls.name, cls)
    require(
        known.__qualname__ == cls.__qualname__,  # a notebook cell may run twice
        f"The task name {name!r} is taken by {known.__qualname__}; choose another.",
    )
    _TASKS[cls.name] = cls
    return cls


def make(name: str, /, **options: Any) -> Task:
    """Build a task by name, whether registered here or by an installed package's entry point.

    Args:
        name: The task's name.
        **options: Values for its fields.

    Returns:
        The task.

    Example:
        >>> from cfinterp import tasks
        >>> tasks.make("confounder", n_max=8).sizes[-1]
        8
    """
    installed = entry_points(group=ENTRY_POINT_GROUP) if name not in _TASKS else None
    if installed is not None:
        for entry in installed.select(name=name):
            register(entry.load())
        hint = "For a task of your own, import its file first or pass --plugin FILE."
        require_choice("task", name, task_names(), hint)
    return build(_TASKS[name], options, f"option of the {name} task")


def load_plugin(path: str | Path) -> None:
    """Run a Python file once, so that whatever it registers is known. `--plugin` calls this.

    Args:
        path: A `.py` file of yours. It can import the files beside it.
    """
    file = Path(path).expanduser().resolve()
    name = f"cfinterp_plugin_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The plugin {path} is not a Python file. Give the path of a .py file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:  # last, so that a neighbour hides no installed package
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"The plugin {path} failed: {type(error).__name__}: {error}") from error
    _PLUGINS.append(file)


def task_names() -> list[str]:
    """Every task that `make` knows."""
    return sorted({*_TASKS, *entry_points(group=ENTRY_POINT_GROUP).names})


def source_files(tasks: Iterable[Task]) -> list[Path] | None:
    """The files that another process must run to know these tasks; None if a script defines one."""
    files = dict.fromkeys(_PLUGINS)
    for task in tasks:
        for name in {getattr(code, "__module__", None) or "" for code in task.definitions()}:
            installed = task.name in entry_points(group=ENTRY_POINT_GROUP).names
            if name.startswith("cfinterp.") or installed:
                continue
            file = getattr(sys.modules.get(name), "__file__", None)
            if name == "__main__" or file is None:
                return None
            files[Path(file).resolve()] = None
    return list(files)
