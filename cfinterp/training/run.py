"""A trained model with its task, and loading one."""

import contextlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import Device, resolve_device
from cfinterp.errors import InputError, require, unknown
from cfinterp.models import Adapter, Model
from cfinterp.models.seam.guard import synchronise
from cfinterp.stats import UNDEFINED, Estimate
from cfinterp.tasks import Batch, Task
from cfinterp.training.config import FREE_ON_RESUME, Config
from cfinterp.training.folder import CONFIG, CURVES, LOG, WEIGHTS, RunFolder
from cfinterp.training.memory import check_memory, weight_bytes

BUNDLED = Path(__file__).parent.parent / "pretrained"


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A model with its task and its settings: what `cfinterp.load` and `cfinterp.train` return."""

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
    caveats: tuple[str, ...] = ()
    """What `load` warned of, such as a task that has been redefined. Reports repeat it."""
    _loaded: tuple[Config, dict[str, Any]] | None = None
    """The config and the provenance that stood beside these weights."""

    def __repr__(self) -> str:
        return f"Run({self.task.name}, step {self.step} of {self.config.steps}, {self.path})"

    @property
    def log(self) -> pd.DataFrame:
        """The training log: step, seconds, loss and the task's figures."""
        return self._folder.table(LOG)

    @property
    def checkpoints(self) -> list[int]:
        """The steps that `load(step=...)` can open."""
        return self._folder.checkpoints

    @property
    def provenance(self) -> dict[str, Any]:
        """The device that it trained on, and the weights that it started from if not its seed's."""
        return dict(self._loaded[1]) if self._loaded else self._folder.provenance()

    @property
    def _folder(self) -> RunFolder:
        folder = RunFolder(self.path)
        require(
            not (self._loaded and _is_replaced(folder, *self._loaded)),
            f"{self.path} has been overwritten since this run was loaded, so its log and "
            "checkpoints are another run's. Load the folder again to read them.",
        )
        return folder

    def curves(self, name: str) -> pd.DataFrame:
        """Read a table that a bundled run keeps in place of its checkpoints.

        Args:
            name: "emergence" or "mediation".

        Returns:
            The table; empty if the run has none of that name.
        """
        return self._folder.table(f"{CURVES}/{name}.csv")

    def predict(self, batch: Batch) -> Float[Tensor, "batch ..."]:
        """Give the model's answers. Attached hooks apply.

        Args:
            batch: Prompts from `task.sample` or `task.prompt`.

        Returns:
            The answers, in the task's units or as logits.
        """
        prompts = Adapter(self.model).as_batch(batch)
        self.model.fused.read_in.check(prompts)
        return self.task.predict(Adapter(self.model).predict, prompts)

    def evaluate(
        self,
        size: int = 4096,
        seed: int = 0,
        n: int | None = None,
        *,
        task: Task | Mapping[str, Any] | None = None,
    ) -> dict[str, Estimate]:
        """Measure a task's headline figures on fresh prompts. Attached hooks apply.

        Args:
            size: The number of prompts.
            seed: Seeds the prompts.
            n: Their size, such as the number of examples. By default the task's typical one. It
                may exceed the sizes in training if the model has rotary positions.
            task: Another distribution to draw them from: a task with the same encoding, or
                options to change in the run's own.

        Returns:
            Each figure by name, with its 95% interval over prompts. If the mean error rests on few
            prompts, a warning says so and gives the median.

        Example:
            >>> import cfinterp
            >>> run = cfinterp.load("regression")
            >>> run.evaluate(64, n=8, task={"prior": "normal"})["slope"].value > 0.8
            True
        """
        other = self.task if task is None else self._other_task(task)
        if n is not None and n > getattr(other, "n_max", n) and n not in other.sizes:
            try:
                other = self.config.override(task=other, **{"task.n_max": n}).task
            except InputError as error:
                raise InputError(
                    f"n = {n} is too large for this task: {error} Choose n up to "
                    f"{other.sizes[-1]}, or change the task's options with task={{...}}."
                ) from None
        other = other.to(self.model.device)
        figures = other.evaluate(Adapter(self._reader(other, n)).predict, size, seed, n)
        if caveat := figures.get("error", UNDEFINED).caveat:
            warnings.warn(f"The figure 'error' is fragile. {caveat}", stacklevel=2)
        return figures

    def with_task(self, task: Task | Mapping[str, Any]) -> "Run":
        """Copy the model for use on another task, with room for its prompts if positions are rotary.

        Args:
            task: A task with the same encoding, or options to change in the run's own.

        Returns:
            A run that samples from that task. Its model has the same weights and no hooks.
        """
        other, spec = self._other_task(task), self.model.spec
        check_encoding(other, self.model)
        if self.config.model.positions == "rotary":
            spec = replace(spec, n_ctx=max(spec.n_ctx, other.spec.n_ctx))
        model = Model(self.config.model, spec)
        model.fused.load_state_dict(current_weights(self.model))
        device = self.model.device
        return replace(self, task=other.to(device), model=model.to(device).eval())

    def untrained(self) -> "Run":
        """Build the model with its seed's random weights, as a control.

        Unlike `load(step=0)`, this is untrained also where the run was fine-tuned.

        Returns:
            A run at step 0, on the same device.
        """
        model = Model(self.config.model, self.model.spec, self.config.seed)
        return replace(self, model=model.to(self.model.device).eval(), step=0)

    def save(self, out: str | Path, *, overwrite: bool = False) -> "Run":
        """Store the model's present weights, edits included, as a run of their own.

        Hooks are not weights, so they are not stored. Nor are the log and the checkpoints. The
        stored task is the one that the run was trained on, also after `with_task`.

        Args:
            out: The new run folder.
            overwrite: Replace a run that is already there.

        Returns:
            The stored run, as `load` opens it.

        Example:
            >>> import cfinterp
            >>> run = cfinterp.load("repeat")
            >>> _ = run.model.fused.read_out.weight.data.zero_()
            >>> run.save("runs/edited").evaluate(64)["accuracy"].value
            0.0
        """
        folder, weights = RunFolder(Path(out).expanduser().absolute()), current_weights(self.model)
        advice = "Pass overwrite=True or choose another folder."
        folder.check_destination(overwrite, advice)
        _fill(
            Model(self.config.model, self.config.task.spec), weights, "this model", "Undo the edit."
        )
        if any(Adapter(self.model).attached_hooks()):
            warnings.warn("The hooks on this model are not saved, only its weights.", stacklevel=2)
        known = {k: v for k, v in self.provenance.items() if not k.startswith("extra_loss")}
        origin = {"run": str(self.path), "step": self.step}
        with folder.locked():
            folder.check_destination(overwrite, advice)
            staged = folder.staging()
            staged.describe(self.config, known | {"started_from": origin, "edited": True})
            staged.write(WEIGHTS, weights, self.step)
            folder.take_staged()
        return load(folder.path, device=self.model.device)

    def _other_task(self, task: Task | Mapping[str, Any]) -> Task:
        """Options change `self.task`, which after `with_task` is not the config's."""
        return self.config.override(task=self.task).override(task=task).task

    def _reader(self, task: Task, n: int | None) -> Model:
        """The model to run on the task's prompts of size `n`, which may be longer than in training."""
        check_encoding(task, self.model)
        spec, n = self.model.spec, task.typical_n if n is None else n
        advice = "To go further, fine-tune it on the longer task with `cfinterp.train(init=...)`."
        require(
            spec.counting_from is None
            or task.spec.n_tokens <= spec.n_tokens
            or n <= self.config.task.sizes[-1],
            f"n = {n} does not fit this model, which has learned index tokens for its own sizes "
            f"only: choose n from {self.config.task.sizes[0]} to {self.config.task.sizes[-1]}. {advice}",
        )
        if task.spec.n_ctx <= spec.n_ctx or (length := task.sample(1, n=n).length) <= spec.n_ctx:
            return self.model
        require(
            self.config.model.positions == "rotary",
            f"n = {n} does not fit this model: the prompts have {length} tokens, and it has learned "
            f"{spec.n_ctx} positions. Only rotary positions extend by themselves. {advice}",
        )
        require(
            not any(Adapter(self.model).attached_hooks()),
            "Longer prompts need a copy of the model, which would lack its hooks. Make it with "
            "`longer = run.with_task(...)`, and attach the hooks to `longer.model`.",
        )
        return self.with_task(task).model


