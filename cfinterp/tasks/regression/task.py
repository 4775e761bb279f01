"""The regression task: its causal model, its training recipe and its measures of abduction."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.options import at_least
from cfinterp.stats import UNDEFINED, Estimate, caveat, estimate, mean_interval, ratio_interval
from cfinterp.tasks import draws, recipe
from cfinterp.tasks.base import Pairs, Predictor, Spec, Task
from cfinterp.tasks.batch import Batch, take
from cfinterp.tasks.registry import register
from cfinterp.tasks.regression import layout
from cfinterp.tasks.regression.algorithms import rival_algorithms
from cfinterp.tasks.regression.mechanisms import MECHANISMS
from cfinterp.tasks.regression.posterior import THETA_LIMIT, THETA_VARIANCE, exact_predictors
from cfinterp.tasks.regression.quantities import quantities
from cfinterp.tasks.scoring import sequence_errors

X_SD = 3.6


class World(NamedTuple):
    """One draw of the causal model's exogenous variables."""

    theta: Float[Tensor, "batch channel"]
    beta: Float[Tensor, "batch channel"]
    x: Float[Tensor, "batch n channel"]
    u: Float[Tensor, "batch n channel"]


@register
@dataclass(frozen=True)
class Regression(Task):
    """Counterfactual regression: what would y_z have been, had x_z been x_cf?

    Each prompt draws θ from the prior, then β, x_j and u_j from N(θ, 1), and sets
    y_j = T(βx_j, u_j). It shows the pairs (x_j, y_j), an index z and x_cf. The target is
    T(βx_cf, u_z). The fields are the options.

    Example:
        >>> from cfinterp import tasks
        >>> task = tasks.Regression(dim=2, mechanism="tanh")
        >>> list(task.references(task.sample(4)))
        ['bayes', 'index_blind']
    """

    name = "regression"
    variables = ("index", "u_z", "beta", "x_cf")
    holdable = ("theta", "beta", "x", "u", "z", "x_cf")

    dim: int = 1
    """E, the number of independent channels."""
    n_max: int = 16
    """The most examples in a prompt."""
    mechanism: str = "linear"
    """linear, tanh, sigmoid, exponential, multiplicative, or a name you registered."""
    index_token: Literal["learned", "scalar"] = "learned"
    """A learned vector for each z, or the number z in every channel."""
    shared_theta: bool = True
    """False draws one θ for x and another for β and u."""
    prior: Literal["uniform", "normal"] = "uniform"
    """θ is uniform on [-6, 6], or normal with variance 12."""
    pool: int | None = None
    """Train on this many fixed values of θ. Evaluation always draws fresh ones."""
    pool_weights: Literal["equal", "density"] = "equal"
    """How often each value in the pool is drawn: equally, or by the prior's density."""
    pool_seed: int = 0
    """Seeds the pool."""
    rescale: bool = True
    """Bring x, y and the output to unit size inside the model."""
    groups: int = 4
    """Groups of queries packed after each training context."""
    group_size: int = 4
    """Queries in a group. They share n and x_cf and draw z independently."""
    paired_weight: float = 30.0
    """Weight of the loss on residuals centred within a group; it ends at a tenth of this."""
    weight_by_n: bool = True
    """Weight each query by 1 / (6/n + 0.5), about the inverse of its least error."""
    curriculum: bool = True
    """Keep n at most 6 for a fifth of training, then grow it to n_max by 55%."""
    long_bias: float = 0.0
    """Training draws n with a density of about n ** long_bias; 0 is uniform."""
    first_noise: float = 1.0
    """The standard deviation of u as training starts; it falls to the task's 1 by 30%."""
    curriculum_pace: float = 1.0
    """How many times as fast n grows. At 2 it has reached n_max before the noise has fallen."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(
            self,
            1,
            "dim",
            "n_max",
            "pool",
            "groups",
            "group_size",
            "first_noise",
            "curriculum_pace",
        )
        at_least(self, 0, "paired_weight", "long_bias")
        hint = "For your own, call tasks.register_mechanism first or pass --plugin FILE."
        require_choice("mechanism", self.mechanism, MECHANISMS, hint)
        recipe.check_groups(self.group_size, self.paired_weight)

    @property
    def spec(self) -> Spec:
        y_sd = MECHANISMS[self.mechanism].scale
        scales = (X_SD, y_sd, X_SD) if self._learned_index else (X_SD, y_sd, X_SD, self.n_max / 2)
        return Spec(
            n_ctx=2 * self.n_max + 2,
            n_tokens=layout.INDEX + (self.n_max if self._learned_index else 1),
            d_input=self.dim,
            d_output=self.dim,
            scales=scales if self.rescale else (1.0,) * len(scales),
            output_scale=y_sd if self.rescale else 1.0,
            stride=2,
            counting_from=layout.INDEX if self._learned_index else None,
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(range(1, self.n_max + 1))

    @property
    def typical_n(self) -> int:
        return min(self.n_max, 35)

    @property
    def effective_support(self) -> float:
        """exp(entropy) of the pool's weights; infinite without a pool."""
        if self.pool is None:
            return math.inf
        return math.exp(torch.special.entr(self._pool[1]).sum())

    def definitions(self) -> list[object]:
        return [type(self), MECHANISMS[self.mechanism].forward]

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        world = self._world(size, n or self.n_max, generator, pooled=False)
        counts = draws.integers(generator, size, low=n or 1, high=n or self.n_max)
        z = draws.below(generator, counts)
        return self._ask(world, counts, z, self._x_cf(generator, size, self.dim))

    def prompt(self, *, x: Any, y: Any, z: Any, x_cf: Any) -> Batch:
        """Make prompts from your own data. E is the task's `dim`.

        Args:
            x: The examples' inputs, [batch, n, E].
            y: Their outcomes, [batch, n, E].
            z: The example that each query is about, [batch], counted from 0.
            x_cf: Its new input, [batch, E].

        Returns:
            The prompts, for `run.predict`. They have no targets.
        """
        x = draws.user_array("x", x, {"batch": None, "n": None, "E": self.dim}, self.device)
        size, n, _ = x.shape
        self.check_request(size, n)
        y = draws.user_array("y", y, {"batch": size, "n": n, "E": self.dim}, self.device)
        x_cf = draws.user_array("x_cf", x_cf, {"batch": size, "E": self.dim}, self.device)
        z = draws.user_index(z, size, n, self.device)
        return layout.ordinary(x, y, torch.full_like(z, n), z, x_cf, self._learned_index)

    def prefix_batch(self, size: int, seed: int = 0, n: int | None = None) -> Batch:
        """Prompts whose x_cf equals the x of an example other than z, where there is one."""
        batch = self.sample(size, seed, n)
        return self.vary(batch, x_cf=take(batch.latents["x"], self._other_index(batch, seed)))

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        """The source has another index, or a fresh u_z, β or x_cf, drawn given the same θ."""
        require(n > 1 or variable != "index", "With one example there is no other index; raise n.")
        base = self.sample(size, seed, n)
        generator = seeded("pairs", seed, device=self.device)
        fresh = base.latents["theta"] + draws.normal(generator, size, self.dim)
        indexed = F.one_hot(base.latents["z"], n).bool()[..., None]
        changes = {
            "index": {"z": self._other_index(base, seed)},
            "u_z": {"u": fresh[:, None].where(indexed, base.latents["u"])},
            "beta": {"beta": fresh},
            "x_cf": {"x_cf": self._x_cf(generator, size, self.dim)},
        }
        return Pairs.of(variable, base, self.vary(base, **changes[variable]))

    def vary(self, batch: Batch, /, **latents: Any) -> Batch:
        """Set any of beta, x, u, n, z and x_cf."""
        require("u" in batch.latents, "Only sampled prompts can be varied, not your own.")
        settable, longest = ("beta", "x", "u", "n", "z", "x_cf"), batch.latents["x"].shape[1]
        values = draws.with_changes(batch.latents, latents, settable, longest)
        world = World(*(values[name] for name in World._fields))
        varied = self._ask(world, values["n"], values["z"], values["x_cf"])
        return varied.replace(encoding=batch.encoding, task=batch.task)

    def settings(self, batch: Batch) -> dict[str, Tensor]:
        x_cf = torch.linspace(-THETA_LIMIT, THETA_LIMIT, 9, device=batch.inputs.device)
        return {
            "z": torch.arange(int(batch.latents["n"][0]), device=x_cf.device),
            "x_cf": x_cf[:, None].expand(-1, self.dim),
        }

    @property
    def algorithms(self) -> dict[str, Graph]:
        return rival_algorithms(
            MECHANISMS[self.mechanism],
            normal_prior=self.prior == "normal",
            shared_theta=self.shared_theta,
        )

    @property
    def quantities(self) -> Graph:
        return quantities(
            self.algorithms.get("abduct"), MECHANISMS[self.mechanism].form == "linear"
        )

    @property
    def visible_latents(self) -> set[str]:
        return {"x", "y", "n", "z", "x_z", "y_z", "x_cf"}

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        return {"same_theta": ("theta",), "independent": ()}

    def draw_source(
        self, base: Batch, generator: torch.Generator, n: int, hold: tuple[str, ...]
    ) -> Batch:
        """Holding a variable that depends on θ holds θ too, so that the source is a likely prompt."""
        values = self.generate(len(base), generator, n).latents
        children = ("beta", "u", "x") if self.shared_theta else ("beta", "u")
        if {"theta", *children} & set(hold):
            shift = base.latents["theta"] - values["theta"]
            for name in children:
                values[name] = values[name] + (shift if name == "beta" else shift[:, None])
            hold = (*hold, "theta")
        return self.vary(base.replace(latents=values | {name: base.latents[name] for name in hold}))

    def probe_targets(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        """β and u_z are mostly θ, so only u_z - θ shows abduction."""
        names = ("u_z_minus_theta", "beta_minus_theta", "theta", "beta", "u_z")
        return {at: {name: batch.latents[name] for name in names} for at in batch.positions}

    @property
    def training_length(self) -> int:
        return 2 * (self.n_max + self.groups * self.group_size)

    def training_batch(self, size: int, generator: torch.Generator, progress: float) -> Batch:
        longest = recipe.longest_context(
            self.n_max, progress * self.curriculum_pace if self.curriculum else 1
        )
        world = self._world(size, longest, generator, pooled=True)
        if (gain := recipe.noise_gain(self.first_noise, progress)) > 1:
            world = world._replace(u=world.theta[:, None].lerp(world.u, gain))
        n = recipe.draw_sizes(generator, size, self.groups, longest, self.long_bias)
        n = n.repeat_interleave(self.group_size, 1)
        x_cf = self._x_cf(generator, size, self.groups, self.dim)
        x_cf = x_cf.repeat_interleave(self.group_size, 1)
        z = draws.below(generator, n)
        y = self._outcome(world, world.x, world.u)
        return layout.packed(world.x, y, n, z, x_cf, self._learned_index).replace(
            targets=self._outcome(world, x_cf, take(world.u, z)),
            weights=recipe.size_weights(n) if self.weight_by_n else None,
        )

    def loss(
        self, predictions: Float[Tensor, "batch ..."], batch: Batch, progress: float
    ) -> Float[Tensor, ""]:
        """Squared error, plus that of the residuals centred in their group, where only u_z is."""
        loss = super().loss(predictions, batch, progress)
        if self.paired_weight == 0 or batch.visible is None or batch.targets is None:
            return loss
        residuals, weights = predictions - batch.targets, batch.read_weights
        return loss + recipe.paired_loss(
            residuals, weights, self.group_size, self.paired_weight, progress
        )

    def references(self, batch: Batch) -> dict[str, Tensor]:
        """`bayes` and `index_blind`; nothing for a mechanism with no derived predictor."""
        mechanism = MECHANISMS[self.mechanism]
        if mechanism.form == "other":
            return {}
        return exact_predictors(
            batch, mechanism, normal_prior=self.prior == "normal", shared_theta=self.shared_theta
        )

    def roles(self, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
        names, roles = super().roles(batch)
        is_y = torch.arange(batch.length, device=roles.device) % 2
        return ["other x", "other y", *names[1:]], torch.where(roles > 0, roles + 1, is_y)

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """Abduction `share`, index `slope`, and the errors of the model and both references."""
        n = self.typical_n if n is None else n
        batch = self.sample(size, seed, n)
        predicted, exact = predictor(batch), self.references(batch)
        errors = {"error": sequence_errors(predicted, batch)}
        errors |= {f"{name}_error": sequence_errors(p, batch) for name, p in exact.items()}
        figures = {"share": UNDEFINED, "slope": UNDEFINED}
        if exact and n > 1:
            model, bayes, blind = errors.values()
            figures["share"] = estimate(ratio_interval(blind - model, blind - bayes))
            other = self.vary(batch, z=self._other_index(batch, seed))
            moved = predictor(other) - predicted
            ideal = self.references(other)["bayes"] - exact["bayes"]
            figures["slope"] = estimate(ratio_interval((moved * ideal).sum(1), (ideal**2).sum(1)))
        return figures | {k: estimate(mean_interval(e), caveat(e)) for k, e in errors.items()}

    @property
    def _learned_index(self) -> bool:
        return self.index_token == "learned"

    @cached_property
    def _pool(self) -> tuple[Float[Tensor, " pool"], Float[Tensor, " pool"]]:
        """The pool's values and weights, drawn on the CPU so that every device has the same."""
        values = self._fresh_theta(seeded("pool", self.pool_seed), self.pool or 1)
        weighted = self.pool_weights == "density" and self.prior == "normal"
        return values, (-weighted * values.square() / (2 * THETA_VARIANCE)).softmax(0)

    def _fresh_theta(self, generator: torch.Generator, *shape: int) -> Float[Tensor, "..."]:
        if self.prior == "normal":
            return math.sqrt(THETA_VARIANCE) * draws.normal(generator, *shape)
        return draws.uniform(generator, *shape, low=-THETA_LIMIT, high=THETA_LIMIT)

    def _x_cf(self, generator: torch.Generator, *shape: int) -> Float[Tensor, "..."]:
        return draws.uniform(generator, *shape, low=-THETA_LIMIT, high=THETA_LIMIT)

    def _world(self, size: int, n: int, generator: torch.Generator, pooled: bool) -> World:
        if pooled and self.pool is not None:
            cuda = generator.device.type == "cuda"  # MPS may read such a copy's source too late
            values, weights = (part.to(generator.device, non_blocking=cuda) for part in self._pool)
            picks = torch.multinomial(weights, 2 * size * self.dim, True, generator=generator)
            theta, theta_x = values[picks].view(2, size, self.dim)
        else:
            theta, theta_x = self._fresh_theta(generator, 2, size, self.dim)
        x_centre = theta if self.shared_theta else theta_x
        return World(
            theta=theta,
            beta=theta + draws.normal(generator, size, self.dim),
            x=x_centre[:, None] + draws.normal(generator, size, n, self.dim),
            u=theta[:, None] + draws.normal(generator, size, n, self.dim),
        )

    def _outcome(
        self, world: World, x: Float[Tensor, "batch k channel"], u: Float[Tensor, "batch k channel"]
    ) -> Float[Tensor, "batch k channel"]:
        return MECHANISMS[self.mechanism].forward(world.beta[:, None] * x, u)

    def _ask(
        self,
        world: World,
        n: Int[Tensor, " batch"],
        z: Int[Tensor, " batch"],
        x_cf: Float[Tensor, "batch channel"],
    ) -> Batch:
        """The ordinary prompts that put one query to each world, with their answers."""
        y, u_z = self._outcome(world, world.x, world.u), take(world.u, z)
        batch = layout.ordinary(world.x, y, n, z, x_cf, self._learned_index)
        truth = {
            "u_z": u_z,
            "beta_minus_theta": world.beta - world.theta,
            "u_z_minus_theta": u_z - world.theta,
        }
        return batch.replace(
            targets=self._outcome(world, x_cf[:, None], u_z[:, None])[:, 0],
            latents=world._asdict() | batch.latents | truth,
        )

    def _other_index(self, batch: Batch, seed: int) -> Int[Tensor, " batch"]:
        return draws.other_index(batch.latents["z"], batch.latents["n"], seed)
