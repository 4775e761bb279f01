"""The circuit study's maps of interchange scores."""

import pandas as pd

from analyses._reports.subject import Subject
from cfinterp import InputError, hooks, plots


def draw_interchange(report: plots.Report, subject: Subject, size: int, n: int, seed: int) -> None:
    """Map each variable's interchange score by layer and named position."""
    tables = []
    for variable in subject.task.variables:
        try:
            pairs = subject.task.pairs(min(size, 128), variable, seed, n)
            names = list(pairs.base.positions) or None
            tables.append(hooks.interchange(subject.model, pairs, positions=names, seed=seed))
        except InputError as error:
            report.warn(f"No interchange scores for {variable}. {error}")
    if not tables:
        return
    table = report.tables["interchange"] = pd.concat(tables, ignore_index=True)
    panels = table["variable"] + table["ceiling"].map(" (ceiling {:.2f})".format)
    report.section(
        "Where is each variable?",
        "The residual stream after one layer, at one position, is taken from a prompt that differs in "
        "one variable. The score is how far the output moves to the answer that the causal model "
        "gives: 1 if that place carries the variable, 0 if none of it. The ceiling is the score of "
        "swapping the whole prompt. These prompts differ in nothing else, so the map cannot tell a "
        "variable from its inputs; `analyses.algorithms` can.",
        plots.heatmap(
            table.assign(panel=panels), x="position", panel="panel", limits=(0.0, 1.0), columns=2
        ),
    )
