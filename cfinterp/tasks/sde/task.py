"""The trajectory task: n factual pairs (x, y), a delimiter, then n counterfactual pairs."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.devices import seeded
from cfinterp.errors import require_choice
from cfinterp.options import at_least
from cfinterp.stats import Estimate, estimate, mean_interval, median_interval
from cfinterp.tasks import draws
from cfinterp.tasks.base import Pairs, Predictor, Spec, Task
from cfinterp.tasks.batch import Batch, Relation, take
from cfinterp.tasks.registry import register
from cfinterp.tasks.scoring import mean_over_reads, read_errors, sequence_errors
from cfinterp.tasks.sde.algorithms import ALGORITHMS, at_step
from cfinterp.tasks.sde.priors import HORIZONS, System, draw_system
from cfinterp.tasks.sde.solver import DRIFTS, integrate, time_steps

DELIMITER = 2
"""Its token id; x is 0 and y is 1."""
EXPLODED = 100.0
"""A state this large, or not finite, has exploded."""
SCALE = 4.0
"""Values this much smaller than the embeddings pass through the layer norms almost linearly."""
RELATIONS = (Relation("aligned", "query", "twin"), Relation("delimiter", "query", "delimiter"))


class Draw(NamedTuple):
    """Everything random in a batch."""

    system: System
    n: Int[Tensor, " batch"]
    times: Float[Tensor, "batch event"]
    shocks: Float[Tensor, "batch step 2 channel"]
    """A standard normal for each of the solver's steps."""


