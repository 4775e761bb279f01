"""The circuit study's search over edges, with its graph and its faithfulness curve."""

import contextlib
import warnings
from collections.abc import Collection, Iterator

import pandas as pd
import torch

from analyses._reports.words import counted, head_name, listed
from cfinterp import hooks, metrics, plots, tasks
from cfinterp.commands import announce

DRAWN = 40
"""The number of strongest edges in the graph."""
NAMED = 16
"""A circuit with more nodes than this is not spelt out in the findings."""
RANKINGS = {"absolute": "by absolute score", "signed": "by signed score", "random": "random"}
METRICS = {
    "logit_diff": "the logit difference",
    "cross_entropy": "the answer's cross-entropy",
    "mse": "the mean squared error",
    "kl": "the KL divergence from the clean output",
    "projection": "the projected output",
}
TERMS = {
    "edge": "What one part of the model (the embedding, a head or an MLP) passes to a later one "
    "through the residual stream. A head has three inputs: its query, its key and its value. a1.0 "
    "is head 0 of layer 1, and m0 is the MLP of layer 0.",
    "faithfulness": "The share of the gap between the clean and the corrupt prompts that is left "
    "when every edge outside the circuit carries its value from the corrupt prompt. It is 1 for the "
    "whole model and 0 with no edges.",
    "projected output": "The output, projected onto the difference between the clean and corrupt outputs.",
    "EAP-IG": "Edge attribution patching with integrated gradients: an estimate, from gradients, of "
    "how much the metric changes when one edge is corrupted.",
    "CPR": "Circuit performance ratio: the area under the faithfulness curve, with edges ranked by "
    "signed score. Higher is better. It passes 1 if leaving out harmful edges beats the model.",
    "CMD": "Circuit-model distance: the area between the faithfulness curve and 1, with edges ranked "
    "by absolute score. Lower is better.",
}


def edge_circuit(
    report: plots.Report,
    model: torch.nn.Module,
    search: tasks.Pairs,
    fresh: tasks.Pairs,
    metric: metrics.Metric | None,
    roles: pd.DataFrame,
    *,
    keep: float,
    trim: bool,
    seed: int,
) -> None:
    """Score and choose edges on the search pairs, and measure them on the fresh ones."""
    announce("Scoring edges")
    scores = hooks.attribute(model, search, metric)
    announce("Searching for edges")
    with noting_doubts() as doubts:
        circuit = hooks.find_edges(model, search, scores, keep, metric, trim=trim, seed=seed)
        announce("Measuring the edges on fresh prompts")
        found = hooks.faithfulness(model, fresh, circuit, metric, seed=seed)
        whole = hooks.faithfulness(model, fresh, scores, metric, seed=seed)
    for doubt in doubts:
        report.warn(doubt)
    assert whole.curve is not None
    report.define(TERMS)
    report.tables |= {
        "edge_scores": scores.drop(columns=["metric", "better"]),
        "edge_circuit": circuit.drop(columns=["metric", "better"]),
        "faithfulness": whole.curve,
    }
    nodes = sorted(set(circuit["source"]) - {"embed"}, key=_order)
    report.results["edge_circuit"] = {
        "differ_in": fresh.variable,
        "edges": len(circuit),
        "of": len(scores),
        "nodes": nodes,
        "faithfulness": found.score,
        **{name: getattr(found, name) for name in ("metric", "value", "full", "empty", "random")},
        **{name: getattr(whole, name) for name in ("cpr", "cmd", "random_cpr", "random_cmd")},
    }
    which = "" if fresh.variable == "the text" else f" that differ in {fresh.variable}"
    report.findings.append(
        f"The edge circuit has {len(circuit):,} of {len(scores):,} edges, through {_parts(nodes)}. "
        f"On fresh pairs{which} its faithfulness is {found.score:.2f}, "
        f"against {found.random.value:z.2f} for as many random edges. With only the circuit, "
        f"{METRICS[found.metric]} is {found.value.value:.3g}; it is "
        f"{found.full.value:z.3g} for the whole model and {found.empty.value:z.3g} with no edges."
    )
    if found.metric == "mse" and found.value.value > 2 * found.full.value > 0:
        report.findings[-1] += (
            f" So its error is still {found.value.value / found.full.value:,.0f} times the model's, "
            "and it may lack whatever makes the model precise. A higher --keep asks for more."
        )
    if found.score.high < keep:
        report.warn(
            f"The edge circuit reached {keep} on the pairs that chose it, and falls short on fresh "
            "ones. Use more prompts."
        )
    helpful = 1 if found.full.value > found.empty.value else -1
    if (helpful < 0) != (found.metric in ("cross_entropy", "mse", "kl")):
        report.warn(
            "The model does better on the corrupt prompts than on the clean ones, so this circuit "
            "explains a mistake. Check that the answers belong to the clean prompts."
        )
    elif found.metric == "logit_diff" and found.full.value < 0:
        report.warn(
            "On the clean prompts the model prefers the wrong answer. The circuit explains its "
            "response to the change, not the task."
        )
    _draw(
        report,
        circuit.assign(better="higher" if helpful > 0 else "lower"),
        roles,
        found,
        fresh.variable,
    )
    best = scores.head(10).drop(columns=["metric", "better"])
    inside = best.merge(circuit, how="left", indicator=True)["_merge"] == "both"
    report.paragraph(
        "These ten edges have the largest absolute scores."
        + (
            " One that is not in the circuit either was not needed, or lies on no path of strong edges "
            "from the embedding to the output, as happens when a head's effects cancel."
            if not inside.all()
            else ""
        )
    )
    report.show(
        best.assign(**{"in circuit": inside.map({True: "yes", False: "no"})}),
        printed=True,
        columns={
            "input": "The head's query (q), key (k) or value (v).",
            "score": "The edge's EAP-IG score, in the units of the metric."
            + (" Helpful edges lower it, so they are negative." if helpful < 0 else ""),
        },
    )
    report.section(
        "How many edges does the behaviour need?",
        "Each point runs the model on the fresh pairs with only that share of its edges. Ranking by "
        "signed score leaves out the edges that work against the behaviour, so that curve can pass "
        f"1. CPR is {whole.cpr:.2f}, against {whole.random_cpr.value:z.2f} for random circuits. CMD "
        f"is {whole.cmd:.3f}, against {whole.random_cmd.value:.2f}.",
        plots.curves(
            whole.curve.assign(
                **{"edges kept, %": 100 * whole.curve["share"]},
                ranking=whole.curve["ranking"].map(RANKINGS),
            ),
            "edges kept, %",
            "faithfulness",
            line="ranking",
            references=["random"],
            log_x=True,
        ).add_scatter(
            x=[100 * len(circuit) / len(scores)],
            y=[found.score.value],
            name="the circuit",
            mode="markers",
            marker={"symbol": "star", "size": 14, "color": "black"},
        ),
    )


