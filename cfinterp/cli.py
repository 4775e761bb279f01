"""The `cfinterp` command."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
import tyro

from cfinterp import __version__
from cfinterp.commands import command
from cfinterp.errors import require_choice
from cfinterp.tasks import load_plugin
from cfinterp.training import PRESETS, Config, train
from cfinterp.training.presets import resolve_config

UNPREFIXED = tyro.conf.arg(name="")
USAGE = f"""cfinterp train PRESET --out DIR [--resume] [--steps N] [--model.n-layers N] ...

  train   Train a preset, or a config file. `cfinterp train PRESET --help` lists its fields.
          Presets: {", ".join(PRESETS)}

--plugin FILE first runs a Python file of yours that registers a task.
`python -m analyses` lists the studies."""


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


def _train(source: str, flags: list[str]) -> None:
    preset = resolve_config(source)
    config, where = tyro.cli(
        tuple[Annotated[Config, UNPREFIXED], Annotated[Destination, UNPREFIXED]],
        default=(preset, Destination(out=tyro.MISSING)),
        args=flags,
        prog=f"cfinterp train {source}",
        description=f"Train {source}. Every default below is its value.",
    )
    with command("Interrupted. Add --resume to the same command to go on."):
        run = train(config, **dataclasses.asdict(where))
    with torch.no_grad():
        figures = run.task.evaluate(run.model.fused, 2048)
    for name, figure in figures.items():
        print(f"{name:<20}{figure}")
    print(f"Measured at n = {run.task.typical_n}. Saved in {where.out}.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line."""
    with command():
        first = argparse.ArgumentParser(usage=USAGE, add_help=False, allow_abbrev=False)
        first.add_argument("--version", action="version", version=__version__)
        first.add_argument("--plugin", action="append", default=[])
        known, words = first.parse_known_args(arguments)
        for file in known.plugin:
            load_plugin(file)
        if words and not words[0].startswith("-"):
            require_choice("command", words[0], COMMANDS)
        if len(words) < 2 or words[0] not in COMMANDS or words[1].startswith("-"):
            asked = not words or bool({"-h", "--help"} & set(words))
            print(f"usage: {USAGE}", file=sys.stdout if asked else sys.stderr)
            sys.exit(0 if asked else 2)
        COMMANDS[words[0]](words[1], words[2:])


COMMANDS = {"train": _train}
