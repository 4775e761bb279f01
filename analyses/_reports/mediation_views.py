"""The words and figures of the latent causal probing study."""

from typing import Any

import pandas as pd

from analyses._reports.verdicts import rows_of
from analyses._reports.words import figure_of
from cfinterp import plots
from cfinterp.stats import Estimate
from cfinterp.tasks import GridWorld

HEADLINE = {"probe": "mlp1", "baseline": "cycle", "steps": "all"}
"""Fixed in advance, so that the headline is not the best of many."""
FIGURES = (
    ("cycle", "main", "the cycle (the paper's figure 4)"),
    ("swap_move_left", "main", "move swapped with turn_left (figure 5)"),
    ("swap_turns", "main", "the two turns swapped (figure 6)"),
    ("cycle", "no_dropout", "the cycle, with probes trained longer and without dropout (figure 7)"),
)
QUESTION = (
    "This report asks whether the model tracks those hidden states. A probe's accuracy cannot say, "
    "since a strong probe may work the state out from the program by itself. So each probe is also "
    "fitted to a baseline: the states that the same text would give if the actions had other "
    "effects. What the probe works out alone it works out for both. The difference in accuracy, "
    "called the mediated measurement, therefore belongs to the model (Jin and Rinard 2024)."
)
TERMS = {
    "cycle": "The baseline in which move turns right, turn_right turns left, and turn_left moves.",
    "swap_move_left": "The baseline in which move and turn_left exchange their effects.",
    "swap_turns": "The baseline in which the two turns exchange their effects.",
    "four labels": "The robot's heading, its cell, its displacement, and whether it faces a rock.",
    "deductive knowledge": "The probe is fitted on bound steps and scored on bound steps. A step is "
    "bound if training programs can end there, and free otherwise.",
    "inductive bias": "The probe is fitted on bound steps and scored on free ones.",
    "deductive bias": "The probe is fitted on free steps and scored on bound ones.",
    "inductive knowledge": "The probe is fitted on free steps and scored on free ones.",
    "twin": "A second model, trained in the same way but on the baseline's dynamics.",
    "necessary indirect effect": "The probe's accuracy on the true states from this model, minus "
    "that from its twin. It is what the mediated measurement is meant to bound from below.",
    "mlp1": "A probe with one hidden layer. The linear probe has none, and mlp2 has two.",
}
COLUMNS = {
    "accuracy": "The probe's accuracy on the true states.",
    "baseline accuracy": "Its accuracy on the baseline's states.",
    "majority": "The accuracy of always guessing the commonest class.",
    "mediated": "The mediated measurement: accuracy minus baseline accuracy.",
    "verdict": "Positive if it is clearly above 0.01, allowing for all the comparisons made.",
    "untrained": "The mediated measurement of the same model before training.",
    "effect": "The necessary indirect effect.",
    "validity": "Whether both conditions on the baseline hold, fail, or are undecided.",
}


