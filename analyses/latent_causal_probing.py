"""Does a grid-world model track the hidden states, or does the probe work them out?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd
import torch

import cfinterp
from analyses._mediation import PAPER_BASELINES, Prober, spread_checkpoints
from analyses._mediation_views import draw_curves, draw_final, draw_maps, draw_twin
from analyses._study import StudyOptions, launch
from analyses._subject import describe, open_run
from analyses._words import behaviour
from cfinterp import plots, probes
from cfinterp.commands import working
from cfinterp.errors import InputError, require
from cfinterp.probes.mediation import paper_probes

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

    model: str = "gridworld"
    """A bundled run or a run folder."""
    train: bool = False
    """Train gridworld-quick, and study that."""
    twin: str | None = None
    """A run trained on a baseline's dynamics. The bundled gridworld has its own: gridworld-cycle."""
    scale: Literal["smoke", "quick", "paper"] = "quick"
    """quick shortens the probes' training. paper runs the whole grid on every checkpoint."""
    checkpoints: int = 0
    """At the quick scale, also probe about this many of a run folder's checkpoints."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    run = open_run(options.model, options, options.train, "gridworld")
    prober, report = (
        Prober(run, options.scale, options.seed),
        plots.Report("Latent causal probing", describe(options.model, run)),
    )
    require(
        options.checkpoints == 0 or (options.checkpoints > 1 and run.checkpoints),
        "--checkpoints takes 2 or more, and a run folder: a bundled run keeps no checkpoints.",
    )
    paired = options.twin or (
        "gridworld-cycle" if options.model == "gridworld" and not options.train else None
    )
    twins = _twin(paired, run, prober, options) if paired else {}
    report.findings.append(behaviour(run.evaluate(1024, options.seed), run.task.typical_n))

    working("Probing the final weights")
    features = prober.layer_mean(run)
    final = prober.mediate(features, dict.fromkeys([*PAPER_BASELINES, *twins]), twins=twins)
    final = final.assign(model="trained", step=run.step)
    working("Probing an untrained copy")
    blank = prober.layer_mean(cfinterp.load(run.path, step=0, device=options.device))
    untrained = prober.mediate(blank, ["cycle"]).assign(model="untrained", step=0)
    working("Probing each layer and head")
    maps = prober.maps(run).assign(model="trained", step=run.step)
    if run.checkpoints and (options.scale == "paper" or options.checkpoints > 1):
        steps = (
            run.checkpoints
            if options.scale == "paper"
            else spread_checkpoints(run, options.checkpoints)
        )
        curves, source = prober.curves(run, steps), f"Measured now, at the {options.scale} scale."
    else:
        curves, source = (
            run.curves("mediation"),
            "These curves were measured at the quick scale and stored with the run.",
        )
        if options.scale == "paper":
            earlier = [curves[curves["step"] < run.step]] if len(curves) else []
            curves = pd.concat([*earlier, prober.curves(run, [run.step])])
            source = (
                "The last point was measured now. Any before it were stored, at the quick scale."
            )
    table = pd.concat([final, untrained, maps], ignore_index=True)
    report.tables["mediation"] = table[list(dict.fromkeys([*FIRST, *table]))]

    draw_final(report, final, untrained, prober.task)
    if twins:
        draw_twin(report, final, next(iter(twins)))
    if len(curves):
        curves = report.tables["mediation_curves"] = curves.assign(model="trained")
        draw_curves(report, curves, source)
    else:
        report.section(
            "Over training", "To probe a run folder's checkpoints too, add --checkpoints 6."
        )
    draw_maps(report, maps)
    _viewer(report, prober, next(iter(features.values())))
    if options.scale == "smoke":
        report.warn("The smoke scale only checks that the study runs. Its figures mean nothing.")
    return report


def _twin(name: str, run: cfinterp.Run, prober: Prober, options: Options) -> dict[str, object]:
    """The twin's features, under the name of the baseline that it was trained on."""
    twin = open_run(name, options, task="gridworld")
    require(
        (twin.config.model, twin.step) == (run.config.model, run.step),
        f"{name} is no twin of {options.model}: it needs the same architecture and number of steps.",
    )
    for baseline, dynamics in prober.dynamics.items():
        if twin.config.task == cfinterp.Config(prober.task).override(dynamics=dynamics).task:
            return {baseline: prober.layer_mean(twin)}
    raise InputError(
        f"{name} is no twin of {options.model}: its task must be the same but for the dynamics of a "
        f"baseline, such as --task.dynamics {' '.join(prober.dynamics['cycle'])}."
    )


def _viewer(report: plots.Report, prober: Prober, features: torch.Tensor) -> None:
    """One program, read by probes that were calibrated on the other programs' bound steps."""
    rows = (prober.bound & (prober.groups > 0)).to(features.device)
    labels = {name: prober.labels[name][rows] for name in ("cell", "heading")}
    probe = paper_probes(int(rows.sum()), examples=prober.scale.examples["main"])["mlp1"]
    bank = probes.fit_bank(
        features[rows],
        labels,
        probe=probe,
        control=None,
        groups=prober.groups[rows.cpu()],
        seed=prober.seed,
    )
    steps, chances = prober.task.n_probe, []
    for name, count in (("cell", prober.task.side**2), ("heading", 4)):
        fitted = bank.get(name)
        chances.append(torch.zeros(steps, count))
        chances[-1][:, list(fitted.classes or ())] = (
            fitted.outputs(features[:steps]).softmax(-1).cpu()
        )
    report.section(
        "One program, step by step",
        "The first probe program. On the right, shading is the probe's probability of each cell and "
        "the arrow its likeliest heading. # is a rock and a number counts markers.",
        plots.program_view(
            *prober.task.written(prober.batch), chances[0][..., None] * chances[1][:, None]
        ),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("latent_causal_probing", Options, study, arguments)


if __name__ == "__main__":
    main()
