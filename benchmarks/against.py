"""The same work in this checkout and in another, such as an earlier release.

Each checkout runs in a process of its own. They take turns, so that a machine whose speed drifts
slows both alike.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Literal

import tyro

from benchmarks.timing import show
from cfinterp.training import PRESETS

STEP = """
from cfinterp.training import PRESETS, distributed, trainer
config = PRESETS[sys.argv[1]].override(precision=sys.argv[2], batch_size=int(sys.argv[3]))
group = getattr(distributed, "ProcessGroup", None) or distributed.Team
loop = trainer.Trainer(config, group(torch.device("cpu")))
loop.done = config.steps * 3 // 4  # past the curriculum, so that steps are of full length
warm = work = loop.step
calls, numbers = 4, lambda _: []
"""
PATCH = """
work = lambda **only: hooks.patch(model, clean, corrupt, positions=positions, **only)
warm, calls, numbers = lambda: work(layers=[last]), 1, lambda table: table["effect"].tolist()
"""
REGRESSION = """
run = cfinterp.load("regression", device="cpu")
pairs, model, last = run.task.pairs(256, "index", n=35), run.model, 3
clean, corrupt, positions = pairs.base, pairs.source, ["index", "query"]
"""
GPT2 = """
model, last, positions = cfinterp.models.load_pretrained("gpt2", "cpu"), 11, -1
clean, corrupt = (
    [f"When Mary and John went to the {place}, {name} gave a drink to" for place in
     ("store", "park", "beach", "market")] for name in ("John", "Mary")
)
"""
STUDY = """
import importlib
study = importlib.import_module("analyses.{}")
work, warm, calls, numbers = lambda: study.analyse({}), lambda: None, 1, lambda _: []
"""
WORK = {
    "algorithms": STUDY.format("algorithms", "n=16"),
    "gpt2": STUDY.format("induction_heads", "'gpt2'"),
    "step": STEP,
    "patch": REGRESSION + PATCH,
    "patch-gpt2": GPT2 + PATCH,
}
WORKER = """
import json, sys, time, torch, cfinterp, cfinterp.models
from cfinterp import hooks
{}
for _ in sys.stdin:
    time.sleep(0.02)  # the other process's threads spin for a moment before they rest
    warm()
    start = time.perf_counter()
    for _ in range(calls):
        result = work()
    print(json.dumps([(time.perf_counter() - start) / calls, numbers(result)]), flush=True)
"""


def main(
    other: tyro.conf.Positional[Path],
    work: Literal["step", "patch", "patch-gpt2", "algorithms", "gpt2"] = "step",
    preset: str = "regression-quick",
    precision: str = "auto",
    rounds: int | None = None,
) -> None:
    """Time the work on the CPU, in both checkouts by turns.

    Args:
        other: The root of the other checkout, as `git worktree add` makes it.
        work: A training step; patching each head of the regression run at the index and the query,
            on 256 prompts of 35 examples; or patching each head of GPT-2 at the last token;
            `analyses.algorithms --n 16`; or `analyses.induction_heads --model gpt2`.
        preset: What to train. Both checkouts take the batch size that it has in this one.
        precision: The preset's precision.
        rounds: The turns that each checkout takes: by default 60 for steps, and else 3.
    """
    if not (other / "cfinterp").is_dir():
        sys.exit(f"{other} is not a checkout of cfinterp.")
    batch_size = str(PRESETS[preset].batch_size)
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER.format(WORK[work]), preset, precision, batch_size],
            cwd=root,
            env={**os.environ, "PYTHONPATH": str(root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for root in (Path(__file__).resolve().parents[1], other.resolve())
    ]

    def turn(worker: subprocess.Popen[str]) -> tuple[float, list[float]]:
        assert worker.stdin and worker.stdout
        print(file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    with workers[0], workers[1]:
        count = rounds or (60 if work == "step" else 3)
        turns = [[turn(worker) for worker in workers] for _ in range(count)]
    ratios = sorted(theirs[0] / ours[0] for ours, theirs in turns)
    ours, theirs = (statistics.median(each[side][0] for each in turns) for side in (0, 1))
    row = {"s here": ours, "s there": theirs, "median ratio": statistics.median(ratios)}
    spread = {"quartiles": f"{ratios[count // 4]:.2f} to {ratios[3 * count // 4]:.2f}"}
    gaps = [abs(a - b) for a, b in zip(turns[0][0][1], turns[0][1][1], strict=True)]
    show([row | spread | ({"largest gap": max(gaps)} if gaps else {})])


if __name__ == "__main__":
    tyro.cli(main)
