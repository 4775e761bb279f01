"""Does a grid-world model track the hidden states, or does the probe work them out?"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pandas as pd

import cfinterp
from analyses._reports.mediation_views import (
    QUESTION,
    TERMS,
    draw_curves,
    draw_final,
    draw_maps,
    draw_twin,
)
from analyses._reports.study import NameOrModel, StudyOptions, launch, run_study
from analyses._reports.subject import open_run, run_report
from analyses._reports.words import report_behaviour
from cfinterp import experiments, hooks, plots
from cfinterp.commands import announce
from cfinterp.errors import require

SHOWN = 8
FIRST = [
    "model",
    "step",
    "measurement",
    "probe",
    "target",
    "baseline",
    "accuracy",
    "baseline_accuracy",
    "mediated",
    "low",
    "high",
]


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    model: NameOrModel = "gridworld"
    """A bundled run or a run folder."""
    train: bool = False
    """Train gridworld-quick, and study that."""
    twin: NameOrModel | None = None
    """A run trained on a baseline's dynamics. The bundled gridworld has its own: gridworld-cycle."""
    scale: Literal["smoke", "quick", "paper"] = "quick"
    """quick shortens the probes' training. paper runs the whole grid on every checkpoint."""
    checkpoints: int = 0
    """At the quick scale, also probe about this many of a run folder's checkpoints."""


def analyse(model: NameOrModel = "gridworld", **options: Any) -> plots.Report:
    """Test whether a grid-world model tracks the hidden states of its programs.

    Args:
        model: A `Run`, or the name of a bundled run or a run folder.
        **options: Any field of `Options`, such as `twin` or `scale`.

    Returns:
        The report, with the tables `mediation` and `mediation_curves`.
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    run = open_run(options.model, options, options.train, "gridworld")
    require(
        options.checkpoints == 0 or (options.checkpoints > 1 and run.checkpoints),
        "--checkpoints takes 2 or more, and a run folder: a bundled run keeps no checkpoints.",
    )
    grid = experiments.GridWorldProbes(run.task, options.scale, options.seed)
    bundled = run.path == cfinterp.training.find_run("gridworld") and run.step > 0
    paired = options.twin or ("gridworld-cycle" if bundled else None)
    twin = open_run(paired, options, task="gridworld") if paired else None

    announce("Probing the final weights")
    final = grid.mediate(run, twin=twin).assign(model="trained", step=run.step)
    announce("Probing the untrained model")
    untrained = grid.mediate(run.untrained(), ["cycle"]).assign(model="untrained", step=0)
    announce("Probing each layer")
    maps = grid.by_component(run).assign(model="trained", step=run.step)
    curves, source = _curves(grid, run, options)

    report = run_report("Latent causal probing", run)
    report.introduce(QUESTION)
    report.define(TERMS)
    figures = run.task.evaluate(partial(hooks.predict, run.model), 1024, options.seed)
    table = pd.concat([final, untrained, maps], ignore_index=True)
    report.tables["mediation"] = table[list(dict.fromkeys([*FIRST, *table]))]
    draw_final(report, final, untrained, grid.task)
    if twin:
        draw_twin(report, final, final.dropna(subset="effect")["baseline"].iloc[0])
    report_behaviour(report, figures, run.task.typical_n)
    if len(curves):
        curves = report.tables["mediation_curves"] = curves.assign(model="trained")
        draw_curves(report, curves, source)
    else:
        report.section(
            "Over training", "To probe a run folder's checkpoints too, add --checkpoints 6."
        )
    draw_maps(report, maps, run.config.model.recurrent)
    grids, actions = zip(*(grid.task.written(grid.programs, i) for i in range(SHOWN)), strict=True)
    markers = grid.programs.latents["markers"][:SHOWN, 0]
    report.section(
        "Programs, step by step",
        f"The first {SHOWN} probe programs, read by a probe that was fitted on the others. On the "
        "right, shading is the probe's probability of each cell, and the arrow is its likeliest "
        "heading. # is a rock, and a number counts the markers in a cell, also under the robot.",
        plots.program_view(grids, actions, grid.read_poses(run, SHOWN), markers=markers),
    )
    if options.scale == "smoke":
        report.warn("The smoke scale only checks that the study runs. Its figures mean nothing.")
    return report


def _curves(
    grid: experiments.GridWorldProbes, run: cfinterp.Run, options: Options
) -> tuple[pd.DataFrame, str]:
    """The measurements over training, and a sentence on where they come from."""
    paper, stored = options.scale == "paper", run.curves("mediation")
    if run.checkpoints and (paper or options.checkpoints):
        announce("Probing the checkpoints")
        curves = grid.over_training(run, run.checkpoints if paper else options.checkpoints)
        return curves, f"They were measured now, at the {options.scale} scale."
    if not paper:
        return stored, "They were measured at the quick scale and stored with the run."
    earlier = [stored[stored["step"] < run.step]] if len(stored) else []
    return (
        pd.concat([*earlier, grid.over_training(run, [run.step])]),
        "The last point was measured now. Any before it were stored, at the quick scale.",
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("latent_causal_probing", Options, study, arguments)


if __name__ == "__main__":
    main()
