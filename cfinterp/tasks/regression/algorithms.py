"""Three algorithms that give the same prediction and differ in what they compute on the way."""

from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.tasks.batch import mean_of_first, take
from cfinterp.tasks.regression.mechanisms import Mechanism
from cfinterp.tasks.regression.posterior import posterior_slope


def rival_algorithms(
    mechanism: Mechanism, *, normal_prior: bool, shared_theta: bool
) -> dict[str, Graph]:
    """`shift`, `abduct` and `residual`, with the posterior mean of β as the slope.

    For the linear mechanism each gives the Bayes prediction. For a squashed one each works on
    βx + u and squashes the result. For the multiplicative one only βu can be known, which is the
    noise of `abduct`.
    """
    if mechanism.form == "other":
        return {}
    if mechanism.form == "multiplicative":
        return {
            "shift": Graph(
                example=_example, answer=lambda example, x_cf: example[:, 1] * x_cf / example[:, 0]
            ),
            "abduct": Graph(
                noise=lambda x, y, z: take(y, z) / take(x, z),
                answer=lambda noise, x_cf: noise * x_cf,
            ),
        }

    def unsquashed(y: Tensor) -> Tensor:
        return mechanism.inverse(torch.zeros_like(y), y)

    estimate = partial(posterior_slope, normal_prior=normal_prior, shared_theta=shared_theta)
    slope = {"slope": lambda x, y, n: estimate(x, unsquashed(y), n)}
    return {
        "shift": Graph(
            **slope,
            example=_example,
            answer=lambda slope, example, x_cf: mechanism.forward(
                slope * (x_cf - example[:, 0]), unsquashed(example[:, 1])
            ),
        ),
        "abduct": Graph(
            **slope,
            noise=lambda slope, x, y, z: unsquashed(take(y, z)) - slope * take(x, z),
            answer=lambda slope, noise, x_cf: mechanism.forward(slope * x_cf, noise),
        ),
        "residual": Graph(
            **slope,
            means=lambda x, y, n: torch.stack(
                [mean_of_first(x, n), mean_of_first(unsquashed(y), n)], 1
            ),
            centred_noise=lambda slope, means, x, y, z: (
                unsquashed(take(y, z)) - means[:, 1] - slope * (take(x, z) - means[:, 0])
            ),
            answer=lambda slope, means, centred_noise, x_cf: mechanism.forward(
                slope * (x_cf - means[:, 0]), means[:, 1] + centred_noise
            ),
        ),
    }


def _example(
    x: Float[Tensor, "batch n channel"],
    y: Float[Tensor, "batch n channel"],
    z: Int[Tensor, " batch"],
) -> Float[Tensor, "batch 2 channel"]:
    return torch.stack([take(x, z), take(y, z)], 1)
