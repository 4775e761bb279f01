"""The run folder on disk. docs/formats.md describes it."""

import json
import shlex
import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cfinterp.devices import describe_device
from cfinterp.errors import InputError, require, unknown
from cfinterp.files import read_tensors, write_atomic, write_json
from cfinterp.options import checked
from cfinterp.replacing import Replacement
from cfinterp.tasks import Task
from cfinterp.training.config import Config

FORMAT = "cfinterp-run"
VERSION = 1

CONFIG, WEIGHTS, STATE = "config.json", "model.safetensors", "state.safetensors"
LOG, CHECKPOINTS, CURVES, LOCK = "log.csv", "checkpoints", "curves", ".lock"
PROVENANCE, STAGING, DAMAGED_LOG = "provenance.json", ".replacement", "log.damaged.csv"
FILES = (CONFIG, PROVENANCE, f"{CHECKPOINTS}/*.safetensors", f"{CURVES}/*.csv", LOG, STATE, WEIGHTS)
RECIPES = "recipes"
"""The key in the provenance that says which recipes were the defaults when the run began."""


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


def new_provenance(task: Task, device: torch.device) -> dict[str, Any]:
    """What a run that starts now records beside its config."""
    known = {"device": str(device), "hardware": describe_device(device), RECIPES: 2}
    fingerprint = task.fingerprint()
    return known if fingerprint is None else known | {"task_fingerprint": fingerprint}


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes one run's files, each atomically."""

    path: Path

    @property
    def is_run(self) -> bool:
        """Whether `config.json` says that cfinterp made this folder."""
        self._replacement.settle_for_reading()
        try:
            plain = json.loads((self.path / CONFIG).read_bytes())
        except (OSError, ValueError):
            return False
        return isinstance(plain, dict) and plain.get("format") == FORMAT

    @property
    def resume_command(self) -> str:
        """The command that goes on with this run under its own settings."""
        return shlex.join(
            ["cfinterp", "train", str(self.path), "--out", str(self.path), "--resume"]
        )

    def check_destination(self, may_hold_a_run: bool, advice: str) -> bool:
        """Refuse a place where a run would overwrite something unasked. True if it holds a run."""
        require(not self.path.is_file(), f"{self.path} is a file. Give a folder for the run.")
        self._replacement.settle_for_reading()
        # A first save that was cut short leaves only links to nothing, among the checkpoints too.
        held = {*self.path.glob("[!.]*"), *self.path.glob(f"{CHECKPOINTS}/*")}
        if not any(path.exists() for path in held - {self.path / CHECKPOINTS}):
            return False
        require(
            self.is_run,
            f"{self.path} holds files that are not a cfinterp run, or its {CONFIG} is damaged. "
            "Choose a new or empty folder, or restore that file.",
        )
        require(may_hold_a_run, f"{self.path} already holds a run. {advice}")
        return True

    def config(self) -> Config:
        """The stored config."""
        require(
            self.is_run,
            f"{self.path} is not a cfinterp run: its {CONFIG} is missing, damaged or another "
            "tool's. Give a folder made by `cfinterp train`.",
        )
        return read_config(self.path / CONFIG)

    def provenance(self) -> dict[str, Any]:
        """Where and from what the run was trained; empty if it does not say."""
        file = self.path / PROVENANCE
        try:
            return checked(json.loads(file.read_bytes()), dict) if file.exists() else {}
        except ValueError as error:
            raise InputError(f"{file} is damaged ({error}). Restore or delete it.") from None

    def task_has_changed(self, task: Task) -> bool:
        """Whether the code that defines `task` differs from that which the run was trained on."""
        stored = self.provenance().get("task_fingerprint")
        return stored is not None and stored != task.fingerprint()

    def has_first_recipes(self) -> bool:
        """Whether the run began while the first recipes were the defaults."""
        return RECIPES not in self.provenance()

    def describe(self, config: Config, provenance: dict[str, Any]) -> None:
        """Store the config and the provenance."""
        write_json(self.path / CONFIG, {"format": FORMAT, "version": VERSION, **config.to_dict()})
        write_json(self.path / PROVENANCE, provenance)

    def files(self) -> list[Path]:
        """The run's own files."""
        return [path for pattern in FILES for path in self.path.glob(pattern) if path.exists()]

    @property
    def _replacement(self) -> Replacement:
        return Replacement(self.path, STAGING, LOCK)

    def locked(self) -> AbstractContextManager[None]:
        """Keep a second trainer out. On leaving, a staged run that replaced nothing is deleted."""
        return self._replacement.locked(
            f"Another process is training in {self.path}. Stop it or choose another folder."
        )

    def staging(self) -> "RunFolder":
        """An empty hidden folder, in which to write the run that will replace this one."""
        return RunFolder(self._replacement.staging)

    def take_staged(self) -> None:
        """Replace this run's files, and no others, with those in `staging`."""
        self._replacement.commit(self.files())

    @property
    def checkpoints(self) -> list[int]:
        """The steps whose weights are kept."""
        files = (self.path / CHECKPOINTS).glob("*.safetensors")
        return sorted(int(file.stem) for file in files if file.stem.isdecimal() and file.exists())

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

    def read(
        self, name: str, remedy: str = "Copy the run again, or retrain it."
    ) -> tuple[dict[str, Tensor], int]:
        """The tensors in a file, and the step at which they were written."""
        try:
            tensors, metadata = read_tensors(self.path / name)
            return tensors, int(metadata["step"])
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            if name == WEIGHTS and (self.path / STATE).exists():
                remedy = f"To restore it, run: {self.resume_command}"
            raise InputError(
                f"{self.path / name} is missing, truncated or not cfinterp's ({error}). {remedy}"
            ) from None

    def write(self, name: str, tensors: dict[str, Tensor], step: int) -> None:
        """Store tensors with their step."""
        plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        write_atomic(self.path / name, safetensors.torch.save(plain, {"step": str(step)}))

    def write_checkpoint(self, weights: dict[str, Tensor], step: int) -> None:
        """Keep one step's weights."""
        self.write(f"{CHECKPOINTS}/{step}.safetensors", weights, step)

    def table(self, name: str) -> pd.DataFrame:
        """A stored CSV table; empty if there is none."""
        if not (self.path / name).exists():
            return pd.DataFrame()
        try:
            return pd.read_csv(self.path / name)
        except ValueError as error:
            raise InputError(f"{self.path / name} is damaged ({error}). Delete it.") from None

    def read_log(self, repair: bool = False) -> list[dict[str, float]]:
        """The log's usable rows. With `repair`, a damaged log is first copied aside."""
        file, needed = self.path / LOG, ["step", "seconds"]
        if not file.exists():
            return []
        try:
            table = pd.read_csv(file)
            numbers = table.apply(pd.to_numeric, errors="coerce").dropna(subset=needed)
            intact = numbers.count().sum() == table.count().sum()
            rows = numbers.astype({"step": int}).to_dict("records")
        except (ValueError, KeyError):
            intact, rows = False, []
        if not intact:
            if repair:
                write_atomic(self.path / DAMAGED_LOG, file.read_bytes())
            kept = f" It is kept as {DAMAGED_LOG}." if repair else ""
            warnings.warn(
                f"{file} is damaged, and {len(rows)} rows could be read.{kept}", stacklevel=2
            )
        return [{str(name): value for name, value in row.items()} for row in rows]

    def write_log(self, rows: list[dict[str, Any]]) -> None:
        """Store the training log, unless another program has it open and the system forbids it."""
        try:
            write_atomic(self.path / LOG, pd.DataFrame(rows).to_csv(index=False))
        except PermissionError:
            warnings.warn(
                f"{self.path / LOG} cannot be replaced, perhaps because another program has it "
                "open. Training goes on, and the log catches up once the file is closed.",
                stacklevel=2,
            )