def check_encoding(task: Task, model: Model) -> None:
    """Refuse a task whose prompts the model would misread."""
    ours, theirs = model.spec, task.spec
    require(
        (theirs.encoding[:-1], theirs.d_input) == (ours.encoding[:-1], ours.d_input)
        and theirs.plain_positions == ours.plain_positions,
        f"This {task.name} task has other tokens or outputs than the model was trained on. "
        "Change only options that leave the prompts' layout as it is.",
    )
    ours.check_meaning(theirs.encoding)


def current_weights(model: Model) -> dict[str, Tensor]:
    """A float32 copy of the weights on the CPU, with any edits made through the lens."""
    if model.built_lens is not None:
        synchronise(model.built_lens)
    weights = model.fused.state_dict()
    return {k: v.to("cpu", torch.float32, copy=True).contiguous() for k, v in weights.items()}


def _fill(model: Model, weights: dict[str, Tensor], source: object, remedy: str) -> None:
    try:
        model.fused.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"The weights in {source} do not fit its config. {remedy}") from None
    finite = all(tensor.isfinite().all() for tensor in weights.values())
    require(finite, f"The weights in {source} hold NaN or infinity. {remedy}")


def bundled_names() -> list[str]:
    """List the runs that ship with cfinterp.

    Returns:
        The names that `load` takes.
    """
    return sorted(path.parent.name for path in BUNDLED.glob(f"*/{CONFIG}"))


