"""Each algorithm's standing and its reason, from the answers to the verdict's three questions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from cfinterp.experiments.algorithms.near_misses import DORMANT
from cfinterp.experiments.algorithms.outputs import Outputs
from cfinterp.experiments.algorithms.rivals import own_variables
from cfinterp.experiments.algorithms.survey import Design, Survey, Variable

_ISOLATION = {
    "no better": " The subspace does no better than swapping its whole site for {}, so the swaps "
    "locate the variable without isolating it.",
    "far better": " The subspace does far better than its whole site for {}: the site holds much "
    "else, or the subspace partly drives a pathway that the model does not use.",
}


class Standing(NamedTuple):
    """One of the four standings, and why."""

    name: str
    reason: str


def lost_on_outputs(outputs: Outputs, tests: Sequence[dict[str, Any]]) -> dict[str, str]:
    """The algorithms whose answers the model does not give, each with the reason."""
    reasons = {row["rival"]: _lost(row) for row in tests if row["outcome"] == "ruled out"}
    for row in outputs.table.itertuples():
        if row.other_answers:
            reasons[row.algorithm] = (
                f"The model does not give its answers: their agreement is {row.agreement:z.2f}, "
                "where 1 is complete and 0 is that of a constant."
            )
        elif row.less_accurate:
            reasons[row.algorithm] = (
                f"The model is more accurate than it, with an error of {row.model_error:.3g} "
                f"against {row.error:.3g}."
            )
    return reasons


@dataclass(frozen=True)
class Evidence:
    """All that the standings rest on."""

    design: Design
    outputs: Outputs
    lost: dict[str, str]
    first: Survey
    renamed: Collection[Variable]
    comparisons: pd.DataFrame

    def standing(self, name: str, checks: pd.DataFrame) -> Standing:
        """The first rule that applies. `checks` has a row for each variable that is found."""
        if not self.outputs.does_task:
            return Standing(
                "no evidence",
                f"The model cannot do the task: its skill is {self.outputs.skill.value:z.2f}, where "
                "1 is perfect and 0 is that of the best constant answer.",
            )
        if name in self.lost:
            return Standing("ruled out", self.lost[name])
        tests = self.comparisons[self.comparisons["rival"] == name]
        for outcome in ("ruled out", "behind"):
            for row in tests[tests["outcome"] == outcome].to_dict("records"):
                return Standing(outcome, _lost(row))
        rivals = [other for other in self.design.algorithms if other not in {name, *self.lost}]
        own = [v.name for v in own_variables(self.first, name, rivals) if v not in self.renamed]
        found = checks[checks["algorithm"] == name]
        telling = found[found["variable"].isin(own) & ~(found["transmitted"] < DORMANT)]
        if telling.empty:
            return Standing("no evidence", self._nothing_telling(name, found))
        # A fit across sites is rougher, so it is judged only where there is no other.
        judged = telling[telling["sites"] == 1] if (telling["sites"] == 1).any() else telling
        for miss in judged[judged["near_miss"]].itertuples():
            return Standing(
                "behind",
                f"It is a near miss. The subspace found for {miss.variable} carries {miss.equation}, "
                f"which explains {miss.explained:.2f} of its swaps, against {miss.hypothesis:z.2f} "
                f"for {miss.variable}.",
            )
        scores = ", ".join(f"{row.variable} ({row.score:.2f})" for row in telling.itertuples())
        reason = f"The model gives its answers and holds {scores}, and nothing fits clearly better."
        tested = [v.name for v in self.first.same_as if v.algorithm == name]
        if missing := [variable for variable in tested if variable not in set(found["variable"])]:
            reason += f" The search does not find {', '.join(missing)}."
        for kind, text in _ISOLATION.items():
            rows = telling[telling["isolation"] == kind].itertuples()
            if own := [f"{r.variable} ({r.score:.2f} against {r.whole_site:z.2f})" for r in rows]:
                reason += text.format(", ".join(own))
        return Standing("supported", reason)

    def _nothing_telling(self, name: str, found: pd.DataFrame) -> str:
        causes = [
            f"{row.variable} only renames its inputs or the answer"
            if Variable(name, row.variable) in self.renamed
            else f"a swap of the whole site has only {row.transmitted:z.2f} of the effect of "
            f"{row.variable}, so its subspace drives a pathway that the model does not use"
            if row.transmitted < DORMANT
            else f"its rivals have {row.variable} too"
            for row in found.itertuples()
        ]
        if causes:
            return f"What is found does not count for it: {'; '.join(causes)}."
        return "None of its variables is found at the sites that were searched."


def _lost(test: dict[str, Any]) -> str:
    lead = f"{test['lead']:z.2f} [{test['low']:z.2f}, {test['high']:z.2f}]"
    if test["test"] == "outputs":
        return f"Where their answers differ, the model's are nearer to {test['algorithm']}'s, by {lead}."
    return (
        f"After layer {test['layer']} at the {test['position']} token, with {test['source']} "
        f"sources, {test['algorithm']}'s {test['variable']} scores {test['score']:z.2f} and its own "
        f"{test['rival_variable']} {test['rival_score']:z.2f}, a lead of {lead}."
    )
