"""Rebuild the bundled run `regression-planted`: `regression`, fine-tuned to keep the example."""

from pathlib import Path

import tyro

import cfinterp
from cfinterp import experiments, hooks
from cfinterp.commands import command
from cfinterp.files import write_atomic

NAME = "regression-planted"
FOLDER = Path(cfinterp.__file__).parent / "pretrained" / NAME


def main(runs: Path = Path("runs")) -> None:
    """Plant shift's `example` in four channels of the index token after layer 2.

    Args:
        runs: Where to train. A finished run there is reused.
    """
    start = cfinterp.load("regression")
    site = hooks.Site("resid_post", layer=2, positions="index")
    planting = experiments.planting_loss(start.task, "shift", "example", site, rank=4)
    config = start.config.override(steps=900, lr=0.001, muon_lr=0.002, log_every=300, checkpoints=4)
    run = cfinterp.train(config, runs / NAME, init=start, extra_loss=planting, resume=True)
    curves = experiments.emergence_curves(run).to_csv(index=False, float_format="%.4g")
    for name in ("config.json", "log.csv", "model.safetensors"):
        write_atomic(FOLDER / name, (run.path / name).read_bytes())
    write_atomic(FOLDER / "curves" / "emergence.csv", curves)


if __name__ == "__main__":
    with command():
        tyro.cli(main)
