"""Training a grid of configs × seeds into one folder. A run's config decides its name."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from rich.console import Console

from cfinterp.arguments import bounded
from cfinterp.devices import Device, total_memory
from cfinterp.errors import InputError, require
from cfinterp.files import write_csv
from cfinterp.training.cluster import train_on_ray
from cfinterp.training.config import FREE_ON_RESUME, Config
from cfinterp.training.folder import RunFolder
from cfinterp.training.memory import check_memory, training_bytes
from cfinterp.training.presets import resolve_config, warn_of_first_recipe, with_first_recipe
from cfinterp.training.resuming import device_kind
from cfinterp.training.workers import estimate_seconds, slots, train_locally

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
    """Train a grid of configs and seeds into one folder, several at once.

    Finished runs in `out` are reused and unfinished ones go on. A run that fails gets the status
    `failed` and a message, and the rest finish.

    Args:
        configs: One or more of what `train` takes: configs, presets, task names or config files.
        out: The folder for the runs and for sweep.csv.
        grid: Values to try for each field. Every combination is trained.
        seeds: The seeds of each combination; by default the config's own.
        device: Where to train. "cuda" uses every GPU.
        workers: How many runs train at once; by default one a core, or `runs_per_gpu` a GPU.
        runs_per_gpu: How many runs share a GPU.
        ray: The address of a Ray cluster to train on.
        progress: Print a line as each run ends.

    Returns:
        One row for each run: run, status, the fields that vary, seed, the last row of its
        training log, message, path and device.

    Example:
        >>> import cfinterp
        >>> grid = {"steps": [1], "n_layers": [1, 2]}
        >>> table = cfinterp.sweep("repeat", "runs/sweep", grid=grid, workers=1, progress=False)
        >>> table["status"].tolist()
        ['finished', 'finished']
    """
    require(runs_per_gpu >= 1, f"runs_per_gpu must be at least 1, not {runs_per_gpu}.")
    require(ray is None or workers is None, "Ray sizes its own workers; leave out workers.")
    root = Path(out).expanduser().absolute()
    require(not root.is_file(), f"{root} is a file. Give a folder for the sweep.")
    runs = {root / run_name(config): config for config in expand(configs, grid, seeds, root)}
    jobs = {path: config for path, config in runs.items() if not is_finished(config, root)}
    console = Console(stderr=True, quiet=not progress, highlight=False, markup=False)
    console.print(f"{len(runs)} runs, of which {len(jobs)} to train, in {root}", soft_wrap=True)
    if ray is None:
        devices = slots(device, workers, runs_per_gpu)
        _check_memory(list(jobs.values()), devices)
        _warn_of_mixed_devices(runs, torch.device(devices[0]).type)
        outcomes = train_locally(jobs, devices)
    else:
        outcomes = train_on_ray(jobs, ray, str(device), runs_per_gpu)
    failures = {}
    for count, (path, failure) in enumerate(outcomes if jobs else (), start=1):
        if failure:
            failures[path] = failure
        ending = f"failed: {failure}" if failure else "finished"
        console.print(f"[{count}/{len(jobs)}] {path.name} {ending}", soft_wrap=True)
    if ray is not None:
        _warn_of_mixed_devices(runs)
    table = _table(runs, failures)
    write_csv(root / "sweep.csv", table)
    return table


def plan_sweep(
    configs: Source | Iterable[Source],
    out: str | Path,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: Iterable[int] | None = None,
    device: Device = "auto",
    workers: int | None = None,
    runs_per_gpu: int = 4,
) -> pd.DataFrame:
    """Estimate what `sweep` would still have to train, by timing a few steps. Nothing is written.

    Args:
        configs: As in `sweep`, and so are the other arguments.
        out: The sweep's folder, whose finished runs cost nothing.
        grid: Values to try for each field.
        seeds: The seeds of every config.
        device: Where the sweep would train.
        workers: How many runs would train at once.
        runs_per_gpu: How many runs would share a GPU.

    Returns:
        One row for each run: run, finished, and seconds, its share of the sweep's time here.
    """
    root, at_once = Path(out).expanduser(), len(slots(device, workers, runs_per_gpu))
    seconds = functools.cache(lambda config: estimate_seconds(config, device, at_once))
    rows = []
    for name, config in {
        run_name(each): each for each in expand(configs, grid, seeds, root)
    }.items():
        finished = is_finished(config, root)
        rows.append((name, finished, 0.0 if finished else seconds(config.override(seed=0))))
    return pd.DataFrame(rows, columns=["run", "finished", "seconds"])


def expand(
    configs: Source | Iterable[Source],
    grid: Mapping[str, Sequence[Any]] | None,
    seeds: Iterable[int] | None,
    root: Path,
) -> list[Config]:
    """Every config of the sweep in `root`, each checked before any is trained."""
    sources = [configs] if isinstance(configs, Source) else list(configs)
    axes = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in (grid or {}).items()}
    if seeds is not None:
        require("seed" not in axes, "Give seeds once: in the grid or as seeds, not both.")
        require(isinstance(seeds, Iterable), f"Give seeds as a list, like [0, 1], not {seeds!r}.")
        axes["seed"] = seeds if isinstance(seeds, range) else bounded("seeds", seeds, MAX_RUNS)
    bare = [name.rpartition(".")[2] for name in axes]
    for name, values in axes.items():
        require(bare.count(name.rpartition(".")[2]) == 1, f"The grid names {name} twice. Keep one.")
        listed = isinstance(values, Sequence) and not isinstance(values, str) and len(values)
        require(listed, f"Give {name} a list of one value or more, not {values!r}.")
    count = len(sources) * math.prod(map(len, axes.values()))
    require(1 <= count <= MAX_RUNS, f"A sweep takes 1 to {MAX_RUNS:,} runs, not {count:,}.")
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    asked = [resolve_config(source).override(**point) for source in sources for point in points]
    return _as_begun(asked, axes, root)


def _as_begun(asked: list[Config], named: Collection[str], root: Path) -> list[Config]:
    """The configs with the first recipe, where the folder's runs began while that was the default."""
    stored = {}
    for folder in map(RunFolder, sorted(root.glob("*/"))):
        with contextlib.suppress(InputError):  # not a run, or one of a task that is not registered
            if folder.has_first_recipes():
                config = folder.config().override(seed=0)
                stored[run_name(config)] = config
    if not stored:
        return asked

    def begun(config: Config, own: Collection[str] = ()) -> Config:
        exists = (root / run_name(config)).exists()
        return config if exists else with_first_recipe(config, [*named, *own], stored.values())

    merged, kept = defaultdict(list), list(asked)
    for index, config in enumerate(asked):
        merged[run_name(begun(config))].append(index)
    for alike in merged.values():  # a field that tells two configs apart is the user's own choice
        flat = [asked[index].flat() for index in alike]
        own = [name for name, value in flat[0].items() if any(f[name] != value for f in flat)]
        for index in alike:
            kept[index] = begun(asked[index], own)
    for first, present in zip(kept, asked, strict=True):
        if first != present:
            warn_of_first_recipe(root, first, present)
            break
    return kept


