"""Latent causal probing (Jin and Rinard 2024): how much of a probe's accuracy is the model's?

The same features are probed for the true labels and for those of a baseline, the same data under
other dynamics. What the probe can work out alone it works out for both, so the difference, the
mediated measurement, belongs to the model.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from cfinterp.devices import Device, full_precision
from cfinterp.errors import require, require_choice
from cfinterp.probes.fitters.base import Probe
from cfinterp.probes.fitters.fitting import fit_block, site_blocks
from cfinterp.probes.fitters.mlp import MLP
from cfinterp.probes.fitters.ridge import Ridge
from cfinterp.probes.inputs.features import Features, Origin
from cfinterp.probes.inputs.labels import Target, by_row, read_target, without_ignored
from cfinterp.probes.inputs.splits import TEST, TRAIN, VALIDATION, make_split, warn_of_copies
from cfinterp.probes.mediation.verdicts import Hits, compare, judge

MEASUREMENTS = {
    ("bound", "bound"): "deductive_knowledge",
    ("bound", "free"): "inductive_bias",
    ("free", "bound"): "deductive_bias",
    ("free", "free"): "inductive_knowledge",
}
"""By the rows that a probe is calibrated on, then measured on."""
PAPER_PROBES = {"linear": (), "mlp1": (256,), "mlp2": (256, 1024)}
Training = Literal["main", "no_dropout"]
TRAININGS = {"main": (0.2, 256, 2_000_000), "no_dropout": (0.0, 1024, 10_000_000)}
"""Dropout, batch size and examples of the paper's main text, and of its appendix A.2.2."""


def paper_probes(
    rows: int, training: Training = "main", examples: int | None = None
) -> dict[str, Probe]:
    """Give the three probes of Jin and Rinard (2024): linear, and with one and two hidden layers.

    Args:
        rows: The number of training rows.
        training: The settings of the paper's main text, or those of its appendix A.2.2.
        examples: About how many examples each probe is trained on. By default the paper's.

    Returns:
        The probes `linear`, `mlp1` and `mlp2`, by name.
    """
    require_choice("training", training, TRAININGS)
    require(rows > 0 and (examples is None or examples > 0), "rows and examples must be positive.")
    dropout, batch_size, usual = TRAININGS[training]
    schedule: dict[str, Any] = {"batch_size": batch_size, "lr": 0.01, "weight_decay": 1e-4}
    schedule |= {"epochs": max(1, round((examples or usual) / rows)), "cuts": (0.75, 0.9)}
    return {
        name: MLP(hidden, dropout, True, mixed_precision=bool(hidden), **schedule)
        for name, hidden in PAPER_PROBES.items()
    }


