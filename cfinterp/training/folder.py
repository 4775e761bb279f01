"""The run folder on disk. docs/formats.md describes it."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import safetensors
import safetensors.torch
from torch import Tensor

from cfinterp.errors import InputError, require, unknown
from cfinterp.files import write_atomic, write_json
from cfinterp.training.config import Config

FORMAT = "cfinterp-run"
VERSION = 1

CONFIG, WEIGHTS, STATE = "config.json", "model.safetensors", "state.safetensors"
LOG, CHECKPOINTS, CURVES, LOCK = "log.csv", "checkpoints", "curves", ".lock"


def read_config(path: Path) -> Config:
    """The config in a run's `config.json`, or in a file of the same form."""
    try:
        plain = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). Restore or fix it.") from None
    require(isinstance(plain, dict), f"{path} must hold a JSON object.")
    version = plain.get("version", VERSION)
    require(
        version == VERSION,
        f"{path} has format version {version!r} and this cfinterp reads {VERSION}. Upgrade it.",
    )
    try:
        return Config.from_dict({k: v for k, v in plain.items() if k not in ("format", "version")})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes one run's files, each atomically."""

    path: Path

    @property
    def is_run(self) -> bool:
        """Whether `config.json` says that cfinterp made this folder."""
        try:
            plain = json.loads((self.path / CONFIG).read_bytes())
        except (OSError, ValueError):
            return False
        return isinstance(plain, dict) and plain.get("format") == FORMAT

    @property
    def is_empty(self) -> bool:
        """Whether nothing is here but hidden files."""
        return not any(self.path.glob("[!.]*"))

    def config(self) -> Config:
        """The stored config."""
        require(
            self.is_run,
            f"{self.path} is not a cfinterp run: its {CONFIG} is missing, damaged or another "
            "tool's. Give a folder made by `cfinterp train`.",
        )
        return read_config(self.path / CONFIG)

    def start(self, config: Config) -> None:
        """Clear away an earlier run's files, and no others, and store `config`."""
        for name in (STATE, WEIGHTS, LOG):
            (self.path / name).unlink(missing_ok=True)
        for name in (CHECKPOINTS, CURVES):
            shutil.rmtree(self.path / name, ignore_errors=True)
        write_json(self.path / CONFIG, {"format": FORMAT, "version": VERSION, **config.to_dict()})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second trainer out. The system frees the lock if this process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.path / LOCK, timeout=0):
                yield
        except filelock.Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it or choose another folder."
            ) from None

    @property
    def checkpoints(self) -> list[int]:
        """The steps whose weights are kept."""
        files = (self.path / CHECKPOINTS).glob("*.safetensors")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal())

    @property
    def step(self) -> int:
        """The step of the latest weights; 0 if there are none yet."""
        return self.weights()[1] if (self.path / WEIGHTS).exists() else 0

    def weights(self, step: int | None = None) -> tuple[dict[str, Tensor], int]:
        """The latest weights or a checkpoint's, and their step."""
        if step in self.checkpoints:
            return self.read(f"{CHECKPOINTS}/{step}.safetensors")
        tensors, latest = self.read(WEIGHTS)
        if step not in (None, latest):
            raise unknown("checkpoint step", step, sorted({*self.checkpoints, latest}))
        return tensors, latest

    def read(self, name: str) -> tuple[dict[str, Tensor], int]:
        """The tensors in a file, and the step at which they were written."""
        try:
            with safetensors.safe_open(self.path / name, "pt") as file:
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
                return tensors, int(file.metadata()["step"])
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path / name} is missing, truncated or not cfinterp's ({error}). "
                "Copy the run again, or retrain it."
            ) from None

    def write(self, name: str, tensors: dict[str, Tensor], step: int) -> None:
        """Store tensors with their step."""
        plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        write_atomic(self.path / name, safetensors.torch.save(plain, {"step": str(step)}))

    def table(self, name: str) -> pd.DataFrame:
        """A stored CSV table; empty if there is none."""
        if not (self.path / name).exists():
            return pd.DataFrame()
        try:
            return pd.read_csv(self.path / name)
        except ValueError as error:
            raise InputError(f"{self.path / name} is damaged ({error}). Delete it.") from None

    def write_log(self, rows: list[dict[str, Any]]) -> None:
        """Store the training log."""
        write_atomic(self.path / LOG, pd.DataFrame(rows).to_csv(index=False))
