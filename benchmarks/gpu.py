"""On a GPU: agreement with the CPU, speed at the paper's size, and five minutes on its problem."""

import torch
import tyro

from benchmarks.timing import median_seconds, show, timed
from benchmarks.training import late_step, plain_loop
from cfinterp import load
from cfinterp.commands import command
from cfinterp.devices import resolve_device
from cfinterp.training import PRESETS, Trainer, bundled_names

SWITCHES = {
    "everything on": {},
    "no CUDA graphs": {"cuda_graphs": False},
    "not compiled": {"compile": "off"},
    "TF32": {"precision": "tf32"},
    "everything off": {"compile": "off", "precision": "float32", "fused_optimizer": False},
}


def main(
    device: str = "cuda", seconds: float = 300, repeats: int = 30, shrink: bool = False
) -> None:
    """Run all three. `shrink` takes tiny models, to try this script on a CPU."""
    target, rows = resolve_device(device), []
    small = {"n_layers": 1, "d_model": 16, "n_heads": 2, "batch_size": 4} if shrink else {}
    for name in bundled_names():
        here, there = load(name, device="cpu"), load(name, device=target)
        batch = here.task.sample(64)
        gap = here.model.read_unhooked(batch) - there.model.read_unhooked(batch).cpu()
        rows.append({"run": name, "largest difference from the CPU": gap.abs().max().item()})
    show(rows, device)

    paper = PRESETS["regression-paper"].override(**small)
    plain = median_seconds(plain_loop(paper, target)[1], repeats)
    rows = [{"loop": "plain", "steps a second": 1 / plain, "ratio": 1.0}]
    for name, switches in SWITCHES.items():
        trainer = late_step(paper.override(**switches), target)  # type: ignore[arg-type]
        own = median_seconds(lambda t=trainer: [t.step() for _ in range(repeats)], 1) / repeats  # type: ignore[misc]
        rows.append({"loop": name, "steps a second": 1 / own, "ratio": plain / own})
    show(rows, device)

    config = PRESETS["regression-5d"].override(**{"d_model": 192, "batch_size": 128} | small)
    step = median_seconds(late_step(config, target).step, repeats)
    trainer = Trainer(config.override(steps=max(int(0.8 * seconds / step), 1)), target)
    taken, _ = timed(lambda: [trainer.step() for _ in range(trainer.config.steps)])
    with torch.no_grad():
        share = trainer.task.evaluate(trainer.model.read_unhooked, 4096)["share"]
    show(
        [{"steps": trainer.done, "seconds": taken, "share at E = 5, n = 35": f"{share:.3f}"}],
        device,
    )


if __name__ == "__main__":
    with command():
        tyro.cli(main)
