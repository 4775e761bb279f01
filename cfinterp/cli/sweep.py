"""`cfinterp sweep`: a grid of runs."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from cfinterp.commands import command
from cfinterp.errors import require
from cfinterp.plots.report import print_table
from cfinterp.training import sweep


@dataclass(frozen=True)
class Options:
    """Train a grid of configs × seeds into one folder. Run it again to go on after a stop."""

    presets: tyro.conf.Positional[tuple[str, ...]]
    """Presets, config files or names of tasks."""
    out: Path
    """The folder for the runs and sweep.csv."""
    grid: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """FIELD=VALUE,VALUE,... for each field to set or vary, such as n_layers=2,4 kind=full,attn_only."""
    seeds: tuple[int, ...] | None = None
    """By default the preset's own."""
    device: str = "auto"
    """auto, cpu, cuda (every GPU), cuda:N or mps."""
    workers: int | None = None
    """Runs that train at once: by default one a core, or --runs-per-gpu a GPU."""
    runs_per_gpu: int = 4
    """Small runs leave most of a GPU idle, so several share one."""
    ray: str | None = None
    """The address of a Ray cluster to train on."""


def main(words: list[str]) -> None:
    """Run the sweep, print its table, and exit with 1 if any run failed."""
    options, grid = tyro.cli(Options, args=words, prog="cfinterp sweep"), {}
    for axis in (axis for group in options.grid for axis in group):
        name, _, values = axis.partition("=")
        name = name.replace("-", "_")
        require(name and values, f"Write --grid as FIELD=VALUE,VALUE, not {axis!r}.")
        require(name not in grid, f"--grid has {name} twice. List its values once: {name}=A,B.")
        grid[name] = [_value(text) for text in re.split(r",(?![^\[]*\])", values)]
    with command("Interrupted. Run the same command to go on."):
        table = sweep(
            options.presets,
            options.out,
            grid=grid,
            seeds=options.seeds,
            device=options.device,
            workers=options.workers,
            runs_per_gpu=options.runs_per_gpu,
            ray=options.ray,
        )
    hidden = [
        "message",
        "path",
        "device",
        "step",
        "seconds",
        *(n for n in table if n.endswith("_error")),
    ]
    print_table(table.drop(columns=hidden, errors="ignore"))
    print(f"Table: {options.out / 'sweep.csv'}")
    if failed := (table["status"] == "failed").sum():
        sys.exit(
            f"error: {failed} of {len(table)} runs failed. The table's message column says why."
        )


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return float(text) if re.fullmatch(r"-?\.\d+(e-?\d+)?", text) else text
