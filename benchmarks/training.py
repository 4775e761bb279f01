"""Our training against the same model trained through TransformerLens with the paper's loop."""

import statistics
import time
from collections.abc import Callable

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import median_seconds, show, timed
from cfinterp import Config
from cfinterp.devices import resolve_device, seeded
from cfinterp.models import Model
from cfinterp.training import PRESETS, Trainer


def plain_loop(config: Config, device: torch.device) -> tuple[Model, Callable[[], None]]:
    """One query a sequence, batch 64, Adam at 0.0001, float32, and TransformerLens's own pass."""
    task, generator = config.task.to(device), seeded("plain", device=device)
    model = Model(config.model, task.spec).to(device)
    weights = [w for w in model.lens.parameters() if w.requires_grad]
    optimizer = torch.optim.Adam([*dict.fromkeys(weights), *model.fused.read_in.parameters()], 1e-4)

    def step() -> None:
        batch = task.generate(64, generator)
        outputs = model(batch)[torch.arange(len(batch), device=device), batch.read_at]
        task.loss(outputs, batch, 1.0).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, step


def late_step(config: Config, device: torch.device) -> Trainer:
    """A trainer past its curriculum, so that its steps are of full length."""
    trainer = Trainer(config, device)
    trainer.done = config.steps * 3 // 4
    return trainer


def product_rate(dtype: torch.dtype, device: torch.device) -> float:
    """Operations a second in a large matrix product."""
    square = torch.ones(2048, 2048, dtype=dtype, device=device)
    return 2 * 2048**3 / median_seconds(lambda: square @ square)


def main(device: str = "auto", race: bool = True) -> None:
    """Time steps of regression-quick; then, with `race`, train both ways for equal time."""
    config, target = PRESETS["regression-quick"], resolve_device(device)
    model, plain = plain_loop(config, target)
    trainers = {
        name: late_step(config.override(precision=name), target) for name in ("float32", "auto")
    }
    steps = {"plain": plain, **{name: trainer.step for name, trainer in trainers.items()}}
    rounds = [{name: median_seconds(step, 8) for name, step in steps.items()} for _ in range(5)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in steps}
    rows = [
        {
            "loop": "plain",
            "ms a step": 1000 * seconds["plain"],
            "queries a second": round(64 / seconds["plain"]),
        }
    ]
    for name, trainer in trainers.items():
        with (
            FlopCounterMode(display=False) as counter,
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            trainer.step()
        dtype, queries = (
            torch.bfloat16 if trainer.half else torch.float32,
            trainer.batch().read_at.numel(),
        )
        rate = product_rate(dtype, target)
        rows.append(
            {
                "loop": f"ours, {name} ({dtype})",
                "ms a step": 1000 * seconds[name],
                "queries a second": round(queries / seconds[name]),
                "step ratio": seconds["plain"] / seconds[name],
                "query ratio": seconds["plain"] / seconds[name] * queries / 64,
                "product GFLOP/s": rate / 1e9,
                "share of it": counter.get_total_flops() / seconds[name] / rate,
            }
        )
    show(rows, device)

    paths = late_step(PRESETS["sde"], target)
    count = paths.task.steps_per_draw

    def draw() -> None:
        paths.done += count
        paths.batch()

    whole = median_seconds(lambda: [paths.step() for _ in range(16 * count)], 1) / 16
    print(f"Making data takes {median_seconds(draw, 16) / whole:.0%} of an sde step.\n")
    if race:
        ours = Trainer(config, target)
        allowed, _ = timed(lambda: [ours.step() for _ in range(config.steps)])
        (model, plain), start = plain_loop(config, target), time.perf_counter()
        while time.perf_counter() < start + allowed:
            plain()
        shares = {
            name: ours.task.evaluate(each.read_unhooked, 4096)["share"]
            for name, each in (("ours", ours.model), ("plain", model))
        }
        show(
            [
                {"loop": name, "seconds": allowed, "share": f"{share:.2f}"}
                for name, share in shares.items()
            ],
            device,
        )


if __name__ == "__main__":
    tyro.cli(main)
