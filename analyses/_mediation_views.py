"""The words and figures of the latent causal probing study."""

from typing import Any

import pandas as pd

from analyses._verdicts import rows_of
from analyses._words import figure_of
from cfinterp import plots
from cfinterp.stats import Estimate
from cfinterp.tasks import GridWorld

HEADLINE = {"probe": "mlp1", "baseline": "cycle", "steps": "all"}
"""Fixed in advance, so that the headline is not the best of many."""
FIGURES = (
    ("cycle", "main", "the cycle (the paper's figure 4)"),
    ("swap_move_left", "main", "move swapped with turn_left (figure 5)"),
    ("swap_turns", "main", "the two turns swapped (figure 6)"),
    ("cycle", "no_dropout", "the cycle, with the other probe training (figure 7)"),
)


def draw_final(
    report: plots.Report, final: pd.DataFrame, untrained: pd.DataFrame, task: GridWorld
) -> None:
    """The four measurements of the final weights, beside the untrained copy and the majority class."""
    mean, blank = (rows_of(table, **HEADLINE, target="mean") for table in (final, untrained))
    heading = rows_of(final, **HEADLINE, target="heading", measurement="deductive_knowledge").iloc[
        0
    ]
    listed = "; ".join(
        f"{r['measurement'].replace('_', ' ')} {figure_of(r, 'mediated'):.3f}"
        for _, r in mean.iterrows()
    )
    false_alarms = int((untrained["verdict"] == "positive").sum())
    report.findings += [
        f"{(mean['verdict'] == 'positive').sum()} of the 4 mediated measurements are positive, for the "
        f"one-layer MLP probe against the cycle, averaged over the four labels: {listed}.",
        f"Deductive knowledge of the heading is {heading['accuracy']:.2f}, against "
        f"{heading['baseline_accuracy']:.2f} for the baseline's labels.",
        f"The untrained copy gets {false_alarms} positive verdicts in {len(untrained)} comparisons.",
    ]
    report.results |= {
        "mediated": {row["measurement"]: figure_of(row, "mediated") for _, row in mean.iterrows()},
        "heading_deductive_knowledge": figure_of(heading, "mediated"),
        "untrained_positive_verdicts": false_alarms,
        "order": task.order,
    }
    if task.order == "forward":
        report.warn(
            f"This model is of the forward order, which trains on the pose at steps {task.n_min} to "
            f"{task.n_max} directly. Deductive knowledge is a positive control; "
            "the free steps are the finding."
        )
    report.section(
        "The final weights",
        f"Steps {task.n_min} to {task.n_max} are bound and the others free. Knowledge is measured on the "
        "kind of step that the probe was calibrated on, and bias on the other. Mediated is accuracy "
        "minus the same probe's accuracy on the baseline's labels. Mean averages the four labels.",
    )
    shown = mean[
        [
            "measurement",
            "accuracy",
            "baseline_accuracy",
            "majority",
            "mediated",
            "low",
            "high",
            "verdict",
        ]
    ]
    report.show(shown.assign(untrained=blank["mediated"].to_numpy()), printed=True)
    whole = pd.concat(
        [final.assign(panel=final["baseline"]), untrained.assign(panel="cycle, untrained")]
    )
    whole = whole.assign(row=whole["measurement"] + (", " + whole["steps"]).replace(", all", ""))
    by_probe = whole[(whole["target"] == "mean") & (whole["steps"] == "all")]
    by_target = rows_of(whole, probe="mlp1", panel="cycle").sort_values("row", kind="stable")
    report.section(
        "By probe, baseline and label",
        "Early and late are the free steps before and after the bound ones. Late steps lie beyond "
        "every training program, so their positions are new to the model.",
        plots.heatmap(
            by_probe, "mediated", x="probe", y="row", panel="panel", columns=4
        ).update_yaxes(title=None),
        plots.heatmap(by_target, "mediated", x="target", y="row", title="mlp1, cycle").update_yaxes(
            title=None
        ),
    )


def draw_twin(report: plots.Report, final: pd.DataFrame, baseline: str) -> None:
    """All four accuracies, the baseline's validity, and the effect that the measurement bounds."""
    rows = rows_of(final, **HEADLINE | {"baseline": baseline}, target="mean")
    first = rows.iloc[0]
    effect = Estimate(first["effect"], first["effect_low"], first["effect_high"])
    counts = ", ".join(
        f"{name} in {count}" for name, count in rows["validity"].value_counts().items()
    )
    report.results["necessary_indirect_effect"] = rows[
        ["measurement", "effect", "effect_low", "effect_high", "validity"]
    ].to_dict("records")
    report.findings.append(
        f"With a twin trained on the {baseline} baseline, the necessary indirect effect on deductive "
        f"knowledge is {effect:.3f}, beside a mediated measurement of {first['mediated']:.3f}. Of the "
        f"four measurements, the baseline is {counts}."
    )
    report.section(
        "The effect itself",
        "acc(A, B) is the accuracy of a model trained on A and probed on B. The baseline is valid if "
        "acc(M′, M′) ≥ acc(M, M) and acc(M, M′) ≥ acc(M′, M), and only then does the mediated "
        "measurement bound the effect, acc(M, M) − acc(M′, M), from below. For a permutation of equally "
        "frequent actions both hold by symmetry, so another verdict shows how two training runs differ.",
    )
    names = {
        "accuracy": "acc(M, M)",
        "baseline_accuracy": "acc(M, M′)",
        "twin_accuracy": "acc(M′, M)",
        "twin_baseline_accuracy": "acc(M′, M′)",
    }
    report.show(
        rows[
            ["measurement", *names, "mediated", "effect", "effect_low", "effect_high", "validity"]
        ].rename(columns=names)
    )


def draw_curves(report: plots.Report, curves: pd.DataFrame, source: str) -> None:
    """The paper's figures 4 to 7."""
    mean = rows_of(curves, target="mean", steps="all")
    for baseline, training, title in FIGURES:
        rows = rows_of(mean, baseline=baseline, training=training)
        raw = pd.concat(
            [
                rows,
                rows_of(rows, probe="linear").assign(
                    probe="majority", accuracy=lambda t: t["majority"]
                ),
            ]
        )
        look: dict[str, Any] = {"line": "probe", "panel": "measurement", "columns": 4}
        report.section(
            f"Over training: {title}",
            f"Raw accuracy, then the mediated measurement, averaged over the four labels. {source}",
            plots.curves(
                raw.drop(columns=["low", "high"]),
                "step",
                "accuracy",
                references={"majority"},
                **look,
            )
            .update_yaxes(matches="y")
            .update_layout(height=290),
            plots.curves(rows, "step", "mediated", **look)
            .update_yaxes(matches="y", zeroline=True)
            .update_layout(height=290),
        )


def draw_maps(report: plots.Report, maps: pd.DataFrame) -> None:
    """The mediated measurements by layer and head."""
    rows = rows_of(maps, target="mean")
    rows = rows.assign(
        part=("head " + rows["head"].astype(str)).where(rows["site"] == "z", "stream")
    )
    report.section(
        "By layer and head",
        "The linear probe against the cycle, averaged over the four labels, on the residual stream "
        "after each layer and on each head's output.",
        plots.heatmap(rows, "mediated", x="part", panel="measurement", columns=4),
    )
