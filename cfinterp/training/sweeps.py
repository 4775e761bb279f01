"""Training a grid of configs × seeds into one folder. A run's config decides its name."""

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from cfinterp.devices import Device
from cfinterp.errors import InputError, require
from cfinterp.files import write_csv
from cfinterp.training.cluster import train_on_ray
from cfinterp.training.config import Config
from cfinterp.training.folder import LOG, RunFolder
from cfinterp.training.presets import resolve_config
from cfinterp.training.workers import train_locally

MAX_RUNS = 10_000
Source = Config | str | Path


def sweep(
    configs: Source | Iterable[Source],
    out: str | Path,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: Iterable[int] | None = None,
    device: Device = "auto",
    workers: int | None = None,
    runs_per_gpu: int = 4,
    ray: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Train each config at every point of `grid` and each seed, and return a row a run.

    Finished runs in `out` are reused and unfinished ones go on. A run that fails gets the status
    `failed` and a message, and the rest finish. `workers` local processes train at once: by
    default one a core, or `runs_per_gpu` a GPU. `ray` is a Ray cluster's address to use instead.
    The table, also written as sweep.csv, has run, status, the fields that vary, seed, the last
    row of the training log, message and path.
    """
    require(runs_per_gpu >= 1, f"runs_per_gpu must be at least 1, not {runs_per_gpu}.")
    require(ray is None or workers is None, "Ray sizes its own workers; leave out workers.")
    root = Path(out).expanduser().absolute()
    require(not root.is_file(), f"{root} is a file. Give a folder for the sweep.")
    runs = {root / run_name(config): config for config in expand(configs, grid, seeds)}
    jobs = {path: config for path, config in runs.items() if not is_finished(config, root)}
    console = Console(stderr=True, quiet=not progress, highlight=False, markup=False)
    console.print(f"{len(runs)} runs, of which {len(jobs)} to train, in {root}", soft_wrap=True)
    if ray is None:
        outcomes = train_locally(jobs, device, workers, runs_per_gpu)
    else:
        outcomes = train_on_ray(jobs, ray, str(device), runs_per_gpu)
    failures = {}
    for count, (path, failure) in enumerate(outcomes if jobs else (), start=1):
        if failure:
            failures[path] = failure
        ending = f"failed: {failure}" if failure else "finished"
        console.print(f"[{count}/{len(jobs)}] {path.name} {ending}", soft_wrap=True)
    table = _table(runs, failures)
    write_csv(root / "sweep.csv", table)
    return table


def expand(
    configs: Source | Iterable[Source],
    grid: Mapping[str, Sequence[Any]] | None,
    seeds: Iterable[int] | None,
) -> list[Config]:
    """Every config of a sweep, each checked before any is trained."""
    sources = [configs] if isinstance(configs, Source) else list(configs)
    axes = dict(grid or {})
    if seeds is not None:
        require("seed" not in axes, "Give seeds once: in the grid or as seeds, not both.")
        require(isinstance(seeds, Iterable), f"Give seeds as a list, like [0, 1], not {seeds!r}.")
        axes["seed"] = list(seeds)
    bare = [name.rpartition(".")[2] for name in axes]
    for name, values in axes.items():
        require(bare.count(name.rpartition(".")[2]) == 1, f"The grid names {name} twice. Keep one.")
        listed = isinstance(values, Sequence) and not isinstance(values, str) and len(values)
        require(listed, f"Give {name} a list of one value or more, not {values!r}.")
    count = len(sources) * math.prod(map(len, axes.values()))
    require(1 <= count <= MAX_RUNS, f"A sweep takes 1 to {MAX_RUNS:,} runs, not {count:,}.")
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return [resolve_config(source).override(**point) for source in sources for point in points]


def run_name(config: Config) -> str:
    """The task, and a digest of the fields that are off their defaults.

    Leaving defaults out keeps the name the same when a later release adds a field.
    """

    def changed(options: Any) -> dict[str, Any]:
        values = ((item, getattr(options, item.name)) for item in dataclasses.fields(options))
        return {
            item.name: changed(value) if dataclasses.is_dataclass(value) else value
            for item, value in values
            if value != item.default
        }

    plain = json.loads(json.dumps(changed(config)), parse_int=float)  # so that 2 equals 2.0
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
    return f"{config.task.name}-{digest[:12]}"


def is_finished(config: Config, root: Path) -> bool:
    """Whether the sweep folder `root` holds this run, whole."""
    folder = RunFolder(root / run_name(config))
    try:
        return folder.is_run and folder.config() == config and folder.step == config.steps
    except InputError:
        return False


def _table(runs: dict[Path, Config], failures: dict[Path, str]) -> pd.DataFrame:
    fields = pd.DataFrame([config.flat() for config in runs.values()])
    varying = [name for name in fields if fields[name].astype(str).nunique(dropna=False) > 1]
    logs = [pd.DataFrame() if path in failures else RunFolder(path).table(LOG) for path in runs]
    ends: list[dict[Any, Any]] = [
        log[-1:].to_dict("records")[0] if len(log) else {} for log in logs
    ]
    head = {
        "run": [path.name for path in runs],
        "status": ["failed" if path in failures else "finished" for path in runs],
    }
    tail = {"message": [failures.get(path) for path in runs], "path": list(map(str, runs))}
    settings = fields[list(dict.fromkeys([*varying, "seed"]))]
    return pd.concat([pd.DataFrame(head), settings, pd.DataFrame(ends), pd.DataFrame(tail)], axis=1)
