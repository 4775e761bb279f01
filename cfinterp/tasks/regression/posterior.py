"""The exact predictors: Bayes, and the best one that ignores the index.

Given the context, θ is a Gaussian cut off by its prior, and β given θ is Gaussian. Both are
integrated by Gaussian quadrature in float64. Memory: about 5 kB a prompt and channel.
"""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cfinterp.tasks.batch import Batch, take
from cfinterp.tasks.regression.mechanisms import Mechanism

THETA_LIMIT = 6.0
THETA_VARIANCE = 12.0


def exact_predictors(
    batch: Batch, mechanism: Mechanism, *, normal_prior: bool, shared_theta: bool
) -> dict[str, Tensor]:
    """`bayes` and `index_blind`, each [batch, channel], for a mechanism of a known form."""
    parts = []
    for chunk in batch.chunks(4096):
        if chunk.inputs.device.type == "mps":  # has no float64
            chunk = chunk.to("cpu")
        x, y, x_cf = (chunk.latents[name].double() for name in ("x", "y", "x_cf"))
        seen = (torch.arange(x.shape[1], device=x.device) < chunk.latents["n"][:, None])[..., None]
        if mechanism.form == "multiplicative":
            answers = y * x_cf[:, None] / x
        else:
            sums = mechanism.inverse(torch.zeros_like(y), y)  # βx + u
            beta, weight = _beta_nodes(x, sums, seen, normal_prior, shared_theta)
            shift = x_cf[:, None] - x
            if mechanism.form == "linear":
                answers = y + (beta * weight).sum(-1)[:, None] * shift
            else:
                outcomes = (
                    mechanism.forward(beta * shift[:, j, :, None], sums[:, j, :, None])
                    for j in range(x.shape[1])
                )
                answers = torch.stack([(outcome * weight).sum(-1) for outcome in outcomes], 1)
        blind = answers.where(seen, 0).sum(1) / seen.sum(1)
        parts.append(torch.stack([take(answers, chunk.latents["z"]), blind]).float())
    bayes, blind = torch.cat(parts, 1).to(batch.inputs.device)
    return {"bayes": bayes, "index_blind": blind}


def posterior_slope(
    x: Float[Tensor, "batch n channel"],
    y: Float[Tensor, "batch n channel"],
    n: Int[Tensor, " batch"],
    *,
    normal_prior: bool,
    shared_theta: bool,
) -> Float[Tensor, "batch channel"]:
    """The posterior mean of β, given each prompt's first `n` examples of y = βx + u."""
    device = "cpu" if x.device.type == "mps" else x.device
    seen = (torch.arange(x.shape[1], device=n.device) < n[:, None])[..., None].to(device)
    parts = (x.to(device).double().split(4096), y.to(device).double().split(4096), seen.split(4096))
    nodes = (_beta_nodes(*part, normal_prior, shared_theta) for part in zip(*parts, strict=True))
    return torch.cat([(beta * weight).sum(-1) for beta, weight in nodes]).to(x.dtype).to(x.device)


def _beta_nodes(
    x: Float[Tensor, "batch n channel"],
    y: Float[Tensor, "batch n channel"],
    seen: Bool[Tensor, "batch n 1"],
    normal_prior: bool,
    shared_theta: bool,
) -> tuple[Float[Tensor, "batch channel node"], Float[Tensor, "batch channel node"]]:
    """Nodes and weights that integrate over the posterior of β."""
    x, y, n = x.where(seen, 0), y.where(seen, 0), seen.sum(1).double()
    sum_x, sum_xy, precision = x.sum(1), (x * y).sum(1), 1 + x.square().sum(1)
    # E[β | θ] = (Σxy + tilt θ) / precision, and θ's log weight is pull θ - curvature θ² / 2.
    tilt = 1 - sum_x
    pull = tilt * sum_xy / precision + y.sum(1) + shared_theta * sum_x
    curvature = 1 + n * (1 + shared_theta) - tilt.square() / precision
    curvature = curvature + normal_prior / THETA_VARIANCE
    limit = np.inf if normal_prior else THETA_LIMIT
    centre, reach = (pull / curvature).clamp(-limit, limit), 7 * curvature.rsqrt()
    low, high = (centre - reach).clamp_min(-limit), (centre + reach).clamp_max(limit)

    nodes, masses = (x.new_tensor(part) for part in np.polynomial.legendre.leggauss(32))
    theta = low[..., None] + (high - low)[..., None] * (nodes + 1) / 2
    log_weight = pull[..., None] * theta - curvature[..., None] * theta.square() / 2
    weight = (log_weight + masses.log()).softmax(-1)
    mean = (sum_xy[..., None] + tilt[..., None] * theta) / precision[..., None]

    nodes, masses = (x.new_tensor(part) for part in np.polynomial.hermite_e.hermegauss(7))
    beta = mean[..., None] + precision.rsqrt()[..., None, None] * nodes
    return beta.flatten(-2), (weight[..., None] * masses / masses.sum()).flatten(-2)
