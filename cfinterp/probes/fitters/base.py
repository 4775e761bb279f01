"""What a probe is, what it is fitted on, and what fitting gives.

Tensors carry an axis for the sites and one for the labellings (each target's true labels and its
control's), so that many probes are one product.

Outputs are [site, labelling, output, rows]: with rows last, a softmax vectorises well.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from cfinterp.errors import InputError
from cfinterp.options import check_types
from cfinterp.probes.inputs.features import Origin
from cfinterp.probes.inputs.labels import Targets

Params = dict[str, Tensor]
"""Tensors whose first two axes are [site, labelling]."""


@dataclass(frozen=True, eq=False)
class Problem:
    """Sites of one width, and labellings of one shape. Real labels are standardised."""

    x: Float[Tensor, "site rows dim"]
    y: Int[Tensor, "labelling rows"] | Float[Tensor, "labelling output rows"]
    x_val: Float[Tensor, "site val dim"]
    y_val: Int[Tensor, "labelling val"] | Float[Tensor, "labelling output val"]
    outputs: int
    leaders: list[int]
    """For each labelling, the one whose validation loss picks its setting: a control's target."""
    validated: Bool[Tensor, " labelling"]
    """False for a labelling that keeps its last epoch, not its best."""
    seed: int


@dataclass(frozen=True)
class Probe(ABC):
    """A kind of probe with one setting of its options, as a frozen dataclass."""

    name: ClassVar[str]
    standardise: ClassVar[bool] = True
    """Whether features are first given mean 0 and variance 1 on the training rows."""
    takes_real_values: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_types(self)

    @classmethod
    def grid(cls) -> list["Probe"]:
        """The settings tried when the probe is asked for by name."""
        return [cls()]

    @classmethod
    def fit_all(cls, settings: Sequence[Any], problem: Problem) -> list[Params]:
        """Fitted parameters for each of `settings`. Ridge alone goes another way, by `fit_ridge`."""
        raise NotImplementedError

    @abstractmethod
    def apply(
        self, params: Params, x: Float[Tensor, "site rows dim"]
    ) -> Float[Tensor, "site labelling output rows"]:
        """Logits or predicted values."""

    @abstractmethod
    def complexity(self, params: Params) -> Float[Tensor, "site labelling"]:
        """How much each fitted probe can express."""

    def weights(self, params: Params) -> Float[Tensor, "site labelling output dim"]:
        """The directions that a linear probe reads."""
        raise InputError(f"A {self.name} probe is not linear, so it has no directions.")

    def describe(self, params: Params, site: int, labelling: int) -> str:
        """The setting of one fitted probe, for the table."""
        values = dataclasses.asdict(self).items()
        return " ".join(f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in values)


@dataclass(frozen=True, eq=False)
class Fitted:
    """One setting, fitted for some sites and targets, with the scaling around it."""

    probe: Probe
    sites: tuple[Origin, ...]
    targets: Targets
    params: Params
    frame: Params
    """`centre` and `gain` of the features; and of real labels, or the log-odds of `unseen` classes."""

    @property
    def versions(self) -> int:
        """The number of labellings that each target has."""
        return len(self.targets[0].values)

    def by_version(
        self, values: Shaped[Tensor, "*axes labelling"]
    ) -> Shaped[Tensor, "*axes target version"]:
        """The labellings with the true labels and the control's on an axis of their own."""
        return values.unflatten(-1, (len(self.targets), self.versions))

    def outputs(
        self, x: Float[Tensor, "site rows dim"]
    ) -> Float[Tensor, "site labelling output rows"]:
        """Logits, or values in the labels' units, from raw features."""
        frame = self.frame
        outputs = self.probe.apply(self.params, (x - frame["centre"]) * frame["gain"])
        if "y_scale" in frame:
            return outputs.cpu() * frame["y_scale"] + frame["y_centre"]  # in float64
        if "unseen" not in frame:
            return outputs
        unseen = frame["unseen"] > 0
        seen = outputs.masked_fill(unseen, -torch.inf).log_softmax(2)
        return torch.where(
            unseen, frame["unseen"].log(), seen + (1 - frame["unseen"].sum(2, True)).log()
        )

    def one(self, site: int, target: int) -> "Fitted":
        """The probe of one site for one target's true labels, with its axes kept."""

        def pick(tensors: Params) -> Params:
            wide, at = (len(self.sites), len(self.targets) * self.versions), target * self.versions
            return {
                name: tensor.expand(*wide, *tensor.shape[2:])[site, at][None, None].clone()
                for name, tensor in tensors.items()
            }

        chosen = (self.sites[site],), (self.targets[target],)
        return Fitted(self.probe, *chosen, pick(self.params), pick(self.frame))


def gain_for(
    mean: Float[Tensor, "*shape"], variance: Float[Tensor, "*shape"]
) -> Float[Tensor, "*shape"]:
    """1 / standard deviation; 0 for a feature that is constant up to float32's rounding."""
    constant = variance <= (2e-7 * mean) ** 2 + 1e-36
    return variance.rsqrt().where(~constant, 0)


def row_losses(
    outputs: Float[Tensor, "*members output rows"], y: Shaped[Tensor, "..."]
) -> Float[Tensor, "*members rows"]:
    """Cross-entropy in nats for classes, squared error averaged over channels for real values."""
    if y.is_floating_point():
        return (outputs - y).square().mean(-2)
    index = y[..., None, :].expand(*outputs.shape[:-2], 1, -1)
    return -outputs.log_softmax(-2).gather(-2, index).squeeze(-2)
