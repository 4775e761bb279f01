"""A whole probing experiment: labels and controls, fitting, scoring, and the probe table."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.devices import Device
from cfinterp.errors import require, require_choice
from cfinterp.probes import labels as labelling
from cfinterp.probes.base import Fitted, Probe
from cfinterp.probes.features import Features, Site
from cfinterp.probes.fitting import fit_block, site_blocks
from cfinterp.probes.labels import Labelling
from cfinterp.probes.logistic import Logistic
from cfinterp.probes.metrics import R2, Accuracy, Metric
from cfinterp.probes.registry import resolve_metric, resolve_probes
from cfinterp.probes.ridge import Ridge, fit_ridge
from cfinterp.probes.splits import TRAIN, VALIDATION, make_split

CONTROLS = ("auto", "permutation", "memorisation", None)

Member = tuple[Fitted, int, int]
"""One probe among those fitted together: its site's and its labelling's place."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `probes.fit`."""

    probe: str | Probe | Sequence[str | Probe] | None = None
    """Names or settings. By default ridge for real values and logistic for classes."""
    metrics: str | Metric | Sequence[str | Metric] | None = None
    """By default R² for real values and accuracy for classes."""
    groups: Any = None
    """Each row's sequence or sentence. By default its prompt, or for arrays the row itself."""
    types: Any = None
    """Each row's word type, which turns the automatic control into a control task."""
    control: str | Mapping[str, Any] | None = "auto"
    """auto, permutation, memorisation, None, or your own labels for each target."""
    split: Any = (0.6, 0.2, 0.2)
    """The shares of the groups, or each row's part: "train", "validation" or "test"."""
    select: bool = True
    """Keep each kind of probe's best setting on validation. False keeps a row for every one."""
    complexity_bound: float | None = None
    """The hypervolume's bound. By default the largest complexity of that kind of probe."""
    model: str = "model"
    """The table's `model` column."""
    seed: int = 0
    """Seeds the split, the controls, the training and the intervals."""
    device: Device | None = None
    """Where to fit. By default where the features are."""


class Experiment:
    """Fits on construction. `members` holds the probes that the table reports."""

    @torch.no_grad()
    def __init__(self, source: Any, targets: Mapping[str, Any], options: Options) -> None:
        require(isinstance(targets, Mapping) and targets, 'Give targets by name: {"theta": theta}.')
        self.options, self.features = options, Features(source, options.device)
        self.split = make_split(options.split, options.groups, self.features.mask, options.seed)
        families: dict[tuple[bool, int], list[Labelling]] = defaultdict(list)
        for name, values in targets.items():
            labels = labelling.labelling(str(name), values, self.features.mask)
            labelling.warn_of_rare_classes(labels, self.split.rows(TRAIN), self.split.parts >= 0)
            families[labels.classes is None, labels.outputs] += [labels, *self._control(labels)]
        self.targets = [str(name) for name in targets]
        plans = {tuple(family): self._plan(family[0]) for family in families.values()}

        # Every setting of one kind of probe, for one site and target, with its validation loss.
        self.rivals: dict[tuple[Site, str, str], list[tuple[float, Member]]] = defaultdict(list)
        self.measures: dict[Fitted, list[Metric | str]] = {}
        for fitted, loss in self._fit({family: plan[0] for family, plan in plans.items()}):
            self.measures[fitted] = plans[fitted.labellings][1]
            for (i, site), (j, labels) in itertools.product(
                enumerate(fitted.sites), enumerate(fitted.labellings)
            ):
                if labels.control is None:
                    self.rivals[site, labels.target, fitted.probe.name].append(
                        (float(loss[i, j]), (fitted, i, j))
                    )
        self.members = [
            member
            for rivals in self.rivals.values()
            for _, member in (
                [min(rivals, key=lambda rival: rival[0])] if options.select else rivals
            )
        ]

    def _control(self, labels: Labelling) -> list[Labelling]:
        control, types, seed = self.options.control, self.options.types, self.options.seed
        mask, used = self.features.mask, self.split.parts >= 0
        if isinstance(control, Mapping):
            require(labels.target in control, f"control has no labels for {labels.target!r}.")
            given = labelling.labelling(f"control of {labels.target}", control[labels.target], mask)
            fits = (
                given.outputs <= labels.outputs
                if labels.classes
                else given.outputs == labels.outputs
            )
            require(
                fits and bool(given.classes) == bool(labels.classes),
                f"The control of {labels.target!r} must be like it: real values in as many "
                f"channels, or at most as many classes ({labels.outputs}, not {given.outputs}).",
            )
            return [replace(labels, values=given.values, control="supplied")]
        require(
            control is None or isinstance(control, str),
            f"Give your own control labels by target: control={{{labels.target!r}: labels}}.",
        )
        require_choice("control", control, CONTROLS)
        if control is None:
            return []
        if control == "memorisation":
            return [labelling.memorisation_control(labels, seed)]
        if control == "auto" and types is not None:
            return [
                labelling.type_control(
                    labels, labelling.number("types", types, mask)[0], used, seed
                )
            ]
        return [labelling.permutation_control(labels, self.split.groups, used, seed)]

    def _plan(self, labels: Labelling) -> tuple[list[Probe], list[Metric | str]]:
        """The probes and the metrics for labels of this kind."""
        real, probe, asked = labels.classes is None, self.options.probe, self.options.metrics
        settings = resolve_probes((Ridge() if real else Logistic()) if probe is None else probe)
        if asked is None:
            return settings, [R2() if real else Accuracy()]
        listed: Sequence[Any] = asked if isinstance(asked, list | tuple) else [asked]
        given = map(resolve_metric, listed)
        metrics = [m for m in given if (getattr(m, "labels", "classes") == "values") == real]
        require(
            metrics,
            f"None of the metrics fits {labels.target!r}: r2 is for real values, the rest for classes.",
        )
        names = {getattr(metric, "name", metric) for metric in metrics}
        require(
            not (
                names & {"cross_entropy", "description_length"}
                and any(isinstance(p, Ridge) for p in settings)
            ),
            "A ridge probe gives no probabilities, so it has no cross-entropy. Use logistic.",
        )
        require("selectivity" not in names or self.options.control, "Selectivity needs a control.")
        return settings, metrics

    def _fit(
        self, plans: dict[tuple[Labelling, ...], list[Probe]]
    ) -> Iterator[tuple[Fitted, Float[Tensor, "site labelling"]]]:
        train, validation = self.split.rows(TRAIN), self.split.rows(VALIDATION)
        ridge_families = defaultdict(list)
        for family, settings in plans.items():
            for kind in dict.fromkeys(map(type, settings)):
                alike: list[Any] = [probe for probe in settings if type(probe) is kind]
                require(
                    len(alike) == 1 or len(validation) or not self.options.select,
                    "Choosing among settings needs a validation split. Give one, or select=False.",
                )
                if kind is Ridge:
                    ridge_families[tuple(alike)].append(family)
                    continue
                for block in site_blocks(alike, self.features, family, len(train)):
                    yield from fit_block(
                        alike, self.features, block, family, train, validation, self.options.seed
                    )
        for ridges, families in ridge_families.items():
            yield from fit_ridge(ridges, self.features, families, self.split)
