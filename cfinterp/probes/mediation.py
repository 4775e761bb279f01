"""Latent causal probing (Jin and Rinard 2024): how much of a probe's accuracy is the model's?

The same features are probed for the true labels and for those of a baseline, the same data under
other dynamics. What the probe can work out alone it works out for both, so the difference, the
mediated measurement, belongs to the model.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cfinterp.devices import Device
from cfinterp.errors import require, require_choice
from cfinterp.probes.base import Probe
from cfinterp.probes.features import Features, Site
from cfinterp.probes.fitting import fit_block, site_blocks
from cfinterp.probes.labels import Labelling, by_row, labelling
from cfinterp.probes.mlp import MLP
from cfinterp.probes.ridge import Ridge
from cfinterp.probes.scoring import units_of
from cfinterp.probes.splits import TEST, TRAIN, VALIDATION, make_split
from cfinterp.stats import ratio_interval

MEASUREMENTS = {
    ("bound", "bound"): "deductive_knowledge",
    ("bound", "free"): "inductive_bias",
    ("free", "bound"): "deductive_bias",
    ("free", "free"): "inductive_knowledge",
}
"""By the rows that a probe is calibrated on, then measured on."""
PAPER_PROBES = {"linear": (), "mlp1": (256,), "mlp2": (256, 1024)}
TRAININGS = {"main": (0.2, 256, 2_000_000), "no_dropout": (0.0, 1024, 10_000_000)}
"""Dropout, batch size and examples of the paper's main text, and of its appendix A.2.2."""
KEYS = ["site", "layer", "head", "measurement", "steps", "probe", "target"]

Hits = dict[tuple[Any, ...], tuple[Float[Tensor, "unit _labelling"], Float[Tensor, " unit"]]]
"""By `KEYS`: each test unit's right answers under each labelling, and its number of rows."""


def paper_probes(
    rows: int, training: str = "main", examples: int | None = None
) -> dict[str, Probe]:
    """The paper's three probes, trained on about `examples` examples drawn from `rows` rows."""
    require_choice("training", training, TRAININGS)
    dropout, batch_size, usual = TRAININGS[training]
    schedule: dict[str, Any] = {"batch_size": batch_size, "lr": 0.01, "weight_decay": 1e-4}
    schedule |= {"epochs": max(1, round((examples or usual) / rows)), "cuts": (0.75, 0.9)}
    return {
        name: MLP(hidden, dropout, True, mixed_precision=bool(hidden), **schedule)
        for name, hidden in PAPER_PROBES.items()
    }


@torch.no_grad()
def mediate(
    features: Any,
    labels: Mapping[str, Any],
    baselines: Mapping[str, Mapping[str, Any]],
    bound: Any,
    *,
    groups: Any = None,
    probes: Mapping[str, Probe] | None = None,
    training: str = "main",
    examples: int | None = None,
    ranges: Mapping[str, Any] | None = None,
    twins: Mapping[str, Any] | None = None,
    margin: float = 0.01,
    seed: int = 0,
    device: Device | None = None,
) -> pd.DataFrame:
    """The four measurements for each site, probe, target and baseline, raw and mediated.

    `labels` are classes by target, and `baselines` the same by baseline. `bound` marks the rows
    whose states training constrained; the rest are free. `ranges` names parts of the free rows to
    report apart. `twins` holds, by baseline, the features of a model trained on that baseline,
    which adds its two accuracies, the baseline's validity and the necessary indirect effect.
    A verdict is positive or negative only if it clears `margin` at 95% over all rows at once.
    docs/probes.md lists the columns.
    """
    require(labels and baselines, "Give labels by target, and the labels of at least one baseline.")
    require(margin >= 0, f"margin must be 0 or more, not {margin}.")
    source = Features(features, device)
    study = _Study(source.mask, labels, baselines, bound, ranges or {}, groups, seed)
    how = (probes, training, examples)
    hits, tables = study.hits(source, list(range(1 + len(baselines))), *how), []
    for name in twins or {}:
        require_choice("baseline", name, baselines)
    for place, name in enumerate(baselines, start=1):
        twin = None
        if twins and name in twins:
            other = Features(twins[name], device)
            same = other.dims.keys() == source.dims.keys() and other.rows == source.rows
            require(
                same, f"The twin for {name!r} must have the same sites and rows as the features."
            )
            twin = study.hits(other, [0, place], *how)
        tables.append(_compare(hits, place, twin, seed).assign(baseline=name))
    table = pd.concat(tables, ignore_index=True).astype({"layer": "Int64", "head": "Int64"})
    majority = [
        study.majority[key]
        for key in zip(table["measurement"], table["steps"], table["target"], strict=True)
    ]
    return _judge(table.assign(majority=majority), margin)


