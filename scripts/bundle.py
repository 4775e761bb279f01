"""Rebuild a bundled run: train its preset, then keep the final weights and the curves."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import tyro

import cfinterp
from cfinterp import experiments
from cfinterp.commands import command
from cfinterp.files import write_atomic

BUNDLED = Path(cfinterp.__file__).parent / "pretrained"
KEPT = ("config.json", "provenance.json", "log.csv", "model.safetensors")
PROBED = ("gridworld", "gridworld-synthesis")


@dataclass(frozen=True)
class Options:
    """Rebuild cfinterp/pretrained/NAME from the preset of that name."""

    name: tyro.conf.Positional[str]
    runs: Path = Path("runs")
    """Where to train. A run that is there already is resumed."""


def main(options: Options) -> None:
    """Nothing in the package changes until everything is measured."""
    run = cfinterp.train(
        options.name, options.runs / options.name, resume=True, dense_checkpoints=True
    )
    curves = {"emergence": experiments.emergence_curves(run)}
    if options.name in PROBED:
        curves["mediation"] = experiments.GridWorldProbes(run.task).over_training(run, 5)
    folder = BUNDLED / options.name
    shutil.rmtree(folder / "curves", ignore_errors=True)
    for name in filter(lambda name: (run.path / name).exists(), KEPT):
        write_atomic(folder / name, (run.path / name).read_bytes())
    for name, table in curves.items():
        write_atomic(
            folder / "curves" / f"{name}.csv", table.to_csv(index=False, float_format="%.4g")
        )


if __name__ == "__main__":
    with command():
        main(tyro.cli(Options))
