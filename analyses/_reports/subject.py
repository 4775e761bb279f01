"""The model that a study looks at: one of our runs, or a pretrained model with a task made for it."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cfinterp
from analyses._reports.introduction import introduce_task, new_report
from analyses._reports.study import NameOrModel, StudyOptions, name_of
from analyses._reports.words import counted
from cfinterp import Run, plots, tasks
from cfinterp.errors import InputError, require, require_choice
from cfinterp.models import Adapter, Model, load_pretrained, loading_warnings
from cfinterp.tasks import Batch, RepeatedTokens, Task
from cfinterp.training import PRESETS, bundled_names, find_run, resolve_config


@dataclass(frozen=True, kw_only=True)
class ModelOptions(StudyOptions):
    """Options of a study of one model, on any task."""

    model: NameOrModel = "regression"
    """A bundled run or a run folder; or a Hugging Face id."""
    task: NameOrModel = None
    """The task to study the model on, such as one that --plugin declares with from_template."""
    train: bool = False
    """Train the quick preset of the task that --model names, and study that."""
    n: int | None = None
    """The size of the prompts, such as their number of examples. The task has a default."""


@dataclass(frozen=True)
class Subject:
    """A model and the task to study it on."""

    name: str
    model: Any
    """`run.model`, or a TransformerLens model."""
    task: Task
    run: Run | None
    """None for a pretrained model."""

    def size(self, ours: int, pretrained: int) -> int:
        """How many prompts to use: pretrained models are far slower."""
        return ours if self.run else pretrained

    def labels(self, batch: Batch) -> list[str]:
        """The first prompt's tokens as text, without padding."""
        real = int(batch.real_tokens[0].sum())
        if self.run:
            return batch[0].labels[0][:real]
        return [self.model.tokenizer.decode([token]) for token in batch.inputs[0, :real].tolist()]

    def report(self, title: str, detail: str = "", with_task: bool = True) -> plots.Report:
        """A new report on this model, which opens with the task unless a text model has its own."""
        if self.run:
            return run_report(title, self.run, detail)
        report = new_report(title, f"{self}; {detail}" if detail else str(self))
        for text in loading_warnings(self.model):
            report.warn(text)
        if with_task:
            prompt = self.task.sample(1, 0, min(4, self.task.typical_n))
            introduce_task(report, self.task, prompt, self.labels(prompt))
        return report

    def __str__(self) -> str:
        if self.run:
            return describe(self.name, self.run)
        cfg = Adapter(self.model)
        return f"{self.name}: {counted(cfg.n_layers, 'layer')} of {counted(cfg.n_heads, 'head')}"


def run_report(title: str, run: Run, detail: str = "") -> plots.Report:
    """A new report on one of our runs, which opens with its task."""
    report = new_report(title, "; ".join(filter(None, [describe(run, run), detail])), run.task)
    if run.step < run.config.steps:
        report.warn(
            f"These are the weights at step {run.step:,} of {run.config.steps:,}, before the end "
            "of training."
        )
    return report


def describe(model: NameOrModel, run: Run) -> str:
    """One line that says which model a report is about."""
    shape = run.config.model
    kinds = {"full": "", "attn_only": "attention-only ", "mlp_only": "MLP-only "}
    layers = counted(shape.n_layers, kinds.get(shape.kind, f"{shape.kind} ") + "layer")
    heads = f" of {counted(shape.n_heads, 'head')}" if shape.has_attention else ""
    return (
        f"{name_of(model)}: {layers}{heads}, width {shape.d_model}, "
        f"{counted(run.step, 'step')} on the {run.task.name} task"
    )


def quick_config(name: str) -> cfinterp.Config:
    """The quick preset of a task or a bundled run if there is one, or else its usual recipe."""
    if f"{name}-quick" in PRESETS:
        return PRESETS[f"{name}-quick"]
    if name not in bundled_names():
        tasks.make(name)  # refuses what is not a task, such as a folder or a preset that takes days
    return resolve_config(name)


def train_quick(task: str, options: StudyOptions, **how: Any) -> Run:
    """Train the task's quick preset under --out, or go on with what is there from last time."""
    preset = f"{task}-quick" if f"{task}-quick" in PRESETS else task
    try:
        config = quick_config(task)
    except InputError as error:
        raise InputError(
            f"--train takes the name of a bundled run or a task. {error} For anything else use "
            "`cfinterp train`, then pass the folder as --model."
        ) from None
    folder = options.out / f"{preset}-seed{options.seed}"
    return cfinterp.train(
        config, folder, seed=options.seed, device=options.device, resume=True, **how
    )


