"""`cfinterp probe`: a file-driven experiment and its report."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro

from cfinterp import plots
from cfinterp.commands import announce
from cfinterp.devices import describe_device, resolve_device
from cfinterp.errors import require
from cfinterp.plots.export import check_pdf_export, write_pdfs
from cfinterp.plots.report import check_writable
from cfinterp.probes.probe_ably.config import read_plan
from cfinterp.probes.probe_ably.running import run_plan

COMPLEXITY = {"nuclear": "nuclear norm", "mlp": "parameters"}
CONTROLS = {
    "memorisation": "a random label for each row, scored on the training split",
    "supplied": "the supplied labels, scored on the test split",
}
INTRODUCTION = (
    "Which representation makes a task's labels easiest to read? Probes of many sizes are fitted to "
    "predict the labels from each representation, and are scored on rows that they were not fitted "
    "on. A large probe can learn a task by itself, so each is also fitted to a control. A good "
    "representation gives high accuracy and high selectivity even to simple probes."
)
TERMS = {
    "control": "Labels that the representation should say nothing about.",
    "selectivity": "A probe's accuracy on the task minus its accuracy on the control.",
    "hypervolume": "The area under the best accuracy reached at or below each complexity, from 0 to "
    "1. It is high if simple probes already do well.",
    "nuclear probe": "A linear probe with a penalty on its nuclear norm.",
    "nuclear norm": "The sum of the singular values of a linear probe's weights: its complexity.",
    "mlp probe": "A probe with hidden layers. Its complexity is its number of parameters.",
}


@dataclass(frozen=True)
class Options:
    """Probe representations in files. Probe-Ably's configs and TSVs run unchanged."""

    config: tyro.conf.Positional[Path]
    """A JSON config."""
    out: Path
    """The folder for the report and probes.csv."""
    params: tuple[Path, ...] = ()
    """Parameter files. Those in a config/params folder here or above the config are read too."""
    pdf: bool = False
    """Also write each figure as a PDF. Needs the pdf extra and Chrome or Chromium."""
    seed: int = 0
    """Seeds the split, the controls, the settings and the training."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""


def main(words: list[str]) -> None:
    """Run the experiment and write its report."""
    options = tyro.cli(Options, args=words, prog="cfinterp probe")
    require(options.seed >= 0, f"--seed must be 0 or more, not {options.seed}.")
    device = resolve_device(options.device)
    check_writable(options.out)
    if options.pdf:
        check_pdf_export()
    plan = read_plan(options.config, options.params, options.seed)
    table, notes = run_plan(plan, options.seed, device, announce)
    report = plots.Report(
        "Probing report",
        f"{options.config.name}; {len(plan.settings)} probes for each representation",
    )
    report.introduce(INTRODUCTION)
    report.define(TERMS, columns=dict.fromkeys(("low", "high"), "The hypervolume's 95% interval."))
    report.tables["probes"] = table
    report.results |= {"parameter_files": plan.parameter_files, "summary": []}
    report.results |= {"device": str(device), "hardware": describe_device(device)}
    for note in notes:
        report.warn(note)
    for task, rows in table.groupby("target", sort=False):
        _task(report, str(task), rows)
    report.save(options.out, dataclasses.asdict(options))
    if options.pdf:
        write_pdfs(report.figures, options.out)


def _task(report: plots.Report, task: str, table: pd.DataFrame) -> None:
    about = table.drop_duplicates("model")
    for column, what, why in (
        ("dim", "dimensions", "wider ones are easier to fit and give a probe more parameters"),
        ("rows", "numbers of rows", "they are not scored on the same examples"),
        ("control_kind", "controls", "their selectivities do not measure the same thing"),
    ):
        if about[column].nunique() > 1:
            listed = ", ".join(about["model"] + ": " + about[column].astype(str))
            report.warn(f"{task}: the representations have different {what} ({listed}), so {why}.")
    controls = "; or ".join(CONTROLS[kind] for kind in about["control_kind"].unique())
    summary, collapsed = [], []
    for probe, rows in table.groupby("probe", sort=False):
        axis = COMPLEXITY.get(str(probe), "complexity")
        drawn = rows[rows["metric"] != "hypervolume"].rename(columns={"complexity": axis})
        report.section(
            f"{task}: {probe} probes",
            f"Each point is one probe, and each line one representation. The control is {controls}.",
            plots.curves(drawn, axis, "score", line="model", panel="metric", log_x=True),
        )
        for name, own in rows.groupby("model", sort=False):
            by_metric = dict(list(own.sort_values("complexity", kind="stable").groupby("metric")))
            selectivity, area = by_metric["selectivity"]["score"], by_metric["hypervolume"].iloc[0]
            largest = selectivity.iloc[-max(1, len(selectivity) // 4) :].median()
            if largest <= max(selectivity.max() / 2, 0):
                collapsed.append(
                    f"{name} with {probe} probes ({largest:.2f}, peak {selectivity.max():.2f})"
                )
            summary.append(
                {"task": task, "representation": name, "probe": probe}
                | {"hypervolume": area["score"], "low": area["low"], "high": area["high"]}
                | {"median accuracy": by_metric["accuracy"]["score"].median()}
                | {"median selectivity": selectivity.median()}
            )
    if collapsed:
        report.warn(
            f"{task}: selectivity collapses in the most complex probes, so their accuracy may be the "
            f"probe's own work: {'; '.join(collapsed)}."
        )
    report.results["summary"] += summary
    report.show(pd.DataFrame(summary), printed=True)
    for probe, rows in pd.DataFrame(summary).groupby("probe", sort=False):
        own = table[(table["probe"] == probe) & (table["metric"] == "accuracy")]
        spans = own.groupby("model")["complexity"].min().max() <= own["complexity"].max() / 4
        report.findings.append(f"{task}, {probe} probes: {_leader(rows, spans)}")


def _leader(rows: pd.DataFrame, spans: bool) -> str:
    """Unless the grid `spans` down to simple probes, a hypervolume only rewards small weights."""
    ranked = rows.sort_values("hypervolume" if spans else "median accuracy", ascending=False)
    best, others = ranked.iloc[0], ranked.iloc[1:]
    medians = " and ".join(
        f"{name} {best[name]:.2f}" for name in ("median accuracy", "median selectivity")
    )
    if not spans:
        verb = "leads, with" if len(others) else "has"
        return (
            f"{best['representation']} {verb} {medians}. "
            "The grid has too few simple probes to compare hypervolumes."
        )
    place = "the largest, " + (
        "clear of the rest"
        if (best["low"] > others["high"]).all()
        else "within the others' intervals"
    )
    area = f"hypervolume {best['hypervolume']:.2f}" + (f" ({place})" if len(others) else "")
    return f"{best['representation']} has {area}, {medians}."