def run_name(config: Config) -> str:
    """Name the folder in which a sweep keeps a run.

    Args:
        config: The run's settings.

    Returns:
        The task's name and a digest of the fields that are off their defaults. Leaving defaults
        out keeps the name the same when a later release adds a field.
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
    name = re.sub(
        r'^\.|[/\\:*?"<>|\0-\x1f]', "_", config.task.name
    )  # what a folder's name cannot hold
    return f"{name}-{digest[:12]}"


def is_finished(config: Config, root: Path) -> bool:
    """Whether the sweep folder `root` holds this run, whole."""
    folder = RunFolder(root / run_name(config))
    try:
        same = not folder.config().differences(config, ignore=FREE_ON_RESUME)
        return same and folder.step == config.steps and not folder.task_has_changed(config.task)
    except InputError:
        return False


def _check_memory(configs: list[Config], devices: list[str]) -> None:
    """Refuse a run that is too large for the device, or runs that are too large together."""
    device, sizes = torch.device(devices[0]), []
    for config in configs:
        check_memory(training_bytes, config.task, config.model, config.batch_size, device)
        sizes.append(training_bytes(config.task, config.model, config.batch_size))
    together, present = sorted(sizes)[-devices.count(devices[0]) :], total_memory(device)
    if sum(together) > present:
        raise InputError(
            f"{len(together)} runs at once need at least {sum(together) / 2**30:,.1f} GiB, and "
            f"{device} has {present / 2**30:,.1f} GiB. Lower workers or runs_per_gpu."
        )


def _device_of(path: Path) -> str | None:
    with contextlib.suppress(InputError):  # the run itself then fails with that message
        return device_kind(RunFolder(path).provenance()) or None
    return None


def _warn_of_mixed_devices(paths: Iterable[Path], now: str | None = None) -> None:
    kinds = {kind for kind in (now, *map(_device_of, paths)) if kind}
    if len(kinds) > 1:
        warnings.warn(
            f"This sweep mixes the devices {' and '.join(sorted(kinds))}, on which a seed draws "
            "different data. The table's device column says where each run trained. For one device "
            "throughout, choose another folder.",
            stacklevel=3,
        )


def _table(runs: dict[Path, Config], failures: dict[Path, str]) -> pd.DataFrame:
    fields = pd.DataFrame([config.flat() for config in runs.values()])
    varying = [name for name in fields if fields[name].astype(str).nunique(dropna=False) > 1]
    logs = [[] if path in failures else RunFolder(path).read_log() for path in runs]
    ends = [log[-1] if log else {} for log in logs]
    head = {
        "run": [path.name for path in runs],
        "status": ["failed" if path in failures else "finished" for path in runs],
    }
    tail = {"message": [failures.get(path) for path in runs], "path": list(map(str, runs))}
    tail["device"] = list(map(_device_of, runs))
    settings = fields[list(dict.fromkeys([*varying, "seed"]))]
    return pd.concat([pd.DataFrame(head), settings, pd.DataFrame(ends), pd.DataFrame(tail)], axis=1)