class _Study:
    """The labels and the split, which every model of one comparison shares."""

    def __init__(
        self,
        mask: Bool[Tensor, "batch ..."],
        labels: Mapping[str, Any],
        baselines: Mapping[str, Mapping[str, Any]],
        bound: Any,
        ranges: Mapping[str, Any],
        groups: Any,
        seed: int,
    ) -> None:
        def marked(name: str, values: Any) -> Bool[Tensor, " rows"]:
            rows = by_row(name, values, mask)
            require(
                rows.dtype == bool and rows.ndim == 1, f"{name} must be True or False for each row."
            )
            return torch.tensor(rows)

        self.seed, self.split = seed, make_split((0.7, 0.1, 0.2), groups, mask, seed)
        inside = marked("bound", bound)
        self.regions = {("bound", "all"): inside, ("free", "all"): ~inside}
        self.regions |= {
            ("free", name): marked(name, rows) & ~inside for name, rows in ranges.items()
        }
        for (side, name), rows in self.regions.items():
            enough = all(rows[self.split.rows(part)].any() for part in (TRAIN, VALIDATION, TEST))
            require(enough, f"Too few rows are {side} ({name}) to calibrate and measure on.")
        self.families: dict[str, tuple[Labelling, ...]] = {}
        for target in labels:
            for name, given in baselines.items():
                require(target in given, f"The baseline {name!r} has no labels for {target!r}.")
            # Numbered together, so that every labelling has the same classes and the same probe.
            versions = [
                by_row(target, each[target], mask) for each in (labels, *baselines.values())
            ]
            joint = labelling(
                target, np.concatenate(versions), mask.flatten().repeat(len(versions))
            )
            require(
                joint.classes,
                f"{target!r} is real-valued; mediation compares accuracies of classes.",
            )
            self.families[target] = tuple(
                replace(joint, values=v) for v in joint.values.chunk(len(versions))
            )
        self.majority: dict[tuple[str, str, str], float] = defaultdict(float)
        test = self.split.rows(TEST)
        for target, (true, *_) in self.families.items():
            for side in ("bound", "free"):
                guess = true.values[self._rows(TRAIN, side)].mode().values
                for (other, name), rows in self.regions.items():
                    share = (true.values[test][rows[test]] == guess).double().mean().item()
                    self.majority[MEASUREMENTS[side, other], name, target] = share
                    self.majority[MEASUREMENTS[side, other], name, "mean"] += share / len(labels)
        require("mean" not in labels, 'The name "mean" is kept for the mean over targets.')

    def _rows(self, part: int, side: str) -> Tensor:
        rows = self.split.rows(part)
        return rows[self.regions[side, "all"][rows]]

    def hits(
        self,
        features: Features,
        which: list[int],
        probes: Mapping[str, Probe] | None,
        training: str,
        examples: int | None,
    ) -> Hits:
        """Calibrate on each side, for the labellings numbered `which`, and count on the test groups."""
        test, hits = self.split.rows(TEST), {}
        units = units_of(self.split, test)

        def by_unit(values: Tensor) -> Tensor:
            return torch.zeros(int(units.max()) + 1, *values.shape[1:]).index_add_(
                0, units, values.float()
            )

        for side in ("bound", "free"):
            train, validation = self._rows(TRAIN, side), self._rows(VALIDATION, side)
            for name, probe in (probes or paper_probes(len(train), training, examples)).items():
                require(
                    isinstance(probe, Probe) and not isinstance(probe, Ridge),
                    f"probes[{name!r}] must be a Logistic, Nuclear, MLP or module probe.",
                )
                right: dict[Site, dict[str, Tensor]] = defaultdict(dict)
                for target, versions in self.families.items():
                    family = tuple(versions[index] for index in which)
                    truth = torch.stack([labels.values[test] for labels in family])
                    for block in site_blocks([probe], features, family, len(train)):
                        [(fitted, _)] = fit_block(
                            [probe], features, block, family, train, validation, self.seed
                        )
                        parts = (
                            features.gather(features.whole(), block, rows)
                            for rows in test.split(2048)
                        )
                        guesses = torch.cat(
                            [fitted.outputs(x).max(2).indices.cpu() for x in parts], -1
                        )
                        for site, own in zip(block, guesses == truth, strict=True):
                            right[site][target] = own.T.float()
                for site, found in right.items():
                    if len(found) > 1:
                        found["mean"] = torch.stack(list(found.values())).mean(0)
                    for (other, steps), rows in self.regions.items():
                        count = by_unit(rows[test])
                        for target, own in found.items():
                            key = (*site, MEASUREMENTS[side, other], steps, name, target)
                            hits[key] = by_unit(own * rows[test, None]), count
        return hits


