"""The tables of a verdict."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from cfinterp import causal, hooks, probes
from cfinterp.experiments.algorithms.survey import (
    FOUND,
    Design,
    Survey,
    Variable,
    best_of,
    is_found,
    stream_sites,
)
from cfinterp.hooks import Alignment
from cfinterp.hooks.alignment.joint import Swapper
from cfinterp.hooks.alignment.result import CONTROLS
from cfinterp.hooks.core.repeats import prompt_groups
from cfinterp.models import Adapter
from cfinterp.tasks import Batch

_SCORES = ["rank", "score", "low", "high", "validation", "metric", *CONTROLS, "found"]
_PLACES = ["algorithm", "variable", "source", "site", "layer", "position"]


def variable_table(
    design: Design, source: str, single: Mapping[Variable, Alignment]
) -> pd.DataFrame:
    """Each variable at its best single site."""
    return _table([_row(v, source, single.get(v)) for v in design.variables])


def spread_table(source: str, spread: Mapping[Variable, Alignment]) -> pd.DataFrame:
    """The variables that were fitted at several sites at once."""
    rows = [_row(v, source, r) | {"sites": "; ".join(map(str, r.sites))} for v, r in spread.items()]
    return pd.DataFrame(rows, columns=[*_PLACES[:3], "sites", *_SCORES])


def joint_table(
    design: Design, source: str, algorithms: Iterable[str], best: Mapping[Variable, Alignment]
) -> pd.DataFrame:
    """Each algorithm's score when its variables are swapped at once."""
    rows = [row for name in algorithms if (row := _joint_row(design, source, name, best))]
    columns = ["algorithm", "variables", "source", "score", "low", "high", "apart", "random"]
    return pd.DataFrame(rows, columns=columns)


def _joint_row(
    design: Design, source: str, algorithm: str, best: Mapping[Variable, Alignment]
) -> dict[str, Any]:
    """Swap every variable that no other swapped one makes irrelevant, on prompts of another seed."""
    graph, (task, model) = design.algorithms[algorithm], (design.task, design.model)
    testable = [name for name in graph.order if Variable(algorithm, name) in best]
    names = [name for name in testable if name in graph.ancestors(graph.answer, stop_at=testable)]
    if len(names) < 2:
        return {}
    found, seed = [best[Variable(algorithm, name)] for name in names], design.recipe.seed
    hold = task.sources[source]
    swaps = causal.joint_swaps(
        task, graph, names, design.pairs // 2, n=design.n, hold=hold, seed=seed + 1
    )
    swapper = Swapper(model, swaps, found, seed, held_out=True)
    return {
        "algorithm": algorithm,
        "variables": ", ".join(names),
        "source": source,
        **dict(
            zip(("score", "low", "high"), swapper.refitted(3 * design.recipe.steps), strict=True)
        ),
        "apart": swapper.as_fitted().value,
        "random": swapper.at_random().value,
    }


def _row(variable: Variable, source: str, result: Alignment | None) -> dict[str, Any]:
    figures = {"found": False} if result is None else result.row() | {"found": is_found(result)}
    return figures | {"algorithm": variable.algorithm, "variable": variable.name, "source": source}


def _table(rows: Sequence[dict[str, Any]], *first: str) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=[*first, *_PLACES, *_SCORES])
    return table.astype({"layer": "Int64", "rank": "Int64", "found": bool})


def alignment_table(surveys: Mapping[str, Survey]) -> pd.DataFrame:
    """Every search, and then its untrained control."""
    trained, untrained = [], []
    for source, each in surveys.items():
        for variable, results in each.found.items():
            for result in results:
                trained.append(_row(variable, source, result) | {"model": "trained"})
                if (score := result.controls.get("untrained")) is not None:
                    control = replace(result, score=score, validation=math.nan, controls={})
                    found = {"model": "untrained", "found": score.low > FOUND}
                    untrained.append(_row(variable, source, control) | found)
    return _table(trained + untrained, "model")


def probe_table(
    design: Design, base: Batch, first: Survey, positions: Sequence[str], untrained: Any
) -> pd.DataFrame:
    """A linear probe for each variable's own value, at the sites where it was swapped."""
    values = {name: graph.run(base.latents) for name, graph in design.algorithms.items()}
    variables, labels = {str(v): v for v in first.same_as.values()}, {}
    for key, variable in variables.items():
        value = values[variable.algorithm][variable.name].reshape(len(base), -1)
        if (value != value[:1]).any(0).all() and (value.is_floating_point() or value.shape[1] == 1):
            labels[key] = value if value.is_floating_point() else value[:, 0]
    rows = []
    for position in positions if labels else ():
        layers = [site.layer for site in stream_sites(Adapter(design.model), base, [position])]
        trained, blank = (
            probes.fit(
                hooks.collect(model, base, "resid_post", position, layers=layers),
                labels,
                groups=prompt_groups(base),
                seed=design.recipe.seed,
            )
            for model in (design.model, untrained)
        )
        for row in trained.assign(untrained=blank["score"]).to_dict("records"):
            variable, site = (
                variables[row["target"]],
                hooks.Site("resid_post", row["layer"], position),
            )
            swap = best_of([each for each in first.found[variable] if each.site == site])
            names = {"algorithm": variable.algorithm, "variable": variable.name}
            rows.append(row | names | {"position": position, "swap": swap.score.value})
    columns = ["algorithm", "variable", "layer", "position", "metric", "score", "low", "high"]
    return pd.DataFrame(rows, columns=[*columns, "control", "swap", "untrained"])
