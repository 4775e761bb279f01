"""Find the heads that look up the answer, and test whether the model needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pandas as pd

from analyses._reports.glossary import score_name
from analyses._reports.head_sets import (
    SCREENING,
    STRONG,
    Ablator,
    report_feeders,
    report_together,
    strong_and_control_sets,
    with_roles,
)
from analyses._reports.story import tell
from analyses._reports.study import NameOrModel, launch, run_study
from analyses._reports.subject import ModelOptions, Subject, open_subject, require_causal
from analyses._reports.words import (
    figure_of,
    head_name,
    leader_without_luck,
    named_heads,
    predictor_name,
    report_behaviour,
    warn_if_fragile,
)
from cfinterp import experiments, hooks, plots
from cfinterp.commands import announce
from cfinterp.errors import require
from cfinterp.models import Adapter
from cfinterp.tasks import Batch, Regression
from cfinterp.training import error_table, spread_sizes

PRETRAINED_PROMPTS = 32
REPLACEMENTS = {
    "mean": "its mean over other prompts, at each position",
    "zero": "zero",
    "resample": "its output on another prompt",
}


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Options of this study."""

    prompts: int | None = None
    """Prompts for scores and ablations: by default 512. A pretrained model then gets 32, and only
    its leading heads are ablated exactly. Give a number to ablate every head exactly."""
    ablation: Literal["mean", "zero", "resample"] = "mean"
    """What replaces a head: its mean at each position, zero, or its value in another prompt."""


def analyse(model: NameOrModel = "regression", **options: Any) -> plots.Report:
    """Find the heads that look up the answer, and test whether the model needs them.

    Args:
        model: A `Run` or a TransformerLens model, or a bundled run's name, a run folder or a
            Hugging Face id.
        **options: Any field of `Options`, such as `prompts`, `n` or `ablation`.

    Returns:
        The report, with the tables `errors`, `head_scores` and `ablations`. On the regression
        task, `mechanism` has the heads that bind, fetch and carry the indexed example.

    Example:
        >>> report = analyse("repeat", prompts=32)
        >>> best = report.results["top_heads"][0]
        >>> best["layer"], best["head"], best["kind"]
        (1, 0, 'induction')
    """
    return run_study(Options, study, model=model, **options)


def study(options: Options) -> plots.Report:
    """Run the study."""
    subject = open_subject(options.model, options, options.train)
    require_causal(subject)
    task, seed = subject.task, options.seed
    n = task.typical_n if options.n is None else options.n
    size = subject.size(512, PRETRAINED_PROMPTS) if options.prompts is None else options.prompts
    require(size >= 2, f"--prompts must be at least 2, for an interval, not {size}.")
    screened = options.prompts is None and subject.run is None
    batch = task.sample(size, seed, n)
    kind = batch.relations[0].kind if batch.relations else "induction"
    report = subject.report(f"{kind.replace('_', ' ').capitalize()} heads")
    report.introduce(
        "This report asks whether the model solves the task, which attention heads look up the "
        "answer, and whether the model needs them. Where a head attends is only a hint, so "
        f"{'each leading head' if screened else 'each'} is also ablated: its output is replaced by "
        f"{REPLACEMENTS[options.ablation]}."
    )

    announce("Measuring the error")
    _behaviour(report, subject, n, size, SCREENING if screened else size, seed)
    roles = {}
    if subject.run and isinstance(task, Regression) and report.results["slope"].low > 0.1:
        announce("Tracing the mechanism")
        traced = min(size, 128)
        roles = tell(
            report, experiments.trace_abduction(subject.run, traced, n=n, seed=seed), traced
        )
    announce("Scoring heads")
    scores = _scores(report, subject, batch, n, seed)
    if kind not in set(scores["kind"]):  # a task with no relation and no repeated token
        kind = "previous_token"
    announce("Ablating each head")
    reference = task.sample(size, seed + 1, n)
    ablator = Ablator(subject, batch, options.ablation, reference, screened, seed)
    sets = strong_and_control_sets(scores, kind, seed)
    effects, together = ablator.effects(scores, kind, sets)
    report.tables["ablations"] = effects
    both = effects.merge(
        scores[scores["kind"] == kind], on=["layer", "head"], suffixes=("", "_score")
    )
    ranked = both.sort_values("score", ascending=False, ignore_index=True)
    if kind == "induction":
        report_feeders(report, ablator, scores, ranked.iloc[0])
    again = partial(ablator.again, fresh=task.sample(size, seed + 2, n))
    _ablations(report, ranked, _roles(scores) | roles, set(roles), size, again)
    if sets:
        report_together(report, ablator, sets, together)
    _explore(report, subject, ranked.iloc[0], n, seed)
    return report