def _compare(hits: Hits, place: int, twin: Hits | None, seed: int) -> pd.DataFrame:
    own, count = (torch.stack(part, 1) for part in zip(*hits.values(), strict=True))
    true, other = own[..., 0], own[..., place]
    accuracies, differences = (
        {"accuracy": true, "baseline_accuracy": other},
        {"mediated": true - other},
    )
    if twin is not None:
        crossed, matched = torch.stack([twin[key][0] for key in hits], 1).unbind(-1)
        accuracies |= {"twin_accuracy": crossed, "twin_baseline_accuracy": matched}
        differences |= {
            "effect": true - crossed,
            "as_learnable": matched - true,
            "as_readable": other - crossed,
        }
    columns = {name: sums.sum(0) / count.sum(0) for name, sums in accuracies.items()}
    for name, sums in differences.items():
        prefix = "" if name == "mediated" else f"{name}_"
        value, low, high = ratio_interval(sums, count, seed)
        spread = (sums - value * count).square().sum(0).sqrt() / count.sum(0)
        columns |= {name: value, f"{prefix}low": low, f"{prefix}high": high, f"{name}_se": spread}
    return pd.DataFrame(list(hits), columns=KEYS).assign(
        **{k: v.double().numpy() for k, v in columns.items()}
    )


def _judge(table: pd.DataFrame, margin: float) -> pd.DataFrame:
    """Bonferroni's bounds, from standard errors over groups: a bootstrap has no tails that far out."""

    def bounds(name: str) -> tuple[pd.Series, pd.Series]:
        reach = NormalDist().inv_cdf(1 - 0.025 / max(table[name].count(), 1)) * table[f"{name}_se"]
        return table[name] - reach, table[name] + reach

    low, high = bounds("mediated")
    table["verdict"] = np.select([low > margin, high < -margin], ["positive", "negative"], "none")
    if "effect" in table:
        (low, high), (low_too, high_too) = bounds("as_learnable"), bounds("as_readable")
        cases = [np.minimum(high, high_too) < -margin, np.minimum(low, low_too) > -margin]
        verdicts = pd.Series(np.select(cases, ["invalid", "valid"], "undecided"))
        table["validity"] = verdicts.where(table["effect"].notna(), math.nan)
    table.insert(len(KEYS), "baseline", table.pop("baseline"))
    return table.drop(columns=[name for name in table if name.endswith("_se")])
