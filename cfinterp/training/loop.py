"""Training into a run folder: progress, checkpoints, resuming, and stopping on divergence."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from cfinterp.devices import Device, full_precision, resolve_device
from cfinterp.errors import DivergenceError, require
from cfinterp.training import resuming
from cfinterp.training.checkpoints import DenseCheckpoints, checkpoint_steps
from cfinterp.training.config import Config
from cfinterp.training.distributed import joined
from cfinterp.training.finetuning import finetuning_config, origin, take_weights
from cfinterp.training.folder import STATE, WEIGHTS, RunFolder, new_provenance
from cfinterp.training.memory import check_prompts
from cfinterp.training.presets import resolve_config
from cfinterp.training.run import Run, load
from cfinterp.training.trainer import EVALUATION_SIZE, ExtraLoss, Trainer

DIVERGED = 100
"""Training stops when the mean loss is this many times that of the untrained model."""

Callback = Callable[[dict[str, float], Run], object]


def train(
    config: Config | str | Path,
    out: str | Path,
    *,
    device: Device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    init: Run | str | Path | None = None,
    extra_loss: ExtraLoss | None = None,
    callback: Callback | None = None,
    dense_checkpoints: bool = False,
    **overrides: Any,
) -> Run:
    """Train a model into a run folder.

    Args:
        config: A `Config`, or the name of a preset or a task, a config file or a run folder.
        out: The run folder.
        device: Where to train. "auto" takes CUDA if there is one, else the CPU.
        resume: Go on from the last saved state in `out`. With a larger `steps` among the
            overrides, this extends a finished run.
        overwrite: Replace the run in `out`. It is kept until the new run has saved trained weights.
        progress: Show a progress bar on standard error.
        init: A run to fine-tune, loaded or by name, in a folder other than `out`. Its weights and
            architecture replace those that `config` would start with.
        extra_loss: `extra_loss(model, batch, step)` returns a scalar that is added to each step's
            loss. It may run the model with hooks.
        callback: `callback(row, run)` is called at each log step, once that step is saved, with
            the log's new row and the run in training.
        dense_checkpoints: Also keep checkpoints wherever a headline figure changes fast. The
            weights are the same with and without this. A resume keeps the setting.
        **overrides: Fields to change, as in `Config.override`.

    Returns:
        The trained run, on `device`.

    Example:
        >>> import cfinterp
        >>> run = cfinterp.train("repeat", "runs/example", steps=2, progress=False)
        >>> cfinterp.train(run.config, run.path, resume=True, steps=3, progress=False).step
        3
    """
    require(not (resume and overwrite), "Choose one of resume and overwrite, not both.")
    for name, function in {"extra_loss": extra_loss, "callback": callback}.items():
        require(function is None or callable(function), f"{name} must be a function.")
    folder = RunFolder(Path(out).expanduser().absolute())
    if init is None:
        config = resolve_config(config).override(**overrides)
    else:
        init = init if isinstance(init, Run) else load(init, device="cpu")
        require(
            init.path.resolve() != folder.path.resolve(),
            f"Fine-tuning would replace {init.path}, which it starts from. Give another folder, or "
            "extend that run by resuming it with more steps.",
        )
        config = finetuning_config(resolve_config(config), init, overrides)
    check_prompts(config.task, config.model, config.batch_size, EVALUATION_SIZE)
    with joined(resolve_device(device)) as group, full_precision(grad=True):
        provenance = new_provenance(config.task, group.device)
        if init is not None:
            provenance["started_from"] = origin(init)
        if extra_loss is not None:
            provenance["extra_loss"] = getattr(extra_loss, "__name__", type(extra_loss).__name__)
            if isinstance(description := getattr(extra_loss, "description", None), str):
                provenance["extra_loss_description"] = description
        if dense_checkpoints:
            provenance["dense_checkpoints"] = True
        occupied = folder.check_destination(resume or overwrite, _OCCUPIED)
        asked = config
        if resume := resume and occupied:
            config = resuming.config_to_resume(folder, asked, overrides)
            resuming.check_provenance(folder, config, provenance)
        elif init is None and config.curriculum_from and "curriculum_from" not in overrides:
            warnings.warn(
                f"curriculum_from is {config.curriculum_from:g}, as in a fine-tuned run's config, "
                "but this run starts from random weights. Pass init to fine-tune, or "
                "curriculum_from=0 for the whole curriculum.",
                stacklevel=2,
            )
        if not (resume and resuming.stored_step(folder) == config.steps):
            trainer = Trainer(config, group, extra_loss)
            loop = _Loop(trainer, folder, provenance, trainer.next_loss(), callback)
            if init is not None:
                take_weights(trainer.model, init.model)
            group.wait()
            with folder.locked() if group.leads else contextlib.nullcontext():
                if group.leads:  # another process may have written here since the first check
                    folder.check_destination(resume or overwrite, _OCCUPIED)
                if resume:
                    resuming.config_to_resume(folder, asked, overrides)
                if resume and resuming.restore(trainer, folder, init is not None):
                    loop.pick_up()
                group.wait()
                loop.run(progress and group.leads)
        group.wait()
    return load(folder.path, device=group.device)


_OCCUPIED = (
    "Pass --resume to go on with it, --overwrite to replace it (resume=True, overwrite=True in "
    "Python), or choose another folder."
)


@dataclass
class _Loop:
    """One call's steps. Only the leading process writes."""

    trainer: Trainer
    folder: RunFolder
    provenance: dict[str, Any]
    untrained_loss: float
    callback: Callback | None
    log: list[dict[str, float]] = field(default_factory=list)
    staged: RunFolder | None = None
    """Where a new run's first files wait, to enter the folder together."""
    replaces: bool = False
    """Whether the folder holds another run, which stays until this one has trained weights."""
    dense: DenseCheckpoints | None = None
    saved: int | None = None
    """The step that a resume would start from."""
    described: bool = False

    def pick_up(self) -> None:
        """Take over the log and the provenance of the run that the trainer was restored from."""
        self.saved = done = self.trainer.done
        if self.trainer.group.leads and done < self.trainer.config.steps:
            self.log = [row for row in self.folder.read_log(repair=True) if row["step"] <= done]
            self.provenance = resuming.continued(self.folder.provenance(), self.provenance, done)

    def run(self, show: bool) -> None:
        """Train to the last step. If that fails, say what the folder now holds."""
        if self.saved is None and self.trainer.group.leads:
            self.staged, self.replaces = self.folder.staging(), self.folder.is_run
        try:
            if self.trainer.group.leads and self.provenance.get("dense_checkpoints"):
                self.dense = DenseCheckpoints(self.trainer)
            self._steps(Console(stderr=True, quiet=not show))
        except KeyboardInterrupt as stop:
            advice = " Add --resume to the command, in place of any --overwrite, to go on."
            resumable = self.staged is None and self.saved is not None
            stop.add_note(self._what_is_kept() + (advice if resumable else ""))
            raise

    def _steps(self, console: Console) -> None:
        trainer, config = self.trainer, self.trainer.config
        kept = checkpoint_steps(config)
        started = time.perf_counter() - (self.log[-1]["seconds"] if self.log else 0)
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())

        def record(losses: dict[str, float]) -> str:
            if not trainer.group.leads:
                return ""
            figures = losses | {name: each.value for name, each in trainer.evaluate().items()}
            seconds = round(time.perf_counter() - started, 2)
            self._save({"step": trainer.done, "seconds": seconds, **figures}, trainer.done in kept)
            text = "  ".join([f"{k} {v:.3g}" for k, v in figures.items() if not math.isnan(v)][:4])
            if not (console.is_terminal or console.is_jupyter):
                line = f"step {trainer.done}/{config.steps}  {text}"
                console.print(line, highlight=False, soft_wrap=True)
            return text

        with Progress(*columns, TextColumn("{task.description}"), console=console) as bar:
            row = bar.add_task("", total=config.steps, completed=trainer.done)
            first = trainer.next_loss()
            limit = DIVERGED * max(self.untrained_loss, first)
            if self.saved is None:
                bar.update(row, description=record({"loss": first}))
            losses, extras = [], []
            while trainer.done < config.steps:
                losses.append(trainer.step())
                if trainer.last_extra_loss is not None:
                    extras.append(trainer.last_extra_loss)
                if self.dense is not None:
                    self.dense.look()
                bar.advance(row)
                if trainer.done % config.log_every == 0 or trainer.done in kept:
                    means = {
                        name: trainer.group.mean(torch.stack(each).mean())
                        for name, each in (("loss", losses), ("extra_loss", extras))
                        if each
                    }
                    self._check_divergence(means["loss"], limit)
                    bar.update(row, description=record(means))
                    losses, extras = [], []

    def _check_divergence(self, loss: float, limit: float) -> None:
        """The mean `loss` came before the last update, so the weights to be saved are tried too."""
        ahead = self.trainer.next_loss()
        finite = all(param.isfinite().all() for param in self.trainer.params)
        if not (finite and loss <= limit and ahead <= limit):
            if math.isnan(loss + ahead):  # the fault may be in the data
                self.trainer._check_data(self.saved or 0)
            raise DivergenceError(
                f"The loss diverged (to {ahead if loss <= limit else loss:.3g}) by step "
                f"{self.trainer.done}. {self._what_is_kept()} Train again with a lower lr and muon_lr."
            )

    def _save(self, row: dict[str, float], as_checkpoint: bool) -> None:
        """The state goes last, since it is what marks this step as stored."""
        trainer, step, target = self.trainer, self.trainer.done, self.staged or self.folder
        weights = trainer.net.state_dict()
        if not self.described:
            target.describe(trainer.config, self.provenance)
            self.described = True
        if as_checkpoint:
            target.write_checkpoint(weights, step)
        while self.dense is not None and self.dense.waiting:
            earlier, copy = self.dense.waiting.popitem()
            target.write_checkpoint(copy, earlier)
        self.log.append(row)
        target.write_log(self.log)
        target.write(WEIGHTS, weights, step)
        target.write(STATE, trainer.state(), step)
        self.saved = step
        if self.staged is not None and (step > 0 or not self.replaces):
            self.staged = None
            self.folder.take_staged()
        if self.callback is not None:
            path = (self.staged or self.folder).path
            self.callback(dict(row), Run(trainer.config, trainer.task, trainer.model, step, path))
            trainer.net.zero_grad()  # a backward pass in the callback must not join the next step

    def _what_is_kept(self) -> str:
        if self.staged is not None and self.replaces:
            return f"{self.folder.path} still holds the earlier run."
        if self.saved is None or self.staged is not None:
            return "Nothing was saved."
        return f"{self.folder.path} keeps the weights of step {self.saved}."
