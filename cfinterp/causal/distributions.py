"""The distributions of a graph's roots. Each is defined by its quantile function."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import require
from cfinterp.options import at_least, check_types

SMALLEST_LEVEL = 2.0**-24
"""`torch.rand` can return 0, where the quantile of an unbounded distribution is infinite."""


@dataclass(frozen=True)
class Distribution(ABC):
    """The distribution of a root. For one of your own, subclass it and write `quantile`.

    Args:
        shared: Draw one value for each prompt, as for a coefficient, and not one for each example.
    """

    shared: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_types(self)

    @abstractmethod
    def quantile(self, level: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """The inverse of the cumulative distribution function.

        Args:
            level: Probabilities strictly between 0 and 1.

        Returns:
            The value below which each share of the distribution lies, in the dtype of `level`.
        """

    def sample(self, generator: torch.Generator, *shape: int) -> Float[Tensor, "..."]:
        """Draw independent values.

        Args:
            generator: The source of randomness, which also sets the device.
            *shape: The shape of the result.

        Returns:
            The values, in float32.
        """
        level = torch.rand(shape, generator=generator, device=generator.device)
        return self.quantile(level.clamp_min(SMALLEST_LEVEL))


@dataclass(frozen=True)
class Normal(Distribution):
    """A Gaussian.

    Args:
        mean: The mean.
        std: The standard deviation.
        shared: Draw one value for each prompt, and not one for each example.
    """

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 0, "std")

    def quantile(self, level: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return self.mean + self.std * math.sqrt(2) * torch.erfinv(2 * level - 1)


@dataclass(frozen=True)
class Uniform(Distribution):
    """A uniform distribution on an interval.

    Args:
        low: The lower end.
        high: The upper end.
        shared: Draw one value for each prompt, and not one for each example.
    """

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, self.low, "high")

    def quantile(self, level: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return self.low + (self.high - self.low) * level


@dataclass(frozen=True)
class Exponential(Distribution):
    """An exponential distribution.

    Args:
        rate: The inverse of the mean.
        shared: Draw one value for each prompt, and not one for each example.
    """

    rate: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rate > 0, f"rate must be positive, not {self.rate}.")

    def quantile(self, level: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return -torch.log1p(-level) / self.rate


@dataclass(frozen=True)
class Bernoulli(Distribution):
    """A coin that gives 0.0 or 1.0.

    Args:
        p: The probability of 1.
        shared: Draw one value for each prompt, and not one for each example.
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.p <= 1, f"p is a probability, from 0 to 1, not {self.p}.")

    def quantile(self, level: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return (level >= 1 - self.p).to(level.dtype)


@dataclass(frozen=True)
class Categorical(Distribution):
    """One of the classes 0.0, 1.0, 2.0, ... Call `.long()` on it to index with it.

    Args:
        weights: The relative frequency of each class.
        shared: Draw one value for each prompt, and not one for each example.
    """

    weights: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(0 <= weight < math.inf for weight in self.weights) and sum(self.weights) > 0,
            f"weights must be finite, 0 or more, and not all 0; {self.weights} are not.",
        )

    def quantile(self, level: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        *edges, total = itertools.accumulate(self.weights)
        return sum((level >= edge / total for edge in edges), torch.zeros_like(level))
