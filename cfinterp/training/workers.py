"""A sweep's runs on this machine: a process a run, so that a crash costs that run alone."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from cfinterp.devices import Device, resolve_device
from cfinterp.errors import DivergenceError, InputError, require
from cfinterp.tasks.registry import load_plugin, source_files
from cfinterp.training.config import Config
from cfinterp.training.distributed import Team
from cfinterp.training.loop import train
from cfinterp.training.trainer import Trainer

Outcome = tuple[Path, str | None]
"""A run's folder, and why it failed if it did."""

_CHILD = "from cfinterp.training.workers import serve; serve()"


def attempt(config: Config | dict[str, Any], folder: Path, device: str) -> str | None:
    """Train one run or go on with it. Returns the reason if that fails."""
    try:
        whole = config if isinstance(config, Config) else Config.from_dict(config)
        train(whole, folder, device=device, resume=True, progress=False)
    except (InputError, DivergenceError) as error:
        return str(error)
    except Exception as error:  # a user's task may raise anything, and the sweep must go on
        return f"{type(error).__name__}: {error}"
    return None


def slots(device: Device, workers: int | None, runs_per_gpu: int) -> list[str]:
    """The device of each run that trains at once."""
    require(workers is None or workers >= 1, f"workers must be at least 1, not {workers}.")
    target = resolve_device(device)
    names, count = [str(target)], torch.get_num_threads() if target.type == "cpu" else 1
    if target.type == "cuda":
        if target.index is None:
            names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        count = len(names) * runs_per_gpu
    return [names[index % len(names)] for index in range(workers or count)]


def train_locally(
    jobs: Mapping[Path, Config], device: Device, workers: int | None, runs_per_gpu: int
) -> Iterator[Outcome]:
    """Each job's outcome as it ends. With a single worker, the jobs run in this process."""
    devices = slots(device, workers, runs_per_gpu)
    files = source_files(config.task for config in jobs.values())
    if files is None and len(devices) > 1:
        warnings.warn(
            "Other processes cannot see code defined in a script or notebook, so the runs train "
            "one at a time. Put that code in a file of its own and import it.",
            stacklevel=3,
        )
    if files is None or len(devices) == 1:
        yield from ((path, attempt(config, path, devices[0])) for path, config in jobs.items())
        return

    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for name in devices:
        free.put(name)
    # Fixed by the workers, not by the jobs left, so that a resumed sweep rounds as an unbroken one.
    threads = max(1, torch.get_num_threads() // len(devices))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(threads),
    }
    children: list[subprocess.Popen[str]] = []

    def run(path: Path) -> Outcome:
        name = free.get()
        job = {"config": jobs[path].to_dict(), "folder": str(path), "device": name}
        try:
            with subprocess.Popen(
                [sys.executable, "-c", _CHILD, json.dumps(job), *map(str, files)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment,
                encoding="utf-8",
                start_new_session=True,  # Ctrl-C reaches this process alone, which ends the rest
            ) as child:
                children.append(child)
                said = child.stdout.read() if child.stdout else ""
                status = child.wait()
        finally:
            free.put(name)
        return path, f"Its process ended with status {status}." if status else json.loads(said)

    pool = ThreadPoolExecutor(len(devices))
    try:
        for future in as_completed([pool.submit(run, path) for path in jobs]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.kill()


def serve() -> None:
    """A worker's whole life. It ends as soon as its parent does, however that ends."""

    def watch_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()
    job, answer = json.loads(sys.argv[1]), os.dup(1)
    os.dup2(2, 1)  # whatever a user's task prints must not mix with the answer
    try:
        for file in sys.argv[2:]:
            load_plugin(file)
        failure = attempt(job["config"], Path(job["folder"]), job["device"])
    except InputError as error:
        failure = str(error)
    os.write(answer, json.dumps(failure).encode())


def estimate_seconds(config: Config, device: Device, workers: int = 1) -> float:
    """A run's share of a sweep's time on this machine, from timing a few of its steps."""
    target, threads = resolve_device(device), torch.get_num_threads()
    trainer = Trainer(config.override(compile="off"), Team(target))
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
