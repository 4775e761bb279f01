"""Counterfactual trajectories: does the model copy the noise and learn the drift, and with which heads?"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pandas as pd
import torch

import cfinterp
from analyses._reports.glossary import score_name
from analyses._reports.study import NameOrModel, StudyOptions, launch, run_study
from analyses._reports.subject import open_run, run_report
from analyses._reports.words import (
    figure_of,
    head_name,
    heads_of,
    leader_without_luck,
    named_heads,
    predictor_name,
    warn_if_fragile,
)
from cfinterp import experiments, hooks, plots
from cfinterp.commands import announce
from cfinterp.errors import require
from cfinterp.stats import Estimate
from cfinterp.tasks import Batch, LotkaVolterra, Relation

ROLES = ("aligned", "delimiter", "previous_token", "decaying")
STRONG = 0.4
"""How far above chance a score must be for a head to have that role."""
TERMS = {
    "teacher-forced": "Each value is predicted from the true earlier values.",
    "rollout": "Each value is predicted from the predictor's own earlier predictions.",
    "ablating": "Replacing a head's output by its mean over other prompts.",
}


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    model: NameOrModel = "sde"
    """A bundled run or a run folder."""
    train: bool = False
    """Train sde-quick, and study that."""
    prompts: int = 2048
    """Trajectories at each N under teacher forcing. Rollouts and heads use an eighth as many."""


def analyse(model: NameOrModel = "sde", **options: Any) -> plots.Report:
    """Test whether a model of trajectories copies the noise, and find the heads that do it.

    Args:
        model: A `Run`, or the name of a bundled run or a run folder.
        **options: Any field of `Options`, such as `prompts`.

    Returns:
        The report, with the tables `errors`, `head_scores`, `ablations`, `roles` and `distance`.
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    require(options.prompts >= 16, f"--prompts must be at least 16, not {options.prompts}.")
    run = open_run(options.model, options, options.train, "sde")
    report = run_report("Counterfactual trajectories", run)
    report.introduce(
        "This report asks whether the model does both, by setting its error beside two predictors "
        "that do less."
        + (" It then finds the heads that it needs." if run.config.model.has_attention else "")
    )
    report.define(TERMS)
    announce("Measuring the error")
    _errors(report, run, options.prompts, options.seed)
    _examples(report, run, options.seed)
    if run.config.model.has_attention:
        announce("Scoring and ablating heads")
        _heads(report, run, options.prompts // 8, options.seed)
    return report


def _errors(report: plots.Report, run: cfinterp.Run, size: int, seed: int) -> None:
    n = run.task.typical_n
    sizes = sorted({n, *({10, 15, 20, 25} & set(run.task.sizes))})
    table = experiments.trajectory_errors(run, size, sizes=sizes, seed=seed)
    report.tables["errors"] = table.drop(columns="caveat")
    for mode, rows in table[table["n"] == n].groupby("mode", sort=False):
        figures = {row["predictor"]: figure_of(row, "mse") for _, row in rows.iterrows()}
        model = rows.iloc[0]
        gain, wins = (
            Estimate(*model[[name, f"{name}_low", f"{name}_high"]]) for name in ("gain", "wins")
        )
        report.results[str(mode)] = {"n": n, **figures, "gain_over_factual_increment": gain}
        opening = "In free rollout" if mode == "rollout" else "Teacher-forced"
        report.findings.append(
            f"{opening} at N = {n}, the model {_verdict(figures, gain)}. Its error is "
            f"{figures['model']}, against {figures['factual_increment'].value:.3g} for the factual "
            f"increment and {figures['repeat_last'].value:.3g} for repeat last. It beats the factual "
            f"increment on {wins:.0%} of paths."
        )
        warn_if_fragile(report, f"{opening}, the model's mean error", model)
    forced = table[(table["predictor"] == "model") & (table["mode"] == "teacher_forced")]
    shown = table.assign(
        predictor=table["predictor"].map(predictor_name), mode=table["mode"].str.replace("_", "-")
    ).rename(columns={"n": "N"})
    report.section(
        "Error against the length of the trajectory",
        f"The mean squared error over the counterfactual values, on {size:,} paths at each N, or "
        f"{size // 8:,} in a rollout."
        + (
            f" Of all {forced['prompts'].sum():,} paths, {forced['masked'].sum():,} left the allowed "
            "range, and are not scored from there on."
            if forced["masked"].any()
            else ""
        ),
        plots.curves(
            shown,
            "N",
            "mse",
            line="predictor",
            panel="mode",
            references={"factual increment", "repeat last"},
            log_y=True,
        ),
    )
    report.show(
        shown.loc[shown["N"] == n, ["predictor", "mode", "N", "mse", "low", "high", "median"]],
        printed=True,
        columns={"median": "The error of the median path, which a few hard paths cannot sway."},
    )


def _verdict(errors: dict[str, Estimate], gain: Estimate) -> str:
    """The drift alone beats repeating by a little, so only a large gain shows copying."""
    model, blind, exact = (errors[k] for k in ("model", "repeat_last", "factual_increment"))
    if gain.low > 0 and model.high < blind.value / 2:
        return "copies the noise and has learned some of the drift"
    if model.high < min((blind.value + exact.value) / 2, blind.value):
        return "copies much of the noise, but is not clearly better than the factual increment"
    return "shows no clear sign of copying the noise"


def _examples(report: plots.Report, run: cfinterp.Run, seed: int) -> None:
    batch = run.task.sample(12, seed, run.task.typical_n)
    truth = batch.latents["counterfactual"]
    paths = {"factual": batch.latents["factual"], "true counterfactual": truth}
    predictions = {"rollout": run.predict(batch), "teacher-forced": hooks.predict(run.model, batch)}
    paths |= {name: torch.cat([truth[:, :1], path], 1) for name, path in predictions.items()}
    report.section(
        "Paths",
        "The first 12 trajectories that were drawn"
        + (", in their first channel" if truth.shape[-1] > 1 else "")
        + ". Choose one from the menu. The panels show the prey x and the predators y over time, and "
        "against each other. The model never sees the times.",
        plots.trajectories(
            batch.latents["times"], {name: path[..., 0] for name, path in paths.items()}
        ),
    )


def _heads(report: plots.Report, run: cfinterp.Run, size: int, seed: int) -> None:
    task = cast(LotkaVolterra, run.task)
    batch = task.sample(size, seed)  # of mixed N, so that a fixed offset cannot pass for alignment
    query = batch.positions["query"]
    batch = batch.replace(
        positions=batch.positions | {"before": (query - 1).clamp_min(-1)},
        relations=(*batch.relations, Relation("before", "query", "before")),
    )
    scores = hooks.head_scores(run.model, batch, ["aligned", "delimiter", "before"], seed=seed)
    decaying, profile = hooks.attention_decay(run.model, batch, "query", seed)
    scores = pd.concat(
        [scores.replace({"kind": {"before": "previous_token"}}), decaying], ignore_index=True
    )
    reference = task.sample(size, seed + 1)
    ablate = partial(hooks.ablation_sweep, run.model, mode="mean", reference=reference, seed=seed)
    effects = ablate(batch)
    leaders = (
        scores.sort_values("score", ascending=False)
        .drop_duplicates("kind")
        .set_index("kind")
        .loc[list(ROLES)]
    )
    roles = leaders.reset_index()[["kind", "layer", "head", "score", "chance"]].merge(effects)
    report.tables |= {
        "head_scores": scores,
        "ablations": effects,
        "roles": roles,
        "distance": profile,
    }
    report.results["roles"] = roles.to_dict("records")
    held = roles[roles["score"] >= roles["chance"] + STRONG]
    for _, row in held.iterrows():
        report.findings.append(
            f"Head {head_name(row)} has the best {score_name(row['kind'])}, {row['score']:.2f} (chance "
            f"{row['chance']:.2f}). Ablating it changes the error by {figure_of(row, 'effect'):+.2g}."
        )
    weak = [
        f"{score_name(row.kind)} (at most {row.score:.2f}, chance {row.chance:.2f})"
        for row in roles.drop(index=held.index).itertuples()
    ]
    if weak:
        report.findings.append(f"No head has a high {' or '.join(weak)}.")
    by_cost = effects.sort_values("effect", ascending=False)
    costly, where = leader_without_luck(
        by_cost, lambda _: ablate(task.sample(size, seed + 2), heads=heads_of(by_cost[:1])).iloc[0]
    )
    report.results["costliest_head"] = costly[["layer", "head", "effect", "low", "high"]].to_dict()
    if costly["low"] > 0:
        own = scores[(scores["layer"] == costly["layer"]) & (scores["head"] == costly["head"])]
        best = own.loc[(own["score"] - own["chance"]).idxmax()]
        role = (
            f"Its {score_name(best['kind'])} is {best['score']:.2f}"
            if best["score"] >= best["chance"] + STRONG
            else f"It has none of these roles; {_habit(run, batch, costly)}"
        )
        report.findings.append(
            f"Ablating head {head_name(costly)} costs most, "
            f"{figure_of(costly, 'effect'):+.2g}{where}. {role}."
        )
        warn_if_fragile(report, f"The effect of ablating head {head_name(costly)}", costly)
    if task.alignment == "restart" or task.n_min == task.n_max:
        report.warn(
            "In this run a token and its factual counterpart can be matched by position alone, because "
            "positions restart after the delimiter or N is fixed. "
            "The model did not have to find the alignment."
        )
    lengths = f"N is {task.n_max} here."
    if task.n_min < task.n_max:
        lengths = (
            f"N varies from {task.n_min} to {task.n_max} here, so that looking back a fixed distance "
            "cannot pass for alignment."
        )
    report.section(
        "What the heads do",
        f"The attention of the tokens that predict counterfactual values. {lengths} "
        f"Scores and ablations use {size:,} such prompts.",
        plots.heatmap(
            scores.assign(kind=scores["kind"].map(score_name)),
            panel="kind",
            limits=(0.0, 1.0),
            columns=4,
        ),
    )
    costliest = report.tables["ablations"].nlargest(1, "effect").assign(kind="costliest to ablate")
    shown = named_heads(pd.concat([roles.assign(kind=roles["kind"].map(score_name)), costliest]))
    report.show(
        shown[["kind", "head", "score", "chance", "effect", "low", "high"]].rename(
            columns={"effect": "rise in error"}
        ),
        printed=True,
        columns={"score": "The highest score of that kind, which belongs to this head."},
    )
    report.paragraph(
        "The rise in error from ablating each head in turn, and each head's attention by how many "
        "tokens back it looks.",
        plots.heatmap(effects.rename(columns={"effect": "rise in error"}), "rise in error"),
        plots.heatmap(named_heads(profile), "attention", x="distance", y="head"),
    )


def _habit(run: cfinterp.Run, batch: Batch, head: pd.Series) -> str:
    """The kinds of token between which a head's attention is furthest above chance."""
    roles = hooks.describe_attention(run.model, batch, run.task.roles(batch)).roles
    own = roles[(roles["layer"] == head["layer"]) & (roles["head"] == head["head"])]
    most = own.loc[(own["attention"] - own["chance"]).idxmax()]
    return (
        f"its strongest preference is from {most['query_role']} tokens to {most['key_role']} tokens, "
        f"{most['attention']:.2f} of their attention (chance {most['chance']:.2f})"
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("sde", Options, study, arguments)


if __name__ == "__main__":
    main()
