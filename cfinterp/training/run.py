"""A trained model with its task, and loading one."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import Device, resolve_device
from cfinterp.errors import InputError, require, unknown
from cfinterp.models import Model
from cfinterp.models.running import as_batch, read
from cfinterp.stats import Estimate
from cfinterp.tasks import Batch, Task
from cfinterp.training.config import Config
from cfinterp.training.folder import CONFIG, CURVES, LOG, RunFolder

BUNDLED = Path(__file__).parent.parent / "pretrained"


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `cfinterp.load` and `cfinterp.train` return."""

    config: Config
    """The settings that it was trained with."""
    task: Task
    """Its task, sampling on the model's device."""
    model: Model
    """The model, in eval mode."""
    step: int
    """The training step of these weights."""
    path: Path
    """The run folder."""

    def __repr__(self) -> str:
        return f"Run({self.task.name}, step {self.step} of {self.config.steps}, {self.path})"

    @property
    def log(self) -> pd.DataFrame:
        """The training log: step, seconds, loss and the task's figures."""
        return RunFolder(self.path).table(LOG)

    @property
    def checkpoints(self) -> list[int]:
        """The steps that `load(step=...)` can open."""
        return RunFolder(self.path).checkpoints

    def curves(self, name: str) -> pd.DataFrame:
        """A table that a bundled run keeps in place of its checkpoints; empty if there is none."""
        return RunFolder(self.path).table(f"{CURVES}/{name}.csv")

    def predict(self, batch: Batch) -> Float[Tensor, "batch ..."]:
        """The model's answers, in the task's units or as logits. Attached hooks apply."""
        prompts = as_batch(self.model, batch)
        self.model.fused.read_in.check(prompts)
        return self.task.predict(partial(read, self.model), prompts)

    def evaluate(
        self, size: int = 4096, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """The task's headline figures on fresh prompts, with intervals. Attached hooks apply."""
        return self.task.evaluate(partial(read, self.model), size, seed, n)


def bundled_names() -> list[str]:
    """The runs that ship with cfinterp."""
    return sorted(path.parent.name for path in BUNDLED.glob(f"*/{CONFIG}"))


def find_run(name: str | Path) -> Path | None:
    """The folder that `name` stands for. A bare bundled name wins over a folder of that name."""
    if isinstance(name, str) and name in bundled_names():
        return BUNDLED / name
    path = Path(name).expanduser()
    return path.absolute() if path.is_dir() else None


def load(name: str | Path, *, step: int | None = None, device: Device = "auto") -> Run:
    """Open a bundled run or a run folder. `step` picks a checkpoint; 0 is the untrained model."""
    path = find_run(name)
    if path is None:
        raise unknown("run", str(name), bundled_names(), "Or give a folder from `cfinterp train`.")
    folder, target = RunFolder(path), resolve_device(device)
    config = folder.config()
    model = Model(config.model, config.task.spec, config.seed)
    found = 0
    if step != 0 or 0 in folder.checkpoints:  # otherwise the seed has just rebuilt step 0
        weights, found = folder.weights(step)
        try:
            model.fused.load_state_dict(weights)
        except RuntimeError:
            raise InputError(
                f"The weights in {path} do not fit its {CONFIG}. Restore both from the same run."
            ) from None
        finite = all(tensor.isfinite().all() for tensor in weights.values())
        require(finite, f"The weights in {path} hold NaN. Load an earlier step, or retrain.")
    if step is None and found < config.steps:
        warnings.warn(
            f"{path} is unfinished: step {found} of {config.steps}. Train on with --resume.",
            stacklevel=2,
        )
    return Run(config, config.task.to(target), model.to(target).eval(), found, path)
