"""What the ridge and logistic probes share: a weight and a bias, and a penalty chosen from a list."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.probes.fitters.base import Params, Probe


@dataclass(frozen=True)
class ConvexProbe(Probe):
    """Its one option is a number, or several for validation to choose among."""

    option: ClassVar[str]

    def __post_init__(self) -> None:
        given: Any = getattr(self, self.option)
        values = np.atleast_1d(given)
        require(
            values.dtype.kind in "fi"
            and values.size
            and ((values > 0) & np.isfinite(values)).all(),
            f"{self.option} must be a positive number or a list of them, not {given!r}.",
        )
        object.__setattr__(self, self.option, tuple(sorted(values.astype(float).tolist())))

    def candidates(self, validation_rows: int) -> tuple[float, ...]:
        """The option's values, in rising order."""
        values = getattr(self, self.option)
        require(
            validation_rows or len(values) == 1,
            f"Choosing {self.option} needs a validation split. Give one, or a single value.",
        )
        return values

    def apply(
        self, params: Params, x: Float[Tensor, "site rows dim"]
    ) -> Float[Tensor, "site labelling output rows"]:
        return linear(params["weight"], x) + params["bias"]

    def complexity(self, params: Params) -> Float[Tensor, "site labelling"]:
        return nuclear_norm(params["weight"])

    def weights(self, params: Params) -> Float[Tensor, "site labelling output dim"]:
        return params["weight"]

    def describe(self, params: Params, site: int, labelling: int) -> str:
        return f"{self.option}={params['chosen'][site, labelling]:.3g}"


def linear(
    weight: Float[Tensor, "site labelling output dim"], x: Float[Tensor, "site rows dim"]
) -> Float[Tensor, "site labelling output rows"]:
    """All of a site's labellings in one product."""
    return (weight.flatten(1, 2) @ x.mT).unflatten(1, weight.shape[1:3])


def nuclear_norm(
    weight: Float[Tensor, "site labelling output dim"],
) -> Float[Tensor, "site labelling"]:
    """The sum of each matrix's singular values."""
    return torch.linalg.svdvals(weight.cpu()).sum(-1)
