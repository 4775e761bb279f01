"""The verdict's first question: does the model do the task, and give each algorithm's answers?"""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp import hooks
from cfinterp.experiments.algorithms.rivals import FEWEST_DIFFERING, comparison, outcome_of
from cfinterp.experiments.algorithms.survey import Design
from cfinterp.hooks.alignment.objective import ROUNDING, Objective, differs
from cfinterp.models import Adapter
from cfinterp.stats import Estimate, estimate, mean_interval, ratio_interval
from cfinterp.tasks import Batch
from cfinterp.tasks.scoring import sum_over_reads

LEAST_SKILL, LEAST_AGREEMENT = 0.05, 0.5
MORE_ACCURATE = 1.1
"""An algorithm whose error is clearly above this multiple of the model's is less accurate than it."""

Answers = Shaped[Tensor, "batch ..."]


class Outputs:
    """The model's answers beside the true ones and each algorithm's.

    Attributes:
        skill: 1 - the model's error / that of the best constant answer.
        does_task: Whether the skill is above chance, and half that of the best algorithm that is
            no oracle.
        table: For each algorithm, its `agreement` with the model and how their errors compare.
    """

    def __init__(self, design: Design, base: Batch) -> None:
        self._base, self._seed = base.to("cpu"), design.recipe.seed
        adapter, visible = Adapter(design.model), design.task.visible_latents
        objective = Objective.of(base, base.targets, adapter)
        self._scales, given = objective.scales.cpu(), hooks.predict(design.model, base)
        if not objective.real:
            rows = torch.arange(len(base), device=adapter.device)
            given = objective.among_candidates(given.to(adapter.device), rows).argmax(-1)
        self._given, truth = given.cpu(), objective.own.cpu()
        self._answers = {
            a: design.task.answer_of(g, base).cpu() for a, g in design.algorithms.items()
        }
        self._oracles = {
            name
            for name, graph in design.algorithms.items()
            if visible is not None and graph.ancestors(graph.answer) & set(graph.inputs) - visible
        }
        error, guess = self._distance(self._given, truth), self._from_constant(truth)
        errors = {name: self._distance(each, truth) for name, each in self._answers.items()}
        self.skill = self._closeness(error, guess)
        possible = [
            1 - float(e.sum() / guess.sum()) for a, e in errors.items() if a not in self._oracles
        ]
        self.does_task = self.skill.low > LEAST_SKILL and self.skill.high > max([0, *possible]) / 2
        self.table = pd.DataFrame([self._row(name, errors[name], error) for name in errors])

    def tests(self) -> Iterator[dict[str, Any]]:
        """Where two algorithms give different answers, see which of them the model gives."""
        for pair in itertools.combinations(self._answers, 2):
            one, other = (self._answers[name] for name in pair)
            rows = differs(one, other).reshape(len(one), -1).any(1)
            gap = self._distance(one, other)[rows]
            if len(gap) < FEWEST_DIFFERING or self._is_rounding(gap, one):
                continue
            near = {a: gap - self._distance(self._given, self._answers[a])[rows] for a in pair}
            first, second = sorted(pair, key=lambda name: -float(near[name].sum()))
            score, rival = (float(near[name].sum() / gap.sum()) for name in (first, second))
            lead = estimate(ratio_interval(near[first] - near[second], gap, self._seed))
            # A model that is far from both answers says nothing by being nearer to one.
            outcome = outcome_of(lead, rival_found=False) if score > 0 else "undecided"
            yield self.fair(comparison(first, second, "outputs", score, rival, lead, outcome))

    def fair(self, test: dict[str, Any]) -> dict[str, Any]:
        """The test, unless an oracle loses it to an estimator, which any model is nearer to."""
        unfair = test["rival"] in self._oracles and test["algorithm"] not in self._oracles
        return test | {"outcome": "undecided"} if unfair else test

    def _row(self, name: str, error: Tensor, model_error: Tensor) -> dict[str, Any]:
        apart = self._distance(self._given, self._answers[name])
        agreement = self._closeness(apart, self._from_constant(self._given))
        excused = name in self._oracles and error.sum() <= model_error.sum()
        return {
            "algorithm": name,
            **dict(zip(("agreement", "low", "high"), agreement, strict=True)),
            "error": float(error.mean()),
            "model_error": float(model_error.mean()),
            "oracle": name in self._oracles,
            "less_accurate": _is_less_accurate(error, model_error),
            "other_answers": bool(agreement.high < LEAST_AGREEMENT and not excused),
        }

    def _distance(self, one: Answers, other: Answers) -> Float[Tensor, " batch"]:
        real = one.is_floating_point()
        apart = ((one - other) / self._scales).square().sum(-1) if real else one != other
        return sum_over_reads(apart, self._base).double()

    def _from_constant(self, answers: Answers) -> Float[Tensor, " batch"]:
        """The distance from the best constant answer, or from a guess among the candidates."""
        counted = answers[self._base.read_weights > 0]
        constant = counted.mean(0) if answers.is_floating_point() else counted.mode(0).values
        distance = self._distance(answers, constant.expand_as(answers))
        if self._base.candidates is None:
            return distance
        guess = torch.full_like(distance, 1 - 1 / self._base.candidates.shape[1])
        return min(distance, guess, key=lambda each: float(each.sum()))

    def _closeness(self, distance: Tensor, guess: Tensor) -> Estimate:
        if not guess.any():  # every answer is the same
            return estimate(torch.zeros(3))
        return estimate(1 - ratio_interval(distance, guess, self._seed)[[0, 2, 1]])

    def _is_rounding(self, gap: Float[Tensor, " rows"], answers: Answers) -> bool:
        """Whether squared distances are nothing beside the answers' spread, or float32's resolution."""
        if not answers.is_floating_point():
            return False
        answers = answers / self._scales
        spread = (answers - answers.nanmean(0)).square().nansum()
        return bool(gap.sum() <= 1e-9 * spread + ROUNDING**2 * answers.square().nansum())


def _is_less_accurate(error: Float[Tensor, " batch"], model_error: Float[Tensor, " batch"]) -> bool:
    """Errors have heavy tails, so the signs of their differences may show what their mean cannot."""
    excess = error - MORE_ACCURATE * model_error
    clear = (mean_interval(each)[1] > 0 for each in (excess, (error - model_error).sign()))
    return bool(excess.mean() > 0 and any(clear))
