"""Telling two algorithms apart: by the model's outputs, and by swaps where the outputs agree."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp import hooks
from cfinterp.experiments.algorithms.survey import Design, Survey, Variable, is_found
from cfinterp.hooks import Alignment, Site
from cfinterp.hooks.alignment.objective import ROUNDING, differs
from cfinterp.models import Adapter
from cfinterp.stats import Estimate, bootstrap, estimate, ratio_interval
from cfinterp.tasks import Batch
from cfinterp.tasks.scoring import sum_over_reads

AHEAD, DECISIVE = 0.05, 0.2
"""What a lead's interval must exceed. Fits vary by a few hundredths, which no interval covers."""
FEWEST_DIFFERING = 16
COLUMNS = [
    *("algorithm", "rival", "test", "source", "layer", "position", "variable", "rival_variable"),
    *("score", "rival_score", "lead", "low", "high", "outcome"),
]
Row = dict[str, Any]


class _Result(NamedTuple):
    variable: Variable
    alignment: Alignment


def compare_rivals(
    design: Design, base: Batch, surveys: Mapping[str, Survey], positions: Sequence[str]
) -> pd.DataFrame:
    """A row for each test of two algorithms, with the one that leads as `algorithm`."""
    rows = list(_by_outputs(design, base))
    beaten = {row["rival"] for row in rows if row["outcome"] == "ruled out"}
    for pair in itertools.combinations([a for a in design.algorithms if a not in beaten], 2):
        tests = list(_Contest(design, surveys, pair, positions).tests())
        if len({row["algorithm"] for row in tests if row["outcome"] != "undecided"}) > 1:
            # The sources or the sites disagree.
            tests = [row | {"outcome": "undecided"} for row in tests]
        rows += tests
    return pd.DataFrame(rows, columns=COLUMNS).astype({"layer": "Int64"})


def own_variables(
    design: Design, survey: Survey, algorithm: str, rivals: Sequence[str]
) -> list[Variable]:
    """The algorithm's testable variables, without those that every one of `rivals` also has.

    A rival has a variable whose swaps give the same answers, or which only stands for its input.
    """
    graph = design.algorithms[algorithm]

    def has(rival: str, variable: Variable) -> bool:
        theirs = {first for v, first in survey.same_as.items() if v.algorithm == rival}
        inputs, bypass = (
            design.inputs(variable),
            graph.ancestors(graph.answer, stop_at=[variable.name]),
        )
        stands_in = len(inputs) == 1 and inputs <= set(design.algorithms[rival].inputs) - bypass
        return stands_in or survey.same_as[variable] in theirs

    listed = [variable for variable in survey.same_as if variable.algorithm == algorithm]
    return [v for v in listed if not rivals or not all(has(rival, v) for rival in rivals)]


