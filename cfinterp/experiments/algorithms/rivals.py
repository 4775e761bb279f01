"""Telling apart two algorithms that give the same answers, by the variables that only one has."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cfinterp.experiments.algorithms.survey import Design, Survey, Variable, is_found
from cfinterp.hooks import Alignment, Site
from cfinterp.stats import Estimate, bootstrap, estimate
from cfinterp.tasks import Batch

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


def renamed_inputs(design: Design, base: Batch) -> set[Variable]:
    """The variables that only rename what the prompt shows, or the answer. Finding them says nothing."""

    def distinct(values: Sequence[Tensor]) -> int:
        return len(
            torch.cat([v.reshape(len(v), -1).cpu().double() for v in values], 1).unique(dim=0)
        )

    values = {name: graph.run(base.latents) for name, graph in design.algorithms.items()}
    renamed, shown = set(), design.task.shown_latents
    for variable in design.variables:
        own = values[variable.algorithm][variable.name]
        inputs = [base.latents[name] for name in design.inputs(variable)]
        given = shown is None or design.inputs(variable) <= shown
        if inputs and given and distinct([own]) == (count := distinct(inputs)):
            # Real values are all distinct whatever is computed, so they must also be as many.
            few = count < len(base) / 4
            if few or own.numel() >= sum(each.numel() for each in inputs):
                renamed.add(variable)
    for name, graph in design.algorithms.items():
        answer = values[name][graph.answer]
        copies = [v for v in graph.variables if _is_answer(values[name][v], answer)]
        # A class that is all of an algorithm, such as a subject's number, can still be located.
        if answer.is_floating_point() or len(copies) < len(graph.variables):
            renamed |= {Variable(name, v) for v in copies}
    return renamed


def _is_answer(value: Tensor, answer: Tensor) -> bool:
    """Whether a variable is the answer or some of its channels, up to a scale or its classes' names."""
    own, theirs = (each.reshape(len(each), -1).cpu().double() for each in (value, answer))
    if not answer.is_floating_point():
        return len({len(x.unique(dim=0)) for x in (own, theirs, torch.cat([own, theirs], 1))}) == 1
    own, theirs = (F.normalize(each - each.mean(0), dim=0) for each in (own, theirs))
    return bool(((own.T @ theirs).abs().amax(1) > 1 - 1e-6).all())


def own_variables(survey: Survey, algorithm: str, rivals: Collection[str]) -> list[Variable]:
    """The algorithm's testable variables, without those whose swaps every one of `rivals` has too."""
    theirs = [{f for v, f in survey.same_as.items() if v.algorithm == rival} for rival in rivals]
    shared = set.intersection(*theirs) if theirs else set()
    return [
        v for v, first in survey.same_as.items() if v.algorithm == algorithm and first not in shared
    ]


def swap_tests(
    design: Design,
    surveys: Mapping[str, Survey],
    names: Sequence[str],
    renamed: set[Variable],
    positions: Sequence[str],
) -> Iterator[Row]:
    """Compare each two algorithms at the deepest site that holds a variable of just one of them.

    An earlier site would not do, since one algorithm's variable may be a step towards its rival's.
    """
    for pair in itertools.combinations(names, 2):
        results = {
            source: [
                _Result(variable, alignment)
                for name, rival in (pair, pair[::-1])
                for variable in own_variables(survey, name, [rival])
                if variable not in renamed
                for alignment in survey.found[variable]
            ]
            for source, survey in surveys.items()
        }
        found = {s: [x for x in own if is_found(x.alignment)] for s, own in results.items()}
        first = [each.alignment for each in next(iter(found.values()))]
        if not first:
            continue
        site = max(first, key=lambda each: (each.site.layer, each.validation)).site
        held = list(itertools.chain(*found.values()))
        earlier = positions[: positions.index(str(site.positions)) + 1]
        tests = [
            row | {"source": source}
            for source, survey in surveys.items()
            if (row := _test(design, survey, site, results[source], held, earlier))
        ]
        agreed = len({row["algorithm"] for row in tests if row["outcome"] != "undecided"}) < 2
        yield from (row if agreed else row | {"outcome": "undecided"} for row in tests)


def _test(
    design: Design,
    survey: Survey,
    site: Site,
    results: Sequence[_Result],
    held: Sequence[_Result],
    earlier: Sequence[str],
) -> Row | None:
    """Compare each algorithm's best variable at the site, on the pairs where the two disagree."""
    here = sorted(
        (x for x in results if x.alignment.site == site), key=lambda x: x.alignment.validation
    )
    best = list({each.variable.algorithm: each for each in here}.values())
    if (
        len(best) < 2
        or (rows := survey.apart(best[0].variable, best[1].variable)).sum() < FEWEST_DIFFERING
    ):
        return None

    def score(result: _Result) -> float:
        return float(torch.div(*result.alignment.terms[rows].sum(0)))

    ahead, behind = sorted(best, key=score, reverse=True)
    terms = (*ahead.alignment.terms[rows].T, *behind.alignment.terms[rows].T)
    lead = estimate(bootstrap(lambda a, b, c, d: a / b - c / d, *terms, seed=design.recipe.seed))
    theirs = [each for each in held if each.variable.algorithm == behind.variable.algorithm]
    also_here = any(each.alignment.site == site for each in theirs)
    # A variable that is found elsewhere still counts, unless it can be a step on the way here.
    overtaken = all(
        each.alignment.site == site
        or (
            each.alignment.site.layer < site.layer
            and each.alignment.site.positions in earlier
            and (also_here or design.inputs(each.variable) <= design.inputs(ahead.variable))
        )
        for each in theirs
    )
    outcome = (
        outcome_of(lead, also_here) if overtaken and is_found(ahead.alignment) else "undecided"
    )
    names = ahead.variable.algorithm, behind.variable.algorithm
    return comparison(*names, "swaps", score(ahead), score(behind), lead, outcome) | {
        "layer": site.layer,
        "position": site.positions,
        "variable": ahead.variable.name,
        "rival_variable": behind.variable.name,
    }


def outcome_of(lead: Estimate, rival_found: bool) -> str:
    """What a lead says of the rival."""
    if lead.low > DECISIVE and not rival_found:
        return "ruled out"
    return "behind" if lead.low > AHEAD else "undecided"


def comparison(
    first: str, second: str, test: str, score: float, rival: float, lead: Estimate, outcome: str
) -> Row:
    """A row of `Verdict.comparisons`."""
    names = {"algorithm": first, "rival": second, "test": test, "outcome": outcome}
    return names | dict(zip(COLUMNS[8:13], (score, rival, *lead), strict=True))
