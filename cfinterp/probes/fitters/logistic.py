"""Multinomial logistic probes, by L-BFGS over all sites and labellings at once.

The features' covariance serves as the first guess at the Hessian, which takes the number of
iterations from hundreds to tens. Memory: the features, and a few copies of the logits.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from cfinterp.probes.fitters.base import Params, Problem, row_losses
from cfinterp.probes.fitters.linear import ConvexProbe, linear

MEMORY, MAX_ITERATIONS = 10, 500
TOLERANCE = 2e-6
"""A probe is fitted once its next step promises less than this, in nats a row."""


@dataclass(frozen=True)
class Logistic(ConvexProbe):
    """Summed cross-entropy plus ‖W‖² / 2C, as in scikit-learn.

    Args:
        C: The inverse penalty, or several for the validation rows to choose among.
    """

    name = "logistic"
    option = "C"
    takes_real_values = False

    C: float | tuple[float, ...] = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)

    @classmethod
    def fit_all(cls, settings: Sequence[Any], problem: Problem) -> list[Params]:
        solver = _Solver(problem)
        return [_along_path(solver, probe.candidates(problem.x_val.shape[1])) for probe in settings]


def _along_path(solver: "_Solver", candidates: tuple[float, ...]) -> Params:
    """Every candidate is tried: a signal of low variance may pay only after the loss has risen."""
    problem, theta = solver.problem, solver.start
    best, chosen = theta, torch.zeros_like(theta[..., 0, 0])
    least = torch.full_like(chosen, torch.inf)
    unfinished = torch.zeros_like(chosen, dtype=torch.bool)
    for c in candidates:
        theta, moving = solver.minimise(theta, c)
        losses = row_losses(_logits(theta, problem.x_val), problem.y_val)
        seen = solver.present[..., 0].gather(1, problem.y_val)
        loss = losses.where(seen, 0).sum(-1)[:, problem.leaders]
        better = loss < least
        best, chosen = theta.where(better[..., None, None], best), chosen.masked_fill(better, c)
        least, unfinished = loss.minimum(least), moving.where(better, unfinished)
    if unfinished.any():
        warnings.warn(
            f"A logistic probe had not converged at C = {chosen[unfinished].min():g}. Try a lower C.",
            stacklevel=2,
        )
    return {"weight": best[..., :-1], "bias": best[..., -1:], "chosen": chosen}


def _logits(
    theta: Float[Tensor, "site labelling output wide"], x: Float[Tensor, "site rows dim"]
) -> Float[Tensor, "site labelling output rows"]:
    return linear(theta[..., :-1], x).add_(theta[..., -1:])


def _dot(
    a: Float[Tensor, "site labelling i j"], b: Float[Tensor, "site labelling i j"]
) -> Float[Tensor, "site labelling 1 1"]:
    return (a * b).sum((2, 3), keepdim=True)


class _Solver:
    """Minimises each probe's own objective, with its own step sizes. theta is [W | b]."""

    def __init__(self, problem: Problem) -> None:
        self.problem, (sites, self.rows, dim) = problem, problem.x.shape
        self.one_hot = F.one_hot(problem.y, problem.outputs).mT.contiguous().float()
        counts = self.one_hot.sum(-1, keepdim=True)
        self.present = counts > 0
        # A class with no row has its optimum at minus infinity, so it starts and stays far down.
        bias = (counts / self.rows).log().clamp_min(-60)
        self.start = F.pad(bias, (dim, 0)).expand(sites, -1, -1, -1)
        sample = problem.x[:, :: max(1, self.rows // (6 * dim + 256))]
        values, self.vectors = torch.linalg.eigh((sample.mT @ sample / sample.shape[1]).cpu())
        self.values = values.clamp_min(0).to(sample.device)[:, None, None]
        self.vectors = self.vectors.to(sample.device)

    def minimise(
        self, theta: Float[Tensor, "site labelling output wide"], c: float
    ) -> tuple[Float[Tensor, "site labelling output wide"], Bool[Tensor, "site labelling"]]:
        """The optimum, and which probes ran out of iterations before it."""
        x, dim = self.problem.x, self.problem.x.shape[2]
        # With two classes scikit-learn fits one vector, w1 - w0, which doubles the penalty.
        strength = (2 if self.problem.outputs == 2 else 1) / (c * self.rows)
        decay = F.pad(x.new_full((dim,), strength), (0, 1))

        def objective(
            log_p: Float[Tensor, "s l k n"], at: Float[Tensor, "s l k wide"]
        ) -> Float[Tensor, "s l 1 1"]:
            own = log_p.gather(2, self.problem.y[None, :, None].expand(len(x), -1, -1, -1))
            return _dot(at, at * decay) / 2 - own.mean(3, keepdim=True)

        log_p = _logits(theta, x).log_softmax(2)
        value = objective(log_p, theta)
        history: list[tuple[Tensor, Tensor, Tensor]] = []
        active, before = torch.ones_like(value, dtype=torch.bool), None
        for _ in range(MAX_ITERATIONS):
            p = log_p.exp()
            mass = p.sum(3, keepdim=True)
            curvature = (mass - torch.linalg.vector_norm(p, dim=3, keepdim=True) ** 2) / self.rows
            error = p.sub_(self.one_hot)
            pull = (error.flatten(1, 2) @ x).unflatten(1, error.shape[1:3])
            gradient = torch.cat([pull, error.sum(3, keepdim=True)], 3) / self.rows + theta * decay
            if before is not None:
                moved, change = theta - before[0], gradient - before[1]
                product = _dot(moved, change)
                history = [
                    *history[1 - MEMORY :],
                    (moved, change, (1 / product).where(product > 1e-12, 0)),
                ]
            direction = -self._newton_step(gradient, history, curvature.clamp_min(1e-5), strength)
            slope = _dot(gradient, direction)
            active &= -slope > TOLERANCE
            if not active.any():
                break
            shift, step = _logits(direction, x), active.float()
            for halvings in range(21):
                trial = torch.addcmul(log_p, step, shift).log_softmax(2)
                reached = objective(trial, theta + step * direction)
                too_far = ~(reached <= value + 1e-4 * step * slope) & (step > 0)
                if not too_far.any():
                    break
                step = torch.where(too_far, step / 3 * (halvings < 12), step)
            active &= step > 0  # no step helps once float32 cannot see the gain
            before, theta, log_p, value = (
                (theta, gradient),
                theta + step * direction,
                trial,
                reached,
            )
        return theta, active[..., 0, 0]

    def _newton_step(
        self,
        gradient: Float[Tensor, "site labelling output wide"],
        history: list[tuple[Tensor, Tensor, Tensor]],
        curvature: Float[Tensor, "site labelling output 1"],
        strength: float,
    ) -> Float[Tensor, "site labelling output wide"]:
        """L-BFGS's two loops, around the inverse of (curvature × covariance + penalty)."""

        def guess(v: Float[Tensor, "s l k wide"]) -> Float[Tensor, "s l k wide"]:
            turned = linear(v[..., :-1], self.vectors.mT) / (curvature * self.values + strength)
            return (
                torch.cat([linear(turned, self.vectors), v[..., -1:] / curvature], 3) * self.present
            )

        weights = []
        for moved, change, inverse in reversed(history):
            weights.append(inverse * _dot(moved, gradient))
            gradient = gradient - weights[-1] * change
        step = guess(gradient)
        if history:
            _, change, inverse = history[-1]
            step = step * (1 / (inverse * _dot(change, guess(change)))).where(inverse > 0, 1)
        for (moved, change, inverse), weight in zip(history, reversed(weights), strict=True):
            step = step + (weight - inverse * _dot(change, step)) * moved
        return step