def _behaviour(
    report: plots.Report, subject: Subject, n: int, size: int, fewer: int, seed: int
) -> None:
    """A pretrained model gets `size` prompts at n, and `fewer` at each point of the curve."""
    task, predictor = subject.task, partial(hooks.predict, subject.model)
    figures = task.evaluate(predictor, subject.size(3072, size), seed, n)
    each = subject.size(1024, fewer)
    errors = report.tables["errors"] = error_table(predictor, task, spread_sizes(task), each, seed)
    report_behaviour(report, figures, n)
    report.results |= {"n": n, **figures}
    real = task.spec.d_input > 0
    errors = errors.assign(predictor=errors["predictor"].map(predictor_name))
    report.section(
        "Does the model do the task?",
        f"The {'mean squared error' if real else 'cross-entropy'} against the size of the prompt, "
        f"on {each:,} prompts at each size. Dashed lines are the reference predictors."
        + (" The finding above has a larger sample." if subject.run or fewer < size else ""),
        plots.curves(
            errors,
            "n",
            "error",
            line="predictor",
            references=set(errors["predictor"]) - {"model"},
            log_y=real,
        ),
    )


def _scores(
    report: plots.Report, subject: Subject, batch: Batch, n: int, seed: int
) -> pd.DataFrame:
    scores = hooks.head_scores(subject.model, batch, seed=seed)
    text = "Each map has one kind of score for every head. Hover over a cell for its interval."
    if (repeated := subject.task.prefix_batch(len(batch), seed, n)) is not None:
        kinds = ["duplicate_token", "induction"]
        matching = hooks.head_scores(subject.model, repeated, kinds, seed=seed)
        scores = pd.concat([scores[~scores["kind"].isin(kinds)], matching], ignore_index=True)
        text += " The last two are scored on prompts whose query repeats an earlier input."
    report.tables["head_scores"] = scores
    limits = (-1.0 if scores["score"].min() < 0 else 0.0, 1.0)
    shown = scores.assign(kind=scores["kind"].map(score_name)).rename(columns={"query": "from"})
    maps = plots.heatmap(
        shown, panel="kind", limits=limits, columns=3 if scores["head"].max() < 8 else 2
    )
    report.section("Where do the heads look?", text, maps)
    leaders = shown.sort_values("score", ascending=False).drop_duplicates("kind").sort_index()
    report.show(
        named_heads(leaders)[["kind", "head", "from", "score", "low", "high", "chance"]],
        columns={"score": "The highest score of that kind, which belongs to this head."},
    )
    return scores


def _roles(scores: pd.DataFrame) -> dict[str, str]:
    """A phrase for each head that attends strongly by some relation."""
    return {
        head_name(row): f"has {score_name(row['kind'])} {row['score']:.2f}"
        for _, row in with_roles(scores).iterrows()
    }


