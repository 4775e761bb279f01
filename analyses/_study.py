"""The options and the command line that every study shares."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tyro

from cfinterp.commands import command
from cfinterp.devices import resolve_device
from cfinterp.errors import require
from cfinterp.plots.report import Report, check_writable
from cfinterp.tasks import load_plugin


@dataclass(frozen=True, kw_only=True)
class StudyOptions:
    """Options of every study."""

    out: Path
    """The folder for the report and its tables."""
    seed: int = 0
    """Seeds the prompts, the intervals and any training."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    plugin: tyro.conf.UseAppendAction[tuple[Path, ...]] = ()
    """A Python file of yours to run first, so that the task it registers is known."""


Options = TypeVar("Options", bound=StudyOptions)


def launch(
    name: str,
    kind: type[Options],
    study: Callable[[Options], Report],
    arguments: Sequence[str] | None = None,
) -> None:
    """Parse the options, run the study and save its report, by default in reports/NAME."""
    with command():
        options = tyro.cli(
            kind,
            default=kind(out=Path("reports") / name),
            args=arguments,
            prog=f"python -m analyses.{name}",
            description=study.__globals__["__doc__"],
        )
        require(options.seed >= 0, f"--seed must be 0 or more, not {options.seed}.")
        resolve_device(options.device)
        check_writable(options.out)
        for file in options.plugin:
            load_plugin(file)
        study(options).save(options.out, dataclasses.asdict(options))
