"""What each hand-written path through a model gains over the one that would replace it.

A path that gains less than a tenth should be deleted.
"""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import tyro

import cfinterp
from benchmarks.timing import median_seconds, show
from benchmarks.training import late_step
from cfinterp import hooks
from cfinterp.models import Adapter, load_pretrained
from cfinterp.tasks import RepeatedTokens
from cfinterp.training import PRESETS

Work = Callable[[], object]


def without(work: Work, name: str, stand_in: Any) -> tuple[Work, Work]:
    """The work as it is, and with one name in `cfinterp.models` replaced."""
    return work, mock.patch(f"cfinterp.models.{name}", stand_in)(work)


def cases() -> dict[str, tuple[Work, Work]]:
    """For each path, some work that takes it and the same work without it."""
    run, gpt2 = cfinterp.load("regression", device="cpu"), load_pretrained("gpt2", "cpu")
    wide = cfinterp.load("regression-5d", device="cpu")
    model, batch, pairs = run.model, wide.task.sample(256), run.task.pairs(256, "index", n=35)
    few, tokens = run.task.sample(32, n=16), RepeatedTokens.for_model(gpt2).sample(4)
    config, cpu = PRESETS["regression-quick"], torch.device("cpu")
    half, through_lens = late_step(config, cpu).half, cfinterp.load("regression", device="cpu")

    def hooked_pass() -> None:
        with (shape := Adapter(model)).passing(few, grad=True):
            shape.run_blocks(few, [], model.fused.read_in(few))[0].sum().backward()

    steps = {kind: late_step(config.override(kind=kind), cpu).step for kind in ("gru", "elman")}
    return {
        "fused.py: a forward and backward pass": (
            lambda: model.fused(few, half).sum().backward(),
            hooked_pass,
        ),
        "direct.py: patching every head": (
            lambda: hooks.patch(model, pairs, positions="query"),
            without(
                lambda: hooks.patch(through_lens.model, pairs, positions="query"),
                "Adapter.runs_directly",
                lambda _: False,
            )[1],
        ),
        **{
            f"scans.py: a training step, {kind}": without(step, "scans._can_scan", lambda _: False)
            for kind, step in steps.items()
        },
        "products.py: a pass of GPT-2": without(
            lambda: hooks.predict(gpt2, tokens),
            "adapter.fast_products",
            lambda *_: contextlib.nullcontext(),
        ),
        "products.py: a pass of regression-5d": without(
            lambda: hooks.predict(wide.model, batch), "fused.linear", torch.nn.functional.linear
        ),
    }


def main(rounds: int = 5) -> None:
    """Time each case on the CPU, with and without its path by turns."""
    rows = []
    for name, both in cases().items():
        turns = [[median_seconds(work, 3) for work in both] for _ in range(rounds)]
        ours, plain = map(statistics.median, zip(*turns, strict=True))
        rows.append({"case": name, "s": ours, "s without": plain, "ratio": plain / ours})
    show(rows, "cpu")


if __name__ == "__main__":
    tyro.cli(main)
