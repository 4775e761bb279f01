"""The probe table: each reported probe's scores, with its control's beside them."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import full_precision
from cfinterp.errors import require
from cfinterp.probes.evaluation.description_length import online_code
from cfinterp.probes.evaluation.experiment import Experiment, Member
from cfinterp.probes.evaluation.metrics import Accuracy, ProbeMetric, hypervolume
from cfinterp.probes.evaluation.scoring import interval, tally
from cfinterp.probes.fitters.base import Fitted
from cfinterp.probes.inputs.splits import TEST, TRAIN, VALIDATION
from cfinterp.stats import bootstrap, ratio_interval

COLUMNS = [
    *("model", "site", "layer", "head", "position", "target", "probe", "metric"),
    *("score", "low", "high", "control", "control_kind", "setting", "complexity"),
]


@full_precision()
def probe_table(
    experiment: Experiment, bounds: dict[str, float] | None = None, validation: bool = False
) -> pd.DataFrame:
    """A row for each reported probe and metric. `bounds` are the hypervolume's, by kind of probe."""
    scorer, options, rows = _Scorer(experiment), experiment.options, defaultdict(list)
    validated = _validation_scores(experiment) if validation else {}

    def add(member: Member, metric: str, figures: list[float], setting: str, size: float) -> None:
        fitted, i, j = member
        site, target = fitted.sites[i], fitted.targets[j]
        about = options.model, *site, experiment.features.position, target.name, fitted.probe.name
        row = *about, metric, *figures, target.control, setting, size
        rows[target.name, site].append((*row, validated.get((member, metric), math.nan)))

    scores = {fitted: scorer.scores(fitted) for fitted in {each[0] for each in experiment.members}}
    for member in experiment.members:
        fitted, i, j = member
        setting = fitted.probe.describe(fitted.params, i, j * fitted.versions)
        for metric, figures in scores[fitted].items():
            size = float(member.pick(scorer.complexity[fitted])[0])
            add(member, metric, figures[:, i, j].tolist(), setting, size)

    grids = [list(rivals) for rivals in experiment.rivals.values()]
    grids = [grid for grid in grids if "hypervolume" in experiment.measures[grid[0].fitted]]
    largest = bounds or largest_complexities([experiment] if grids else [])
    for grid in grids:
        require(
            options.complexity_bound or bounds or len(grid) > 1,
            "A hypervolume is an area over probes of differing complexity, and there is one. Give "
            "several, as in probe=[probes.Logistic(c) for c in (0.001, 0.1, 10)].",
        )
        bound = options.complexity_bound or largest[grid[0].fitted.probe.name]
        control = scorer.area(grid, 1, bound)[0] if options.control else math.nan
        setting = f"{len(grid)} settings, bound={bound:.4g}"
        add(grid[0], "hypervolume", [*scorer.area(grid, 0, bound), control], setting, bound)

    order = [(target, site) for target in experiment.targets for site in experiment.features.dims]
    listed = [row for key in order for row in rows[key]]
    table = pd.DataFrame(listed, columns=[*COLUMNS, "validation"])
    return (table if validation else table[COLUMNS]).astype({"layer": "Int64", "head": "Int64"})


def _validation_scores(experiment: Experiment) -> dict[tuple[Member, str], float]:
    """Each reported probe's metrics on the validation rows."""
    require(
        len(experiment.split.rows(VALIDATION)),
        "validation=True needs validation rows. Give them a part of the split.",
    )
    metrics = {
        fitted: {each.name: each for each in measures if isinstance(each, ProbeMetric)}
        for fitted, measures in experiment.measures.items()
    }
    sums = tally(metrics, experiment.features, experiment.split, VALIDATION)
    values = {
        (fitted, name): metric.value(*(term.double().sum(0)[None] for term in sums[fitted][name]))
        for fitted in metrics
        for name, metric in metrics[fitted].items()
    }
    return {
        (member, name): float(member.pick(values[member.fitted, name][0])[0])
        for member in experiment.members
        for name in metrics[member.fitted]
    }


def largest_complexities(experiments: Iterable[Experiment]) -> dict[str, float]:
    """For each kind of probe, the largest complexity of any that was fitted to true labels."""
    largest: dict[str, float] = defaultdict(float)
    for fitted in (fitted for experiment in experiments for fitted in experiment.measures):
        own = float(fitted.by_version(fitted.probe.complexity(fitted.params))[..., 0].max())
        largest[fitted.probe.name] = max(largest[fitted.probe.name], own)
    return largest


class _Scorer:
    """Each metric's sums, on the test rows and on the rows that the control is scored on."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.seed = experiment, experiment.options.seed
        summed = {  # a comparison, which goes by its name, builds on accuracy
            fitted: {m.name: m for m in (Accuracy() if isinstance(m, str) else m for m in measures)}
            for fitted, measures in experiment.measures.items()
        }
        self.paired = experiment.options.control != "memorisation"
        data = summed, experiment.features, experiment.split
        self.tested = tally(*data, TEST)
        self.controls = self.tested if self.paired else tally(*data, TRAIN)
        self.complexity = {fitted: fitted.probe.complexity(fitted.params) for fitted in summed}

    def scores(self, fitted: Fitted) -> dict[str, Float[Tensor, "4 site target"]]:
        """Each metric's score, low, high and control."""
        experiment, found = self.experiment, {}
        for measure in experiment.measures[fitted]:
            if isinstance(measure, ProbeMetric):
                found[measure.name] = self._figures(fitted, measure)
            elif measure == "description_length":
                codes = online_code(fitted, experiment.features, experiment.split, self.seed)
                found |= {k: _beside(fitted, each, each[0]) for k, each in codes.items()}
            elif measure == "selectivity":
                accuracy = self._figures(fitted, Accuracy())
                gap = accuracy[:3] - accuracy[3]
                if self.paired:
                    right, count = self.tested[fitted]["accuracy"]
                    true, control = fitted.by_version(right).unbind(-1)
                    gap = ratio_interval(true - control, count, self.seed).clamp(-1, 1)
                found[measure] = torch.cat([gap, gap[:1] * math.nan])
        return found

    def _figures(self, fitted: Fitted, metric: ProbeMetric) -> Float[Tensor, "4 site target"]:
        totals = (term.double().sum(0, keepdim=True) for term in self.controls[fitted][metric.name])
        tested = interval(metric, self.tested[fitted][metric.name], self.seed)
        return _beside(fitted, tested, metric.value(*totals)[0])

    def area(self, grid: list[Member], version: int, bound: float) -> list[float]:
        """The hypervolume of a grid of settings, with its interval."""
        sums = self.controls if version else self.tested
        sizes = torch.stack([m.pick(self.complexity[m.fitted])[version] for m in grid]).double()
        right = torch.stack([m.pick(sums[m.fitted]["accuracy"][0])[:, version] for m in grid], 1)
        count = sums[grid[0].fitted]["accuracy"][1][:, 0]

        def statistic(right: Any, count: Any) -> Tensor:
            return hypervolume(sizes, right / count, bound)

        return bootstrap(statistic, right, count, seed=self.seed).tolist()


def _beside(
    fitted: Fitted,
    true: Float[Tensor, "3 site labelling"],
    control: Float[Tensor, "site labelling"],
) -> Float[Tensor, "4 site target"]:
    """The true labels' interval, then the control's score."""
    controls = fitted.by_version(control)[None, ..., -1] * (1 if fitted.versions > 1 else math.nan)
    return torch.cat([fitted.by_version(true)[..., 0], controls])
