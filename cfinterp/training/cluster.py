"""A sweep's runs on a Ray cluster. Files travel as task arguments and results, not on a disk."""

import logging
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

import torch

from cfinterp.errors import InputError, require, require_choice
from cfinterp.files import write_atomic
from cfinterp.training.config import Config
from cfinterp.training.folder import RunFolder
from cfinterp.training.workers import Job, Outcome, attempt

RETRIES = 3
"""How often Ray starts a run again after losing its worker."""
Files = dict[str, bytes]


def train_on_ray(
    jobs: Mapping[Path, Config], address: str, device: str, runs_per_gpu: int
) -> Iterator[Outcome]:
    """Each job's outcome as it ends. Every node needs cfinterp installed."""
    try:
        import ray
    except ImportError:
        raise InputError('Ray is not installed. In a clone, run: pip install ".[ray]"') from None
    require_choice("device for Ray", device, ("auto", "cpu", "cuda"))
    packed = {path: Job.of(config) for path, config in jobs.items()}
    ours, pending = not ray.is_initialized(), {}
    if ours:
        try:
            _knock(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Ray cluster answers at {address!r} ({error}). Give HOST:PORT of one from "
                "`ray start --head`, ray://HOST:PORT, or auto."
            ) from None
    try:
        gpus = device != "cpu" and ray.cluster_resources().get("GPU", 0) > 0
        require(gpus or device != "cuda", "This Ray cluster has no GPU; use the device cpu.")
        remote = ray.remote(num_cpus=1, num_gpus=gpus / runs_per_gpu, max_retries=RETRIES)(_train)
        for path, job in packed.items():
            plugins = {f"{i}/{file.name}": file.read_bytes() for i, file in enumerate(job.files)}
            pending[remote.remote(job, _pack(path), plugins, "cuda" if gpus else "cpu")] = path
        while pending:
            [ready], _ = ray.wait(list(pending))
            path = pending.pop(ready)
            try:
                failure, contents = ray.get(ready)
                folder = RunFolder(path)
                with folder.locked():
                    if contents:
                        _unpack(contents, folder.staging().path)
                        folder.take_staged()
            except (ray.exceptions.RayError, InputError) as error:
                failure = f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}"
            yield path, failure
    finally:
        for task in pending:
            ray.cancel(task, force=True)
        if ours:
            ray.shutdown()


def _knock(address: str) -> None:
    """Fail at once where nothing listens; Ray itself would retry for minutes."""
    if address not in ("auto", "local"):
        place = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((place.hostname or "", place.port or 6379), timeout=5).close()


def _train(job: Job, start: Files, plugins: Files, device: str) -> tuple[str | None, Files]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="cfinterp-") as scratch:
        folder = Path(scratch) / "run"
        _unpack(plugins, Path(scratch))
        job = job._replace(files=[Path(scratch) / name for name in plugins])
        _unpack(start, folder)
        return attempt(job, folder, device), _pack(folder)


def _pack(folder: Path) -> Files:
    files = RunFolder(folder).files()
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _unpack(files: Files, folder: Path) -> None:
    for name, content in files.items():
        write_atomic(folder / name, content)
