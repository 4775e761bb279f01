"""Time and peak memory at the usual size and at ten times it, each in a process of its own."""

import multiprocessing
import resource
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.timing import show, timed
from cfinterp import hooks, load, probes
from cfinterp.training import PRESETS, Trainer

SIZES = {
    "training step, by batch": 16,
    "collect": 2000,
    "streamed ridge": 2000,
    "logistic bank": 6400,
    "ablation sweep": 256,
}


def prepare(case: str, size: int) -> Callable[[], Any]:
    """The work, with its input made."""
    run, sites = load("regression", device="cpu"), ["resid_post", "z"]
    if case.startswith("training"):
        trainer = Trainer(PRESETS["regression-quick"].override(batch_size=size), run.model.device)
        trainer.done = 2000
        return lambda: [trainer.step() for _ in range(10)]
    if case == "logistic bank":
        x = np.random.default_rng(0).standard_normal((16, size, 32), np.float32)
        labels = (x[:4, :, 0].sum(0) > 0) + 2 * (x[4, :, 1] > x[5, :, 2])
        return lambda: probes.fit(dict(enumerate(x)), {"y": labels})
    batch = run.task.sample(size, n=8)
    run.predict(batch[:2])
    return {
        "collect": lambda: hooks.collect(run.model, batch, sites, "query"),
        "streamed ridge": lambda: probes.fit(
            hooks.stream(run.model, batch, sites, "query"), {"u_z": batch.latents["u_z"]}
        ),
        "ablation sweep": lambda: hooks.ablation_sweep(run.model, batch),
    }[case]


def measure(case: str, size: int) -> tuple[float, int]:
    """Seconds, and the process's peak resident megabytes on Linux."""
    return timed(prepare(case, size))[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    rows = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case, size in SIZES.items():
            (once, peak), (tenfold, higher) = (
                pool.apply(measure, (case, k * size)) for k in (1, 10)
            )
            rows.append(
                {
                    "case": case,
                    "size": size,
                    "s": once,
                    "s at 10×": tenfold,
                    "MB": peak,
                    "MB at 10×": higher,
                }
            )
    show(rows)