def draw_final(
    report: plots.Report, final: pd.DataFrame, untrained: pd.DataFrame, task: GridWorld
) -> None:
    """The four measurements of the final weights, beside the untrained copy and the majority class."""
    mean, blank = (rows_of(table, **HEADLINE, target="mean") for table in (final, untrained))
    positive = int((mean["verdict"] == "positive").sum())
    answer = {0: "There is no evidence that the model tracks", 4: "The model tracks"}.get(
        positive, "There is partial evidence that the model tracks"
    )
    heading = rows_of(final, **HEADLINE, target="heading", measurement="deductive_knowledge").iloc[
        0
    ]
    listed = "; ".join(
        f"{r['measurement'].replace('_', ' ')} {figure_of(r, 'mediated'):.3f}"
        for _, r in mean.iterrows()
    )
    false_alarms = int((untrained["verdict"] == "positive").sum())
    report.findings += [
        f"{answer} the hidden states: {positive} of the 4 mediated measurements are positive. For the "
        f"one-layer MLP probe against the cycle, averaged over the four labels, they are {listed}.",
        f"Deductive knowledge of the heading is {heading['accuracy']:.2f}, against "
        f"{heading['baseline_accuracy']:.2f} for the baseline's labels.",
        f"The untrained model gets {false_alarms} positive verdicts in {len(untrained)} comparisons.",
    ]
    report.results |= {
        "mediated": {row["measurement"]: figure_of(row, "mediated") for _, row in mean.iterrows()},
        "heading_deductive_knowledge": figure_of(heading, "mediated"),
        "untrained_positive_verdicts": false_alarms,
        "order": task.order,
    }
    if task.order == "forward":
        report.warn(
            f"This model was trained to give the pose at steps {task.n_min} to {task.n_max}, so "
            "deductive knowledge is only a positive control. The finding is in the other steps."
        )
    report.section(
        "The final weights",
        f"Steps {task.n_min} to {task.n_max} are bound and the others are free. The probe has one "
        "hidden layer and reads the mean over the model's layers at each action's token. The "
        "baseline is the cycle. These choices were fixed in advance.",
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
    shown = _spelled(shown).rename(columns={"baseline_accuracy": "baseline accuracy"})
    report.show(shown.assign(untrained=blank["mediated"].to_numpy()), printed=True, columns=COLUMNS)
    whole = pd.concat(
        [final.assign(panel=final["baseline"]), untrained.assign(panel="cycle, untrained")]
    )
    whole = _spelled(whole)
    whole = whole.assign(row=whole["measurement"] + (", " + whole["steps"]).replace(", all", ""))
    by_probe = whole[(whole["target"] == "mean") & (whole["steps"] == "all")]
    by_target = rows_of(whole, probe="mlp1", panel="cycle").sort_values("row", kind="stable")
    report.section(
        "By probe, baseline and label",
        "The mediated measurement of every probe against every baseline, and then of each label. "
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
    counts = ", and ".join(
        f"{name} for {count}" for name, count in rows["validity"].value_counts().items()
    )
    report.results["necessary_indirect_effect"] = rows[
        ["measurement", "effect", "effect_low", "effect_high", "validity"]
    ].to_dict("records")
    report.findings.append(
        f"With a twin trained on the {baseline} baseline, the necessary indirect effect on deductive "
        f"knowledge is {effect:.3f}, beside a mediated measurement of {first['mediated']:.3f}. The "
        f"verdict on the baseline's validity is {counts} of the 4 measurements."
    )
    report.section(
        "The effect itself",
        "Write M for the true dynamics, M′ for the baseline, and acc(A, B) for the accuracy of a probe "
        "for the states of B on a model trained on A. The baseline is valid if "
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
    shown = ["measurement", *names, "mediated", "effect", "effect_low", "effect_high", "validity"]
    names |= {"effect_low": "low", "effect_high": "high"}
    report.show(_spelled(rows)[shown].rename(columns=names), columns=COLUMNS)


def draw_curves(report: plots.Report, curves: pd.DataFrame, source: str) -> None:
    """The paper's figures 4 to 7."""
    mean = rows_of(_spelled(curves), target="mean", steps="all")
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
        look: dict[str, Any] = {
            "line": "probe",
            "panel": "measurement",
            "columns": 4,
            "log_x": True,
        }
        report.section(
            f"Over training: {title}",
            f"The curves show accuracy, then the mediated measurement, averaged over the four labels. "
            f"{source}",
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


def draw_maps(report: plots.Report, maps: pd.DataFrame, recurrent: bool) -> None:
    """The mediated measurements by layer, and by head if the model has heads."""
    rows, heads = rows_of(_spelled(maps), target="mean"), (maps["site"] == "z").any()
    whole, short = ("hidden state", "state") if recurrent else ("residual stream", "stream")
    rows = rows.assign(part=("head " + rows["head"].astype(str)).where(rows["site"] == "z", short))
    report.section(
        "By layer and head" if heads else "By layer",
        f"The linear probe against the cycle, averaged over the four labels, on the {whole} after "
        "each layer" + (" and on each head's output." if heads else "."),
        plots.heatmap(rows, "mediated", x="part", panel="measurement", columns=2),
    )


def _spelled(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its measurements named as the text names them."""
    return table.assign(measurement=table["measurement"].str.replace("_", " "))
