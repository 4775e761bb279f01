"""Scoring fitted probes on held-out rows, a chunk at a time, with intervals over groups."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.probes.evaluation.metrics import R2, ProbeMetric
from cfinterp.probes.fitters.base import Fitted
from cfinterp.probes.inputs.features import Features
from cfinterp.probes.inputs.labels import labellings
from cfinterp.probes.inputs.splits import Split
from cfinterp.stats import bootstrap, proportion_interval, ratio_interval


def tally(
    metrics: Mapping[Fitted, Mapping[str, ProbeMetric]], features: Features, split: Split, part: int
) -> dict[Fitted, dict[str, list[Tensor]]]:
    """Each probe's metrics on one part of the split, as terms summed by unit, from one pass."""
    units = torch.zeros_like(split.groups)
    units[split.rows(part)] = split.units(split.rows(part))
    count, by_block = int(units.max()) + 1, defaultdict(list)
    for fitted in metrics:
        by_block[fitted.sites].append(fitted)
    sums: dict[Fitted, dict[str, list[Tensor]]] = defaultdict(dict)
    for within, arrays in features.chunks():
        local = split.rows(part, within)
        rows = local + within.start
        for block, members in by_block.items() if len(rows) else ():
            x = features.gather(arrays, block, local)
            for fitted in members:
                outputs = fitted.outputs(x).cpu().movedim(-1, 0)
                labels = labellings(fitted.targets, rows).movedim(1, 0)[:, None]
                for name, metric in metrics[fitted].items():
                    given = outputs, labels
                    if isinstance(metric, R2):  # a large mean would swamp its sums of squares
                        centre = fitted.frame["y_centre"][..., 0]
                        given = outputs - centre, labels - centre
                    terms = [
                        term.long() if term.dtype == torch.bool else term.double()
                        for term in metric.terms(*given)
                    ]
                    empty = [term.new_zeros(count, *term.shape[1:]) for term in terms]
                    for total, term in zip(
                        sums[fitted].setdefault(name, empty), terms, strict=True
                    ):
                        total.index_add_(0, units[rows], term)
    return sums


def interval(
    metric: ProbeMetric, sums: list[Tensor], seed: int
) -> Float[Tensor, "3 site labelling"]:
    """A metric's value and interval. Whole-number sums count the rows on which it was true."""
    if type(metric) is R2:
        return _r2_interval(*sums, seed=seed)
    if type(metric).value is not ProbeMetric.value:
        return bootstrap(metric.value, *sums, seed=seed)
    top, bottom = sums[:2]
    return (
        ratio_interval(top, bottom, seed)
        if top.is_floating_point() or (top > bottom).any()
        else proportion_interval(top, bottom)
    )


def _r2_interval(*sums: Tensor, seed: int) -> Float[Tensor, "3 site labelling"]:
    """1 - R² is a mean of ratios, written as one ratio in which each unit has the same influence."""
    errors, total, squares, count = sums
    mean = total.sum(0) / count.sum(0)
    spread = (squares - 2 * mean * total + mean**2 * count).clamp_min(0)
    whole = spread.sum(0).where(spread.sum(0) > 1e-13 * squares.sum(0), math.nan)
    lost, shares = errors / whole, spread / whole
    top = lost + (lost.sum(0).mean(-1, keepdim=True) - lost.sum(0)) * shares
    return 1 - ratio_interval(top.mean(-1), shares.mean(-1), seed)[[0, 2, 1]].clamp_min(0)
