"""Read a model's algorithm off its swaps, and judge between the task's rival algorithms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch

from analyses._reports import algorithm_words as words
from analyses._reports import equations
from analyses._reports.study import NameOrModel, launch, run_study
from analyses._reports.subject import ModelOptions, Subject, subject_with_task
from cfinterp import experiments, plots
from cfinterp.commands import announce
from cfinterp.errors import require_choice
from cfinterp.hooks import Site
from cfinterp.models import Adapter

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
    """The named tokens to search. By default all."""
    ranks: tuple[int, ...] | None = None
    """The subspaces' ranks. By default 1 and 4 an output channel, or 4 and half the width for classes."""
    prompts: int | None = None
    """The pairs of prompts for each kind of source; by default 3072, or 512 for a pretrained model."""
    steps: int | None = None
    """The steps of each fit that is trained through the model; by default 30, or 60 for classes."""
    quick: bool = False
    """Take seconds: the last two tokens, one rank, one source, and no control that needs a fit."""


def analyse(model: NameOrModel = "regression", **options: Any) -> plots.Report:
    """Read a model's algorithm off its swaps, and judge between the task's rival algorithms.

    Args:
        model: A `Run`, or the name of a bundled run or a run folder. With the option `task`, also a
            TransformerLens model or a Hugging Face id.
        **options: Any field of `Options`, such as `n`, `ranks` or `quick`.

    Returns:
        The report, with the tables `alignments`, `variables`, `comparisons`, `spread`, `joint`,
        `probes`, `outputs` and `checks`, which `experiments.Verdict` describes, and `equations`
        and `terms`, from `experiments.explain`.
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    subject = subject_with_task(options)
    task, n_layers = subject.task, Adapter(subject.model).n_layers
    n = task.typical_n if options.n is None else options.n
    for name in options.algorithms or ():
        require_choice("algorithm", name, task.algorithms)
    rivals = {name: task.algorithms[name] for name in options.algorithms or task.algorithms}
    announce("Searching for each algorithm's variables")
    verdict = experiments.compare_algorithms(
        subject.run or subject.model,
        rivals,
        task=None if subject.run else task,
        n=n,
        quick=options.quick,
        sources=options.sources,
        positions=options.positions,
        ranks=options.ranks,
        pairs=options.prompts,
        steps=options.steps,
        seed=options.seed,
    )
    report = subject.report("Which algorithm does the model run?", f"prompts of size {n}")
    report.introduce(words.METHOD)
    report.define(words.terms(task, verdict), columns=words.COLUMNS)
    found = _explain(options, subject, n, verdict)
    if found is not None:
        report.findings += found.sentences
        report.tables |= {"equations": found.sites, "terms": found.terms}
        equations.show(report, found)
    headline, *details = words.findings(verdict)
    # The algorithm in two sentences and the verdict open the page.
    report.findings.insert(2, headline)
    report.findings += details
    for warning in words.warnings(verdict, n_layers, options.quick):
        report.warn(warning)
    names = (
        "alignments",
        "variables",
        "comparisons",
        "spread",
        "joint",
        "probes",
        "outputs",
        "checks",
    )
    report.tables |= {name: getattr(verdict, name) for name in names}
    report.results |= {"n": n, "winners": verdict.winners, "standing": verdict.standing}
    report.results |= {"reasons": verdict.reasons, "does_task": verdict.does_task}
    report.results |= {name: _records(report.tables[name]) for name in ("spread", "joint")}

    _show_verdict(report, verdict, n_layers, rivals)
    _show_scores(report, verdict)
    _show_details(report, verdict)
    if found is not None:
        equations.show_tables(report, found)
    return report


def _explain(
    options: Options, subject: Subject, n: int, verdict: experiments.Verdict
) -> experiments.Explanation | None:
    """The equations at the tokens that were searched, if the model does the task."""
    task = subject.task
    if not verdict.does_task or task.draw_base(2, torch.Generator(task.device), n).read_at.ndim > 1:
        return None
    layers, most = (
        range(Adapter(subject.model).n_layers),
        subject.size(768 if options.quick else 2048, 256),
    )
    return experiments.explain(
        subject.run or subject.model,
        task=None if subject.run else task,
        n=n,
        sites=[Site("resid_post", layer, name) for name in verdict.positions for layer in layers],
        sources=options.sources or list(task.sources)[: 1 if options.quick else None],
        pairs=min(options.prompts or most, most),
        seed=options.seed,
    )


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _show_verdict(
    report: plots.Report, verdict: experiments.Verdict, n_layers: int, rivals: dict[str, Any]
) -> None:
    winners: list[str | None] = [*verdict.winners] or [None]
    report.section(
        "What is computed where",
        f"Each box is a variable that is found under {verdict.variables['source'].iloc[0]} sources, "
        "with its score. Blue boxes and arrows make up a supported algorithm, and white boxes are "
        "other places at which a variable is found. A box stands for the residual stream after that "
        "layer. One marked “together” stands for what the layer's attention or MLP writes, and "
        "reaches its score only when all of them are swapped at once. The stream after the last "
        "layer is not searched, since only the read-out follows it.",
        *(_grid(verdict, n_layers, name, rivals) for name in winners),
    )
    standing = [
        {"algorithm": name, "steps": words.steps_of(graph), "standing": verdict.standing[name]}
        | {"reason": verdict.reasons[name]}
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
    verdict: experiments.Verdict, n_layers: int, winner: str | None, rivals: dict[str, Any]
) -> go.Figure:
    own: dict[tuple[Any, ...], str] = {}
    for (algorithm, variable), found in verdict.subspaces.items():
        if algorithm == winner and words.is_located(verdict, algorithm, variable):
            note = f"{found.score.value:.2f}" + (" together" if len(found.sites) > 1 else "")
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
    return plots.algorithm_grid(boxes, parents, verdict.positions, n_layers, title=winner)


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
    report.section(
        "Does the model give these answers?",
        f"Its skill is {verdict.skill:z.2f}, where 1 is perfect and 0 is that of the best constant answer.",
    )
    columns = ["algorithm", "agreement", "low", "high", "error", "model_error", "oracle"]
    report.show(verdict.outputs[columns].round(4), columns=words.OUTPUT_COLUMNS)
    if len(verdict.checks):
        report.section("Does something else fit better?", words.CHECKING)
        report.show(verdict.checks.round(2), columns=words.CHECK_COLUMNS)
    if len(verdict.comparisons):
        report.section("Telling the rivals apart", words.COMPARING)
        first = ["outcome", "rival", "algorithm", "lead", "low", "high"]
        rest = [name for name in verdict.comparisons if name not in first]
        report.show(verdict.comparisons[first + rest].round(2))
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
            "untrained": "The same probe, on the model before it was trained.",
            "swap": "The score of the best swap at the same site.",
        }
        report.show(words.best_probes(verdict).round(2), columns=meanings)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("algorithms", Options, study, arguments)


if __name__ == "__main__":
    main()
