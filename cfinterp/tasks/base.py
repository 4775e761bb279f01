"""What a task is: a causal model that generates prompts and knows the truth behind them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.devices import Device, seeded
from cfinterp.errors import InputError, require, require_choice
from cfinterp.options import check_types
from cfinterp.stats import Estimate
from cfinterp.tasks.batch import Batch
from cfinterp.tasks.pairs import JointSwaps, Pairs
from cfinterp.tasks.scoring import read_errors, usual_figures
from cfinterp.tasks.spec import Spec

Predictor = Callable[[Batch], Tensor]
"""Maps a batch to the outputs at its `read_at`."""

MAX_VALUES = 200_000_000
"""The most input values that one call of `Task.sample` makes."""


@dataclass(frozen=True)
class Task(ABC):
    """A causal model that generates prompts and knows the truth behind them.

    `from_graph` makes one from equations. For anything else, subclass this as a frozen dataclass
    whose fields are the options, write `spec` and `generate`, and `register` it. Every task has one
    notion of size, `n`, such as the number of examples or the steps of a program.

    Attributes:
        name: What the task is registered under, and what a run folder stores.
        variables: What `pairs` can change, the most telling first.
        holdable: What the source of a swap can keep from its base.
        steps_per_draw: The training steps whose data one `training_batch` makes. Raise it where
            a call has a high fixed cost.
        device: Where `sample` draws. `to` sets it.
    """

    name: ClassVar[str]
    variables: ClassVar[tuple[str, ...]] = ()
    holdable: ClassVar[tuple[str, ...]] = ()
    steps_per_draw: ClassVar[int] = 1
    device: ClassVar[torch.device] = torch.device("cpu")

    def __post_init__(self) -> None:
        check_types(self)

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """The shape of this task's inputs and outputs."""

    @abstractmethod
    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        """Draw prompts. This is the method to write; `sample` is the one to call.

        Args:
            size: The number of prompts.
            generator: The only source of randomness. Make every tensor on its device.
            n: The size of each prompt, or None for mixed sizes, padded on the right.

        Returns:
            The prompts, with their targets and latents.
        """

    @property
    def sizes(self) -> tuple[int, ...]:
        """The values of `n` that the task trains on."""
        return (1,)

    @property
    def typical_n(self) -> int:
        """The size at which headline figures are measured."""
        return self.sizes[-1]

    def definitions(self) -> list[object]:
        """The registered code that this task rests on, which a sweep's workers must load too."""
        return [type(self)]

    def to(self, device: Device) -> "Task":
        """Return the same task, sampling on `device`."""
        moved = copy.copy(self)
        object.__setattr__(moved, "device", torch.device(device))
        return moved

    def sample(self, size: int, seed: int = 0, n: int | None = None) -> Batch:
        """Draw prompts to evaluate or study a model on. No seed repeats the training data.

        Args:
            size: The number of prompts.
            seed: Seeds them.
            n: The size of each, one of `sizes`. By default sizes are mixed.

        Returns:
            The prompts, with their targets, latents and named positions.

        Example:
            >>> from cfinterp import tasks
            >>> tasks.Regression().sample(8, n=3).labels[0][:4]
            ['x0', 'y0', 'x1', 'y1']
        """
        self.check_request(size, n)
        return self._as_drawn(self.generate(size, seeded("sample", seed, device=self.device), n))

    def _as_drawn(self, batch: Batch) -> Batch:
        """Mark prompts as independent draws of this task."""
        draw = torch.arange(len(batch), device=batch.inputs.device)
        return batch.replace(encoding=self.spec.encoding, task=self, draw=draw)

    def check_request(self, size: int, n: int | None) -> None:
        """Refuse a number or size of prompts that the task cannot give."""
        most = MAX_VALUES // (self.spec.n_ctx * max(self.spec.d_input, 1))
        require(1 <= size <= most, f"Ask for 1 to {most:,} prompts at a time, not {size:,}.")
        require(
            n is None or n in self.sizes,
            f"n = {n} does not fit this task and its context of {self.spec.n_ctx} tokens: "
            f"choose n from {self.sizes[0]} to {self.sizes[-1]}.",
        )

    def fingerprint(self) -> str | None:
        """Return a digest of what the task computes, so that a run can tell if that has changed."""
        return None

    def training_options(self) -> dict[str, Any]:
        """Return the config fields that `cfinterp.train(name)` sets, as for `Config.override`."""
        return {}

    @property
    def training_length(self) -> int:
        """The tokens in the longest training sequence, packed queries included."""
        return self.spec.n_ctx

    def training_batch(self, size: int, generator: torch.Generator, progress: float) -> Batch:
        """Draw the data of one training step.

        Args:
            size: The number of sequences.
            generator: The only source of randomness.
            progress: The share of training that is done, for a curriculum.

        Returns:
            Ordinary prompts by default. A task may pack several queries into each sequence.
        """
        return self.generate(size, generator)

    def loss(
        self, predictions: Float[Tensor, "batch ..."], batch: Batch, progress: float
    ) -> Float[Tensor, ""]:
        """Compute the training loss: by default the weighted squared error or cross-entropy.

        Args:
            predictions: The model's outputs at `batch.read_at`.
            batch: What `training_batch` returned.
            progress: The share of training that is done.

        Returns:
            A scalar.
        """
        weights = batch.read_weights
        return (read_errors(predictions, batch) * weights).sum() / weights.sum().clamp_min(1e-12)

    def predict(self, predictor: Predictor, batch: Batch) -> Float[Tensor, "batch ..."]:
        """Return what `run.predict` does. Override it where an answer takes several passes."""
        return predictor(batch)

    def references(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the predictions that a model is held against, such as the Bayes prediction.

        Args:
            batch: Prompts of this task.

        Returns:
            Each reference's outputs at `batch.read_at`, by name. The best possible one, if it is
            known, comes first.
        """
        return {}

    def roles(self, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
        """Say what part each token plays, for summaries of attention.

        Args:
            batch: Prompts of this task.

        Returns:
            The names of the parts, and each token's index among them.
        """
        names = ["other", *batch.positions]
        roles = torch.zeros(len(batch), batch.length + 1, dtype=torch.long)
        for index, name in enumerate(batch.positions, start=1):
            roles.scatter_(1, batch.position(name).cpu() % (batch.length + 1), index)
        return names, roles[:, :-1].to(batch.inputs.device)

    def pairs(
        self, size: int, variable: str | None = None, seed: int = 0, n: int | None = None
    ) -> Pairs:
        """Draw pairs of prompts that differ in one variable of the causal model, for patching.

        Args:
            size: The number of pairs.
            variable: One of `variables`; by default the first.
            seed: Seeds the prompts.
            n: The size of each prompt; by default `typical_n`.

        Returns:
            The base prompts, the source prompts, and the answer once the variable is changed.

        Example:
            >>> from cfinterp import tasks
            >>> pairs = tasks.Regression().pairs(8, "index")
            >>> bool((pairs.base.latents["z"] != pairs.source.latents["z"]).all())
            True
        """
        self.check_request(size, n)
        require(self.variables, f"The {self.name} task defines no `variables` and `make_pairs`.")
        variable = self.variables[0] if variable is None else variable
        require_choice("variable", variable, self.variables)
        pairs = self.make_pairs(size, variable, seed, self.typical_n if n is None else n)
        return pairs._replace(base=self._as_drawn(pairs.base), source=self._as_drawn(pairs.source))

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        """Do the work of `pairs`. A task that lists `variables` must write it."""
        raise NotImplementedError

    @property
    def algorithms(self) -> dict[str, Graph]:
        """Rival accounts of how a model might reach the answer, by name, for `causal.swaps`."""
        return {}

    @property
    def quantities(self) -> Graph | None:
        """The numbers from which `experiments.explain` builds its equations, one a node.

        Its inputs are in `batch.latents`. With None, the variables of `algorithms` are used.
        """
        return None

    @property
    def visible_latents(self) -> set[str] | None:
        """The latents that a prompt determines, or None for all.

        An algorithm that reads any other is an oracle, which no model can be expected to match.
        """
        return None

    @property
    def shown_latents(self) -> set[str] | None:
        """Those of `visible_latents` that stand in the prompt as they are, with nothing to work out."""
        return self.visible_latents

    def answer_parts(self, answers: Int[Tensor, "..."]) -> dict[str, Tensor]:
        """Split composite classes, such as a cell with a heading, into parts to be scored apart.

        Args:
            answers: Classes, of any shape.

        Returns:
            Each part's classes by name; nothing if the answer has no parts.
        """
        return {}

    def answer_of(
        self, algorithm: Graph, batch: Batch, do: Mapping[str, Tensor] | None = None
    ) -> Shaped[Tensor, "batch ..."]:
        """Run an algorithm on prompts.

        Args:
            algorithm: A graph whose inputs are in `batch.latents`.
            batch: Prompts of this task.
            do: Values to set, as in `Graph.run`.

        Returns:
            Its answer, in the form of `batch.targets`.
        """
        answer = algorithm.run(batch.latents, do)[algorithm.answer]
        if batch.targets is not None and answer.shape != batch.targets.shape:
            raise InputError(
                f"The algorithm's last node, {algorithm.answer!r}, is its answer, so it must be "
                f"{list(batch.targets.shape)} like the targets, not {list(answer.shape)}."
            )
        return answer

    def for_model(self, model: Any) -> "Task":
        """Return the task as this model reads it. A task on texts takes the model's tokenizer."""
        return self

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """The kinds of source worth swapping from, the most telling first, each with its `hold`."""
        return {"independent": ()}

    def draw_base(self, size: int, generator: torch.Generator, n: int) -> Batch:
        """Draw the base prompts of swaps. Override it to ask about one step of each prompt."""
        return self.generate(size, generator, n)

    def draw_source(
        self, base: Batch, generator: torch.Generator, n: int, hold: tuple[str, ...]
    ) -> Batch:
        """Draw a source for each base prompt, keeping `hold`. Override it if anything is holdable."""
        return self.draw_base(len(base), generator, n)

    def make_swaps(
        self,
        algorithm: Graph,
        variables: tuple[str, ...],
        size: int,
        seed: int,
        n: int | None,
        hold: tuple[str, ...],
    ) -> JointSwaps:
        """Do the work of `causal.swaps` and `causal.joint_swaps`, which are the ones to call."""
        self.check_request(size, n)
        for name in hold:
            require_choice("variable to hold", name, self.holdable)
        n = self.typical_n if n is None else n

        def answered(batch: Batch) -> Batch:
            return self._as_drawn(batch.replace(targets=self.answer_of(algorithm, batch)))

        base = answered(self.draw_base(size, seeded("base", seed, device=self.device), n))
        sources, swapped = {}, {}
        for number, name in enumerate(variables):
            generator = seeded("source", seed, number, device=self.device)
            sources[name] = source = answered(self.draw_source(base, generator, n, hold))
            swapped[name] = (source.latents | algorithm.run(source.latents))[name]
            if source.weights is not None:
                base = base.replace(weights=base.read_weights * (source.weights > 0))
        return JointSwaps(base, sources, self.answer_of(algorithm, base, swapped))

    def vary(self, batch: Batch, /, **latents: Any) -> Batch:
        """Set some latents of sampled prompts, and recompute everything that follows from them.

        Args:
            batch: Prompts from `sample`.
            **latents: New values, each shaped like the latent that it replaces.

        Returns:
            The changed prompts, with their own targets, positions and latents.
        """
        raise InputError(f"The {self.name} task cannot vary its prompts; it defines no `vary`.")

    def settings(self, batch: Batch) -> dict[str, Tensor]:
        """List values of the first prompt's latents that are worth stepping through with `vary`.

        Args:
            batch: Prompts from `sample`.

        Returns:
            For each latent, the most telling first, its values along the first axis.
        """
        return {}

    def probe_targets(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        """List the latents that are worth probing for at each named position.

        By default these are, at every position that has one place, the latents that vary and are
        a class or a vector.

        Args:
            batch: Prompts from `sample`.

        Returns:
            For each position's name, the latents by name, the most telling first.
        """
        latents = {
            name: value
            for name, value in batch.latents.items()
            if value.ndim <= 1 + value.is_floating_point() and (value != value[:1]).any(0).all()
        }
        return {name: latents for name, at in batch.positions.items() if at.ndim == 1}

    def prefix_batch(self, size: int, seed: int = 0, n: int | None = None) -> Batch | None:
        """Draw prompts with a repeated token, to score induction heads, if ordinary ones have none."""
        return None

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """Measure a predictor on fresh prompts, beside the references.

        Args:
            predictor: Maps a batch to the outputs at its `read_at`.
            size: The number of prompts.
            seed: Seeds them.
            n: The size of each; by default `typical_n`.

        Returns:
            The figures by name, the most telling first, each with a 95% interval over prompts.
            `error` is the predictor's, and `bayes_error` that of the reference `bayes`.
        """
        batch = self.sample(size, seed, self.typical_n if n is None else n)
        predictions = {"model": predictor(batch), **self.references(batch)}
        return usual_figures(predictions, batch, self.answer_parts)
