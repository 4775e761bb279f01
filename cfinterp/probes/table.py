"""The probe table: each reported probe's scores, with its control's beside them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.probes.base import Fitted
from cfinterp.probes.experiment import Experiment, Member
from cfinterp.probes.metrics import Accuracy, Metric, hypervolume
from cfinterp.probes.scoring import Sums, online_code, selectivity, tally
from cfinterp.probes.splits import TEST, TRAIN
from cfinterp.stats import bootstrap

COLUMNS = [
    *("model", "site", "layer", "head", "position", "target", "probe", "metric"),
    *("score", "low", "high", "control", "control_kind", "setting", "complexity"),
]


@torch.no_grad()
def probe_table(experiment: Experiment, bounds: dict[str, float] | None = None) -> pd.DataFrame:
    """A row for each reported probe and metric. `bounds` are the hypervolume's, by kind of probe."""
    options, features, split = experiment.options, experiment.features, experiment.split
    summed = {fitted: _summed(measures) for fitted, measures in experiment.measures.items()}
    tested = tally(summed, features, split, TEST)
    trained = tally(summed if options.control == "memorisation" else {}, features, split, TRAIN)
    complexity = {fitted: fitted.probe.complexity(fitted.params) for fitted in summed}

    reported = dict.fromkeys(fitted for fitted, _, _ in experiment.members)
    scores = {fitted: _scores(experiment, fitted, tested, trained) for fitted in reported}
    rows = []
    for member in experiment.members:
        fitted, i, j = member
        about = _about(member) | {
            "setting": fitted.probe.describe(fitted.params, i, j),
            "complexity": float(complexity[fitted][i, j]),
        }
        for metric, (score, low, high) in scores[fitted].items():
            control = score[i][j + 1] if options.control and metric != "selectivity" else math.nan
            k = j + (metric == "selectivity")
            figures = {
                "score": score[i][k],
                "low": low[i][k],
                "high": high[i][k],
                "control": control,
            }
            rows.append({**about, "metric": metric, **figures})
    rows += _hypervolumes(experiment, tested, trained, complexity, bounds)

    sites: dict[tuple[Any, ...], int] = {site: place for place, site in enumerate(features.dims)}
    rows.sort(
        key=lambda row: (
            experiment.targets.index(row["target"]),
            sites[row["site"], row["layer"], row["head"]],
        )
    )
    table = pd.DataFrame(rows).assign(model=options.model, position=features.position)
    return table.astype({"layer": "Int64", "head": "Int64"})[COLUMNS]


def largest_complexities(experiments: Iterable[Experiment]) -> dict[str, float]:
    """For each kind of probe, the largest complexity of any that was fitted to true labels."""
    largest: dict[str, float] = defaultdict(float)
    for fitted in (fitted for experiment in experiments for fitted in experiment.measures):
        true = [labels.control is None for labels in fitted.labellings]
        own = float(fitted.probe.complexity(fitted.params)[:, true].max())
        largest[fitted.probe.name] = max(largest[fitted.probe.name], own)
    return largest


def _summed(measures: list[Metric | str]) -> list[Metric]:
    """The metrics whose terms must be summed to give all of `measures`."""
    metrics = [Accuracy() if isinstance(each, str) else each for each in measures]
    return list({metric.name: metric for metric in metrics}.values())


def _about(member: Member) -> dict[str, Any]:
    fitted, i, j = member
    following = fitted.labellings[j + 1 : j + 2]
    return {
        **fitted.sites[i]._asdict(),
        "target": fitted.labellings[j].target,
        "probe": fitted.probe.name,
        "control_kind": following[0].control if following else None,
    }


def _scores(experiment: Experiment, fitted: Fitted, tested: Sums, trained: Sums) -> dict[str, Any]:
    """Each metric's [3, site, labelling] intervals, as lists."""
    seed, controls = experiment.options.seed, slice(1, None, 2)

    def interval(metric: Metric) -> Float[Tensor, "3 site labelling"]:
        found = bootstrap(metric.value, *tested[fitted][metric.name], seed=seed)
        if trained:
            sums = (term.sum(0, keepdim=True) for term in trained[fitted][metric.name])
            found[..., controls] = metric.value(*sums)[..., controls]
        return found

    scores = {}
    for measure in experiment.measures[fitted]:
        if isinstance(measure, Metric):
            scores[measure.name] = interval(measure)
        elif measure == "description_length":
            scores |= online_code(fitted, experiment.features, experiment.split, seed)
        elif measure == "selectivity" and trained:  # other rows, so there is nothing to pair
            accuracy = interval(Accuracy())
            scores[measure] = accuracy.roll(1, -1) - accuracy
        elif measure == "selectivity":
            scores[measure] = selectivity(fitted, tested[fitted]["accuracy"], seed)
    return {name: found.tolist() for name, found in scores.items()}


def _hypervolumes(
    experiment: Experiment,
    tested: Sums,
    trained: Sums,
    complexity: dict[Fitted, Tensor],
    bounds: dict[str, float] | None,
) -> Iterator[dict[str, Any]]:
    """A row for each site, target and kind of probe, over all its settings."""
    options = experiment.options
    grids = [[member for _, member in rivals] for rivals in experiment.rivals.values()]
    grids = [grid for grid in grids if "hypervolume" in experiment.measures[grid[0][0]]]
    largest = bounds or (largest_complexities([experiment]) if grids else {})

    def area(grid: list[Member], offset: int, sums: Sums, bound: float) -> list[float]:
        sizes = torch.stack([complexity[fitted][i, j + offset] for fitted, i, j in grid]).double()
        right = torch.stack(
            [sums[fitted]["accuracy"][0][:, i, j + offset] for fitted, i, j in grid], 1
        )
        count = sums[grid[0][0]]["accuracy"][1][:, 0]
        return bootstrap(
            lambda r, n: hypervolume(sizes, r / n, bound), right, count, seed=options.seed
        ).tolist()

    for grid in grids:
        bound = options.complexity_bound
        require(bound is None or bound > 0, f"complexity_bound must be positive, not {bound}.")
        require(
            bound or bounds or len(grid) > 1,
            "A hypervolume is an area over probes of differing complexity, and there is one. Give "
            "several, as in probe=[probes.Logistic(c) for c in (0.001, 0.1, 10)].",
        )
        bound = bound or largest[grid[0][0].probe.name]
        score, low, high = area(grid, 0, tested, bound)
        yield _about(grid[0]) | {
            "metric": "hypervolume",
            "score": score,
            "low": low,
            "high": high,
            "control": area(grid, 1, trained or tested, bound)[0] if options.control else math.nan,
            "setting": f"{len(grid)} settings, bound={bound:.4g}",
            "complexity": bound,
        }
