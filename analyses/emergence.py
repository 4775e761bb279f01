"""When did the model learn it? Behaviour, heads and probes over a run's checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import pandas as pd

import cfinterp
from analyses._reports.glossary import score_name
from analyses._reports.study import NameOrModel, StudyOptions, launch, run_study
from analyses._reports.subject import open_run, run_report, train_quick
from analyses._reports.words import listed, predictor_name
from cfinterp import experiments, plots
from cfinterp.errors import require

RISE = 0.1
measure = experiments.emergence_curves


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    run: NameOrModel | None = None
    """A run folder, or a bundled run for its stored curves. By default regression-quick is trained."""


def analyse(run: NameOrModel = "regression", **options: Any) -> plots.Report:
    """Measure a run's behaviour, heads and probes at each of its checkpoints.

    Args:
        run: A `Run`, or the name of a bundled run or a run folder. A bundled
            run keeps no checkpoints, so its stored curves are drawn.
        **options: Any field of `Options`, such as `seed`.

    Returns:
        The report, with the tables `emergence` and `onsets`.
    """
    return run_study(Options, study, run=run, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    if options.run is None:
        run = train_quick("regression", options, dense_checkpoints=True)
    else:
        run = open_run(options.run, options)
    table = measure(run, options.seed) if len(run.checkpoints) > 1 else run.curves("emergence")
    require(len(table), f"{run.path} has no checkpoints. Give a folder from `cfinterp train`.")
    report = run_report("Emergence over training", run)
    inside = "its heads' attention and " if run.config.model.has_attention else ""
    report.introduce(
        f"This report follows the model through training. It measures the model's behaviour, "
        f"{inside}what a probe can read from it, and asks when each of them appears."
    )
    report.tables["emergence"] = table
    onsets = report.tables["onsets"] = experiments.emergence_onsets(table, RISE)
    report.results["onsets"] = onsets.astype(object).where(onsets.notna(), None).to_dict("records")
    risen = onsets.dropna(subset="halfway_by_step").sort_values(["past_from", "below_until"])
    report.results["order"] = before = [
        (early.measure, late.measure)
        for early, late in permutations(risen.itertuples(), 2)
        if early.past_from <= late.below_until
    ]
    report.findings += _order(risen, before) + [_course(row) for _, row in onsets.iterrows()]
    if len(run.checkpoints) <= 1:
        report.findings.append(
            "These curves were measured on the run's checkpoints and stored with it."
        )
    _draw(report, run, table, onsets)
    return report


def _course(onset: pd.Series) -> str:
    whose = onset["line"].replace("model", "the model")
    spec = ".3g" if onset["measure"] == "error" else "z.2f"
    text = (
        f"The {_title(onset['measure'])} {'after' if 'layer' in whose else 'of'} {whose} goes from "
        f"{onset['untrained']:{spec}} to {onset['final']:{spec}}"
    )
    if pd.isna(onset["halfway_by_step"]):
        return f"{text}, which is no clear {'gain' if onset['measure'] == 'error' else 'rise'}."
    return (
        f"{text}, and passes halfway between steps {onset['below_until']:,} and "
        f"{onset['past_from']:,}."
    )


def _order(risen: pd.DataFrame, before: list[tuple[str, str]]) -> list[str]:
    """Which comes first. `before` has the pairs of measures whose order is clear."""
    names = {row.measure: _role(row.measure, row.line) for row in risen.itertuples()}
    if len(names) < 2:
        return []
    if not before:
        return [
            f"T{listed(names.values())[1:]} cannot be told apart in time. Each "
            f"passes halfway between steps {risen['below_until'].min():,} and "
            f"{risen['past_from'].max():,}, and none is clearly past it for good while another is "
            "clearly short of it."
        ]
    leaders: dict[tuple[str, ...], list[str]] = {}
    for measure, name in names.items():
        if later := tuple(names[late] for early, late in before if early == measure):
            leaders.setdefault(later, []).append(name)
    sentences = []
    for later, early in leaders.items():
        verb = "come" if len(early) > 1 else "comes"
        first = " first," if len(early) + len(later) == len(names) else ""
        sentences.append(f"T{listed(early)[1:]} {verb}{first} before {listed(later)}.")
    if len(before) < math.comb(len(names), 2):
        sentences.append("No other pair can be told apart at these checkpoints.")
    if any(names[late] == "the probe" for _, late in before):
        sentences.append(
            "The probe's lag may come from its scale, if it is scored by R²: a squared correlation "
            "passes halfway later than the correlation itself."
        )
    return [" ".join(sentences)]


def _role(measure: str, line: str) -> str:
    if line == "model":
        return f"the behaviour ({_title(measure)})"
    if line.startswith("head"):
        return f"the {_title(measure).removesuffix('score')}{line}"
    return "the probe"


def _title(measure: str) -> str:
    if measure.endswith(" score"):
        return score_name(measure.removesuffix(" score"))
    return {"correct": "share of correct programs"}.get(measure, measure)


def _unit(title: str) -> str:
    if title.startswith("probe"):
        return "probe score"
    return "attention" if title.endswith(" score") else title


def _draw(
    report: plots.Report, run: cfinterp.Run, table: pd.DataFrame, onsets: pd.DataFrame
) -> None:
    drawn = table[(table["measure"] != "error") | (table["value"] > 1e-9)]
    drawn = drawn.assign(
        measure=drawn["measure"].map(_title), line=drawn["line"].map(predictor_name)
    )
    references = set(drawn.loc[drawn["measure"] == "error", "line"]) - {"model"} | {"control"}
    figure = plots.curves(
        drawn,
        "step",
        "value",
        line="line",
        panel="measure",
        references=references,
        log_x=True,
        log_y=["error"],
        y_title={name: _unit(name) for name in drawn["measure"]},
        highlight=list(dict.fromkeys(["model", *onsets["line"]])),
        columns=1,
    )
    tuned = "started_from" in run.provenance
    start = "model that fine-tuning started from" if tuned else "untrained model"
    heads = "A head score has a line for each head. " if run.config.model.has_attention else ""
    report.section(
        "Over training",
        f"Every checkpoint reads the same prompts, of size {run.task.typical_n}. Step 0 is the "
        f"{start}. {heads}A probe has a line for each layer, and is scored by R² or, for "
        "classes, by accuracy. Its control is the best of the same probes on shuffled labels.",
        figure.update_xaxes(matches="x"),
    )
    report.section(
        "What comes first?",
        "A measure is said to appear when it passes half of its rise from step 0 to the "
        "last step. One comes before another if it is clearly past that mark for good while "
        "the other is still clearly short of it, and has never been clearly past it. This is the "
        "order in one training run, and another seed may differ."
        + (
            " A head may be of use long before half of its final attention is in place."
            if run.config.model.has_attention
            else ""
        )
        + (
            " The error's halfway is measured from the worst reference predictor."
            if "error" in set(onsets["measure"])
            else ""
        ),
    )
    report.show(
        onsets.assign(measure=onsets["measure"].map(_title)).rename(columns={"untrained": "first"}),
        printed=True,
        columns={
            "line": "The line of that measure that ends best.",
            "first": "Its value at step 0.",
            "final": "Its value at the last checkpoint.",
            "halfway_by_step": "The first checkpoint from which it stays past halfway. It is empty "
            f"unless the rise is clearly more than {RISE}.",
            "below_until": "The last checkpoint at which its whole interval is short of halfway, "
            "before it is first clearly past that mark.",
            "past_from": "The first checkpoint from which its whole interval stays past halfway.",
        },
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("emergence", Options, study, arguments)


if __name__ == "__main__":
    main()