@full_precision()
def mediate(
    features: Any,
    labels: Mapping[str, Any],
    baselines: Mapping[str, Mapping[str, Any]],
    bound: Any,
    *,
    groups: Any = None,
    probes: Mapping[str, Probe] | None = None,
    training: Training = "main",
    examples: int | None = None,
    ranges: Mapping[str, Any] | None = None,
    twins: Mapping[str, Any] | None = None,
    margin: float = 0.01,
    seed: int = 0,
    device: Device | None = None,
) -> pd.DataFrame:
    """Measure how much better the features give the true labels than a baseline's.

    Probes are fitted on the bound rows and on the free rows, and each is scored on both.

    Args:
        features: As for `probes.fit`.
        labels: The true classes, by target.
        baselines: By name, the labels that the same inputs would have under other dynamics.
        bound: True for each row whose state training constrained. The rest are free.
        groups: Each row's sequence, as for `probes.fit`.
        probes: Probes by name. By default `paper_probes`.
        training: Passed to `paper_probes`.
        examples: Passed to `paper_probes`.
        ranges: By name, parts of the free rows to report apart.
        twins: By baseline, the features of a model that was trained on that baseline. They add its
            two accuracies, the baseline's validity and the necessary indirect effect.
        margin: A verdict must clear this, at 95% over all rows of the table at once.
        seed: Seeds the split, the training and the intervals.
        device: Where to fit. By default where the features are.

    Returns:
        One row for each site, measurement, probe, target and baseline. `mediated` is `accuracy`
        minus `baseline_accuracy`. docs/probes.md lists all columns.

    Example:
        >>> import numpy as np
        >>> from cfinterp import probes
        >>> random = np.random.default_rng(0)
        >>> true, other = random.integers(2, size=(2, 800))
        >>> x = random.normal(size=(800, 4)) + 3 * true[:, None]
        >>> linear, bound = {"linear": probes.Logistic(1.0)}, np.arange(800) < 400
        >>> table = probes.mediate(x, {"t": true}, {"other": {"t": other}}, bound, probes=linear)
        >>> set(table["verdict"])
        {'positive'}
    """
    require(labels and baselines, "Give labels by target, and the labels of at least one baseline.")
    require(margin >= 0, f"margin must be 0 or more, not {margin}.")
    source = Features(features, device)
    others = {name: Features(each, device) for name, each in (twins or {}).items()}
    for name, other in others.items():
        require_choice("baseline", name, baselines)
        require(
            other.dims.keys() == source.dims.keys() and other.rows == source.rows,
            f"The twin for {name!r} must have the same sites and rows as the features.",
        )
    require(isinstance(probes or {}, Mapping), 'Give probes by name: {"linear": Logistic()}.')
    require("all" not in (ranges or {}), 'The name "all" is kept for all steps. Rename that range.')
    for name, probe in (probes or {}).items():
        require(
            isinstance(probe, Probe) and not isinstance(probe, Ridge),
            f"probes[{name!r}] must be a Logistic, Nuclear, MLP or module probe.",
        )
    study = _Study(source.mask, labels, baselines, bound, ranges or {}, groups, seed)
    warn_of_copies(source, study.split)
    chosen = {
        side: probes or paper_probes(len(study.rows(TRAIN, side)), training, examples)
        for side in ("bound", "free")
    }
    hits, tables = study.hits(source, list(range(1 + len(baselines))), chosen), []
    for version, name in enumerate(baselines, start=1):
        theirs = study.hits(others[name], [0, version], chosen) if name in others else None
        tables.append(compare(hits, version, theirs, seed).assign(baseline=name))
    table = pd.concat(tables, ignore_index=True).astype({"layer": "Int64", "head": "Int64"})
    keys = zip(table["measurement"], table["steps"], table["target"], strict=True)
    return judge(table.assign(majority=[study.majority[key] for key in keys]), margin)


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
            return torch.tensor(rows.copy())

        require("mean" not in labels, 'The name "mean" is kept for the mean over targets.')
        for (baseline, given), name in itertools.product(baselines.items(), labels):
            require(name in given, f"The baseline {baseline!r} has no labels for {name!r}.")
        versions = labels, *baselines.values()
        mask = without_ignored([(name, each[name]) for name in labels for each in versions], mask)
        self.seed, self.split = seed, make_split((0.7, 0.1, 0.2), groups, mask, seed)
        inside = marked("bound", bound)
        self.regions = {("bound", "all"): inside, ("free", "all"): ~inside}
        self.regions |= {("free", k): marked(k, rows) & ~inside for k, rows in ranges.items()}
        for (side, name), rows in self.regions.items():
            enough = all(rows[self.split.rows(part)].any() for part in (TRAIN, VALIDATION, TEST))
            require(enough, f"Too few rows are {side} ({name}) to calibrate and measure on.")
        self.targets: list[Target] = []
        self.majority: dict[tuple[str, str, str], float] = defaultdict(float)
        test = self.split.rows(TEST)
        for name in labels:
            # Numbered together, so that every version has the same classes and the same probe.
            joined = np.concatenate([by_row(name, each[name], mask) for each in versions])
            require(
                joined.dtype.kind != "f",
                f"{name!r} is real-valued; mediation compares accuracies. Give classes as integers.",
            )
            joint = read_target(name, joined, mask.flatten().repeat(len(versions)))
            self.targets.append(replace(joint, values=joint.values.view(len(versions), -1)))
            true = self.targets[-1].values[0]
            for side, ((other, steps), rows) in itertools.product(
                ("bound", "free"), self.regions.items()
            ):
                right = true[test][rows[test]] == true[self.rows(TRAIN, side)].mode().values
                share = self.majority[MEASUREMENTS[side, other], steps, name] = (
                    right.double().mean().item()
                )
                self.majority[MEASUREMENTS[side, other], steps, "mean"] += share / len(labels)

    def rows(self, part: int, side: str) -> Tensor:
        """The bound or the free rows of one part of the split."""
        rows = self.split.rows(part)
        return rows[self.regions[side, "all"][rows]]

    def hits(
        self, features: Features, versions: list[int], probes: Mapping[str, Mapping[str, Probe]]
    ) -> Hits:
        """Fit each side's probes to these versions of the labels, and count on the test groups."""
        test, hits = self.split.rows(TEST), {}
        for side, named in probes.items():
            for name, probe in named.items():
                for site, found in self._right(features, versions, probe, side).items():
                    if len(found) > 1:
                        found["mean"] = torch.stack(list(found.values())).mean(0)
                    for (other, steps), rows in self.regions.items():
                        count = self.split.sum_by_unit(test, rows[test])
                        for target, own in found.items():
                            key = (*site, MEASUREMENTS[side, other], steps, name, target)
                            hits[key] = self.split.sum_by_unit(test, own * rows[test, None]), count
        return hits

    def _right(
        self, features: Features, versions: list[int], probe: Probe, side: str
    ) -> dict[Origin, dict[str, Float[Tensor, "test version"]]]:
        train, validation = self.rows(TRAIN, side), self.rows(VALIDATION, side)
        test = self.split.rows(TEST)
        right: dict[Origin, dict[str, Tensor]] = defaultdict(dict)
        for target in self.targets:
            own = replace(target, values=target.values[versions])
            for block in site_blocks([probe], features, (own,), len(train)):
                [(fitted, _)] = fit_block(
                    [probe], features, block, (own,), train, validation, self.seed
                )
                parts = (
                    features.gather(features.whole(), block, rows) for rows in test.split(2048)
                )
                guesses = torch.cat([fitted.outputs(x).max(2).indices.cpu() for x in parts], -1)
                for site, each in zip(block, guesses == own.values[:, test], strict=True):
                    right[site][target.name] = each.T.float()
        return right