def find_run(name: str | Path) -> Path | None:
    """Find the folder that a name stands for, without opening it.

    Args:
        name: A bundled run's name or a path. A bare bundled name wins over a folder of that name.

    Returns:
        The folder, or None if there is none. It need not hold a run.
    """
    if isinstance(name, str) and name in bundled_names():
        return BUNDLED / name
    path = Path(name).expanduser()
    return path.absolute() if path.is_dir() else None


def load(name: str | Path, *, step: int | None = None, device: Device = "auto") -> Run:
    """Open a bundled run or a run folder.

    Args:
        name: A bundled run's name, such as "regression", or a folder.
        step: The checkpoint to open; by default the latest weights. Step 0 is where training
            began: the untrained model, unless the run was fine-tuned.
        device: Where to put the model. "auto" takes CUDA if there is one, else the CPU.

    Returns:
        The run.

    Example:
        >>> import cfinterp
        >>> cfinterp.load("repeat").evaluate(64)["accuracy"].value > 0.95
        True
    """
    path = find_run(name)
    if path is None:
        raise unknown("run", str(name), bundled_names(), "Or give a folder from `cfinterp train`.")
    folder, target = RunFolder(path), resolve_device(device)
    config = folder.config()
    check_memory(weight_bytes, config.task, config.model, 1, target)
    model = Model(config.model, config.task.spec, config.seed)
    provenance, found = folder.provenance(), 0
    redefined = folder.task_has_changed(config.task)
    # Without its checkpoint, step 0 is what the seed has just rebuilt.
    if step != 0 or 0 in folder.checkpoints or "started_from" in provenance:
        weights, found = folder.weights(step)
        if _is_replaced(folder, config, provenance):  # another process was overwriting it
            return load(name, step=step, device=device)
        remedy = "Load an earlier step, or restore the run's files."
        if redefined:
            remedy = f"The {config.task.name} task has been redefined. Restore its definition."
        _fill(model, weights, path, remedy)
    caveats = []
    if redefined:
        caveats.append(
            f"The {config.task.name} task has been redefined since {path} was trained, so the "
            "model will be measured on data that it did not train on."
        )
    if step is None and found < config.steps and "edited" not in provenance:
        caveats.append(
            f"{path} is unfinished: step {found} of {config.steps}. Train on with --resume."
        )
    if step is None and found == config.steps and "edited" not in provenance:
        caveats += _at_chance(folder)
    for text in caveats:
        warnings.warn(text, stacklevel=2)
    task, model = config.task.to(target), model.to(target).eval()
    return Run(config, task, model, found, path, tuple(caveats), (config, provenance))


def _is_replaced(folder: RunFolder, config: Config, provenance: dict[str, Any]) -> bool:
    """Whether the folder now holds neither the run of this description nor its continuation."""
    try:
        now, stored = folder.config(), folder.provenance()
    except InputError:  # it is gone, or its task is no longer registered
        return False
    if "task_fingerprint" not in provenance:  # an older run gains one when it goes on
        stored.pop("task_fingerprint", None)
    extended = ("steps", "extended_from") if config.steps in now.extended_from else ()
    return bool(now.differences(config, ignore=(*FREE_ON_RESUME, *extended))) or any(
        stored.get(key) != provenance.get(key)
        for key in ("task_fingerprint", "started_from", "extra_loss")
    )


def _at_chance(folder: RunFolder) -> list[str]:
    """A warning if the task logs what chance is, and the last accuracy is no better."""
    with contextlib.suppress(InputError, IndexError, KeyError):
        last = folder.read_log()[-1]
        if last["accuracy"] < last["chance"] + 0.1 * (1 - last["chance"]):
            return [
                f"{folder.path} ended at chance: its accuracy on held-out prompts is "
                f"{last['accuracy']:.2f}, and a constant answer gets {last['chance']:.2f}. Train "
                "for more steps, or give the task fewer classes."
            ]
    return []
