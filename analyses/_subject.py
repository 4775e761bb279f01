"""The model that a study looks at: one of our runs, or a pretrained model with a task made for it."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

import cfinterp
from analyses._study import StudyOptions
from cfinterp.errors import InputError, require, unknown
from cfinterp.hooks.sites import check_heads
from cfinterp.models import Model, load_pretrained
from cfinterp.models.lens import Lens
from cfinterp.models.running import device_of, is_causal, lens_of
from cfinterp.tasks import Batch, Task
from cfinterp.tasks.repeat import RepeatedTokens
from cfinterp.training.folder import RunFolder
from cfinterp.training.run import Run, bundled_names, find_run


@dataclass(frozen=True, kw_only=True)
class ModelOptions(StudyOptions):
    """Options of a study of one model, on any task."""

    model: str = "regression"
    """A bundled run or a run folder; for a study of heads, also a Hugging Face id."""
    train: bool = False
    """Train the quick preset of the bundled run's task, and study that."""
    n: int | None = None
    """The size of the prompts, such as their number of examples. The task has a default."""


@dataclass(frozen=True)
class Subject:
    """A model and the task to study it on."""

    name: str
    model: Model | Lens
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
        return [
            lens_of(self.model).tokenizer.decode([token])
            for token in batch.inputs[0, :real].tolist()
        ]

    def __str__(self) -> str:
        if self.run is None:
            cfg = lens_of(self.model).cfg
            return f"{self.name}: {cfg.n_layers} layers of {cfg.n_heads} heads"
        return describe(self.name, self.run)


def describe(name: str, run: Run) -> str:
    """One line that says which model a report is about."""
    shape = run.config.model
    layers = f"{shape.kind} layers" if shape.recurrent else f"layers of {shape.n_heads} heads"
    return (
        f"{name}: {shape.n_layers} {layers}, width {shape.d_model}, "
        f"{run.step:,} steps on the {run.task.name} task"
    )


def train_quick(task: str, options: StudyOptions) -> Run:
    """Train the task's quick preset under --out, or go on with what is there from last time."""
    preset = next((p for p in (f"{task}-quick", task) if p in cfinterp.training.PRESETS), None)
    if preset is None or task not in bundled_names():
        raise InputError(
            f"--train trains a bundled run's task ({', '.join(bundled_names())}), not {task!r}. "
            "For anything else use `cfinterp train`, then pass the folder as --model."
        )
    folder = options.out / f"{preset}-seed{options.seed}"
    return cfinterp.train(preset, folder, seed=options.seed, device=options.device, resume=True)


def open_subject(name: str, options: StudyOptions, train: bool = False) -> Subject:
    """Resolve --model: a bundled name, a run folder, or a Hugging Face id or folder."""
    if train:
        run = train_quick(name, options)
        return Subject(run.path.name, run.model, run.task, run)
    folder = find_run(name)
    if folder is not None and (RunFolder(folder).is_run or not _is_hugging_face(folder)):
        run = cfinterp.load(name, device=options.device)
        return Subject(name, run.model, run.task, run)

    hint = "Or give a run folder, or a Hugging Face id such as gpt2."
    no_such_model = unknown("model", name, bundled_names(), hint)
    is_typo = difflib.get_close_matches(name, bundled_names(), cutoff=0.75)
    in_local_folder = "/" in name and Path(name).parent.is_dir()
    if folder is None and (
        is_typo or in_local_folder or not re.fullmatch(r"(\w[\w.-]*/)?[\w.-]+", name)
    ):
        raise no_such_model
    try:
        lens = load_pretrained(name, options.device)
    except InputError as error:
        raise InputError(f"{no_such_model}\n{error}") from None
    require(
        lens.tokenizer is not None, f"{name} has no tokenizer; these studies need a text model."
    )
    longest = min(50, (min(lens.cfg.n_ctx, lens.cfg.d_vocab) - 1) // 2)
    task = RepeatedTokens(
        vocab=lens.cfg.d_vocab,
        length=2 * longest + 1,
        n_max=longest,
        start_token=lens.tokenizer.bos_token_id or 0,
    )
    return Subject(name, lens, task.to(device_of(lens)), None)


def open_run(name: str, options: StudyOptions, train: bool = False, task: str | None = None) -> Run:
    """Resolve --model for a study that needs one of our runs, of any task or of `task`."""
    run = train_quick(name, options) if train else cfinterp.load(name, device=options.device)
    require(
        task in (None, run.task.name),
        f"This study is for runs of the {task} task, and {name} was trained on {run.task.name}.",
    )
    return run


def require_causal(subject: Subject) -> None:
    """Refuse a model that has no heads or does not predict the next token."""
    check_heads(lens_of(subject.model), None)
    require(
        is_causal(subject.model),
        f"{subject.name} attends both ways and predicts no next token, so there is no loss to "
        "test its heads on. `python -m analyses.attention_patterns` describes them.",
    )


def _is_hugging_face(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and b'"model_type"' in config.read_bytes()