def _ablations(
    report: plots.Report,
    ranked: pd.DataFrame,
    roles: dict[str, str],
    told: set[str],
    prompts: int,
    again: Callable[[pd.Series], pd.Series],
) -> None:
    """Set each head's score beside its effect. `ranked` has the heads by falling score."""
    full = ranked[ranked["exact"]]
    by_cost = full.query("prompts == @prompts").sort_values("effect", ascending=False)
    best, costly = ranked.iloc[0], by_cost.iloc[0]
    score = score_name(best["kind"])
    weak = "" if best["score"] >= STRONG else ", which is weak"
    need = (
        "so the model uses it" if best["low"] > 0 else "so there is no evidence that it is needed"
    )
    report.findings.append(
        f"Head {head_name(best)} has the best {score}, {best['score']:.2f} (chance "
        f"{best['chance']:.3f}){weak}. Ablating it changes the error by "
        f"{figure_of(best, 'effect'):+.3g}, {need}."
    )
    warn_if_fragile(report, f"The effect of ablating head {head_name(best)}", best)
    is_news, where = head_name(costly) != head_name(best) and costly["low"] > 0, ""
    if is_news:
        costly, where = leader_without_luck(by_cost, again)
    if is_news and costly["low"] > 0:
        role = roles.get(head_name(costly), "scores high on none of the measured patterns")
        among = (
            "The" if len(full) == len(ranked) else f"Of the {len(full)} heads measured exactly, the"
        )
        report.findings.append(
            f"{among} costliest head to ablate is {head_name(costly)}, which {role}. Without it the "
            f"error changes by {figure_of(costly, 'effect'):+.3g}{where}."
        )
        warn_if_fragile(report, f"The effect of ablating head {head_name(costly)}", costly)
    top = ranked.head(5)
    report.results["top_heads"] = top[["layer", "head", "kind", "score", "effect"]].to_dict(
        "records"
    )
    report.section(
        "Does the model need them?",
        f"Each head's {score} against the rise in error when it alone is ablated"
        + (
            f". Open circles are estimates from the gradient. The other {len(full)} heads were ablated: "
            f"those that lead in score or cost on {prompts:,} prompts, and the rest on {SCREENING}. "
            if len(full) < len(ranked)
            else f", on {prompts:,} prompts. "
        )
        + "A head can matter without a high score, because it does another part of the work.",
        plots.head_scatter(ranked).update_layout(xaxis_title=score, yaxis_title="rise in error"),
    )
    report.picture = report.figures[-1]
    costliest = full.nlargest(3, "effect")
    named = ranked[
        ranked.index.isin([*top.index, *costliest.index])
        | ranked.apply(head_name, axis=1).isin(told)
    ]
    shown = named_heads(named).rename(columns={"score": score, "effect": "rise in error"})
    columns = ["head", score, "chance", "rise in error", "low", "high"]
    report.show(shown[[*columns, "prompts"] if len(full) < len(ranked) else columns], printed=True)


def _explore(report: plots.Report, subject: Subject, best: pd.Series, n: int, seed: int) -> None:
    task, shape, tables = subject.task, Adapter(subject.model), report.tables
    # The longest prompt whose tokens can be read on an axis and whose maps fit in a page.
    limit = 10 if isinstance(task, Regression) else n
    for size in reversed([each for each in task.sizes if each <= min(n, limit)]):
        examples = task.sample(2, seed, size)
        if examples.length <= 48 and shape.n_layers * shape.n_heads * examples.length**2 <= 2e6:
            break
    scores = tables["head_scores"].sort_values(
        "kind", key=lambda k: k != best["kind"], kind="stable"
    )
    effect = (
        "ablation effect"
        if tables["ablations"]["exact"].all()
        else "ablation effect, partly estimated"
    )
    slider = (
        " Drag the slider to change z: the attention moves with it, and the curve shows the "
        "prediction beside the Bayes answer, with the open head intact and ablated."
        if isinstance(task, Regression) and size > 1
        else ""
    )
    report.section(
        "Explore the attention",
        f"Every head on two prompts of size {size}, opened at head {head_name(best)}. Click a "
        "thumbnail, or a cell or point in the figures above, to open another head." + slider,
        plots.attention_explorer(
            subject.model,
            examples,
            scores={"": scores, effect: tables["ablations"]},
            start=(int(best["layer"]), int(best["head"])),
            seed=seed,
        ),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("induction_heads", Options, study, arguments)


if __name__ == "__main__":
    main()
