"""Accounts of what one swap does: an equation for a number, or a set of variables for a class.

The first half of the pairs chooses an account, and the second half gives every figure about it.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.errors import require
from cfinterp.experiments.equations.selection import Candidates, fit
from cfinterp.experiments.equations.terms import MOST_FACTORS, Factor, Term, Terms, spelled
from cfinterp.stats import ratio_interval, rounded
from cfinterp.tasks import Batch, Task

MOST_RIVALS, MOST_SETS = 3, 1000
CONFIRMED = 0.25
"""Terms that fail the test of chance are kept if the scored pairs show this much more explained."""
CLOSE = 0.02
"""A smaller set of variables is preferred if it explains at most this much less."""


class Finding(NamedTuple):
    """One term of an account."""

    factors: Term
    coefficient: float = math.nan
    margin: float = math.nan
    share: float = math.nan
    stability: float = math.nan
    rivals: tuple[str, ...] = ()


class Account(NamedTuple):
    """The terms that account for a swap."""

    findings: list[Finding]
    errors: Float[Tensor, " pair"]
    """What is left unexplained of each scored pair."""
    total: Float[Tensor, " pair"]

    def explained(self, seed: int) -> tuple[float, float, float]:
        """1 - Σ errors / Σ total, with its 95% interval."""
        if not self.findings:
            return 0.0, math.nan, math.nan
        value, low, high = ratio_interval(self.errors, self.total, seed).tolist()
        return 1 - value, 1 - high, min(1 - low, 1.0)

    def __str__(self) -> str:
        if all(math.isnan(each.coefficient) for each in self.findings):
            return ", ".join(spelled(each.factors) for each in self.findings)
        signed = (
            f"{'-' if each.coefficient < 0 else '+'} {rounded(abs(each.coefficient))}"
            + (f" {spelled(each.factors)}" if each.factors else "")
            for each in self.findings
        )
        return " ".join(signed).removeprefix("+ ")


class Part(NamedTuple):
    """A part of the answer, such as one outcome or the heading of a pose."""

    name: str | None
    pick: Callable[[Tensor], Tensor]
    account: Callable[[Tensor, Tensor], Account]
    """Of a swap that takes this part from its first argument to its second."""


def quantity_graphs(task: Task, quantities: Graph | None = None) -> dict[str, Graph]:
    """The quantities under an empty name, or else the task's algorithms."""
    given = task.quantities if quantities is None else quantities
    require(
        given is None or (isinstance(given, Graph) and not given.roots),
        "`quantities` must be a causal.Graph of functions of `batch.latents`, with no "
        "distribution, such as Graph(square=lambda x_cf: x_cf**2).",
    )
    return task.algorithms if given is None else {"": given}


def real_parts(terms: Terms, channels: int, level: bool, seed: int) -> list[Part]:
    """Outputs share one equation if a quantity has a value for each, and else have one apiece."""
    account = Equations(terms, level, seed).account
    if terms.columns.shape[1] == channels:
        return [Part(None, lambda values: values, account)]
    column = partial(torch.narrow, dim=1, length=1)
    return [Part(f"output {i}", partial(column, start=i), account) for i in range(channels)]


