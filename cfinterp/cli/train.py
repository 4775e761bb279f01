"""`cfinterp train`: one run."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from cfinterp.commands import command
from cfinterp.errors import require
from cfinterp.training import PRESETS, Config, train
from cfinterp.training.distributed import launched_rank
from cfinterp.training.presets import resolve_config

UNPREFIXED = tyro.conf.arg(name="")


@dataclass(frozen=True)
class Destination:
    """Where to train."""

    out: Path
    """The run folder."""
    resume: bool = False
    """Go on with the run in --out."""
    overwrite: bool = False
    """Replace the run in --out."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""


def main(words: list[str]) -> None:
    """Train the preset named first, with the fields that the flags change."""
    source, *flags = (
        ["regression-quick", *words] if words in (["-h"], ["--help"]) else words or ["-"]
    )
    require(
        not source.startswith("-"),
        f"Name what to train first: cfinterp train PRESET --out DIR. Presets: {', '.join(PRESETS)}.",
    )
    config, where = tyro.cli(
        tuple[Annotated[Config, UNPREFIXED], Annotated[Destination, UNPREFIXED]],
        default=(resolve_config(source), Destination(out=tyro.MISSING)),
        args=flags,
        prog=f"cfinterp train {source}",
        description=f"Train {source}. Every default below is its value.",
    )
    with command("Interrupted. Add --resume to the same command to go on."):
        run = train(config, **dataclasses.asdict(where))
    if launched_rank():
        return
    figures = run.task.evaluate(run.model.read_unhooked, 2048)
    for name, figure in figures.items():
        print(f"{name:<25} {figure}")
    print(f"Measured at n = {run.task.typical_n}. Saved in {where.out}.")
