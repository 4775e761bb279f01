"""The circuit study's graph of paths and its maps of interchange scores."""

import pandas as pd

from analyses._subject import Subject
from analyses._words import figure_of, head_name, heads_of
from cfinterp import hooks, plots
from cfinterp.errors import InputError
from cfinterp.plots.graphs import Edge, graph
from cfinterp.tasks import Pairs

INPUTS = {"q": "queries", "k": "keys", "v": "values"}
DRAWN = 0.1
"""The share of the effect from which a path is drawn."""


def draw_edges(
    report: plots.Report, subject: Subject, pairs: Pairs, members: pd.DataFrame, seed: int
) -> None:
    """Patch every path between the circuit's heads, and draw those that matter."""
    heads, parts = heads_of(members), []
    for receiver in [*heads, None]:
        senders = [head for head in heads if receiver is None or head[0] < receiver[0]]
        for name in (INPUTS if receiver else ["v"]) if senders else []:
            found = hooks.path_patch(
                subject.model,
                pairs.base[:128],
                pairs.source[:128],
                receiver=receiver,
                input=name,
                senders=senders,
                seed=seed,
            )
            target = "{}.{}".format(*receiver) if receiver else "output"
            parts.append(
                found.assign(
                    source=found.apply(head_name, axis=1),
                    target=target,
                    input=name if receiver else None,
                )
            )
    edges = pd.concat(parts, ignore_index=True)[
        ["source", "target", "input", "effect", "low", "high"]
    ]
    report.tables["edges"] = edges
    strong = edges[(edges["effect"].abs() >= DRAWN) & (edges["low"] * edges["high"] > 0)]

    shown = members.assign(name=members.apply(head_name, axis=1))
    labels = dict(zip(shown["name"], shown["name"] + " (" + shown["role"] + ")", strict=True)) | {
        "output": "output"
    }
    rows = [list(own) for _, own in shown.groupby("layer")["name"]] + [["output"]]
    nodes = {  # rows are staggered, so that a long arrow does not pass through a node
        labels[name]: (place - len(row) / 2 + 0.45 * (level % 2) + 0.12 * level, level)
        for level, row in enumerate(rows)
        for place, name in enumerate(row)
    }
    arrows = [
        Edge(
            labels[str(source)],
            labels[str(target)],
            own["effect"].sum(),
            ", ".join(own["input"].fillna("") + own["effect"].map(" {:.2f}".format)),
        )
        for (source, target), own in strong.groupby(["source", "target"])
    ]
    inner = strong[strong["target"] != "output"].sort_values("effect", ascending=False)
    for _, row in inner.head(3).iterrows():
        report.findings.append(
            f"Head {labels[row['source']]} feeds the {INPUTS[row['input']]} of head "
            f"{labels[row['target']]}: that path alone carries {figure_of(row, 'effect'):.2f} of the effect."
        )
    report.section(
        "The circuit",
        "Each head is named after the attention score that it leads in, or other if it has none. An "
        f"arrow is a path into a query, key or value, or the output, that carries {DRAWN} of the "
        "effect or more. Paths may pass through MLPs, and need not add up to 1.",
        graph(nodes, arrows),
    )
    report.show(
        shown.assign(head=shown["name"])[["head", "role", "effect", "low", "high"]], printed=True
    )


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
        "swapping the whole prompt.",
        plots.heatmap(
            table.assign(panel=panels), x="position", panel="panel", limits=(0.0, 1.0), columns=2
        ),
    )
