"""Find the heads that look up the answer, and test whether the model needs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float

from analyses._study import launch
from analyses._subject import ModelOptions, Subject, open_subject, require_causal
from analyses._words import behaviour, figure_of, head_name, head_names, heads_of
from cfinterp import hooks, plots
from cfinterp.commands import working
from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.models.running import lens_of, read
from cfinterp.plots.attention import MAX_WEIGHTS
from cfinterp.stats import estimate, mean_interval
from cfinterp.tasks import Batch
from cfinterp.tasks.scoring import sequence_errors
from cfinterp.training.evaluation import error_table, spread_sizes

STRONG = 0.5
"""The score from which a head is said to have a role."""


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Options of this study."""

    prompts: int | None = None
    """Prompts for scores and ablations: by default 512, or 8 for a pretrained model."""
    ablation: Literal["mean", "zero", "resample"] = "mean"
    """What replaces a head: its mean at each position, zero, or its value in another prompt."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    subject = open_subject(options.model, options, options.train)
    require_causal(subject)
    task, seed = subject.task, options.seed
    n = task.typical_n if options.n is None else options.n
    size = subject.size(512, 8) if options.prompts is None else options.prompts
    require(size >= 2, f"--prompts must be at least 2, for an interval, not {size}.")
    batch = task.sample(size, seed, n)
    kind = batch.relations[0].kind if batch.relations else "induction"
    report = plots.Report(f"{kind.capitalize()} heads", str(subject))

    working("Measuring the error")
    _behaviour(report, subject, n, seed)
    working("Scoring heads")
    scores = _scores(report, subject, batch, n, seed)
    if kind not in set(scores["kind"]):  # a task with no relation and no repeated token
        kind = "previous_token"
    working("Ablating each head")
    how: dict[str, Any] = {"mode": options.ablation, "by_position": options.ablation == "mean"}
    if options.ablation != "zero":
        how["reference"] = task.sample(size, seed + 1, n)
    ranked = _ablations(report, subject, batch, scores[scores["kind"] == kind], how, seed)
    _together(report, subject, batch, ranked, how, seed)
    if kind == "induction":
        _composition(report, subject, batch, scores, ranked.iloc[0], how)
    _attention(report, subject, ranked.iloc[0], n, seed)
    return report


def _behaviour(report: plots.Report, subject: Subject, n: int, seed: int) -> None:
    task, predictor = subject.task, partial(read, subject.model)
    figures = task.evaluate(predictor, subject.size(3072, 8), seed, n)
    errors = error_table(predictor, task, spread_sizes(task), subject.size(1024, 8), seed)
    report.findings.append(behaviour(figures, n))
    report.results |= {"n": n, **figures}
    report.tables["errors"] = errors
    real = task.spec.d_input > 0
    report.section(
        "Does the model do the task?",
        f"{'Mean squared error' if real else 'Cross-entropy in nats'} against the size of the "
        "prompt. Dashed lines are the reference predictors, on the same prompts.",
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
    text = "The mean attention that each relation's queries put on its keys; hover for intervals."
    if "copying" in set(scores["kind"]):
        text += " Copying is read from the weights and runs from -1 to 1."
    if (repeated := subject.task.prefix_batch(len(batch), seed, n)) is not None:
        kinds = ["duplicate_token", "induction"]
        matching = hooks.head_scores(subject.model, repeated, kinds, seed=seed)
        scores = pd.concat([scores[~scores["kind"].isin(kinds)], matching], ignore_index=True)
        text += " The last two are scored on prompts whose query repeats an earlier input."
    report.tables["head_scores"] = scores
    limits = (-1.0 if scores["score"].min() < 0 else 0.0, 1.0)
    report.section(
        "Where do the heads look?", text, plots.heatmap(scores, panel="kind", limits=limits)
    )
    leaders = scores.sort_values("score", ascending=False).drop_duplicates("kind").sort_index()
    leaders = leaders.assign(head=leaders.apply(head_name, axis=1))
    report.show(leaders[["kind", "head", "query", "score", "low", "high", "chance"]])
    return scores


def _ablations(
    report: plots.Report,
    subject: Subject,
    batch: Batch,
    scores: pd.DataFrame,
    how: dict[str, Any],
    seed: int,
) -> pd.DataFrame:
    """Set each head's score beside its effect, and return the heads by falling score."""
    effects = report.tables["ablations"] = hooks.ablation_sweep(
        subject.model, batch, seed=seed, **how
    )
    both = effects.merge(scores, on=["layer", "head"], suffixes=("", "_score"))
    ranked = both.sort_values("score", ascending=False, ignore_index=True)
    best, costly, kind = ranked.iloc[0], ranked.loc[ranked["effect"].idxmax()], ranked["kind"][0]
    role = (
        f"leads in {kind} score"
        if best["score"] >= STRONG
        else f"has the best {kind} score, a weak one"
    )
    need = (
        "so the model uses it" if best["low"] > 0 else "so there is no evidence that it is needed"
    )
    report.findings.append(
        f"Head {head_name(best)} {role}: {best['score']:.2f} (chance {best['chance']:.3f}). "
        f"Ablating it changes the error by {figure_of(best, 'effect'):+.3g} from "
        f"{best['baseline']:.3g}, {need}."
    )
    if head_name(costly) != head_name(best) and costly["low"] > 0:
        report.findings.append(
            f"The head whose loss costs most is {head_name(costly)}: "
            f"{figure_of(costly, 'effect'):+.3g}, with {kind} score {costly['score']:.2f}."
        )
    top = ranked.head(5)
    report.results["top_heads"] = top[["layer", "head", "kind", "score", "effect"]].to_dict(
        "records"
    )
    report.section(
        "Does the model need them?",
        f"Each head's {kind} score against the rise in error when it alone is ablated "
        f"({how['mode']}). Attention alone does not say which head matters.",
        plots.head_scatter(ranked).update_layout(
            xaxis_title=f"{kind} score", yaxis_title="rise in error"
        ),
    )
    shown = top.assign(head=top.apply(head_name, axis=1)).rename(columns={"score": f"{kind} score"})
    report.show(
        shown[["head", "query", f"{kind} score", "chance", "effect", "low", "high"]], printed=True
    )
    return ranked


