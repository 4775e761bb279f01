"""The verdict's third question: does an equation predict a subspace's swaps better than its variable?"""

import itertools
from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cfinterp.experiments.algorithms.survey import Design, Variable
from cfinterp.experiments.equations.accounts import VariableSets, quantity_graphs, real_parts
from cfinterp.experiments.equations.selection import fit
from cfinterp.experiments.equations.terms import candidate_terms
from cfinterp.hooks import Alignment
from cfinterp.hooks.alignment.objective import Objective
from cfinterp.hooks.alignment.search import Search
from cfinterp.hooks.core.swapping import Swap
from cfinterp.stats import estimate, ratio_interval

NEAR_MISS = 0.05
"""What the interval of the equation's lead must exceed."""
DORMANT = 0.25
"""Below this share of the variable's effect in the whole site's swap, the model does not use it."""
NO_BETTER, FAR_BETTER = 0.02, 0.5
"""How far a subspace's score is above that of its whole site."""
COLUMNS = [
    *(
        "algorithm",
        "variable",
        "score",
        "whole_site",
        "isolation",
        "transmitted",
        "sites",
        "hypothesis",
        "explained",
    ),
    *("lead", "low", "high", "near_miss", "equation"),
]


def check_subspaces(
    design: Design, search: Search, found: Mapping[Variable, Alignment]
) -> pd.DataFrame:
    """A row for each variable that is found: how it compares with its site, and with an equation."""
    single_answer = search.pairs[0].base.read_at.ndim == 1
    rival = _Rival(design, search) if found and single_answer else None
    rows, seen = [], dict[int, dict[str, Any]]()
    for variable, alignment in found.items():
        whole = alignment.controls["whole_site"].value
        if rival and id(alignment.bases) not in seen:  # variables with the same swaps share a fit
            seen[id(alignment.bases)] = rival.against(search.objectives[str(variable)], alignment)
        gain = alignment.score.value - whole
        isolation = (
            "no better" if gain < NO_BETTER else "far better" if gain > FAR_BETTER else "better"
        )
        names = {"algorithm": variable.algorithm, "variable": variable.name}
        figures = {"score": alignment.score.value, "whole_site": whole, "isolation": isolation}
        figures["sites"] = len(alignment.sites)
        rows.append(names | figures | seen.get(id(alignment.bases), {"near_miss": False}))
    return pd.DataFrame(rows, columns=COLUMNS).astype({"near_miss": bool})


class _Rival:
    """`explain` on the search's own pairs: fitted ones choose the terms, and scored ones judge."""

    def __init__(self, design: Design, search: Search) -> None:
        self._seed, self._size = design.recipe.seed, len(search.scoring.rows)
        enough = -(-self._size * len(search.fitting) // len(search.fitting.rows)) + 1
        self._scoring = list(search.scoring)
        self._parts = [*itertools.islice(search.fitting, enough), *self._scoring]
        self._rows = self._halves(torch.cat([part.rows for part in self._parts]))
        base, source = (
            b[self._rows.to(b.inputs.device)]
            for b in (search.pairs[0].base, search.pairs[0].source)
        )
        assert base.targets is not None
        if base.targets.is_floating_point():
            channels, graphs = (
                base.targets.shape[1],
                quantity_graphs(design.task) or design.algorithms,
            )
            terms = candidate_terms(graphs, base, source, channels, classes=False)
            self._outputs = real_parts(terms, channels, False, self._seed)
        else:
            self._sets = VariableSets(
                design.task, design.task.algorithms or design.algorithms, base, source
            )

    def against(self, objective: Objective, found: Alignment) -> dict[str, Any]:
        """Compare the two accounts of the subspace's swaps, on the same held-out pairs."""
        swaps = [
            Swap(site, basis[None]) for site, basis in zip(found.sites, found.bases, strict=True)
        ]

        def read(outputs: Tensor, rows: Tensor) -> Tensor:
            return (
                outputs if objective.real else objective.among_candidates(outputs, rows).argmax(-1)
            )

        before = self._halves(torch.cat([read(p.replay.outputs, p.rows) for p in self._parts]))
        after = self._halves(torch.cat([read(p.run(swaps)[0], p.rows) for p in self._parts]))
        wanted, scored = objective.wanted.cpu()[self._rows], slice(self._size, None)
        extra = {}
        if objective.real:
            extra["transmitted"] = self._transmitted(objective, found)
            scales = objective.scales.cpu().double()
            accounts = [part.account(part.pick(before), part.pick(after)) for part in self._outputs]
            change, wanted = (after - before)[scored].double(), wanted[scored] * scales
            # The hypothesis gets a free coefficient too: a subspace may carry only part of a variable.
            own = [
                fit(part.pick(wanted)[..., None], part.pick(change)).errors
                for part in self._outputs
            ]
            weights = torch.stack([part.pick(scales[None]).mean() ** -2 for part in self._outputs])
        else:
            accounts, weights = [self._sets.account(before, after)], torch.ones(1).double()
            predicted = wanted.where(wanted != objective.own.cpu()[self._rows], before)
            own = [(predicted != after)[scored].double()]
        errors, total = (
            weights @ torch.stack(x)
            for x in zip(*((a.errors, a.total) for a in accounts), strict=True)
        )
        missed = weights @ torch.stack(own)
        if not total.any():
            return {"near_miss": False}
        lead = estimate(ratio_interval(missed - errors, total, self._seed))
        return extra | {
            "hypothesis": float(1 - missed.sum() / total.sum()),
            "explained": float(1 - errors.sum() / total.sum()),
            **dict(zip(("lead", "low", "high"), lead, strict=True)),
            "near_miss": lead.low > NEAR_MISS,
            "equation": "; ".join(map(str, accounts)),
        }

    def _transmitted(self, objective: Objective, found: Alignment) -> float:
        """The slope of the whole site's effect on the variable's.

        A subspace can join a direction that holds the variable to one that moves the output, although
        the model never does (Makelov et al. 2023). The whole site's swap then lacks the effect.
        """
        whole, products = [Swap(site, None) for site in found.sites], []
        for part in self._scoring:
            change = (part.run(whole)[0] - part.replay.outputs) / objective.scales
            wanted = objective.wanted[part.rows]
            products.append(torch.stack([(change * wanted).sum(), wanted.square().sum()]))
        return float(torch.div(*torch.stack(products).sum(0)))

    def _halves(self, values: Tensor) -> Tensor:
        return torch.cat([values[: self._size], values[-self._size :]]).cpu()
