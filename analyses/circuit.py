"""Find the edges, heads and MLPs that keep a behaviour, on a task or on your own prompts."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from analyses._reports.circuit_views import draw_interchange
from analyses._reports.edge_circuit import edge_circuit, measure_on_variable
from analyses._reports.head_circuit import head_circuit
from analyses._reports.study import NameOrModel, launch, run_study
from analyses._reports.subject import ModelOptions, Subject, open_subject, require_causal
from analyses._reports.text_pairs import open_pairs
from analyses._reports.words import figure_of
from cfinterp import hooks, metrics, plots, tasks
from cfinterp.commands import announce
from cfinterp.errors import require
from cfinterp.models import Adapter, NotASum

WEAK = 0.3
"""A model whose interchange ceiling is below this does not have the behaviour."""
TERMS = {
    "resampled": "Given the output that it has on the other prompt of the pair.",
    "role": "The attention pattern in which a head is furthest above chance. A role such as "
    "query_to_index means attention from the first of those tokens to the second. In your own "
    "prompts, changed is the first token in which a pair differs, and answer and wrong are where "
    "those tokens first occur.",
}


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Options of this study."""

    variable: str | None = None
    """The variable whose effect the circuits must keep. By default the head circuit takes the task's
    first, and the edge circuit takes independent prompts, which differ in everything."""
    keep: float = 0.9
    """The share of that effect to keep."""
    prompts: int | None = None
    """Pairs to measure on: by default 256, or 8 for a pretrained model. The search uses others.
    With --pairs, the most rows for each of the two: by default 100."""
    pairs: Path | None = None
    """Your own prompts for a language model: a table with the columns clean and corrupt, and perhaps
    answer and wrong. An answer keeps its leading space."""
    head_search: Literal["auto", "on", "off"] = "auto"
    """The greedy search over whole heads, which takes minutes on GPT-2. auto runs it unless --pairs
    is given."""
    trim: bool = False
    """Go on to drop single edges from the edge circuit, until none can go. This is slow."""


def analyse(model: NameOrModel = "regression", **options: Any) -> plots.Report:
    """Find the parts of a model that carry a variable's effect, and how they are connected.

    Args:
        model: A `Run` or a TransformerLens model, or a bundled run's name, a run folder or a
            Hugging Face id.
        **options: Any field of `Options`, such as `variable`, `keep`, `prompts` or `pairs`.

    Returns:
        The report, with the tables `edge_scores`, `edge_circuit`, `faithfulness` and `roles`. The
        search over heads adds `circuit`, `sets` and `edges`, and a task adds `interchange`.

    Example:
        >>> report = analyse("repeat", prompts=16)
        >>> sorted(set(report.tables["circuit"]["role"]))
        ['induction', 'previous_token']
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    require(0 < options.keep < 1, f"--keep is a share between 0 and 1, not {options.keep}.")
    require(
        options.prompts is None or options.prompts >= 2,
        f"--prompts must be at least 2, for an interval, not {options.prompts}.",
    )
    require(
        options.pairs is None or (options.variable is None and options.n is None),
        "--variable and --n describe a task's prompts. Leave them out with --pairs.",
    )
    subject = open_subject(options.model, options, options.train)
    require_causal(subject)
    if options.pairs is None:
        return _on_task(subject, options)
    model, keep, seed = subject.model, options.keep, options.seed
    report, search, fresh, metric = open_pairs(subject, options.pairs, options.prompts or 100, seed)
    report.define(TERMS)
    roles = report.tables["roles"] = hooks.head_roles(model, fresh, seed=seed)
    with _unless_no_sum(report, options.head_search == "on"):
        edge_circuit(
            report, model, search, fresh, metric, roles, keep=keep, trim=options.trim, seed=seed
        )
    if options.head_search == "on":
        head_circuit(report, model, search, fresh, metric, roles, keep, seed)
    return report


def _on_task(subject: Subject, options: Options) -> plots.Report:
    model, task, keep, seed = subject.model, subject.task, options.keep, options.seed
    typical = task.typical_n if subject.run else min(10, task.typical_n)
    n = typical if options.n is None else options.n
    size = options.prompts or subject.size(256, 8)
    fresh = task.pairs(size, options.variable, seed, n)
    search = task.pairs(max(size * 3 // 4, min(size, 8)), fresh.variable, seed + 1, n)
    title = "The circuit for " if options.variable else "The circuits for the whole task and for "
    report = subject.report(title + fresh.variable, f"{size} pairs of size {n}")
    report.define(TERMS)
    report.results |= {"n": n, "variable": fresh.variable}
    last = [Adapter(model).n_layers - 1]
    response = hooks.interchange(model, fresh, by="layer", layers=last, seed=seed).iloc[0]
    report.results["response"] = figure_of(response, "score")
    if not response["low"] > WEAK:
        report.warn(
            f"When {fresh.variable} changes, this model moves only {figure_of(response, 'score'):.2f} of "
            "the way to the right answer. The circuit explains that response, not the task."
        )
    roles = report.tables["roles"] = hooks.head_roles(model, fresh, seed=seed)
    whole = (
        _independent(task, (search, fresh), n, seed)
        if subject.run and not options.variable
        else None
    )
    # The default metric ignores any change across the line from corrupt to clean, and an error does not.
    metric = metrics.mse if whole and fresh.answer.is_floating_point() else None
    with _unless_no_sum(report, options.head_search != "off"):
        both = whole or (search, fresh)
        edge_circuit(report, model, *both, metric, roles, keep=keep, trim=options.trim, seed=seed)
        if whole:
            measure_on_variable(report, model, fresh, keep, seed)
    if options.head_search != "off":
        head_circuit(report, model, search, fresh, None, roles, keep, seed)
    announce("Scoring interchanges")
    draw_interchange(report, subject, size, n, seed)
    return report


def _independent(
    task: tasks.Task, both: tuple[tasks.Pairs, tasks.Pairs], n: int, seed: int
) -> tuple[tasks.Pairs, tasks.Pairs] | None:
    """The pairs with corrupt prompts drawn anew, if the task lays all its prompts out alike."""
    made = []
    for draw, pairs in enumerate(both, 2):
        base, other = pairs.base, task.sample(len(pairs.base), seed + draw, n)
        layouts = ((each.real_tokens, each.read_at, each.read_weights) for each in (base, other))
        if not all(ours.equal(theirs) for ours, theirs in zip(*layouts, strict=True)):
            return None
        made.append(tasks.Pairs.of("everything", base, other))
    return made[0], made[1]


@contextlib.contextmanager
def _unless_no_sum(report: plots.Report, has_more: bool) -> Iterator[None]:
    """Let the rest of the study go on for a model that has no edges."""
    try:
        yield
    except NotASum as error:
        require(has_more, f"{error} For a circuit of heads, add --head-search on.")
        report.warn(f"There is no edge circuit. {error}")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("circuit", Options, study, arguments)


if __name__ == "__main__":
    main()
