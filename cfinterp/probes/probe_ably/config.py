"""Experiments from a config file, in any of Probe-Ably's three spellings."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cfinterp.errors import InputError
from cfinterp.probes.fitters.base import Probe
from cfinterp.probes.inputs.splits import check_shares
from cfinterp.probes.probe_ably.data_files import read_labels, read_representation
from cfinterp.probes.probe_ably.fields import Field
from cfinterp.probes.probe_ably.search_space import (
    DEFAULTS,
    draw_settings,
    look_up,
    read_parameter_file,
    registered,
)
from cfinterp.probes.registry import COMPARISONS, METRICS, PROBES

MAX_PROBES = 1000
SHARES = {"train_size": 0.6, "dev_size": 0.2, "test_size": 0.2}
DEFAULT_SETUP = {
    "intra_metric": "accuracy",
    "inter_metric": "selectivity",
    "probing_models": [
        {"probing_model_name": name, "batch_size": 32, "epochs": 25, "number_of_models": 50}
        for name in ("nuclear", "mlp")
    ],
}


@dataclass(frozen=True, eq=False)
class Representation:
    """One file of a task, read."""

    task: str
    name: str
    file: Path
    features: np.ndarray
    labels: np.ndarray
    control: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Plan:
    """A config with its files read and checked."""

    representations: list[Representation]
    settings: list[Probe]
    metrics: list[str]
    shares: tuple[float, ...]
    parameter_files: list[Path]


def read_plan(file: Path, parameter_files: Sequence[Path] = (), seed: int = 0) -> Plan:
    """Read a config and all its data, so that bad input is refused before anything is fitted."""
    root = Field.read(file)
    tasks = root.need("tasks").entries()
    root.expect("tasks", "probing_setup", "probing_config")
    setup = root.find("probing_setup", "probing_config") or Field(DEFAULT_SETUP, file, "defaults")
    setup.expect(*SHARES, *DEFAULT_SETUP, "metrics")
    shares = tuple((setup.find(k) or Field(v, file)).as_a(float) for k, v in SHARES.items())
    try:
        check_shares(shares)
    except InputError as error:
        raise setup.error(f"{', '.join(SHARES)}: {error}") from None
    named = [setup.need("intra_metric"), setup.need("inter_metric")]
    named += extra.entries() if (extra := setup.find("metrics")) else []
    metrics = [look_up(field, "metric", METRICS | dict.fromkeys(COMPARISONS)) for field in named]
    metrics = list(dict.fromkeys([*metrics, "accuracy", "selectivity", "hypervolume"]))

    # Probe-Ably's paths start at its repository's root, so the config's parents are tried too.
    folders = [Path(), *file.absolute().parents]
    usual = next((f / "config/params" for f in folders if (f / "config/params").is_dir()), None)
    spaces = {
        registered(name, PROBES): params
        for each in (*(sorted(usual.glob("*.json")) if usual else ()), *parameter_files)
        for name, params in read_parameter_file(each).items()
    }
    if None in spaces and spaces[None].file in parameter_files:
        raise spaces[None].error("these parameters are for a probe that is not registered.")
    settings, used = [], []
    for model in setup.need("probing_models").entries(keyed=True):
        cls = PROBES[look_up(model.need("probing_model_name"), "probe", PROBES)]
        schedule: dict[str, Any] = {
            k: model.need(k).between(1, 10**6) for k in ("batch_size", "epochs")
        }
        count = model.need("number_of_models").between(1, MAX_PROBES)
        model.expect("probing_model_name", *schedule, "number_of_models", "params")
        params = model.find("params") or spaces.get(cls.name) or Field(DEFAULTS.get(cls, []), file)
        settings += draw_settings(cls, params, count, schedule | {"lr": 0.001}, seed)
        if len(set(settings[-count:])) == 1 < count:
            warnings.warn(
                str(model.error("no params vary, so one probe is trained.")), stacklevel=2
            )
        if params.file != file:
            used.append(params.file)

    representations: dict[tuple[str, str], Representation] = {}
    for task in tasks:
        title = task.need("task_name").as_a(str)
        for entry in task.need("models", "representations").entries():
            name = entry.need("model_name", "representation_name").as_a(str)
            if (title, name) in representations:
                raise entry.error(f"the task {title!r} already has a {name!r}; rename one.")
            representations[title, name] = _representation(title, name, entry, folders)
    return Plan(
        list(representations.values()), list(dict.fromkeys(settings)), metrics, shares, used
    )


def _representation(task: str, name: str, entry: Field, folders: list[Path]) -> Representation:
    def locate(field: Field) -> Path:
        path = Path(field.as_a(str).replace("\\", "/")).expanduser()
        for folder in folders:
            if (folder / path).is_file():
                return folder / path
        raise field.error(f"{path} is not in the working folder, the config's or one above that.")

    entry.expect(
        "model_name", "representation_name", "file_location", "control_location", "label_location"
    )
    file = locate(entry.need("file_location"))
    apart, given = entry.find("label_location"), entry.find("control_location")
    features, labels = read_representation(file, locate(apart) if apart else None)
    control = read_labels(locate(given), len(labels), file) if given else None
    return Representation(task, name, file, features, labels, control)
