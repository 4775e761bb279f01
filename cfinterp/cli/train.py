"""`cfinterp train`: one run."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from cfinterp.errors import require
from cfinterp.stats import UNDEFINED
from cfinterp.training import PRESETS, Config, load, train
from cfinterp.training.distributed import launched_rank
from cfinterp.training.presets import resolve_config

UNPREFIXED = tyro.conf.arg(name="")


@dataclass(frozen=True)
class Destination:
    """Where to train."""

    out: Path
    """The run folder."""
    resume: bool = False
    """Go on with the run in --out. With a larger --steps, extend it once it is finished."""
    overwrite: bool = False
    """Replace the run in --out."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    init: str | None = None
    """Fine-tune this run, a folder or a bundled name, in place of new weights."""
    init_step: int | None = None
    """The checkpoint of --init to start from; by default its latest weights."""
    dense_checkpoints: bool = False
    """Also keep checkpoints wherever a headline figure changes fast."""


def main(words: list[str]) -> None:
    """Train the preset named first, with the fields that the flags change."""
    source, *flags = (
        ["regression-quick", *words] if words in (["-h"], ["--help"]) else words or ["-"]
    )
    require(
        not source.startswith("-"),
        f"Name what to train first: cfinterp train PRESET --out DIR. Presets: {', '.join(PRESETS)}.",
    )
    base = resolve_config(source)
    config, where = tyro.cli(
        tuple[Annotated[Config, UNPREFIXED], Annotated[Destination, UNPREFIXED]],
        default=(base, Destination(out=tyro.MISSING)),
        args=flags,
        prog=f"cfinterp train {source}",
        description=f"Train {source}. Every default below is its value.",
    )
    options = dataclasses.asdict(where)
    step = options.pop("init_step")
    require(step is None or where.init, "--init-step picks a checkpoint of --init; give that too.")
    if where.init is not None:
        options["init"] = load(where.init, step=step, device="cpu")
    # Resuming and fine-tuning tell a value that the user named from the preset's own.
    named = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag[:2] == "--"}
    named = {name.replace(".no_", ".") for name in named}
    for name in named & config.flat().keys():
        options[name] = config.flat()[name]
    run = train(config, **options)
    if launched_rank():
        return
    figures = run.task.evaluate(run.model.read_unhooked, 2048)
    for name, figure in figures.items():
        print(f"{name:<25} {figure}")
    if caveat := figures.get("error", UNDEFINED).caveat:
        print(f"The figure 'error' is fragile. {caveat}")
    print(f"Measured at n = {run.task.typical_n}. Saved in {where.out}.")
