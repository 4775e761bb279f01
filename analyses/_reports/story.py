"""The mechanism of abduction, told from the table of `experiments.trace_abduction`."""

import pandas as pd
import plotly.graph_objects as go

from analyses._reports.words import figure_of, head_name, named_heads
from cfinterp import plots

MATTERS = 0.1
"""A head is part of the story if its effect is clearly above this."""
ROLES = {
    "bind": "binds x to y",
    "fetch_y": "fetches y_z",
    "fetch_x": "fetches x_z",
    "carry": "carries the result to the query",
}
TOKENS = {"index": "the index token", "query": "the query"}


def tell(report: plots.Report, steps: pd.DataFrame, prompts: int) -> dict[str, str]:
    """Add the story to the findings and as a section, and return each named head's role."""
    report.tables["mechanism"] = steps
    used = steps[steps["low"] > MATTERS]
    report.results["mechanism"] = used.to_dict("records")
    if not used["role"].str.startswith("fetch").any():
        tested = steps[steps["role"].str.startswith("fetch")].sort_values("effect")
        if tested.empty:
            reason = "None attends to it much more than by chance."
        else:
            best = tested.iloc[-1]
            reason = (
                f"Head {head_name(best)} attends to {best['key']}, but the share of its effect that "
                f"passes through the head, {figure_of(best, 'effect'):.0%} on {prompts} prompts, is not "
                f"clearly above {MATTERS:.0%}."
            )
        report.findings.append(f"No single head is shown to fetch the indexed example. {reason}")
        return {}
    report.findings.append(story(used))
    report.section(
        "How does it do it?",
        "Each arrow is a head that moves information from one token to a later one. To test it, "
        f"x_z or y_z is changed in a copy of each of {prompts} prompts, and only that head's output "
        "at that token is taken from the copy. The percentage is how much of the model's response "
        "to the change this reproduces. It passes 100% where other paths pull the other way.",
        _picture(used),
    )
    shown = named_heads(used).assign(role=used["role"].map(ROLES))
    report.show(
        shown.rename(columns={"position": "from", "key": "to"})[
            [
                "role",
                "head",
                "from",
                "to",
                "attention",
                "chance",
                "changed",
                "effect",
                "low",
                "high",
            ]
        ],
        columns={
            "changed": "The value that is changed in the copy of the prompt.",
            "effect": "The share of the response to that change that passes through the head.",
        },
    )
    return {head_name(row): ROLES[row["role"]] for _, row in used[::-1].iterrows()}


def story(used: pd.DataFrame) -> str:
    """A sentence for each step that the model has, in the order that information flows."""
    bind, fetch_y, fetch_x, carry = (used[used["role"] == role] for role in ROLES)
    sentences = []
    if len(bind):
        sentences.append(
            f"{_subject(bind)} binds x to y: at each y it attends to the x before it, {_evidence(bind)}."
        )
    else:
        sentences.append("No head is found to bind x to y.")
    for rows, what in ((fetch_y, "the example" if len(bind) else "y_z"), (fetch_x, "x_z")):
        if len(rows):
            first = rows.iloc[0]
            sentences.append(
                f"{_subject(rows)} fetches {what}: from {TOKENS[first['position']]} it attends to "
                f"{first['key']}, {_evidence(rows)}."
            )
    if len(carry):
        sentences.append(
            f"{_subject(carry)} carries the result to the query: from there it attends to the index "
            f"token, {_evidence(carry)}."
        )
    elif (pd.concat([fetch_y, fetch_x])["position"] == "index").any():
        sentences.append("No single head carries the result from the index token to the query.")
    return " ".join(sentences)


def _subject(rows: pd.DataFrame) -> str:
    first, *others = dict.fromkeys(rows.apply(head_name, axis=1))
    return f"Head {first}" + (f", with help from {' and '.join(others)}," if others else "")


def _evidence(rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    return f"and {figure_of(first, 'effect'):.0%} of the effect of {first['changed']} passes through it"


def _picture(used: pd.DataFrame) -> go.Figure:
    """The four tokens in the prompt's order. Alternate ones are raised, so that no arrows overlap."""
    nodes = {"x_z": (0, 0), "y_z": (1, 0.8), "index": (2, 0), "query": (3, 0.8)}
    edges = [
        plots.Edge(
            key,
            position,
            rows["effect"].sum(),
            ", ".join(f"head {head_name(row)}: {row['effect']:.0%}" for _, row in rows.iterrows()),
        )
        for (key, position), rows in used.groupby(["key", "position"])
    ]
    return plots.graph(nodes, edges).update_layout(height=210, margin={"t": 10, "b": 10})
