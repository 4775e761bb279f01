"""Counterfactual trajectories: does the model copy the noise and learn the drift, and with which heads?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import pandas as pd
import torch

import cfinterp
from analyses._study import StudyOptions, launch
from analyses._subject import describe, open_run
from analyses._words import figure_of, head_name
from cfinterp import hooks, plots
from cfinterp.commands import working
from cfinterp.errors import require
from cfinterp.hooks.decay import attention_decay
from cfinterp.models.running import read
from cfinterp.stats import Estimate
from cfinterp.tasks import LotkaVolterra, Relation
from cfinterp.tasks.scoring import mean_over_reads, read_errors

ROLES = ("aligned", "delimiter", "previous_token", "decaying")
STRONG = 0.4
"""How far above chance a score must be for a head to have that role."""


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    model: str = "sde"
    """A bundled run or a run folder."""
    train: bool = False
    """Train sde-quick, and study that."""
    prompts: int = 2048
    """Trajectories at each N under teacher forcing. Rollouts and heads use an eighth as many."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    require(options.prompts >= 16, f"--prompts must be at least 16, not {options.prompts}.")
    run = open_run(options.model, options, options.train, "sde")
    report = plots.Report("Counterfactual trajectories", describe(options.model, run))
    working("Measuring the error")
    _errors(report, run, options.prompts, options.seed)
    _examples(report, run, options.seed)
    if not run.config.model.recurrent:
        working("Scoring and ablating heads")
        _heads(report, run, options.prompts // 8, options.seed)
    return report


def _errors(report: plots.Report, run: cfinterp.Run, size: int, seed: int) -> None:
    task, rows = cast(LotkaVolterra, run.task), []
    for n in sorted({task.typical_n, *({10, 15, 20, 25} & set(task.sizes))}):
        whole = task.sample(size, seed, n)
        for mode, batch in (("teacher_forced", whole), ("rollout", whole[: size // 8])):
            predictor = run.model.read_unhooked
            ours = task.predict(predictor, batch) if mode == "rollout" else predictor(batch)
            everyone = {"model": ours, **task.references(batch, mode == "rollout")}
            errors = {name: read_errors(outputs, batch) for name, outputs in everyone.items()}
            masked = int(batch.latents["masked"].sum())
            rows += [
                (name, mode, n, *mean_over_reads(e, batch, seed), len(batch), masked)
                for name, e in errors.items()
            ]
            if n == task.typical_n:
                figures = {
                    name: mean_over_reads(each, batch, seed) for name, each in errors.items()
                }
                gain = mean_over_reads(errors["factual_increment"] - errors["model"], batch, seed)
                verdict = _verdict(figures, gain)
                report.results[mode] = {"n": n, **figures, "gain_over_factual_increment": gain}
                report.findings.append(
                    f"{'In free rollout' if mode == 'rollout' else 'Teacher-forced'} at N = {n}, the model "
                    f"{verdict}: its error is {figures['model']}, against "
                    f"{figures['factual_increment'].value:.3g} for adding the factual increment and "
                    f"{figures['repeat_last'].value:.3g} for repeating."
                )
    table = report.tables["errors"] = pd.DataFrame(
        rows, columns=["predictor", "mode", "n", "mse", "low", "high", "prompts", "masked"]
    )
    forced = table[(table["predictor"] == "model") & (table["mode"] == "teacher_forced")]
    report.section(
        "Error against the number of events",
        "Mean squared error over the counterfactual tokens. Teacher forcing shows the true earlier "
        f"values; a rollout feeds back the predictor's own. {forced['masked'].sum():,} of "
        f"{forced['prompts'].sum():,} paths left the allowed range and are masked from there on.",
        plots.curves(
            table,
            "n",
            "mse",
            line="predictor",
            panel="mode",
            references={"factual_increment", "repeat_last"},
            log_y=True,
        ),
    )
    report.show(table[table["n"] == task.typical_n].iloc[:, :6], printed=True)


def _verdict(errors: dict[str, Estimate], gain: Estimate) -> str:
    """The drift alone beats repeating by a little, so only a large gain shows copying."""
    model, blind, exact = (errors[k] for k in ("model", "repeat_last", "factual_increment"))
    if gain.low > 0 and model.high < blind.value / 2:
        return "copies the noise and has learned some of the drift"
    if model.high < min((blind.value + exact.value) / 2, blind.value):
        return "gets over half of what copying the noise is worth, but does not beat it"
    return "shows no clear sign of copying the noise"


def _examples(report: plots.Report, run: cfinterp.Run, seed: int) -> None:
    batch = run.task.sample(12, seed, run.task.typical_n)
    truth = batch.latents["counterfactual"]
    paths = {"factual": batch.latents["factual"], "true counterfactual": truth}
    predictions = {"rollout": run.predict(batch), "teacher-forced": read(run.model, batch)}
    paths |= {name: torch.cat([truth[:, :1], path], 1) for name, path in predictions.items()}
    report.section(
        "Paths",
        "The first 12 trajectories drawn, in their first channel: prey x and predator y over time, "
        "and in the phase plane. The model never sees the times.",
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
    decaying, profile = attention_decay(run.model, batch, "query", seed)
    scores = pd.concat(
        [scores.replace({"kind": {"before": "previous_token"}}), decaying], ignore_index=True
    )
    effects = hooks.ablation_sweep(
        run.model, batch, mode="mean", reference=task.sample(size, seed + 1), seed=seed
    )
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
    for _, row in roles.iterrows():
        weak = "" if row["score"] >= row["chance"] + STRONG else ", too weak to call a role"
        report.findings.append(
            f"Head {head_name(row)} has the best {row['kind']} score, {row['score']:.2f} (chance "
            f"{row['chance']:.2f}){weak}. "
            f"Ablating it changes the error by {figure_of(row, 'effect'):+.2g} from {row['baseline']:.2g}."
        )
    if task.alignment == "restart" or task.n_min == task.n_max:
        report.warn(
            "In this run a token and its factual twin can be matched by position alone, because "
            "positions restart after the delimiter or N is fixed. "
            "The model did not have to find the alignment."
        )
    report.section(
        "Head roles",
        f"Attention from the counterfactual queries, with N from {task.n_min} to {task.n_max}. Aligned is "
        "attention to the factual twin of the token being predicted. Decaying is the overlap with a "
        "geometric fall from the current token. Each head is ablated to its mean.",
        plots.heatmap(scores, panel="kind", limits=(0.0, 1.0), columns=4),
        plots.heatmap(effects, "effect", title="Rise in error when ablated"),
        plots.heatmap(
            profile.assign(head=profile.apply(head_name, axis=1)),
            "attention",
            x="distance",
            y="head",
            title="Attention by distance back",
        ),
    )
    report.show(
        roles.assign(head=roles.apply(head_name, axis=1)).drop(columns="layer"), printed=True
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("sde", Options, study, arguments)


if __name__ == "__main__":
    main()
