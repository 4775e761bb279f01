"""Probes and metrics by name. A name in a file only ever selects what is registered here."""

from collections.abc import Sequence
from typing import Any, TypeVar

from cfinterp.errors import InputError, require, require_choice
from cfinterp.probes.evaluation.metrics import R2, Accuracy, CrossEntropy, ProbeMetric
from cfinterp.probes.fitters.base import Probe
from cfinterp.probes.fitters.logistic import Logistic
from cfinterp.probes.fitters.mlp import MLP
from cfinterp.probes.fitters.nuclear import Nuclear
from cfinterp.probes.fitters.ridge import Ridge

PROBES: dict[str, type[Probe]] = {cls.name: cls for cls in (Ridge, Logistic, Nuclear, MLP)}
METRICS: dict[str, type[ProbeMetric]] = {cls.name: cls for cls in (Accuracy, CrossEntropy, R2)}
COMPARISONS = ("selectivity", "description_length", "hypervolume")
"""Metrics of several probes: a probe and its control, a series of fits, a grid of settings."""
HINT = "For your own, register its class first or pass --plugin FILE."

T = TypeVar("T", bound=type)


def register(cls: T) -> T:
    """Make a probe or a metric known under its `name`, to `fit`, to configs and to `load`.

    Args:
        cls: A subclass of `ModuleProbe` or `Metric`.

    Returns:
        The class, so that this serves as a decorator.
    """
    require(issubclass(cls, Probe | ProbeMetric), "Register a subclass of ModuleProbe or Metric.")
    name = getattr(cls, "name", None)
    if not isinstance(name, str):
        raise InputError(f'Give {cls.__name__} a class attribute `name = "..."`.')
    known: dict[str, Any] = PROBES if issubclass(cls, Probe) else METRICS
    require(
        name not in COMPARISONS and known.get(name, cls).__qualname__ == cls.__qualname__,
        f"The name {name!r} is taken; choose another.",
    )
    known[name] = cls
    return cls


def resolve_probes(probe: str | Probe | Sequence[str | Probe]) -> list[Probe]:
    """Settings, with each name replaced by that probe's default grid."""
    settings: list[Probe] = []
    items: Sequence[Any] = probe if isinstance(probe, list | tuple) else [probe]
    for item in items:
        if not isinstance(item, Probe):
            require_choice("probe", item, PROBES, HINT)
        settings += [item] if isinstance(item, Probe) else PROBES[item].grid()
    require(settings, "Give at least one probe.")
    return settings


def resolve_metric(metric: str | ProbeMetric) -> ProbeMetric | str:
    """The metric itself, or the name of a comparison."""
    if isinstance(metric, ProbeMetric):
        return metric
    require_choice("metric", metric, [*METRICS, *COMPARISONS], HINT)
    return metric if metric in COMPARISONS else METRICS[metric]()
