"""Ablating several heads at once: those that feed the best head, and those that share its role."""

from functools import partial
from typing import Any

import pandas as pd
import torch

from analyses._reports.subject import Subject
from analyses._reports.words import figure_of, head_name, head_names, heads_of, warn_if_fragile
from cfinterp import hooks, metrics, plots
from cfinterp.devices import seeded
from cfinterp.stats import Estimate
from cfinterp.tasks import Batch

STRONG = 0.5
"""The score from which a head is said to have a role."""
RANDOM_SETS = 5


def _feeders(scores: pd.DataFrame, layer: int) -> list[tuple[int, int]]:
    """The strong previous-token heads before `layer`."""
    earlier = scores[(scores["kind"] == "previous_token") & (scores["layer"] < layer)]
    return heads_of(earlier[earlier["score"] >= STRONG])


def report_feeders(
    report: plots.Report,
    subject: Subject,
    batch: Batch,
    scores: pd.DataFrame,
    best: pd.Series,
    how: dict[str, Any],
) -> None:
    """Test whether earlier previous-token heads feed the best induction head."""
    feeders = _feeders(scores, best["layer"])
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
        f"The previous-token heads ({head_names(feeders)}) look at the token before each one. Later, "
        f"head {head_name(best)} attends to the token that followed the earlier copy. Ablating the "
        f"previous-token heads takes its induction score from {best['score']:.2f} to "
        f"{figure_of(row, 'score'):.2f}, so {verdict}."
    )


def report_together(
    report: plots.Report,
    subject: Subject,
    batch: Batch,
    ranked: pd.DataFrame,
    scores: pd.DataFrame,
    how: dict[str, Any],
    seed: int,
) -> None:
    """Heads can stand in for each other, so ablate the strong ones at once, beside control sets."""
    alike = heads_of(ranked[ranked["score"] >= STRONG])
    strong = alike[:5]
    if len(strong) < 2:
        return
    excluded = {*alike, *_feeders(scores, max(layer for layer, _ in strong))}
    sets = _control_sets(strong, [head for head in heads_of(ranked) if head not in excluded], seed)

    groups = dict(enumerate([strong, *sets]))
    table = hooks.ablation_sweep(
        subject.model, batch, metrics.error, groups=groups, seed=seed, **how
    )
    rise, intact = figure_of(table.iloc[0], "effect"), table["baseline"].iloc[0]
    controls = table["effect"][1:]
    typical = controls.median()
    text = f"Ablating heads {head_names(strong)} together changes the error by {rise:+.3g}."
    if sets:
        spread = f"the median of {len(sets)} random sets, which span {controls.min():+.3g} to "
        which = (
            f"{spread}{controls.max():+.3g}" if len(sets) > 1 else f"heads {head_names(sets[0])}"
        )
        text += (
            f" For {len(strong)} control heads the change is {typical:+.3g} ({which}). They come "
            "from the same or the nearest layers, and neither score high nor are previous-token heads."
        )
        if typical >= rise.low:
            text += " So the rise in error does not set the high-scoring heads apart."
    report.results["ablated_together"] = {
        "heads": strong,
        # The interval is that of the paired rise, moved by the intact error on the same prompts.
        "error": Estimate(*(intact + end for end in rise)),
        "rise": rise,
        "random_sets": intact + typical,
        "control_heads": sets,
    }
    report.findings.append(text)
    warn_if_fragile(report, "The effect of ablating those heads together", table.iloc[0])
    if sets and "slope" in report.results and report.results["slope"].low > 0.1:
        _report_slopes(report, subject, strong, sets, len(batch), how, seed)


def _report_slopes(
    report: plots.Report,
    subject: Subject,
    strong: list[tuple[int, int]],
    sets: list[list[tuple[int, int]]],
    prompts: int,
    how: dict[str, Any],
    seed: int,
) -> None:
    """Any useful head's loss raises the error, but only the lookup's loss flattens the index slope."""

    def slope(heads: list[tuple[int, int]]) -> Estimate:
        predictor = partial(hooks.predict, subject.model)
        with hooks.ablate(subject.model, heads, **how):
            return subject.task.evaluate(predictor, prompts, seed, report.results["n"])["slope"]

    without, controls = slope(strong), [slope(heads).value for heads in sets]
    report.results["ablated_together"] |= {"slope": without, "control_slopes": controls}
    least = f"{'at least ' if len(sets) > 1 else ''}{min(controls):.2f}"
    report.findings.append(
        f"The index slope shows whether the model still uses z. Without heads {head_names(strong)} it "
        f"is {without:.2f}, and without the control heads it is {least}."
    )


def _control_sets(
    heads: list[tuple[int, int]], pool: list[tuple[int, int]], seed: int
) -> list[list[tuple[int, int]]]:
    """Distinct random sets from `pool` that match `heads` layer for layer, as nearly as it allows."""
    sets = set()
    for draw in range(RANDOM_SETS if len(pool) >= len(heads) else 0):
        left = [pool[i] for i in torch.randperm(len(pool), generator=seeded("sets", seed, draw))]
        for layer, _ in heads:
            distances = [abs(other - layer) for other, _ in left]
            del left[distances.index(min(distances))]
        sets.add(tuple(sorted(set(pool) - set(left))))
    return [list(each) for each in sorted(sets)]
