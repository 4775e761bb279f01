"""The `cfinterp` command."""

import argparse
from collections.abc import Sequence

from cfinterp import __version__
from cfinterp.cli import probe, sweep, train
from cfinterp.commands import command
from cfinterp.errors import require_choice
from cfinterp.tasks import load_plugin
from cfinterp.training import PRESETS

COMMANDS = {"train": train.main, "sweep": sweep.main, "probe": probe.main}
USAGE = f"""cfinterp COMMAND ... (add --help to any for its options)

  cfinterp train PRESET --out DIR [--resume] [--steps N] [--model.n-layers N] ...
  cfinterp sweep PRESET --out DIR [--grid n_layers=2,4] [--seeds 0 1] [--ray ADDRESS]
  cfinterp probe CONFIG --out DIR

PRESET is a config file, a task's name, or one of: {", ".join(PRESETS)}.
--plugin FILE first runs a Python file of yours that registers a task, a probe or a metric.
`python -m analyses` lists the studies."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line."""
    with command():
        first = argparse.ArgumentParser(usage=USAGE, add_help=False, allow_abbrev=False)
        first.add_argument("--version", action="version", version=__version__)
        first.add_argument("--plugin", action="append", default=[])
        known, words = first.parse_known_args(arguments)
        for file in known.plugin:
            load_plugin(file)
        if not words or words[0] in ("-h", "--help"):
            print(f"usage: {USAGE}")
            return
        require_choice("command", words[0], COMMANDS)
        COMMANDS[words[0]](words[1:])