@contextlib.contextmanager
def noting_doubts() -> Iterator[list[str]]:
    """A list that afterwards holds each of the library's warnings once, for the report to give."""
    doubts: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield doubts
    doubts += dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning)


def measure_on_variable(
    report: plots.Report, model: torch.nn.Module, pairs: tasks.Pairs, keep: float, seed: int
) -> None:
    """Test the circuit for the whole task on one variable, whose effect may be a small part of it."""
    kept = hooks.faithfulness(
        model, pairs, report.tables["edge_circuit"], random=0, seed=seed
    ).score
    report.results["edge_circuit"]["on_variable"] = kept
    text = f"The edge circuit keeps {kept:z.2f} of the effect of changing {pairs.variable} alone."
    advice = f" To find the edges that carry it, pass --variable {pairs.variable}."
    report.findings.append(text + advice * (kept.value < keep))


def _draw(
    report: plots.Report,
    circuit: pd.DataFrame,
    roles: pd.DataFrame,
    found: hooks.Faithfulness,
    variable: str,
) -> None:
    named = {f"a{head_name(row)}": row["role"] for _, row in roles.iterrows()}
    shown = (
        "All its edges are drawn."
        if len(circuit) <= DRAWN
        else f"Its {DRAWN} strongest edges are drawn, with any more that a node needs for an input "
        "or a reader; edge_circuit.csv has them all."
    )
    report.section(
        "The edge circuit",
        f"This circuit explains what changes between prompts that differ in {variable}. "
        f"EAP-IG ranks the edges on one set of pairs, and the circuit is tested on another. The metric "
        f"is {METRICS[found.metric]}. {shown} Read the graph upwards: a pale line carries a "
        "node's output past later layers, and a coloured branch enters each reader. Wider edges "
        "score more, dashed ones work against the behaviour, and dotted ones may do either. "
        "Under a head's name is its role, "
        "if it has one.",
        plots.circuit_graph(
            circuit,
            {node: role for node, role in named.items() if role != "other"},
            strongest=DRAWN,
        ),
    )


def _order(node: str) -> tuple[int, bool, int]:
    layer, _, head = node[1:].partition(".")
    return int(layer), not head, int(head or 0)


def _parts(nodes: Collection[str]) -> str:
    if len(nodes) <= NAMED:
        return listed(nodes) if nodes else "no head or MLP"
    heads = sum(node[0] == "a" for node in nodes)
    return f"{counted(heads, 'head')} and {counted(len(nodes) - heads, 'MLP')}"