class Equations:
    """Finds an equation for each site under one kind of source."""

    def __init__(self, terms: Terms, level: bool, seed: int) -> None:
        """With `level`, the equation is of the swapped output itself, and has a constant."""
        self._terms, self._level, self._seed = terms.terms, level, seed
        self._half = len(terms.columns) // 2
        self._scoring = terms.columns[self._half :]
        choosing = self._centred(terms.columns[: self._half])
        self._candidates = Candidates(choosing, [len(term) for term in terms.terms])

    def account(
        self, before: Float[Tensor, "pair channel"], after: Float[Tensor, "pair channel"]
    ) -> Account:
        """The equation of a swap that takes the output from `before` to `after`."""
        target = after.double() if self._level else after.double() - before.double()
        choosing, scoring = self._centred(target[: self._half]), target[self._half :]
        constant = self._scoring.new_ones(*scoring.shape, int(self._level))

        def columns(terms: list[int]) -> Tensor:
            return torch.cat([self._scoring[..., terms], constant], 2)

        chosen, total = self._candidates.select(choosing), self._centred(scoring).square().sum(1)
        best = fit(columns(chosen), scoring)
        # With few pairs no single step may be beyond chance, although the whole equation is.
        longer = self._candidates.select(choosing, tested=False)
        whole = fit(columns(longer), scoring)
        if (best.errors - whole.errors).sum() > CONFIRMED * total.sum():
            chosen, best = longer, whole
        if not chosen:
            return Account([], total, total)
        stability = self._candidates.stability(choosing, chosen, self._seed)
        substitutes = self._candidates.substitutes(choosing, chosen, MOST_RIVALS)
        findings = []
        for place, term in enumerate(chosen):
            rivals = tuple(
                spelled(self._terms[other])
                for other in substitutes[place]
                if not best.beats(
                    fit(columns([other if t == term else t for t in chosen]), scoring)
                )
            )
            figures = float(best.coefficients[place]), float(best.margins[place])
            without = fit(columns([other for other in chosen if other != term]), scoring)
            share = float((without.errors - best.errors).sum() / total.sum())
            findings.append(Finding(self._terms[term], *figures, share, stability[place], rivals))
        findings.sort(key=lambda each: (len(each.factors), -abs(each.coefficient)))
        if self._level:
            findings.insert(0, Finding((), float(best.coefficients[-1]), float(best.margins[-1])))
        return Account(findings, best.errors, total)

    def _centred(self, values: Tensor) -> Tensor:
        return values - values.mean((0, 1)) if self._level else values


class VariableSets:
    """Finds, for each site, the smallest set of variables whose swap gives the model's class."""

    def __init__(self, task: Task, graphs: Mapping[str, Graph], base: Batch, source: Batch) -> None:
        self._sets, own, answers = list[Term](), [], []
        self._ranks = list[tuple[int, int]]()
        for label, graph in graphs.items():
            theirs = dict(source.latents) | graph.run(source.latents)
            answer = task.answer_of(graph, base).cpu().flatten()
            used = graph.ancestors(graph.answer)
            names = [name for name in reversed((*graph.inputs, *graph.order)) if name in used]
            sets = [(graph.answer,)] + [
                each
                for size in range(1, MOST_FACTORS + 1)
                if math.comb(len(names), size) <= MOST_SETS
                for each in itertools.combinations(names, size)
            ]
            for each in sets:
                prefix = f"{label}." if len(graphs) > 1 else ""
                self._sets.append(tuple(Factor(prefix + name, "source") for name in each))
                # A variable is preferred to the whole answer, and both to inputs.
                roles = (2 if name in graph.inputs else name == graph.answer for name in each)
                self._ranks.append((len(each), sum(roles)))
                do = {name: theirs[name] for name in each}
                answers.append(task.answer_of(graph, base, do).cpu().flatten())
                own.append(answer)
        self._own, self._answers = torch.stack(own), torch.stack(answers)

    def account(
        self,
        before: Int[Tensor, " pair"],
        after: Int[Tensor, " pair"],
        part: Callable[[Tensor], Tensor] = lambda classes: classes,
    ) -> Account:
        """`explained` is 1 - (classes predicted wrongly) / (classes that the swap changes)."""
        answers, half = part(self._answers), len(before) // 2
        wrong = (answers.where(answers != part(self._own), before) != after).double()
        changed = (before != after).double()
        scores = 1 - wrong[:, :half].sum(1) / changed[:half].sum().clamp_min(1)
        if scores.max() <= CLOSE or not changed[half:].any():
            return Account([], changed[half:], changed[half:])
        close = (scores >= scores.max() - CLOSE).nonzero().flatten().tolist()
        close.sort(key=lambda each: (self._ranks[each], -float(scores[each])))
        best, *others = (
            each for each in close if len(self._sets[each]) == len(self._sets[close[0]])
        )
        rivals = tuple(", ".join(map(str, self._sets[each])) for each in others[:MOST_RIVALS])
        return Account(
            [Finding((factor,), rivals=rivals) for factor in self._sets[best]],
            wrong[best, half:],
            changed[half:],
        )
