"""What every study shares: its options, and its two entrances, `analyse` and the command line.

A study is a module with an `Options` dataclass and a function `study(options)` that returns a
report. Its `analyse` calls `run_study`, and its `main` calls `launch`.
"""

import re
import typing
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
import tyro

import cfinterp
from cfinterp.commands import command
from cfinterp.devices import describe_device, resolve_device
from cfinterp.errors import require, require_choice
from cfinterp.options import check_types
from cfinterp.plots import Report
from cfinterp.tasks import load_plugin
from cfinterp.training import Run

NameOrModel = Annotated[
    Any,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="NAME",
        instance_from_str=lambda words: words[0],
        is_instance=lambda value: value is None or isinstance(value, str),
        str_from_instance=lambda value: [str(value)],
    ),
]
"""A name or a folder. Through `analyse`, also a `Run` or a loaded TransformerLens model."""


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
    figures: Literal["pdf", "png", "svg"] | None = None
    """Also save each figure in this format, under OUT/figures. It needs the pdf extra."""


Options = TypeVar("Options", bound=StudyOptions)


def run_study(kind: type[Options], study: Callable[[Options], Report], /, **values: Any) -> Report:
    """Check options given as keywords, and run the study. A loaded model stays on its device."""
    values = {"out": Path("reports") / kind.__module__.rpartition(".")[2], **values}
    hints = typing.get_type_hints(kind)
    for name, value in list(values.items()):
        require_choice("option", name, hints)
        hint = hints[name]
        if isinstance(value, str) and hint in (Path, Path | None):
            values[name] = Path(value)
        elif isinstance(value, list | tuple) and hint == tuple[Path, ...]:
            values[name] = tuple(map(Path, value))
        elif isinstance(value, torch.device):
            values[name] = str(value)
    if (home := _device_of(values.get("model", values.get("run")))) is not None:
        asked = values.get("device", "auto")
        require(
            asked in ("auto", home.type, str(home)),
            f"The model is on {home}, and a study never moves it. Load it on {asked}, or leave "
            "device out.",
        )
        values["device"] = str(home)
    options = kind(**values)
    check_types(options)
    require(options.figures is None, 'To save figures, call `report.save(out, figures="pdf")`.')
    return _run(study, options)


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
        Report.check_output(options.out, options.figures)
        _run(study, options).save(options.out, figures=options.figures)


def name_of(model: NameOrModel) -> str:
    """What a report calls a model that was given by name, as a run, or already loaded."""
    if isinstance(model, cfinterp.Run):
        return model.path.name
    if isinstance(model, torch.nn.Module):
        return getattr(getattr(model, "cfg", None), "model_name", None) or type(model).__name__
    return str(model)


def _run(study: Callable[[Options], Report], options: Options) -> Report:
    require(options.seed >= 0, f"--seed must be 0 or more, not {options.seed}.")
    device = resolve_device(options.device)
    for file in options.plugin:
        load_plugin(file)
    report = _with_warnings(study, options)
    report.options = {
        name: name_of(value) if _device_of(value) else value
        for name, value in vars(options).items()
    }
    report.results |= {"device": str(device), "hardware": describe_device(device)}
    return report


def _with_warnings(study: Callable[[Options], Report], options: Options) -> Report:
    """The study's report, with cfinterp's warnings and those that its runs gave when opened."""
    caught: list[warnings.WarningMessage] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            report = study(options)
    finally:
        distinct = {str(each.message): each for each in caught}
        for each in distinct.values():
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    runs = [value for value in vars(options).values() if isinstance(value, Run)]
    for text in [caveat for run in runs for caveat in run.caveats]:
        report.warn(text)
    for text, each in distinct.items():
        if each.category is UserWarning and not _FOREIGN.search(each.filename):
            report.warn(text)
    return report


_FOREIGN = re.compile(
    r"[\\/](transformers|transformer_lens|huggingface_hub|torch[\\/](?!utils.*contextlib))"
)


def _device_of(model: Any) -> torch.device | None:
    """The device of a run or a loaded model, and None for anything else."""
    module = model.model if isinstance(model, cfinterp.Run) else model
    return next(module.parameters()).device if isinstance(module, torch.nn.Module) else None
