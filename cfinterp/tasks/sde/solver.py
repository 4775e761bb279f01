"""Euler-Maruyama for two-species systems, each sequence on its own event times."""

import math
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.errors import require

Drift = Callable[..., tuple[Tensor, Tensor]]
"""`drift(x, y, alpha, beta, gamma, delta)` gives (dx/dt, dy/dt), elementwise."""


def _lotka_volterra(
    x: Tensor, y: Tensor, alpha: Tensor, beta: Tensor, gamma: Tensor, delta: Tensor
) -> tuple[Tensor, Tensor]:
    return x * alpha.addcmul(beta, y, value=-1), y * (delta * x - gamma)


DRIFTS: dict[str, Drift] = {"lotka_volterra": _lotka_volterra}


def register_drift(name: str, drift: Drift) -> str:
    """Add a drift for `LotkaVolterra`.

    Args:
        name: What to call it.
        drift: `drift(x, y, alpha, beta, gamma, delta)` gives (dx/dt, dy/dt), elementwise.

    Returns:
        `name`, to pass as `LotkaVolterra(drift=...)`.
    """
    require(name != "lotka_volterra", f"The drift {name!r} is built in; choose another name.")
    rates = drift(*torch.ones(6, 2, 3))
    require(
        isinstance(rates, tuple)
        and [getattr(rate, "shape", None) for rate in rates] == [(2, 3)] * 2,
        "A drift must return a pair of tensors, (dx/dt, dy/dt), each of x's shape.",
    )
    DRIFTS[name] = drift
    return name


def time_steps(
    times: Float[Tensor, "batch event"], horizon: float, max_step: float
) -> tuple[Float[Tensor, "batch step"], Int[Tensor, "batch event"]]:
    """Step lengths of at most `max_step` that land on every event, and the steps done by each.

    A regular grid is merged with the events, so all sequences take equally many steps; those
    before a sequence's first event, or after its last, have length zero.
    """
    grid = torch.linspace(0, horizon, math.ceil(horizon / max_step) + 1, device=times.device)
    inside = grid.to(times.dtype).clamp(times[:, :1], times[:, -1:])
    merged, order = torch.cat([times, inside], 1).sort(dim=1, stable=True)
    return merged.diff(dim=1), order.argsort(1)[:, : times.shape[1]]


def integrate(
    drift: Drift,
    start: Float[Tensor, "world batch 2 channel"],
    coefficients: Float[Tensor, "batch 4 channel"],
    steps: Float[Tensor, "batch step"],
    noise: Float[Tensor, "batch step 2 channel"],
) -> Float[Tensor, "batch state world 2 channel"]:
    """Every state from the start on. The worlds share coefficients, steps and noise increments."""
    x, y = start.unbind(2)
    rates, states = coefficients.unbind(1), [x, y]
    for dt, noise_x, noise_y in zip(steps.T[..., None], *noise.permute(2, 1, 0, 3), strict=True):
        dx, dy = drift(x, y, *rates)
        x, y = x.addcmul(dx, dt).add_(noise_x), y.addcmul(dy, dt).add_(noise_y)
        states += [x, y]
    return torch.stack(states).unflatten(0, (-1, 2)).permute(3, 0, 2, 1, 4)
