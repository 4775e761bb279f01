"""Find which of a task's rival algorithms a model runs, and where it computes each variable."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

import cfinterp
from analyses._reports import algorithm_words as words
from analyses._reports.study import NameOrModel, launch, run_study
from analyses._reports.subject import ModelOptions, open_run, run_report
from cfinterp import experiments, plots
from cfinterp.commands import announce
from cfinterp.errors import require_choice

CONTROLS = ["untrained", "shuffled", "random", "whole_site"]
FIGURES = ["score", "low", "high"]


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Options of this study."""

    algorithms: tuple[str, ...] | None = None
    """The rivals to compare; by default all that the task lists."""
    sources: tuple[str, ...] | None = None
    """The kinds of source prompt; by default all that the task lists."""
    positions: tuple[str, ...] | None = None
    """The named tokens to search. By default all, and the last two most thoroughly."""
    ranks: tuple[int, ...] | None = None
    """The subspaces' ranks. By default 1 and 4 an output channel, or 4 and half the width for classes."""
    prompts: int | None = None
    """The pairs of prompts for each kind of source; by default 3072."""
    steps: int | None = None
    """The steps of each fit; by default 45, or 90 for classes."""
    quick: bool = False
    """Take seconds: the last two tokens, one rank, one source, and no control that needs a fit."""


def analyse(model: NameOrModel = "regression", **options: Any) -> plots.Report:
    """Find which of a task's rival algorithms a model runs, and where it computes each variable.

    Args:
        model: A `Run`, or the name of a bundled run or a run folder.
        **options: Any field of `Options`, such as `n`, `ranks` or `quick`.

    Returns:
        The report, with the tables `alignments`, `variables`, `comparisons`, `spread`, `joint` and
        `probes`, which `experiments.Verdict` describes.
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    run = open_run(options.model, options, options.train)
    task, n = run.task, run.task.typical_n if options.n is None else options.n
    for name in options.algorithms or ():
        require_choice("algorithm", name, task.algorithms)
    rivals = {name: task.algorithms[name] for name in options.algorithms or task.algorithms}
    announce("Searching for each algorithm's variables")
    verdict = experiments.compare_algorithms(
        run,
        rivals,
        n=n,
        quick=options.quick,
        sources=options.sources,
        positions=options.positions,
        ranks=options.ranks,
        pairs=options.prompts,
        steps=options.steps,
        seed=options.seed,
    )
    report = run_report("Which algorithm does the model run?", run, f"prompts of size {n}")
    report.introduce(words.METHOD)
    report.define(words.terms(task, verdict), columns=words.COLUMNS)
    report.findings += words.findings(verdict)
    for warning in words.warnings(verdict, run, options.quick):
        report.warn(warning)
    names = ("alignments", "variables", "comparisons", "spread", "joint", "probes")
    report.tables |= {name: getattr(verdict, name) for name in names}
    report.results |= {"n": n, "winners": verdict.winners, "standing": verdict.standing}
    report.results |= {name: _records(report.tables[name]) for name in ("spread", "joint")}

    _show_verdict(report, verdict, run, rivals)
    _show_scores(report, verdict)
    _show_details(report, verdict)
    return report


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _show_verdict(
    report: plots.Report, verdict: experiments.Verdict, run: cfinterp.Run, rivals: dict[str, Any]
) -> None:
    winners: list[str | None] = [*verdict.winners] or [None]
    report.section(
        "What is computed where",
        "Each box is a variable that is found in the residual stream after that layer, with its "
        "score. Blue boxes and arrows make up a supported algorithm, and white boxes are other "
        "places at which a variable is found. Boxes marked “together” reach their score only when "
        "all of them are swapped at once.",
        *(_grid(verdict, run, name, rivals) for name in winners),
    )
    standing = [
        {"algorithm": name, "steps": words.steps_of(graph), "standing": verdict.standing[name]}
        for name, graph in rivals.items()
    ]
    report.section("The rivals", "An arrow leads from the inputs of each step to its result.")
    report.show(pd.DataFrame(standing))
    report.paragraph(
        "Each variable at its best single site, which is chosen on other pairs than it is scored "
        "on. An empty row is a variable whose swap changes no answer, so that it cannot be tested."
    )
    places = ["algorithm", "variable", "position", "layer", "rank"]
    report.show(verdict.variables[[*places, *FIGURES, *CONTROLS, "found"]].round(2), printed=True)


def _grid(
    verdict: experiments.Verdict, run: cfinterp.Run, winner: str | None, rivals: dict[str, Any]
) -> go.Figure:
    own: dict[tuple[Any, ...], str] = {}
    for (algorithm, variable), found in verdict.subspaces.items():
        if algorithm == winner and words.is_located(verdict, algorithm, variable):
            note = f"{found.score.value:.2f}" + " together" * (len(found.sites) > 1)
            own |= {(variable, site.layer, site.positions): note for site in found.sites}
    others = words.found_sites(verdict).groupby(["layer", "position"]).head(3)
    notes = {
        (r.variable if r.algorithm == winner else r.label, r.layer, r.position): f"{r.score:.2f}"
        for r in others.itertuples()
    }
    boxes = pd.DataFrame(
        [(*key, note, key in own) for key, note in (notes | own).items()],
        columns=["variable", "layer", "position", "note", "own"],
    )
    parents = rivals[winner].parents if winner else {"answer": ()}
    layers = run.config.model.n_layers
    return plots.algorithm_grid(boxes, parents, verdict.positions, layers, title=winner)


def _show_scores(report: plots.Report, verdict: experiments.Verdict) -> None:
    table = words.labelled(verdict, verdict.alignments.query("model == 'trained'"))
    table = table.drop_duplicates(["label", "source", "layer", "position", "rank"])
    order = table["position"].map(verdict.positions.index)
    table = table.assign(variable=table["label"], order=order).sort_values("order", kind="stable")
    for source, rows in table.groupby("source", sort=False):
        cells = rows.assign(token=rows["position"] + ", " + rows["rank"].astype(str))
        report.section(
            f"Scores with {source} sources",
            "Each cell is one search, after that layer. A column names the token and the rank.",
            plots.heatmap(
                cells.rename(columns={"token": "token, rank"}),
                x="token, rank",
                panel="variable",
                limits=(0.0, 1.0),
                columns=2,
            ),
        )


def _show_details(report: plots.Report, verdict: experiments.Verdict) -> None:
    if len(verdict.comparisons):
        report.section("Telling the rivals apart", words.COMPARING)
        report.show(verdict.comparisons.round(2))
    if len(verdict.spread):
        report.section("Variables that no single site carries", words.SPREADING)
        columns = ["algorithm", "variable", "sites", "rank", *FIGURES, *CONTROLS]
        report.show(verdict.spread[columns].round(2))
    if len(verdict.joint):
        report.section("All variables at once", words.JOINING)
        report.show(verdict.joint.round(2))
    if len(verdict.probes):
        report.section(
            "Readable, or used?",
            "A probe shows that a variable can be read, and a swap that the model acts on it. This "
            "is the site at which a linear probe reads each variable best.",
        )
        meanings = {
            "score": "The probe's result on held-out prompts, by the metric: r2 is R².",
            "control": "The same probe, fitted to shuffled labels.",
            "swap": "The score of the best swap at the same site.",
        }
        report.show(words.best_probes(verdict).round(2), columns=meanings)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("algorithms", Options, study, arguments)


if __name__ == "__main__":
    main()
