"""What is drawn for a trajectory, in the paper's setting and in its authors' later one."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.tasks import draws

HORIZONS = {"paper": 0.1, "later": 0.5}
"""The length of the interval that holds the event times."""


class System(NamedTuple):
    """The variables that both worlds share, and their two starts."""

    theta: Float[Tensor, "batch channel"]
    coefficients: Float[Tensor, "batch 4 channel"]
    """α, β, γ, δ."""
    sigma: Float[Tensor, "batch 2 channel"]
    factual_start: Float[Tensor, "batch 2 channel"]
    start: Float[Tensor, "batch 2 channel"]
    """The counterfactual start."""


def draw_system(setting: str, generator: torch.Generator, size: int, dim: int) -> System:
    """`size` sequences of `dim` independent systems."""
    theta = draws.uniform(generator, size, dim, low=1, high=2)
    exponential = -torch.log1p(-draws.uniform(generator, size, 6, dim))
    if setting == "paper":
        rated = exponential / theta[:, None]
        factual = theta[:, None] + draws.normal(generator, size, 2, dim)
        start = draws.uniform(generator, size, 2, dim, low=1, high=2)
        return System(theta, rated[:, :4], rated[:, 4:], factual, start)

    # Beta(a, 2) is the product of Beta(a, 1) and Beta(a + 1, 1), each a power of a uniform.
    a, (first, second) = 1 / (2 - theta[:, None]), draws.uniform(generator, 2, size, 2, dim)
    factual = 1 + first ** (1 / a) * second ** (1 / (a + 1))
    x, y = factual.unbind(1)
    beta, delta = (math.log(4) / 1.5 + exponential[:, :2] / theta[:, None]).unbind(1)
    along = draws.uniform(generator, 2, size, dim)
    alpha = ((2 / x).log() + beta / 2).lerp((0.5 / x).log() + 2 * beta, along[0])
    gamma = (delta / 2 + (2 * y).log()).lerp(2 * delta + (y / 2).log(), along[1])
    start = draws.uniform(generator, size, 2, dim, low=0.5, high=2)
    coefficients = torch.stack([alpha, beta, gamma, delta], 1)
    return System(theta, coefficients, 0.5 * exponential[:, 4:], factual, start)
