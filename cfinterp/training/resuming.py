"""Going on with the run in a folder: what may change, what is repaired and what is refused."""

import contextlib
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.training.config import FREE_ON_RESUME, Config
from cfinterp.training.folder import CHECKPOINTS, RECIPES, STATE, WEIGHTS, RunFolder
from cfinterp.training.presets import warn_of_first_recipe, with_first_recipe
from cfinterp.training.trainer import Trainer


def stored_step(folder: RunFolder) -> int | None:
    """The step of the folder's weights; None if they are missing or damaged."""
    with contextlib.suppress(InputError):
        return folder.weights()[1]
    return None


def config_to_resume(folder: RunFolder, config: Config, named: Collection[str]) -> Config:
    """`config`, if it goes on with the stored run. Having `named` more steps extends a finished one."""
    stored = folder.config()
    first = with_first_recipe(config, named, [stored] if folder.has_first_recipes() else [])
    if first != config:
        warn_of_first_recipe(folder.path, first, config)
        config = first
    if not config.extended_from and config.steps >= stored.steps:
        config = config.override(extended_from=stored.extended_from)
    differences = stored.differences(config, ignore=FREE_ON_RESUME)
    advice = f"To resume it, run: {folder.resume_command}"
    if len(differences) == 1 and config.steps > stored.steps:
        finished = max([stored_step(folder) or 0, *folder.checkpoints]) >= stored.steps
        if finished and "steps" in named:
            return config.override(extended_from=(*stored.extended_from, stored.steps))
        advice = f"To extend it, add --steps {config.steps} (steps={config.steps} in Python)."
        if not finished:
            advice = (
                f"Only a finished run can be extended, so first resume with --steps {stored.steps}."
            )
    elif differences:
        advice += "\nTo train its weights under new settings, use --init and another --out."
    require(
        not differences,
        f"The run in {folder.path} has other settings: {'; '.join(differences)}. {advice}",
    )
    return config


def check_provenance(folder: RunFolder, config: Config, provenance: dict[str, Any]) -> None:
    """Refuse a resume whose task, first weights or extra loss are not those of the stored run."""
    stored, again = folder.provenance(), "Choose another folder, or use --overwrite."
    require(
        not folder.task_has_changed(config.task),
        f"The {config.task.name} task has been redefined since the run in {folder.path} was "
        f"trained. Restore its definition to resume. Otherwise: {again}",
    )
    if origin := provenance.get("started_from"):
        require(
            origin["sha256"] == stored.get("started_from", {}).get("sha256"),
            f"The run in {folder.path} did not start from these weights of {origin['run']}. {again}",
        )
    require(
        "extra_loss" in stored or "extra_loss" not in provenance,
        f"The run in {folder.path} has no extra loss. To add one, fine-tune it with init=.",
    )
    loss, step = provenance.get("extra_loss"), stored_step(folder)
    require(
        loss == stored.get("extra_loss") or (loss is None and step == config.steps),
        f"The run in {folder.path} trains with the extra loss {stored.get('extra_loss')}. Resume "
        "it from Python, and pass the function of that name as extra_loss.",
    )
    before, now = (each.get("extra_loss_description") for each in (stored, provenance))
    require(
        before is None or now is None or before == now,
        f"The run in {folder.path} trains with another extra loss: {before}. {again}",
    )
    if step and "dense_checkpoints" in provenance.keys() - stored.keys():
        warnings.warn(
            f"{folder.path} trained up to step {step} without dense checkpoints. To have them "
            "from the start, train it again with --overwrite.",
            stacklevel=3,
        )


def restore(trainer: Trainer, folder: RunFolder, has_init: bool) -> bool:
    """Bring the trainer to the folder's last saved state. False if training had not begun."""
    way_out = (
        f"To train on from its weights, use --init {folder.path} and another --out. To start "
        "again, use --overwrite."
    )
    if not (folder.path / STATE).exists():
        begun = max([folder.step, *folder.checkpoints]) > 0
        require(
            not begun and (has_init or "started_from" not in folder.provenance()),
            f"{folder.path} has no {STATE}, which holds the optimiser's state, so it cannot "
            f"resume. {way_out}",
        )
        return False
    state, done = folder.read(STATE, way_out)
    try:
        trainer.restore(state, done)
    except InputError as error:
        raise InputError(f"{folder.path / STATE} cannot be used: {error} {way_out}") from None
    weights, step = trainer.net.state_dict(), stored_step(folder)
    for name in (WEIGHTS, f"{CHECKPOINTS}/{done}.safetensors"):
        require(
            not _contradicts(folder, name, weights, done),
            f"{name} and {STATE} in {folder.path} hold different weights for step {done}, so one "
            f"was changed or is another run's. To go on from the state, delete {name}. {way_out}",
        )
    require(  # a step is logged before its state is saved
        step is None or step >= done or any(row["step"] == done for row in folder.read_log()),
        f"{folder.path / STATE} is from step {done}, which neither the weights nor the log reached, "
        f"so it may be another run's. To go on from the state, delete {WEIGHTS}. {way_out}",
    )
    if trainer.group.leads and (step is None or step < done):
        folder.write(WEIGHTS, weights, done)
    return True


def _contradicts(folder: RunFolder, name: str, weights: dict[str, Tensor], step: int) -> bool:
    """Whether a readable file holds other weights than these for the same step."""
    with contextlib.suppress(InputError):
        stored, found = folder.read(name)
        same = (key in stored and stored[key].equal(each.cpu()) for key, each in weights.items())
        return found == step and not all(same)
    return False


def continued(stored: dict[str, Any], now: dict[str, Any], step: int) -> dict[str, Any]:
    """The provenance of a run that goes on from `step`. Warns if the kind of device changes."""
    before = {key: stored.get(key) for key in ("device", "hardware")}
    if before["device"] and device_kind(stored) != device_kind(now):
        warnings.warn(
            f"This run trained on {before['device']} up to step {step} and continues on "
            f"{now['device']}, where its seed draws other data. It will not end with the weights "
            "of an unbroken run.",
            stacklevel=3,
        )
    if any(now[key] != value for key, value in before.items()):
        now = now | {"earlier": [*stored.get("earlier", []), before | {"until_step": step}]}
    return stored | {key: value for key, value in now.items() if key != RECIPES}


def device_kind(provenance: dict[str, Any]) -> str:
    """cpu, cuda or mps; empty if the run does not say."""
    return str(provenance.get("device") or "").partition(":")[0]
