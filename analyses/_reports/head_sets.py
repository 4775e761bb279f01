"""Ablating heads for a study: each alone, those that feed the best one, and those that share its role."""

import contextlib
from collections.abc import Iterable
from functools import partial
from typing import Any

import pandas as pd
import torch

from analyses._reports.subject import Subject
from analyses._reports.words import figure_of, head_name, head_names, heads_of, warn_if_fragile
from cfinterp import hooks, metrics, plots
from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.stats import Estimate
from cfinterp.tasks import Batch

STRONG = 0.5
"""The score from which a head is said to have a role."""
RANDOM_SETS = 5
SCREENING = 8
"""The prompts on which heads are screened."""
HIGHEST, LOWEST = 12, 3
"""The heads that their estimates get ablated exactly. A large effect's can have the wrong sign."""

Heads = list[tuple[int, int]]


class Ablator:
    """A study's way of ablating heads. With `screened`, it measures only the leading ones exactly."""

    def __init__(
        self, subject: Subject, batch: Batch, mode: str, reference: Batch, screened: bool, seed: int
    ) -> None:
        self.subject, self.batch, self.screened, self.seed = subject, batch, screened, seed
        if mode != "zero" and not reference.real_tokens.equal(batch.real_tokens):
            require(
                mode == "mean",
                "The prompts differ in length, so one cannot stand in for another token by token. "
                "Use --ablation mean.",
            )
            if reference.length != batch.length:
                reference = batch  # only it is sure to reach every position
        self._reference = reference
        self._how: dict[str, Any] = {"mode": mode, "by_position": mode == "mean"}
        if mode == "mean" and screened:  # every sweep then shares one pass over the reference
            self._how["reference"] = hooks.collect(subject.model, reference, "z", max_bytes=2**36)
        elif mode != "zero":
            self._how["reference"] = reference

    def without(self, heads: Heads) -> contextlib.AbstractContextManager[None]:
        """Ablate these heads inside a `with` block."""
        return hooks.ablate(self.subject.model, heads, **self._how)

    def effects(
        self, scores: pd.DataFrame, kind: str, sets: list[Heads]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The effect of each head, and that of each set. All sets but the first are controls."""
        groups, size = dict(enumerate(sets)), len(self.batch)
        if not self.screened:
            return _apart([self._sweep(size, heads_of(scores), groups)])
        estimates = self._sweep(SCREENING, heads_of(scores), {}, exact=False)
        best = heads_of(scores[scores["kind"] == kind].nlargest(5, "score"))
        leaders = {
            *heads_of(with_roles(scores).groupby("kind").tail(3)),
            *heads_of(estimates.nlargest(HIGHEST, "effect")),
            *heads_of(estimates.nsmallest(LOWEST, "effect")),
        }
        screen = self._sweep(SCREENING, leaders - set(best) or best, {})
        costliest = heads_of(_apart([screen])[0].nlargest(2, "effect"))
        return _apart([self._sweep(size, best + costliest, groups), screen, estimates])

    def again(self, head: pd.Series, fresh: Batch) -> pd.Series:
        """One head's effect on other prompts, which played no part in choosing it."""
        other = Ablator(self.subject, fresh, self._how["mode"], self._reference, False, self.seed)
        return other._sweep(len(fresh), [(int(head["layer"]), int(head["head"]))], {}).iloc[0]

    def _sweep(
        self,
        size: int,
        heads: Iterable[tuple[int, int]],
        sets: dict[int, Heads],
        exact: bool = True,
    ) -> pd.DataFrame:
        how = dict(self._how)
        if how["mode"] == "resample":
            how["reference"] = how["reference"][:size]
        table = hooks.ablation_sweep(
            self.subject.model,
            self.batch[:size],
            metrics.error,
            heads=sorted(set(heads)),
            groups=sets,
            exact=exact,
            seed=self.seed,
            **how,
        )
        return table.assign(prompts=size, exact=exact, group=table.get("group", -1))


def _apart(sweeps: list[pd.DataFrame]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each head's row from the first sweep that has one, and the rows of the sets."""
    rows, names = pd.concat(sweeps), ["layer", "head"]
    of_set = rows["group"] >= 0
    heads = rows[~of_set].drop(columns="group").astype(dict.fromkeys(names, int))
    return (
        heads.drop_duplicates(names).sort_values(names, ignore_index=True),
        rows[of_set].sort_values("group", ignore_index=True),
    )


def with_roles(scores: pd.DataFrame) -> pd.DataFrame:
    """The scores of heads that attend strongly by some relation, from the lowest up."""
    return scores[(scores["score"] >= STRONG) & (scores["kind"] != "copying")].sort_values("score")


def _feeders(scores: pd.DataFrame, layer: int) -> Heads:
    """The strong previous-token heads before `layer`."""
    earlier = scores[(scores["kind"] == "previous_token") & (scores["layer"] < layer)]
    return heads_of(earlier[earlier["score"] >= STRONG])


def report_feeders(
    report: plots.Report, ablator: Ablator, scores: pd.DataFrame, best: pd.Series
) -> None:
    """Test whether earlier previous-token heads feed the best induction head."""
    feeders = _feeders(scores, best["layer"])
    if not feeders or best["score"] < STRONG:
        return
    with ablator.without(feeders):
        after = hooks.head_scores(ablator.subject.model, ablator.batch, "induction")
    row = after[(after["layer"] == best["layer"]) & (after["head"] == best["head"])].iloc[0]
    verdict = "it is unclear whether it rests on them"
    if row["high"] < best["score"] / 2:
        verdict = "they feed it"
    elif row["low"] > best["score"] / 2:
        verdict = "it does not rest on them alone"
    elif row["high"] < best["score"]:
        verdict = "it rests on them at least in part"
    report.results["composition"] = {"feeders": feeders, "induction_score_without": row["score"]}
    report.findings.append(
        f"The previous-token heads ({head_names(feeders)}) look at the token before each one. Later, "
        f"head {head_name(best)} attends to the token that followed the earlier copy. Ablating the "
        f"previous-token heads takes its induction score from {best['score']:.2f} to "
        f"{figure_of(row, 'score'):.2f}, so {verdict}."
    )


def strong_and_control_sets(scores: pd.DataFrame, kind: str, seed: int) -> list[Heads]:
    """The five strongest heads of a kind, then sets to compare them with; nothing if under two."""
    ranked = scores[scores["kind"] == kind].sort_values("score", ascending=False)
    alike = heads_of(ranked[ranked["score"] >= STRONG])
    strong = alike[:5]
    if len(strong) < 2:
        return []
    excluded = {*alike, *_feeders(scores, max(layer for layer, _ in strong))}
    pool = [head for head in heads_of(ranked) if head not in excluded]
    return [strong, *_control_sets(strong, pool, seed)]


def report_together(
    report: plots.Report, ablator: Ablator, groups: list[Heads], table: pd.DataFrame
) -> None:
    """Heads can stand in for each other, so ablate the strong ones at once, beside control sets."""
    strong, *sets = groups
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
        _report_slopes(report, ablator, strong, sets)


def _report_slopes(
    report: plots.Report, ablator: Ablator, strong: Heads, sets: list[Heads]
) -> None:
    """Any useful head's loss raises the error, but only the lookup's loss flattens the index slope."""

    def slope(heads: Heads) -> Estimate:
        subject, size = ablator.subject, len(ablator.batch)
        predictor = partial(hooks.predict, subject.model)
        with ablator.without(heads):
            return subject.task.evaluate(predictor, size, ablator.seed, report.results["n"])[
                "slope"
            ]

    without, controls = slope(strong), [slope(heads).value for heads in sets]
    report.results["ablated_together"] |= {"slope": without, "control_slopes": controls}
    least = f"{'at least ' if len(sets) > 1 else ''}{min(controls):.2f}"
    report.findings.append(
        f"The index slope shows whether the model still uses z. Without heads {head_names(strong)} it "
        f"is {without:.2f}, and without the control heads it is {least}."
    )


def _control_sets(heads: Heads, pool: Heads, seed: int) -> list[Heads]:
    """Distinct random sets from `pool` that match `heads` layer for layer, as nearly as it allows."""
    sets = set()
    for draw in range(RANDOM_SETS if len(pool) >= len(heads) else 0):
        left = [pool[i] for i in torch.randperm(len(pool), generator=seeded("sets", seed, draw))]
        for layer, _ in heads:
            distances = [abs(other - layer) for other, _ in left]
            del left[distances.index(min(distances))]
        sets.add(tuple(sorted(set(pool) - set(left))))
    return [list(each) for each in sorted(sets)]
