"""A whole probing experiment: targets and their controls, and every probe fitted to them."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp.devices import Device, full_precision
from cfinterp.errors import require
from cfinterp.probes.evaluation.metrics import R2, Accuracy, ProbeMetric
from cfinterp.probes.fitters.base import Fitted, Probe
from cfinterp.probes.fitters.fitting import fit_block, site_blocks
from cfinterp.probes.fitters.ridge import Ridge, fit_ridge
from cfinterp.probes.inputs.controls import Control, with_control
from cfinterp.probes.inputs.features import Features, Origin
from cfinterp.probes.inputs.labels import Target, Targets, read_target, without_ignored
from cfinterp.probes.inputs.splits import TRAIN, VALIDATION, make_split, warn_of_copies
from cfinterp.probes.registry import resolve_metric, resolve_probes


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `probes.fit`, which describes each, as one value."""

    probe: str | Probe | Sequence[str | Probe] | None = None
    metrics: str | ProbeMetric | Sequence[str | ProbeMetric] | None = None
    groups: Any = None
    types: Any = None
    control: Control = "auto"
    split: Any = (0.6, 0.2, 0.2)
    select: bool = True
    complexity_bound: float | None = None
    model: str = "model"
    seed: int = 0
    device: Device | None = None


class Member(NamedTuple):
    """One probe among those that were fitted together."""

    fitted: Fitted
    site: int
    target: int

    def pick(self, values: Shaped[Tensor, "*draws site labelling"]) -> Shaped[Tensor, "*draws _"]:
        """Its own entries: for the true labels, then for the control."""
        return self.fitted.by_version(values)[..., self.site, self.target, :]


class Experiment:
    """Fits on construction. `members` holds the probes that the table reports."""

    @full_precision()
    def __init__(self, source: Any, targets: Mapping[str, Any], options: Options) -> None:
        require(isinstance(targets, Mapping) and targets, 'Give targets by name: {"theta": theta}.')
        bound = options.complexity_bound
        require(bound is None or bound > 0, f"complexity_bound must be positive, not {bound}.")
        self.options, self.features = options, Features(source, options.device)
        supplied = options.control.items() if isinstance(options.control, Mapping) else ()
        mask = without_ignored([*targets.items(), *supplied], self.features.mask)
        self.split = split = make_split(options.split, options.groups, mask, options.seed)
        self.targets = [str(name) for name in targets]
        require(len({*self.targets}) == len(targets), "Two targets have one name. Rename one.")
        alike: dict[tuple[bool, int], Targets] = defaultdict(tuple)
        for name, values in zip(self.targets, targets.values(), strict=True):
            target = read_target(name, values, mask)
            self._warn_of_rare_classes(target)
            target = with_control(target, options.control, options.types, split, options.seed)
            alike[target.classes is None, target.outputs] += (target,)
        plans = {family: self._plan(family[0]) for family in alike.values()}
        if options.types is None:  # a control task already measures what repeats are worth
            warn_of_copies(self.features, split)

        # Every setting of one kind of probe, for one site and target, with its validation loss.
        self.rivals: dict[tuple[Origin, str, str], dict[Member, float]] = defaultdict(dict)
        self.measures: dict[Fitted, list[ProbeMetric | str]] = {}
        for fitted, loss in self._fit({family: plan[0] for family, plan in plans.items()}):
            self.measures[fitted], losses = (
                plans[fitted.targets][1],
                fitted.by_version(loss).tolist(),
            )
            for (i, site), (j, target) in itertools.product(
                enumerate(fitted.sites), enumerate(fitted.targets)
            ):
                key = site, target.name, fitted.probe.name
                self.rivals[key][Member(fitted, i, j)] = losses[i][j][0]
        self.best = [min(rivals, key=rivals.__getitem__) for rivals in self.rivals.values()]
        self.members = self.best if options.select else [*itertools.chain(*self.rivals.values())]

    def _warn_of_rare_classes(self, target: Target) -> None:
        if target.classes is None:
            return
        counts = target.values[0, self.split.rows(TRAIN)].bincount(minlength=target.outputs)
        if unseen := [repr(target.classes[index]) for index in (counts == 0).nonzero()]:
            warnings.warn(
                f"{len(unseen)} of the classes of {target.name!r} ({', '.join(unseen[:5])}) have no "
                "training row. They count as errors wherever they are scored.",
                stacklevel=2,
            )

    def _plan(self, target: Target) -> tuple[list[Probe], list[ProbeMetric | str]]:
        """The probes and the metrics for a target of this kind."""
        real, probe, asked = target.classes is None, self.options.probe, self.options.metrics
        settings = resolve_probes(("ridge" if real else "logistic") if probe is None else probe)
        if asked is None:
            return settings, [R2() if real else Accuracy()]
        listed: Sequence[Any] = asked if isinstance(asked, list | tuple) else [asked]
        given = map(resolve_metric, listed)
        metrics = [m for m in given if (getattr(m, "labels", "classes") == "values") == real]
        require(
            metrics,
            f"None of the metrics fits {target.name!r}: r2 is for real values, the rest for classes.",
        )
        names = {getattr(metric, "name", metric) for metric in metrics}
        require(
            names.isdisjoint({"cross_entropy", "description_length"})
            or not any(isinstance(each, Ridge) for each in settings),
            "A ridge probe gives no probabilities, so it has no cross-entropy. Use logistic.",
        )
        require("selectivity" not in names or target.control, "Selectivity needs a control.")
        return settings, metrics

    def _fit(
        self, plans: dict[Targets, list[Probe]]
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
