"""Probes trained by minibatch Adam, many at once, each restored to its own best epoch.

Every setting, site and labelling sees the same minibatches, so comparisons are paired. The
settings are laid side by side along the labelling axis, whose entries are then called members.
"""

import contextlib
import itertools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.arguments import count
from cfinterp.devices import has_fast_bfloat16, seeded
from cfinterp.errors import InputError, require
from cfinterp.options import at_least
from cfinterp.probes.fitters.base import Params, Probe, Problem, row_losses

VALIDATION_ROWS = 2048


class ProbeEnsemble:
    """Several settings as one set of parameters. Those whose names start with _ are not trained."""

    params: Params

    def forward(
        self, x: Float[Tensor, "site rows dim"], noise: torch.Generator | None
    ) -> Float[Tensor, "site member output rows"]:
        """Every member's outputs; in training mode if given a generator for dropout."""
        raise NotImplementedError

    def regularise(self) -> None:
        """Add any penalty's gradient to the parameters' own."""

    def separate(self, params: Params) -> list[Params]:
        """Each setting's own parameters."""
        raise NotImplementedError


@dataclass(frozen=True)
class DescentProbe(Probe):
    """Options of every probe that is trained by Adam. `MLP` describes them."""

    _: KW_ONLY
    epochs: int = 25
    batch_size: int = 256
    lr: float = 0.003
    weight_decay: float = 0.0
    cuts: tuple[float, ...] = ()
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        count("epochs", self.epochs, most=10**7)
        at_least(self, 1, "batch_size")
        at_least(self, 0, "lr", "weight_decay")
        for name in ("dropout", "input_dropout"):
            rate = getattr(self, name, 0)
            require(0 <= rate < 1, f"{name} must be at least 0 and below 1, not {rate}.")

    def complexity(self, params: Params) -> Float[Tensor, "site labelling"]:
        trained = [tensor for name, tensor in params.items() if not name.startswith("_")]
        return torch.full(trained[0].shape[:2], float(sum(each[0, 0].numel() for each in trained)))

    @property
    def structure(self) -> Hashable:
        """Settings with the same structure and schedule train as one ensemble."""
        return None

    @classmethod
    @abstractmethod
    def ensemble(cls, settings: Sequence[Any], problem: Problem) -> ProbeEnsemble:
        """The untrained ensemble of these settings."""

    @classmethod
    def team(cls, settings: Sequence[Any], problem: Problem) -> ProbeEnsemble:
        """Another name for `ensemble`. A subclass may override either."""
        return cls.ensemble(settings, problem)

    @classmethod
    def fit_all(cls, settings: Sequence[Any], problem: Problem) -> list[Params]:
        require(
            problem.x_val.shape[1], f"A {cls.name} probe needs validation rows to pick its epoch."
        )
        alike = defaultdict(list)
        for index, probe in enumerate(settings):
            schedule = (probe.epochs, probe.batch_size, probe.lr, probe.weight_decay, probe.cuts)
            alike[probe.structure, schedule, probe.mixed_precision].append(index)
        fitted: dict[int, Params] = {}
        for indices in alike.values():
            ensemble = cls.team([settings[index] for index in indices], problem)
            with torch.enable_grad():
                best = _descend(ensemble, settings[indices[0]], problem, len(indices))
            fitted |= dict(zip(indices, ensemble.separate(best), strict=True))
        return [fitted[index] for index in range(len(settings))]


def _descend(
    ensemble: ProbeEnsemble, schedule: DescentProbe, problem: Problem, count: int
) -> Params:
    x, device = problem.x, problem.x.device
    order, noise = seeded("batches", problem.seed), seeded("dropout", problem.seed, device=device)
    trained = [
        p.requires_grad_() for name, p in ensemble.params.items() if not name.startswith("_")
    ]
    optimizer = torch.optim.AdamW(
        trained, schedule.lr, weight_decay=schedule.weight_decay, fused=True
    )
    batches = math.ceil(x.shape[1] / schedule.batch_size)
    steps, half = itertools.count(), schedule.mixed_precision and has_fast_bfloat16(device)

    def losses(
        rows: Tensor, y: Tensor, noise: torch.Generator | None
    ) -> Float[Tensor, "site member rows"]:
        with torch.autocast(device.type, torch.bfloat16) if half else contextlib.nullcontext():
            outputs = ensemble.forward(rows, noise)
        return row_losses(outputs.float().unflatten(1, (count, -1)), y).flatten(1, 2)

    best = {name: tensor.detach().clone() for name, tensor in ensemble.params.items()}
    least = x.new_full((len(x), count * len(problem.y)), torch.inf)
    for _ in range(schedule.epochs):
        for rows in torch.randperm(x.shape[1], generator=order).to(device).tensor_split(batches):
            done = next(steps) / (batches * schedule.epochs)
            optimizer.param_groups[0]["lr"] = schedule.lr / 10 ** sum(
                done >= cut for cut in schedule.cuts
            )
            losses(x[:, rows], problem.y[..., rows], noise).mean(-1).sum().backward()
            with torch.no_grad():
                ensemble.regularise()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            parts = zip(
                problem.x_val.split(VALIDATION_ROWS, 1),
                problem.y_val.split(VALIDATION_ROWS, -1),
                strict=True,
            )
            loss = torch.stack([losses(*part, None).sum(-1) for part in parts]).sum(0)
            better = (loss < least) | ~problem.validated.repeat(count)
            least = loss.where(better, least)
            for name, tensor in ensemble.params.items():
                best[name] = tensor.where(
                    better.view(*better.shape, *[1] * (tensor.ndim - 2)), best[name]
                )
    if not least.isfinite().all():
        raise InputError(
            f"A {schedule.name} probe diverged. Lower its lr, or rescale the features."
        )
    return best


def dropped_linear(
    weight: Float[Tensor, "site member output dim"],
    x: Float[Tensor, "site rows dim"],
    masks: Float[Tensor, "setting rows dim"],
) -> Float[Tensor, "site member output rows"]:
    """A product in which each setting sees its own share of the inputs."""
    by_setting = weight.view(len(x), len(masks), -1, weight.shape[-1])
    return (by_setting @ (x[:, None] * masks).mT).view(*weight.shape[:3], -1)


def dropout_masks(
    rates: Float[Tensor, " member"], noise: torch.Generator, *shape: int
) -> Float[Tensor, "member ..."]:
    """A scaled mask for each rate, all cut from one draw, since drawing is the costly part."""
    draw = torch.rand(shape, generator=noise, device=rates.device)
    rates = rates.view(-1, *[1] * len(shape))
    return (draw - rates).ceil_().clamp_min_(0).div_(1 - rates)


def initial(generator: torch.Generator, fan_in: int, *shape: int) -> Float[Tensor, "..."]:
    """Weights as `nn.Linear` starts them."""
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(fan_in)
