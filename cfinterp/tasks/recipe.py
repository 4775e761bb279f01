"""The training recipe of the tasks that ask about example z: a curriculum and a paired loss.

Queries are packed after a context in groups. A group shares its n and its new value, and differs
only in z. So what is left of its residuals once they are centred is the part that needs example z.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.errors import require
from cfinterp.tasks import draws

FIRST_LONGEST = 6


def check_groups(group_size: int, paired_weight: float | None) -> None:
    """Refuse a paired loss that has nothing to pair."""
    require(
        group_size > 1 or paired_weight == 0,
        "The paired loss needs group_size of 2 or more; raise it or set paired_weight to 0.",
    )


def longest_context(n_max: int, progress: float) -> int:
    """The curriculum: n is at most 6 for a fifth of training, and grows to `n_max` by 55%."""
    growth = min(max((progress - 0.2) / 0.35, 0), 1)
    return min(n_max, FIRST_LONGEST + round((n_max - FIRST_LONGEST) * growth))


def noise_gain(first_noise: float, progress: float) -> float:
    """What multiplies the noise: `first_noise` as training starts, falling to 1 by 30%."""
    return first_noise ** max(1 - progress / 0.3, 0)


def draw_sizes(
    generator: torch.Generator, size: int, groups: int, longest: int, long_bias: float
) -> Int[Tensor, "batch groups"]:
    """Each group's n, from 1 to `longest`, with a density of about n ** long_bias."""
    share = draws.uniform(generator, size, groups) ** (1 / (1 + long_bias))
    return (1 + (share * longest).long()).clamp_max(longest)


def size_weights(n: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Each query's weight in the loss: about the inverse of the least error that n examples allow."""
    return 1 / (6 / n + 0.5)


def paired_loss(
    residuals: Float[Tensor, "batch queries output"],
    weights: Float[Tensor, "batch queries"],
    group_size: int,
    paired_weight: float,
    progress: float,
) -> Float[Tensor, ""]:
    """The squared residuals, centred in their group. The weight falls tenfold in the second half."""
    grouped = residuals.unflatten(1, (-1, group_size))
    centred = (grouped - grouped.mean(2, keepdim=True)).square().mean(-1).flatten(1)
    strength = paired_weight * (1 - 1.8 * max(progress - 0.5, 0))
    return strength * (centred * weights).sum() / weights.sum()