@register
@dataclass(frozen=True)
class LotkaVolterra(Task):
    """Counterfactual trajectories: the same noise and dynamics, from another start.

    A prompt is n factual pairs (x, y), a delimiter, and n counterfactual pairs to predict. Both
    worlds share their coefficients, event times and Brownian path. The fields are the options.
    """

    name = "sde"
    variables = ("noise", "start", "coefficients")
    steps_per_draw = 8

    setting: Literal["paper", "later"] = "paper"
    """The paper's priors, or its authors' later ones, which keep the species positive."""
    dim: int = 1
    """E, the number of independent systems."""
    n_min: int = 10
    """The fewest event times."""
    n_max: int = 25
    """The most event times."""
    lengths: Literal["uniform", "poisson"] = "uniform"
    """How the number of events is drawn within that range; poisson has mean 20."""
    alignment: Literal["restart", "absolute"] = "restart"
    """restart counts positions anew after the delimiter, which hands alignment to the model."""
    learned_delimiter: bool = True
    """Give the delimiter its own vector, in place of the value 1."""
    drift: str = "lotka_volterra"
    """lotka_volterra, or a name you registered."""
    max_step: float = 0.001
    """The solver's longest step."""
    recipe: bool = True
    """Rescale values, start on strong noise and take the root of each sequence's error as its loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "dim")
        at_least(self, 2, "n_min")
        at_least(self, self.n_min, "n_max")
        at_least(self, 1e-5, "max_step")
        hint = "For your own, call tasks.register_drift first or pass --plugin FILE."
        require_choice("drift", self.drift, DRIFTS, hint)

    @property
    def spec(self) -> Spec:
        restart, scale = self.alignment == "restart", SCALE if self.recipe else 1.0
        return Spec(
            n_ctx=4 * self.n_max + 1,
            n_tokens=3,
            d_input=self.dim,
            d_output=self.dim,
            scales=(scale,) * (2 if self.learned_delimiter else 3),
            output_scale=scale,
            n_segments=2 * restart,
            plain_positions=not restart,
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(range(self.n_min, self.n_max + 1))

    @property
    def typical_n(self) -> int:
        return min(max(20, self.n_min), self.n_max)

    def definitions(self) -> list[object]:
        return [type(self), DRIFTS[self.drift]]

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        return self._simulate(self._draw(size, generator, n))

    def training_batch(self, size: int, generator: torch.Generator, progress: float) -> Batch:
        """With uniform lengths, one length a step, so that nothing is spent on padding.

        The recipe starts with 8 times the noise, where copying it pays far more than repeating the
        last value, and twice the rates. Both are back to the task's own by 70% of training.
        """
        n = self.sizes[generator.initial_seed() % len(self.sizes)]
        draw = self._draw(size, generator, n if self.lengths == "uniform" else None)
        boost = 2 ** max(1 - progress / 0.7, 0) if self.recipe else 1
        system = draw.system._replace(
            sigma=draw.system.sigma * boost**3, coefficients=draw.system.coefficients * boost
        )
        return self._simulate(draw._replace(system=system))

    def loss(
        self, predictions: Float[Tensor, "batch ..."], batch: Batch, progress: float
    ) -> Float[Tensor, ""]:
        """The recipe's root keeps a few fast systems from drowning out the rest."""
        if not self.recipe:
            return super().loss(predictions, batch, progress)
        roots, weights = (sequence_errors(predictions, batch) + 1e-4).sqrt(), batch.total_weights
        return (roots * weights).sum() / weights.sum().clamp_min(1e-12)

    def prompt(self, *, factual: Any, start: Any) -> Batch:
        """Make prompts from your own trajectories. E is the task's `dim`.

        Args:
            factual: The observed states, [batch, N, 2, E].
            start: The counterfactual start, [batch, 2, E].

        Returns:
            The prompts, which `run.predict` rolls out. They have no targets.
        """
        shape = {"batch": None, "N": None, "species": 2, "E": self.dim}
        factual = draws.user_array("factual", factual, shape, self.device)
        size, n = factual.shape[:2]
        self.check_request(size, n)
        start = draws.user_array(
            "start", start, {"batch": size, "species": 2, "E": self.dim}, self.device
        )
        usable = torch.ones(size, n, dtype=torch.bool, device=self.device)
        return self._lay_out(factual, start[:, None].expand_as(factual), usable.sum(1), usable)

    def predict(self, predictor: Predictor, batch: Batch) -> Float[Tensor, "batch ..."]:
        """The free rollout, [batch, N - 1, 2, E]: each prediction is the next pass's input."""
        reads = batch.read_at.flatten(1)
        rows, inputs = torch.arange(len(batch), device=reads.device), batch.inputs.clone()
        rollout = []
        for at in reads.T:
            rollout.append(
                predictor(batch.replace(inputs=inputs, read_at=at, targets=None, weights=None))
            )
            inputs[rows, at + 1] = rollout[-1].to(inputs)
        return torch.stack(rollout, 1).unflatten(1, (-1, 2))

    def references(self, batch: Batch, rollout: bool = False) -> dict[str, Tensor]:
        """Predict by adding the `factual_increment` to the last value, or by `repeat_last`.

        Args:
            batch: Prompts of this task.
            rollout: Take the reference's own last prediction as the last value, not the true one.

        Returns:
            Both references' predictions, [batch, N - 1, 2, E].
        """
        factual, truth = batch.latents["factual"], batch.latents["counterfactual"]
        if rollout:
            last, increment = truth[:, :1].expand_as(truth[:, 1:]), factual[:, 1:] - factual[:, :1]
        else:
            last, increment = truth[:, :-1], factual.diff(dim=1)
        return {"factual_increment": last + increment, "repeat_last": last}

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """Mean errors, which a few paths dominate, and figures that they do not.

        Those are each error's median over paths, such as `error_median`, and the share of paths on
        which the model has the lower error, such as `beats_repeat_last`.
        """
        batch = self.sample(size, seed, self.typical_n if n is None else n)
        ours, references = predictor(batch), self.references(batch)
        everyone = {"error": ours} | {f"{name}_error": p for name, p in references.items()}
        figures = {k: mean_over_reads(read_errors(p, batch), batch) for k, p in everyone.items()}
        if (scored := batch.total_weights > 0).any():
            paths = {k: sequence_errors(p, batch).cpu()[scored.cpu()] for k, p in everyone.items()}
            figures |= {f"{k}_median": estimate(median_interval(e)) for k, e in paths.items()}
            for name in references:
                wins = paths["error"] < paths[f"{name}_error"]
                figures[f"beats_{name}"] = estimate(mean_interval(wins))
        return figures

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        base, other = (
            self._draw(size, seeded("pairs", seed, i, device=self.device), n) for i in (0, 1)
        )
        if variable == "noise":
            changed = base._replace(shocks=other.shocks)
        else:
            changed = base._replace(
                system=base.system._replace(**{variable: getattr(other.system, variable)})
            )
        first, second = self._simulate(base), self._simulate(changed)
        weights = first.read_weights * second.read_weights
        return Pairs.of(variable, first.replace(weights=weights), second.replace(weights=weights))

    @property
    def algorithms(self) -> dict[str, Graph]:
        return dict(ALGORITHMS)

    def draw_base(self, size: int, generator: torch.Generator, n: int) -> Batch:
        """Each prompt asks for one counterfactual value."""
        step = draws.integers(generator, size, low=0, high=2 * n - 3)
        return at_step(self.generate(size, generator, n), step)

    def draw_source(
        self, base: Batch, generator: torch.Generator, n: int, hold: tuple[str, ...]
    ) -> Batch:
        return at_step(self.generate(len(base), generator, n), base.latents["step"])

    def probe_targets(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        constants = {name: batch.latents[name] for name in ("theta", "coefficients", "sigma")}
        step = {name: batch.latents[name].flatten(1, 2) for name in ("noise", "drift_gap")}
        return {
            "query": step,
            "last": {name: value.flatten(1) for name, value in constants.items()},
        }

    def roles(self, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
        past = torch.arange(batch.length, device=batch.inputs.device) - batch.position("delimiter")
        roles = torch.where(past < 0, past % 2, torch.where(past == 0, 2, 4 - past % 2))
        return ["x", "y", "delimiter", "x_cf", "y_cf"], roles

    def _draw(self, size: int, generator: torch.Generator, n: int | None) -> Draw:
        longest, horizon = n or self.n_max, HORIZONS[self.setting]
        counts = draws.integers(generator, size, low=n or self.n_min, high=longest)
        if n is None and self.lengths == "poisson":
            counts = draws.poisson(generator, 20.0, size).clamp(self.n_min, longest)
        real = torch.arange(longest, device=counts.device) < counts[:, None]
        times = draws.uniform(generator, size, longest, high=horizon).where(real, horizon)
        steps = longest + math.ceil(horizon / self.max_step)
        system = draw_system(self.setting, generator, size, self.dim)
        return Draw(
            system, counts, times.sort(1).values, draws.normal(generator, size, steps, 2, self.dim)
        )

    def _simulate(self, draw: Draw) -> Batch:
        system = draw.system
        steps, done = time_steps(draw.times, HORIZONS[self.setting], self.max_step)
        noise = draw.shocks * steps.sqrt()[..., None, None] * system.sigma[:, None]
        starts = torch.stack([system.factual_start, system.start])
        path = integrate(DRIFTS[self.drift], starts, system.coefficients, steps, noise)
        floor = 0.0 if self.setting == "later" else -EXPLODED
        sound = ((path > floor) & (path < EXPLODED)).flatten(2).all(2).cummin(1).values
        real = torch.arange(done.shape[1], device=done.device) < draw.n[:, None]
        usable = take(sound, done) & real
        # From the first unusable event on, both worlds hold their last usable state.
        held = (done * usable).cummax(1).values
        factual, counterfactual = take(path, held).unbind(2)
        batch = self._lay_out(factual, counterfactual, draw.n, usable)
        truth = {
            "times": draw.times,
            "noise": take(F.pad(noise, (0, 0, 0, 0, 1, 0)).cumsum(1), held).diff(dim=1),
            "drift_gap": (counterfactual - factual).diff(dim=1),
            "masked": (usable != real).any(1),
        }
        return batch.replace(
            targets=counterfactual[:, 1:], latents=batch.latents | system._asdict() | truth
        )

    def _lay_out(
        self,
        factual: Float[Tensor, "batch event 2 channel"],
        counterfactual: Float[Tensor, "batch event 2 channel"],
        n: Int[Tensor, " batch"],
        usable: Bool[Tensor, "batch event"],
    ) -> Batch:
        half, delimiter = 2 * factual.shape[1], 2 * n[:, None]
        place = torch.arange(2 * half + 1, device=n.device)
        after = place > delimiter
        within = torch.where(after, place - delimiter - 1, place).clamp_max(half - 1)
        values = take(torch.cat([factual, counterfactual], 1).flatten(1, 2), within + half * after)
        mask, restart = place <= 2 * delimiter, self.alignment == "restart"
        # The token at delimiter + i predicts counterfactual token i, whose twin is token i.
        twin = place[2:half].expand(len(n), -1)
        scored = usable[:, 1:].repeat_interleave(2, 1)
        return Batch(
            inputs=values.masked_fill((place == delimiter)[..., None], 1) * mask[..., None],
            token_ids=(within % 2).masked_fill(place == delimiter, DELIMITER),
            position_ids=within.masked_fill(place == delimiter, 0) if restart else None,
            segment_ids=after.long()[..., None] if restart else None,
            mask=mask,
            read_at=(delimiter + twin).unflatten(1, (-1, 2)),
            weights=scored.float().unflatten(1, (-1, 2)),
            latents={"factual": factual, "counterfactual": counterfactual, "n": n},
            positions={
                "twin": twin.where(scored, -1),
                "delimiter": 2 * n,
                "query": (delimiter + twin).where(scored, -1),
                "last": 4 * n - 1,
            },
            relations=RELATIONS,
            describe=_labels,
        )


def _labels(batch: Batch) -> list[list[str]]:
    labels = []
    for n in batch.latents["n"].tolist():
        factual = [f"{name}{step}" for step in range(n) for name in "xy"]
        row = [*factual, "|", *(f"{name}'" for name in factual)]
        labels.append(row + ["pad"] * (batch.length - len(row)))
    return labels
