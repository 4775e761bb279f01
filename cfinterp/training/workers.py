"""A sweep's runs on this machine. Each worker is a pool of its own, so a crash costs one run alone."""

import functools
import os
import pickle
import re
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import loky
import psutil
import torch

from cfinterp import arguments
from cfinterp.devices import Device, resolve_device
from cfinterp.errors import DivergenceError, InputError
from cfinterp.tasks.registry import load_plugin, register, source_files
from cfinterp.tasks.regression.mechanisms import MECHANISMS
from cfinterp.tasks.sde.solver import DRIFTS
from cfinterp.training.config import Config
from cfinterp.training.loop import train
from cfinterp.training.trainer import Trainer

Outcome = tuple[Path, str | None]
"""A run's folder, and why it failed if it did."""

REGISTRIES: tuple[dict[str, Any], ...] = (MECHANISMS, DRIFTS)
"""Where a task's options look up the user's own functions by name."""


class Job(NamedTuple):
    """A config, with the user's code that another process needs to build it."""

    config: dict[str, Any]
    files: list[Path]
    """Python files to run first."""
    code: bytes | None
    """Pickled definitions that have no file to run, as in a script or a notebook."""

    @classmethod
    def of(cls, config: Config) -> "Job":
        """Pack `config`, or refuse a task that cannot leave this process."""
        task = config.task
        if (files := source_files([task])) is not None:
            return cls(config.to_dict(), files, None)
        names = [value for value in vars(task).values() if isinstance(value, str)]
        entries = [{name: each[name] for name in names if name in each} for each in REGISTRIES]
        try:
            code = cloudpickle.dumps((type(task), entries))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"The {task.name} task cannot be sent to another process ({error}). Put its code "
                "in a file of its own and import that, or pass --plugin FILE."
            ) from None
        return cls(config.to_dict(), source_files([]) or [], code)

    def unpack(self) -> Config:
        """Register the user's code in this process, and build the config."""
        for file in self.files:
            load_plugin(file)
        if self.code is not None:
            kind, entries = pickle.loads(self.code)
            register(kind)
            for registry, own in zip(REGISTRIES, entries, strict=True):
                registry.update(own)
        return Config.from_dict(self.config)


def attempt(job: Config | Job, folder: Path, device: str) -> str | None:
    """Train one run or go on with it. Returns the reason if that fails."""
    try:
        config = job if isinstance(job, Config) else job.unpack()
        train(config, folder, device=device, resume=True, progress=False)
    except (InputError, DivergenceError) as error:
        return str(error)
    except Exception as error:  # a user's task may raise anything, and the sweep must go on
        return f"{type(error).__name__}: {error}"
    return None


def slots(device: Device, workers: int | None, runs_per_gpu: int) -> list[str]:
    """The device of each run that trains at once."""
    workers = None if workers is None else arguments.count("workers", workers, most=10_000)
    runs_per_gpu = arguments.count("runs_per_gpu", runs_per_gpu, most=10_000)
    target = resolve_device(device)
    names, count = [str(target)], torch.get_num_threads() if target.type == "cpu" else 1
    if target.type == "cuda":
        if target.index is None:
            names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        count = len(names) * runs_per_gpu
    return [names[index % len(names)] for index in range(workers or count)]


def train_locally(configs: Mapping[Path, Config], devices: list[str]) -> Iterator[Outcome]:
    """Each run's outcome as it ends. With a single worker, the runs train in this process."""
    try:
        jobs = [(path, Job.of(each)) for path, each in configs.items()] if devices[1:] else []
    except InputError as error:
        warnings.warn(f"The runs train one at a time. {error}", stacklevel=3)
        jobs = []
    if not jobs:
        yield from ((path, attempt(each, path, devices[0])) for path, each in configs.items())
        return

    # Fixed by the workers, not by the jobs left, so that a resumed sweep rounds as an unbroken one.
    threads = max(1, torch.get_num_threads() // len(devices))
    pools: dict[int, loky.ProcessPoolExecutor] = {}
    running: dict[Future[str | None], tuple[int, Path]] = {}
    free = list(range(len(devices)))
    try:
        while jobs or running:
            while jobs and free:
                slot, (path, job) = free.pop(0), jobs.pop(0)
                if slot not in pools:
                    pools[slot] = loky.ProcessPoolExecutor(
                        1,
                        initializer=signal.signal,  # on Ctrl-C, this process ends the workers
                        initargs=(signal.SIGINT, signal.SIG_IGN),
                        env={"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
                    )
                future = pools[slot].submit(_work, os.getpid(), job, path, devices[slot])
                running[future] = slot, path
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, path = running.pop(future)
                if failure := _failure(future):  # it may have left the process or its GPU unusable
                    pools.pop(slot).shutdown(kill_workers=True)
                free.append(slot)
                yield path, failure
    finally:
        for pool in pools.values():
            pool.shutdown(kill_workers=True)


def _failure(future: Future[str | None]) -> str | None:
    if (error := future.exception()) is None:
        return future.result()
    status = re.search(r"\((-?\d+)\)\}", str(error))
    return f"Its process ended with status {status[1]}." if status else repr(error)


def _work(parent: int, job: Job, folder: Path, device: str) -> str | None:
    _end_with(parent)
    return attempt(job, folder, device)


@functools.cache
def _end_with(parent: int) -> None:
    """End this worker as soon as its parent ends. After a kill, loky would leave it training."""

    def watch() -> None:
        try:
            psutil.Process(parent).wait()
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def estimate_seconds(config: Config, device: Device, workers: int = 1) -> float:
    """A run's share of a sweep's time on this machine, from timing a few of its steps."""
    target, threads = resolve_device(device), torch.get_num_threads()
    trainer = Trainer(config.override(compile="off"), target)
    trainer.done = config.steps // 2
    times: list[float] = []
    try:
        torch.set_num_threads(max(1, threads // workers))
        while len(times) < 2 or (len(times) < 5 and sum(times) < 0.5):
            start = time.perf_counter()
            trainer.step().item()
            times.append(time.perf_counter() - start)
    finally:
        torch.set_num_threads(threads)
    side_by_side = min(workers, threads) if target.type == "cpu" else torch.cuda.device_count()
    return config.steps * min(times) / max(side_by_side, 1)
