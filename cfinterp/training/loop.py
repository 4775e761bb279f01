"""Training into a run folder: progress, checkpoints, resuming, and stopping on divergence."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from cfinterp.devices import Device, resolve_device
from cfinterp.errors import DivergenceError, InputError, require
from cfinterp.training.config import Config
from cfinterp.training.distributed import joined
from cfinterp.training.folder import CHECKPOINTS, LOG, STATE, WEIGHTS, RunFolder
from cfinterp.training.presets import resolve_config
from cfinterp.training.run import Run, load
from cfinterp.training.trainer import Trainer

DIVERGED = 100
"""Training stops when the mean loss is this many times that of the untrained model."""


def train(
    config: Config | str | Path,
    out: str | Path,
    *,
    device: Device = "auto",
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **overrides: Any,
) -> Run:
    """Train a preset, a `Config` or a config file into the folder `out`, and return the run.

    `overrides` change any field, as in `Config.override`. `resume` goes on from the last saved
    state and, on the same hardware and thread count, ends with the weights of an unbroken run.
    """
    config = resolve_config(config).override(**overrides)
    require(not (resume and overwrite), "Choose one of resume and overwrite, not both.")
    folder = RunFolder(Path(out).expanduser().absolute())
    with joined(resolve_device(device)) as team:
        trainer = Trainer(config, team)
        _check_destination(folder, config, resume, overwrite)
        team.wait()
        with folder.locked() if team.leads else contextlib.nullcontext():
            log = _pick_up(trainer, folder) if resume else None
            team.wait()
            if log is None and team.leads:
                folder.start(config)
            if trainer.done < config.steps:
                with torch.enable_grad():
                    _run(trainer, folder, log or [], progress and team.leads)
        team.wait()
    return load(folder.path, device=team.device)


def checkpoint_steps(config: Config) -> set[int]:
    """Step 0, and log-spaced steps from a hundredth of the run to its end."""
    steps = np.geomspace(config.steps, max(config.steps / 100, 1), config.checkpoints)
    return {0, *steps.round().astype(int).tolist()}


def _check_destination(folder: RunFolder, config: Config, resume: bool, overwrite: bool) -> None:
    require(not folder.path.is_file(), f"{folder.path} is a file. Give a folder for the run.")
    if folder.is_empty:
        return
    require(
        folder.is_run,
        f"{folder.path} holds files that are not a cfinterp run. Choose a new or empty folder.",
    )
    require(
        resume or overwrite,
        f"{folder.path} already holds a run. Pass --resume to go on with it, --overwrite to "
        "replace it (resume=True, overwrite=True in Python), or choose another folder.",
    )
    if resume and (differences := folder.config().differences(config)):
        raise InputError(
            f"The run in {folder.path} has other settings: {'; '.join(differences)}. To resume "
            "it, repeat its settings or give its folder in place of the preset."
        )


def _pick_up(trainer: Trainer, folder: RunFolder) -> list[dict[str, Any]] | None:
    """Restore the trainer and return the log so far, or None if there is nothing to go on with."""
    if not (folder.path / STATE).exists():
        trainer.done = folder.step
        require(
            trainer.done in (0, trainer.config.steps),
            f"{folder.path} has lost its {STATE}, so it cannot resume. Use --overwrite.",
        )
        return [] if trainer.done else None
    state, done = folder.read(STATE)
    try:
        trainer.restore(state, done)
    except (RuntimeError, LookupError, ValueError):
        raise InputError(
            f"{folder.path / STATE} belongs to another run. Use --overwrite to start again."
        ) from None
    rows = folder.table(LOG).to_dict("records")
    return [{str(k): v for k, v in row.items()} for row in rows if row["step"] <= done]


def _run(trainer: Trainer, folder: RunFolder, log: list[dict[str, Any]], show: bool) -> None:
    config, kept = trainer.config, checkpoint_steps(trainer.config)
    started = time.perf_counter() - (log[-1]["seconds"] if log else 0)
    console = Console(stderr=True, quiet=not show)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())

    def record(loss: float) -> str:
        """Log and save. The state goes last: it is what marks this step as stored."""
        figures, step = trainer.evaluate(), trainer.done
        seconds = round(time.perf_counter() - started, 2)
        log.append({"step": step, "seconds": seconds, "loss": loss, **figures})
        if not trainer.team.leads:
            return ""
        if step in kept:
            folder.write(f"{CHECKPOINTS}/{step}.safetensors", trainer.net.state_dict(), step)
        folder.write_log(log)
        folder.write(WEIGHTS, trainer.net.state_dict(), step)
        folder.write(STATE, trainer.state(), step)
        shown = [f"{k} {v:.3g}" for k, v in {"loss": loss, **figures}.items() if not math.isnan(v)]
        text = "  ".join(shown[:4])
        if not (console.is_terminal or console.is_jupyter):
            console.print(f"step {step}/{config.steps}  {text}", highlight=False, soft_wrap=True)
        return text

    with Progress(*columns, TextColumn("{task.description}"), console=console) as bar:
        row = bar.add_task("", total=config.steps, completed=trainer.done)
        if trainer.done == 0:
            log.clear()
            bar.update(row, description=record(trainer.next_loss()))
        losses, saved = [], trainer.done
        while trainer.done < config.steps:
            losses.append(trainer.step())
            bar.advance(row)
            if trainer.done % config.log_every == 0 or trainer.done in kept:
                loss = trainer.team.mean(torch.stack(losses).mean())
                # Those losses came before the last update, so the weights to be saved are tried too.
                limit, ahead = DIVERGED * (log[0]["loss"] if log else math.inf), trainer.next_loss()
                finite = all(param.isfinite().all() for param in trainer.params)
                if not (finite and loss <= limit and ahead <= limit):
                    raise DivergenceError(
                        f"The loss diverged (to {ahead if loss <= limit else loss:.3g}) between steps "
                        f"{saved} and {trainer.done}. {folder.path} keeps the weights of step {saved}. "
                        "Train again with a lower lr and muon_lr."
                    )
                bar.update(row, description=record(loss))
                losses, saved = [], trainer.done
