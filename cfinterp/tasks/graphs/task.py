"""A graph's task: its training recipe, its reference predictors and its measures of abduction."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.errors import InputError
from cfinterp.options import at_least
from cfinterp.stats import UNDEFINED, Estimate, caveat, estimate, mean_interval, ratio_interval
from cfinterp.tasks import draws, recipe
from cfinterp.tasks.base import Predictor
from cfinterp.tasks.batch import Batch, take
from cfinterp.tasks.graphs.algorithms import counterfactual_rivals, new_example_rivals
from cfinterp.tasks.graphs.linear import Equation, linear_equations
from cfinterp.tasks.graphs.quantities import quantities
from cfinterp.tasks.graphs.references import interventional_mean
from cfinterp.tasks.graphs.worlds import GraphWorlds
from cfinterp.tasks.scoring import sequence_errors


@dataclass(frozen=True)
class GraphTask(GraphWorlds):
    """The kind of task that `from_graph` makes. Its fields are its options.

    A prompt is n examples of a graph's observed nodes and a query that gives a new value of one of
    them. The target is the outcome under that value.
    """

    own_algorithms: ClassVar[dict[str, Graph]] = {}

    groups: int = 4
    """Groups of queries packed after each training context."""
    group_size: int = 4
    """Queries in a group. Counterfactual ones share n and the value, and draw z independently."""
    paired_weight: float | None = None
    """Weight of the loss on residuals centred within a group; by default found from the graph."""
    curriculum: bool = True
    """Keep n at most 6 for a fifth of training, then grow it to n_max by 55%."""
    long_bias: float = 1.0
    """Training draws n with a density of about n ** long_bias; 0 is uniform."""
    first_noise: float | None = None
    """Multiplies the Gaussian noise as training starts, falling to 1 by 30%. By default it is
    above 1 only for a graph in which example z decides little of the answer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "groups", "group_size", "first_noise")
        at_least(self, 0, "paired_weight", "long_bias")
        recipe.check_groups(self.group_size, self.paired_weight)

    def fingerprint(self) -> str:
        self.declared.require_unchanged()
        return self.declared.fingerprint

    def training_options(self) -> dict[str, Any]:
        return {
            "steps": 2300,
            "batch_size": 24,
            "lr": 0.0032,  # much higher rates lower the share of a graph with a mediator
            "muon_lr": 0.0072,
            "embedding_init": "sinusoidal",
        }

    @property
    def training_length(self) -> int:
        queries = self.groups * self.group_size
        return self.spec.n_ctx + (queries - 1) * (1 + self._prompts.indexed)

    def training_batch(self, size: int, generator: torch.Generator, progress: float) -> Batch:
        declared, indexed = self.declared, self._prompts.indexed
        longest = recipe.longest_context(self.n_max, progress) if self.curriculum else self.n_max
        roots = declared.draw_roots(generator, size, longest)
        if (gain := recipe.noise_gain(self._first_noise, progress)) > 1:
            roots = declared.louder(roots, gain)
        factual = declared.run(roots)
        repeats = self.group_size if indexed else 1
        groups = self.groups * self.group_size // repeats
        n = recipe.draw_sizes(generator, size, groups, longest, self.long_bias)
        value = declared.draw_values(generator, size, groups)
        n, value, z = n.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), None
        if indexed:
            z = draws.below(generator, n)
            own = {name: take(roots[name], z) for name in roots if name in declared.per_example}
        else:
            own = declared.draw_roots(generator, size, groups)
        asked, examples = self._answer(factual, own, value), declared.stack(factual, self.observed)
        return self._prompts.packed(examples, n, z, asked[declared.intervene]).replace(
            targets=declared.stack(asked, declared.outcomes), weights=recipe.size_weights(n)
        )

    def loss(
        self, predictions: Float[Tensor, "batch ..."], batch: Batch, progress: float
    ) -> Float[Tensor, ""]:
        """Squared error in units of each outcome's scale, plus the paired loss."""
        assert batch.targets is not None
        residuals = self._standardised(predictions - batch.targets)
        weights = batch.read_weights
        loss = (residuals.square().mean(-1) * weights).sum() / weights.sum()
        if batch.visible is None or not self._prompts.indexed:
            return loss
        paired = self.paired_weight
        if paired is None:
            paired = min(self.declared.variance_ratio, 30.0)
        return loss + recipe.paired_loss(residuals, weights, self.group_size, paired, progress)

    @property
    def algorithms(self) -> dict[str, Graph]:
        return self._derived | self.own_algorithms

    @property
    def quantities(self) -> Graph:
        rival = self._derived["ignores_graph"]
        return quantities(self.declared, self._linear, rival, self._prompts.indexed)

    @property
    def visible_latents(self) -> set[str]:
        shown = {"examples", "n", "index", "value", *{"z"} - set(self.graph.nodes)}
        return shown | {name + ending for name in self.observed for ending in ("", "_z")}

    def references(self, batch: Batch) -> dict[str, Tensor]:
        """`bayes` for a linear Gaussian graph, `interventional`, `ignores_graph` and `factual`.

        `interventional` needs the true parameters, so your own prompts do not have it.
        """
        found = {}
        if self._linear is not None:
            found["bayes"] = self._bayes(batch)
        if all(name in batch.latents for name, root in self.graph.roots.items() if root.shared):
            found["interventional"] = interventional_mean(self.declared, batch)
        found["ignores_graph"] = _answer(self._derived["ignores_graph"], batch)
        if self._prompts.indexed:
            outcomes = [batch.latents[f"{name}_z"] for name in self.declared.outcomes]
            found["factual"] = torch.cat(outcomes, 1)
        return found

    def _bayes(self, batch: Batch) -> Float[Tensor, "batch outcome"]:
        return _answer(next(iter(self._derived.values())), batch)

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """The errors of the model and the references; for a counterfactual, `share` and `slope`.

        `share` is the part of the gap between `interventional` and `bayes` that the model closes.
        `slope` regresses the change in its prediction on that in the true counterfactual when only
        z changes, and `bayes_slope` is the same for `bayes`.
        """
        n = self.typical_n if n is None else n
        batch = self.sample(size, seed, n)
        predictions = {"model": predictor(batch), **self.references(batch)}
        errors = {name: sequence_errors(each, batch) for name, each in predictions.items()}
        figures = dict.fromkeys(("share", "slope"), UNDEFINED) if self._prompts.indexed else {}
        if figures and "bayes" in errors:
            gap = errors["interventional"] - errors["bayes"]
            if mean_interval(gap)[1] > 0:  # with few examples, the true parameters are worth more
                closed = errors["interventional"] - errors["model"]
                figures["share"] = estimate(ratio_interval(closed, gap))
        if figures and n > 1:
            other = self.vary(batch, index=self._other_index(batch, seed))
            assert other.targets is not None and batch.targets is not None
            true = self._standardised(other.targets - batch.targets)
            moves = {"slope": predictor(other) - predictions["model"]}
            if "bayes" in predictions:
                moves["bayes_slope"] = self._bayes(other) - predictions["bayes"]
            for name, move in moves.items():
                along = (self._standardised(move) * true).sum(1)
                figures[name] = estimate(ratio_interval(along, true.square().sum(1)))
        return figures | {
            "error" if name == "model" else f"{name}_error": estimate(
                mean_interval(each), caveat(each)
            )
            for name, each in errors.items()
        }

    @cached_property
    def _linear(self) -> list[Equation] | None:
        """The equations that the Bayes prediction needs, where it is known."""
        if self.query == "observational":
            return None
        needed = self.declared.affected if self._prompts.indexed else self.declared.causes
        return linear_equations(self.declared, needed)

    @cached_property
    def _first_noise(self) -> float:
        """By default, enough for example z to decide about a fifth of the answer's variance."""
        if self.first_noise is not None:
            return self.first_noise
        ratio = self.declared.variance_ratio if self._prompts.indexed else 1.0
        gain = min(max(math.sqrt(ratio / 5), 1.0), 10.0)
        try:  # twice as loud, since training draws further into the tails than the survey does
            self.declared.run(self.declared.louder(self.declared.survey, 2 * gain))
        except InputError:  # an equation, such as a logarithm, is undefined out there
            return 1.0
        return gain

    @property
    def _derived(self) -> dict[str, Graph]:
        rivals = counterfactual_rivals if self._prompts.indexed else new_example_rivals
        return rivals(self.declared, self._linear)

    def _standardised(
        self, changes: Float[Tensor, "*batch outcome"]
    ) -> Float[Tensor, "*batch outcome"]:
        scales = (scale for _, scale in self.spec.output_units)
        return torch.stack([c / s for c, s in zip(changes.unbind(-1), scales, strict=True)], -1)


def _answer(algorithm: Graph, batch: Batch) -> Float[Tensor, "batch outcome"]:
    return algorithm.run(batch.latents)[algorithm.answer]
