"""Mechanisms y = T(f, u), with f = βx, and their inverses u = T⁻¹(f, y)."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require

Elementwise = Callable[[Tensor, Tensor], Tensor]

LINEAR_SD = 13.0
MULTIPLICATIVE_SD = math.sqrt(3410.4)


class Mechanism(NamedTuple):
    """A pair T, T⁻¹, the typical size of y, and the form that decides its exact predictors."""

    forward: Elementwise
    inverse: Elementwise
    scale: float
    form: Literal["linear", "additive", "multiplicative", "other"]


def _unsaturated(y: Float[Tensor, "*shape"], low: float) -> Float[Tensor, "*shape"]:
    """Keep y off the limits of a squashing function, which float32 can round it onto."""
    return y.clamp(low + 3e-8, 1 - 3e-8)


MECHANISMS = {
    "linear": Mechanism(lambda f, u: f + u, lambda f, y: y - f, LINEAR_SD, "linear"),
    "tanh": Mechanism(
        lambda f, u: torch.tanh((f + u) / LINEAR_SD),
        lambda f, y: LINEAR_SD * torch.atanh(_unsaturated(y, -1)) - f,
        0.6,
        "additive",
    ),
    "sigmoid": Mechanism(
        lambda f, u: torch.sigmoid((f + u) / LINEAR_SD),
        lambda f, y: LINEAR_SD * torch.logit(_unsaturated(y, 0)) - f,
        0.5,
        "additive",
    ),
    "exponential": Mechanism(
        lambda f, u: torch.exp((f + u) / LINEAR_SD),
        lambda f, y: LINEAR_SD * torch.log(y) - f,
        5.0,
        "additive",
    ),
    "multiplicative": Mechanism(
        lambda f, u: f * u / MULTIPLICATIVE_SD,
        lambda f, y: y * MULTIPLICATIVE_SD / f,
        1.0,
        "multiplicative",
    ),
}
_BUILT_IN = frozenset(MECHANISMS)


def register_mechanism(
    name: str,
    forward: Elementwise,
    inverse: Elementwise,
    *,
    scale: float = 1.0,
    additive: bool = False,
) -> str:
    """Add a mechanism y = T(f, u) for `Regression`, where f = βx and u is the noise.

    Args:
        name: What to call it.
        forward: `forward(f, u)` gives y, elementwise.
        inverse: `inverse(f, y)` gives u.
        scale: The typical size of y.
        additive: Whether y depends on f + u alone. Only then are the references known.

    Returns:
        `name`, to pass as `Regression(mechanism=...)`.
    """
    require(name not in _BUILT_IN, f"The mechanism {name!r} is built in; choose another name.")
    require(scale > 0, f"scale must be positive, not {scale}.")
    grid = torch.tensor([-2.5, -0.7, 0.4, 3.1], dtype=torch.float64)
    f, u = torch.cartesian_prod(grid, grid).T
    require(
        torch.allclose(inverse(f, forward(f, u)), u, atol=1e-4),
        f"inverse(f, forward(f, u)) must give back u, and for {name!r} it does not.",
    )
    require(
        not additive or torch.allclose(forward(f, u), forward(0 * f, f + u)),
        f"{name!r} does not depend on f + u alone; leave out additive=True.",
    )
    MECHANISMS[name] = Mechanism(forward, inverse, scale, "additive" if additive else "other")
    return name