def open_subject(model: NameOrModel, options: StudyOptions, train: bool = False) -> Subject:
    """Resolve a study's model: a run or a TransformerLens model, loaded or by name or folder."""
    if train or isinstance(model, Run | Model) or _names_a_run(model):
        run = open_run(model, options, train)
        return Subject(name_of(run if train else model), run.model, run.task, run)
    name = name_of(model)
    lens = _load_pretrained(name, options) if isinstance(model, str | Path) else Adapter(model).lens
    require(
        lens.tokenizer is not None,
        f"{name} has no tokenizer. These studies need a text model, or a run from `cfinterp.load`.",
    )
    task = _asked_task(options) or RepeatedTokens()
    require(
        (read := task.for_model(lens)) is not task,
        f"{name} cannot read the {task.name} task. Declare one with `tasks.from_template`.",
    )
    return Subject(name, lens, read.to(Adapter(lens).device), None)


def _asked_task(options: StudyOptions) -> Task | None:
    task = options.task if isinstance(options, ModelOptions) else None
    return task if isinstance(task, Task | None) else tasks.make(task)


def subject_with_task(options: ModelOptions) -> Subject:
    """The subject of a study that has no task of its own for a pretrained model."""
    subject = open_subject(options.model, options, options.train)
    require(
        subject.run or options.task,
        f"{subject.name} is not one of our runs, so this study needs a task. Declare one with "
        "`tasks.from_template` in a file, and pass --task NAME --plugin FILE.",
    )
    return subject


def open_run(
    model: NameOrModel, options: StudyOptions, train: bool = False, task: str | None = None
) -> Run:
    """Resolve the model of a study that needs one of our runs, of any task or of `task`."""
    require(
        isinstance(model, Run | str | Path),
        f"Give a run, its name or its folder, not a {type(model).__name__}: the study needs the "
        "task too. Pass `run`, not `run.model`.",
    )
    if isinstance(model, Run):
        require(not train, "The run is already trained. Leave train out, or name its task.")
        run = model
    elif train:
        run = train_quick(str(model), options)
    else:
        run = cfinterp.load(model, device=options.device)
    if (asked := _asked_task(options)) is not None:
        run = run.with_task(asked)
    require(
        task in (None, run.task.name),
        f"This study is for runs of the {task} task, and {name_of(model)} was trained on "
        f"{run.task.name}.",
    )
    return run


def require_heads(subject: Subject) -> None:
    """Refuse a model that has no attention heads."""
    if subject.run and not subject.run.config.model.has_attention:
        raise InputError(
            f"{subject.name} is a model of the kind {subject.run.config.model.kind}, which has no "
            "heads to study. The studies latent_probes and emergence work on it."
        )


def require_causal(subject: Subject) -> None:
    """Refuse a model that has no heads or does not predict the next token."""
    require_heads(subject)
    require(
        Adapter(subject.model).is_causal,
        f"{subject.name} attends both ways and predicts no next token, so there is no loss to "
        "test its heads on. `python -m analyses.attention_patterns` describes them.",
    )


def _names_a_run(model: NameOrModel) -> bool:
    folder = find_run(model) if isinstance(model, str | Path) else None
    if folder is None:
        return False
    config = folder / "config.json"
    return not (config.is_file() and b'"model_type"' in config.read_bytes())


def _load_pretrained(name: str, options: StudyOptions) -> Any:
    """A Hugging Face model. What is plainly a mistyped run is never looked for on the hub."""
    is_typo = difflib.get_close_matches(name, bundled_names(), cutoff=0.75)
    in_local_folder = "/" in name and Path(name).parent.is_dir()
    if find_run(name) is None and (
        is_typo or in_local_folder or not re.fullmatch(r"(\w[\w.-]*/)?[\w.-]+", name)
    ):
        hint = "Or give a run folder, or a Hugging Face id such as gpt2."
        require_choice("model", name, bundled_names(), hint)
    try:
        return load_pretrained(name, options.device)
    except InputError as error:
        raise InputError(f"{error}\nThe bundled runs are {', '.join(bundled_names())}.") from None
