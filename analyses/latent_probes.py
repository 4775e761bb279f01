"""Probe every layer, head and position of a run for its task's true latent variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from analyses._reports.study import NameOrModel, launch, run_study
from analyses._reports.subject import ModelOptions, subject_with_task
from analyses._reports.words import figure_of
from cfinterp import experiments, plots
from cfinterp.commands import announce
from cfinterp.models import untrained_copy

ROWS = 4096
MARGIN = 0.1
"""A latent is readable where its interval clears the control and the untrained copy by this."""


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Options of this study."""

    prompts: int | None = None
    """By default 4096, or fewer where each prompt gives several rows."""
    probe: str | None = None
    """ridge, logistic, nuclear, mlp or one you registered. By default ridge or logistic."""


def analyse(model: NameOrModel = "regression", **options: Any) -> plots.Report:
    """Probe every layer, head and position of a run for its task's latent variables.

    Args:
        model: A `Run`, or the name of a bundled run or a run folder.
        **options: Any field of `Options`, such as `prompts`, `n` or `probe`.

    Returns:
        The report, with the table `probes`.
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    subject = subject_with_task(options)
    run, task = subject.run, subject.task
    n = task.typical_n if options.n is None else options.n
    glance = task.sample(64, options.seed, n)
    places = [name for name, latents in task.probe_targets(glance).items() if latents]
    widest = max((glance.position(name).shape[1] for name in places), default=1)
    size = (
        subject.size(max(ROWS // widest, 600), 600) if options.prompts is None else options.prompts
    )
    batch, tables = task.sample(size, options.seed, n), []
    blank = run.untrained() if run else untrained_copy(subject.model, options.seed)
    for label, each in (("trained", run or subject.model), ("untrained", blank)):
        announce(f"Probing the {label} model")
        found = experiments.probe_latents(each, batch, probe=options.probe, seed=options.seed)
        tables.append(found.assign(model=label))
    report = subject.report("Latent probes", f"{size:,} prompts of size {n}")
    report.introduce(
        "This report asks where the model holds the task's latent variables, those that the prompt "
        f"does not show. A variable counts as readable where a probe's interval lies {MARGIN} above "
        "both its control and the same probe on the untrained model. A probe shows that a variable "
        "is there, and not that the model uses it."
    )
    report.define({"control": "The same probe, fitted to shuffled labels."})
    report.tables["probes"] = table = pd.concat(tables, ignore_index=True)
    stream = experiments.locate_latents(tables[0], tables[1], MARGIN)
    where = "hidden state" if run and run.config.model.recurrent else "residual stream"
    _draw(report, table, stream, where)
    return report


def _draw(report: plots.Report, table: pd.DataFrame, stream: pd.DataFrame, where: str) -> None:
    keys, first = ["target", "position", "after"], stream[stream["first"]]
    report.results["first_readable"] = first[[*keys, "blocks", "score", "untrained"]].to_dict(
        "records"
    )
    best = stream[stream["best"]].set_index("target").loc[table["target"].unique()].reset_index()
    report.section(
        "The best place for each variable",
        f"Where in the {where} each variable is read best. The place is chosen on validation "
        "prompts and scored on others, so another may score a little higher.",
    )
    report.show(
        best[[*keys, "metric", "score", "low", "high", "untrained", "control"]],
        printed=True,
        columns={
            "target": "The latent variable.",
            "position": "The token whose activations are probed.",
            "after": "The layer whose output is probed. Layers are counted from 0.",
            "score": "The probe's result on held-out prompts, by the metric: r2 is R².",
        },
    )

    inner = table[(table["model"] == "trained") & ~table["site"].str.startswith("resid")]
    inner = inner.assign(
        part=("head " + inner["head"].astype(str)).where(inner["site"] == "z", "MLP")
    )
    parts = [
        word for site, word in (("z", "head"), ("mlp_out", "MLP")) if site in set(inner["site"])
    ]
    for place, (_, peak) in enumerate(best.iterrows()):
        target, metric = peak["target"], "R²" if peak["metric"] == "r2" else "accuracy"
        text = _finding(first[first["target"] == target], peak, metric, where)
        if place < 2:
            report.findings.append(text)
        rows = stream[stream["target"] == target]
        control = rows.assign(model="control", score=rows["control"], low=None, high=None)
        places = rows[["target", "position", "site", "layer", "after"]]
        untrained = places.merge(table[table["model"] == "untrained"])
        lines = pd.concat([rows, untrained, control])
        report.section(
            str(target),
            f"{text} The curves follow the {where}, with a panel for each token.",
            plots.curves(
                lines.rename(columns={"score": metric}),
                "after",
                metric,
                line="model",
                references={"control"},
                panel="position",
                columns=4,
            ).update_yaxes(matches="y"),
        )
        if parts:
            own = inner[inner["target"] == target].rename(columns={"score": metric})
            report.paragraph(
                f"The same probe on the output of each {' and '.join(parts)}:",
                plots.heatmap(
                    own, metric, x="part", panel="position", limits=(0.0, 1.0), columns=2
                ),
            )


def _finding(first: pd.DataFrame, peak: pd.Series, metric: str, where: str) -> str:
    found = [
        f"at {row['position']} after {row['after'].replace('embedding', 'the embedding')} "
        f"({metric} {figure_of(row, 'score'):.2f}, untrained {row['untrained']:z.2f})"
        for _, row in first.iterrows()
    ]
    if found:
        return f"{peak['target']} first becomes readable in the {where} {'; '.join(found)}."
    if peak["decodable"]:
        return (
            f"{peak['target']} can be read from the {where} ({metric} {figure_of(peak, 'score'):.2f}), "
            f"but not clearly better than from the untrained model ({peak['untrained']:z.2f}), so it "
            "is no evidence of what training added."
        )
    return (
        f"For {peak['target']}, no interval in the {where} is {MARGIN} above both the control and "
        f"the untrained model. At the best place its {metric} is {figure_of(peak, 'score'):.2f}, against "
        f"{peak['untrained']:z.2f} untrained."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("latent_probes", Options, study, arguments)


if __name__ == "__main__":
    main()
