"""Rebuild a bundled run: train its preset, then keep the final weights and the curves."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import tyro

import cfinterp
from analyses import emergence
from analyses._mediation import Prober, spread_checkpoints
from cfinterp.commands import command
from cfinterp.files import write_atomic
from cfinterp.training.folder import CONFIG, CURVES, LOG, WEIGHTS
from cfinterp.training.run import BUNDLED

PROBED = ("gridworld", "gridworld-synthesis")


@dataclass(frozen=True)
class Options:
    """Rebuild cfinterp/pretrained/NAME from the preset of that name."""

    name: tyro.conf.Positional[str]
    runs: Path = Path("runs")
    """Where to train. A finished run there is reused."""


def main(options: Options) -> None:
    """Nothing in the package changes until everything is measured."""
    run = cfinterp.train(options.name, options.runs / options.name, resume=True)
    curves = {"emergence": emergence.measure(run, seed=0)}
    if options.name in PROBED:
        curves["mediation"] = Prober(run, "quick", seed=0).curves(run, spread_checkpoints(run, 5))
    folder = BUNDLED / options.name
    shutil.rmtree(folder / CURVES, ignore_errors=True)
    for name in (CONFIG, LOG, WEIGHTS):
        write_atomic(folder / name, (run.path / name).read_bytes())
    for name, table in curves.items():
        write_atomic(
            folder / CURVES / f"{name}.csv", table.to_csv(index=False, float_format="%.4g")
        )


if __name__ == "__main__":
    with command():
        main(tyro.cli(Options))