def _together(
    report: plots.Report,
    subject: Subject,
    batch: Batch,
    ranked: pd.DataFrame,
    how: dict[str, Any],
    seed: int,
) -> None:
    """Heads can stand in for each other, so ablate the strong ones at once, beside random sets."""
    heads = heads_of(ranked)
    count = min(int((ranked["score"] >= STRONG).sum()), 5)
    strong, others = heads[:count], heads[count:]
    if not 2 <= count <= len(others):
        return

    def errors_without(chosen: list[tuple[int, int]]) -> Float[torch.Tensor, " batch"]:
        with hooks.ablate(subject.model, chosen, **how):
            return sequence_errors(read(subject.model, batch), batch)

    orders = [torch.randperm(len(others), generator=seeded("sets", seed, i)) for i in range(5)]
    at_random = torch.stack([errors_without([others[i] for i in o[:count]]) for o in orders])
    without = estimate(mean_interval(errors_without(strong), seed))
    typical = at_random.mean(1).median().item()
    report.results["ablated_together"] = {"heads": strong, "error": without, "random_sets": typical}
    report.findings.append(
        f"With heads {head_names(strong)} ablated together the error is {without}; with "
        f"{count} random other heads it is {typical:.3g} (median of 5 sets)."
    )


def _composition(
    report: plots.Report,
    subject: Subject,
    batch: Batch,
    scores: pd.DataFrame,
    best: pd.Series,
    how: dict[str, Any],
) -> None:
    """Test whether earlier previous-token heads feed the best induction head."""
    earlier = scores[(scores["kind"] == "previous_token") & (scores["layer"] < best["layer"])]
    feeders = heads_of(earlier[earlier["score"] >= STRONG])
    if not feeders or best["score"] < STRONG:
        return
    with hooks.ablate(subject.model, feeders, **how):
        after = hooks.head_scores(subject.model, batch, "induction")
    row = after[(after["layer"] == best["layer"]) & (after["head"] == best["head"])].iloc[0]
    verdict = (
        "they feed it" if row["high"] < best["score"] / 2 else "it does not rest on them alone"
    )
    report.results["composition"] = {"feeders": feeders, "induction_score_without": row["score"]}
    report.findings.append(
        f"Ablating the earlier previous-token heads ({head_names(feeders)}) takes head "
        f"{head_name(best)}'s induction score from {best['score']:.2f} to "
        f"{figure_of(row, 'score'):.2f}, so {verdict}."
    )


def _attention(report: plots.Report, subject: Subject, best: pd.Series, n: int, seed: int) -> None:
    cfg, task = lens_of(subject.model).cfg, subject.task
    # The longest prompt whose tokens can be read on an axis and whose maps fit in a page.
    for shown in reversed([size for size in task.sizes if size <= n]):
        example = task.sample(1, seed, shown)
        if example.length <= 48 and cfg.n_layers * cfg.n_heads * example.length**2 <= MAX_WEIGHTS:
            break
    patterns = torch.cat(list(hooks.collect(subject.model, example, "pattern").values()))
    places = {key: example.position(key)[0] for _, _, key in example.relations}
    marks = {name: int(at) for name, at in places.items() if len(at) == 1}
    outlined = f" Outlined: {' and '.join(marks)}." if marks else ""
    report.section(
        "Attention maps",
        f"One prompt of size {shown}, opened at head {head_name(best)}. Each row is a query and "
        f"sums to 1.{outlined}",
        plots.attention_map(
            patterns,
            subject.labels(example),
            marks=marks,
            start=(int(best["layer"]), int(best["head"])),
        ),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("induction_heads", Options, study, arguments)


if __name__ == "__main__":
    main()