def _by_outputs(design: Design, base: Batch) -> Iterator[Row]:
    """Where two algorithms give different answers, see which of them the model gives."""
    outputs = hooks.predict(design.run.model, base).cpu()
    answers = {a: g.run(base.latents)[g.answer].cpu() for a, g in design.algorithms.items()}
    scales = torch.tensor(Adapter(design.run.model).output_scales)

    def standardised(values: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
        return values / scales if values.is_floating_point() else values

    outputs, answers = standardised(outputs), {a: standardised(v) for a, v in answers.items()}

    def distance(one: Shaped[Tensor, "..."], other: Shaped[Tensor, "..."]) -> Float[Tensor, " _"]:
        apart = (one - other).square().sum(-1) if one.is_floating_point() else one != other
        return sum_over_reads(apart, base)

    for pair in itertools.combinations(answers, 2):
        one, other = (answers[name] for name in pair)
        rows = differs(one, other).reshape(len(base), -1).any(1)
        gap = distance(one, other)[rows]
        if len(gap) < FEWEST_DIFFERING or (one.is_floating_point() and _is_rounding(gap, one)):
            continue
        given = outputs if one.is_floating_point() else outputs.argmax(-1)
        closeness = {name: gap - distance(given, answers[name])[rows] for name in pair}
        first, second = sorted(pair, key=lambda name: -float(closeness[name].sum()))
        score, rival = (float(closeness[name].sum() / gap.sum()) for name in (first, second))
        terms = closeness[first] - closeness[second]
        lead = estimate(ratio_interval(terms, gap, design.recipe.seed))
        # A model that is far from both answers says nothing by being nearer to one.
        outcome = _outcome(lead, rival_found=False) if score > 0 else "undecided"
        yield _row(first, second, "outputs", score, rival, lead, outcome)


def _is_rounding(gap: Float[Tensor, " rows"], answers: Float[Tensor, "batch ..."]) -> bool:
    """Whether squared distances are nothing beside the answers' spread, or float32's resolution."""
    spread = (answers - answers.nanmean(0)).square().nansum()
    return bool(gap.sum() <= 1e-9 * spread + ROUNDING**2 * answers.square().nansum())


class _Contest:
    """The swaps that tell two algorithms apart, by the variables that only one of them has."""

    def __init__(
        self,
        design: Design,
        surveys: Mapping[str, Survey],
        pair: tuple[str, str],
        positions: Sequence[str],
    ) -> None:
        self.design, self.surveys, self.pair, self.positions = design, surveys, pair, positions
        self.results = {
            source: [
                _Result(variable, alignment)
                for name, rival in (pair, pair[::-1])
                for variable in own_variables(design, survey, name, [rival])
                for alignment in survey.found[variable]
            ]
            for source, survey in surveys.items()
        }
        self.found = {
            source: [each for each in results if is_found(each.alignment)]
            for source, results in self.results.items()
        }

    def tests(self) -> Iterator[Row]:
        """Compare at each last site: one where a variable is found, and none is found downstream.

        An earlier site would not do, since an algorithm's variable may be just an input of its rival's.
        """
        first = next(iter(self.found.values()))
        sites = list(dict.fromkeys(each.alignment.site for each in first))
        for site in sites:
            if not any(self._feeds(site, later) for later in sites):
                yield from filter(None, (self._test(site, source) for source in self.surveys))

    def _feeds(self, site: Site, later: Site) -> bool:
        """Whether what is at one site can reach another. Tokens after one layer are side by side."""
        own, theirs = (self.positions.index(str(each.positions)) for each in (site, later))
        return site.layer < later.layer and own <= theirs

    def _test(self, site: Site, source: str) -> Row | None:
        """Compare each algorithm's best variable at the site."""
        here = [each for each in self.results[source] if each.alignment.site == site]
        sides = [[each for each in here if each.variable.algorithm == name] for name in self.pair]
        if not all(sides):
            return None
        best = [max(side, key=lambda each: each.alignment.validation) for side in sides]
        rows = self.surveys[source].apart(best[0].variable, best[1].variable)
        if rows.sum() < FEWEST_DIFFERING:
            return None

        def score(result: _Result) -> float:
            return float(torch.div(*result.alignment.terms[rows].sum(0)))

        ahead, behind = sorted(best, key=score, reverse=True)
        terms = (*ahead.alignment.terms[rows].T, *behind.alignment.terms[rows].T)
        seed, rival = self.design.recipe.seed, behind.variable.algorithm
        lead = estimate(bootstrap(lambda a, b, c, d: a / b - c / d, *terms, seed=seed))
        found = itertools.chain(*self.found.values())
        theirs = [each for each in found if each.variable.algorithm == rival]
        elsewhere = [each for each in theirs if each.alignment.site != site]
        held = len(elsewhere) < len(theirs)
        if held:
            upstream = all(self._feeds(each.alignment.site, site) for each in elsewhere)
        else:
            upstream = all(self._leads_to(each, ahead) for each in elsewhere)
        if not is_found(ahead.alignment):
            outcome = "undecided"
        elif upstream:
            outcome = _outcome(lead, held)
        else:  # this site says nothing against a variable that is found somewhere else
            return None
        figures = score(ahead), score(behind), lead
        where = {"source": source, "layer": site.layer, "position": site.positions}
        names = {"variable": ahead.variable.name, "rival_variable": behind.variable.name}
        return _row(ahead.variable.algorithm, rival, "swaps", *figures, outcome) | where | names

    def _leads_to(self, step: _Result, result: _Result) -> bool:
        """Whether one found variable can be just a step on the way to another."""
        covered = self.design.inputs(step.variable) <= self.design.inputs(result.variable)
        return covered and self._feeds(step.alignment.site, result.alignment.site)


def _outcome(lead: Estimate, rival_found: bool) -> str:
    if lead.low > DECISIVE and not rival_found:
        return "ruled out"
    return "behind" if lead.low > AHEAD else "undecided"


def _row(
    first: str, second: str, test: str, score: float, rival: float, lead: Estimate, outcome: str
) -> Row:
    names = {"algorithm": first, "rival": second, "test": test, "outcome": outcome}
    return names | dict(zip(COLUMNS[8:13], (score, rival, *lead), strict=True))
