"""What a task is: a causal model that generates prompts and knows the truth behind them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp.devices import Device, seeded
from cfinterp.errors import InputError, require, require_choice
from cfinterp.options import check_types
from cfinterp.stats import Estimate
from cfinterp.tasks.batch import Batch
from cfinterp.tasks.scoring import mean_over_reads, read_errors

Predictor = Callable[[Batch], Tensor]
"""Maps a batch to the outputs at its `read_at`."""

MAX_VALUES = 200_000_000
"""The most input values that one call of `Task.sample` makes."""


@dataclass(frozen=True)
class Spec:
    """What a model must know of a task's inputs and outputs."""

    n_ctx: int
    """The longest prompt, in tokens."""
    n_tokens: int
    """The number of token ids."""
    d_output: int
    """The number of output channels or classes."""
    d_input: int = 0
    """The channels of a real-valued token; 0 for a task of token ids."""
    scales: tuple[float, ...] = ()
    """Token id i below len(scales) carries a value, divided by scales[i]; the others carry none."""
    output_scale: float = 1.0
    """Multiplies the model's output."""
    n_segments: int = 0
    """The number of segment ids."""
    stride: int = 1
    """Tokens in one step of the sequence, such as 2 for pairs (x, y)."""
    counting_from: int | None = None
    """The token id from which ids stand for the numbers 0, 1, 2, ..."""
    plain_positions: bool = True
    """Whether an ordinary prompt's positions are 0, 1, 2, ..., as rotary models need."""

    @property
    def encoding(self) -> tuple[int | None, ...]:
        """What two tasks must share for a model of one to read the prompts of the other."""
        return self.d_output, len(self.scales), self.n_segments, self.stride, self.counting_from


class Pairs(NamedTuple):
    """Prompts that differ in one variable of the causal model, row for row."""

    variable: str
    base: Batch
    source: Batch
    answer: Shaped[Tensor, "batch ..."]
    """The target of `base` once the variable takes its value from `source`."""

    @classmethod
    def of(cls, variable: str, base: Batch, source: Batch) -> "Pairs":
        """Pairs that differ in nothing else, so that the answer is the source's own target."""
        if source.targets is None:
            raise InputError("The source prompts need targets, to serve as the answer.")
        return cls(variable, base, source, source.targets)


@dataclass(frozen=True)
class Task(ABC):
    """Subclass as a frozen dataclass whose fields are the options, and `register` it.

    Only `spec` and `generate` are required. Every task has one notion of size, `n`: examples,
    tokens in a span, steps of a program.
    """

    name: ClassVar[str]
    variables: ClassVar[tuple[str, ...]] = ()
    """What `pairs` can change, the most telling first."""
    steps_per_draw: ClassVar[int] = 1
    """Training steps whose data one `training_batch` makes, where a call has a high fixed cost."""
    device: ClassVar[torch.device] = torch.device("cpu")

    def __post_init__(self) -> None:
        check_types(self)

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """The shape of this task's inputs and outputs."""

    @abstractmethod
    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        """`size` prompts on the generator's device, of size `n` or else of mixed sizes."""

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
        """The same task, sampling on `device`."""
        moved = copy.copy(self)
        object.__setattr__(moved, "device", torch.device(device))
        return moved

    def sample(self, size: int, seed: int = 0, n: int | None = None) -> Batch:
        """`size` evaluation prompts. No seed draws from the stream that training uses."""
        self.check_request(size, n)
        batch = self.generate(size, seeded("sample", seed, device=self.device), n)
        return batch.replace(encoding=self.spec.encoding)

    def check_request(self, size: int, n: int | None) -> None:
        """Refuse a number or size of prompts that the task cannot give."""
        most = MAX_VALUES // (self.spec.n_ctx * max(self.spec.d_input, 1))
        require(1 <= size <= most, f"Ask for 1 to {most:,} prompts at a time, not {size:,}.")
        require(
            n is None or n in self.sizes,
            f"n = {n} does not fit this task and its context of {self.spec.n_ctx} tokens: "
            f"choose n from {self.sizes[0]} to {self.sizes[-1]}.",
        )

    def training_batch(self, size: int, generator: torch.Generator, progress: float) -> Batch:
        """The batch of one step; `progress` runs from 0 to 1 over training."""
        return self.generate(size, generator)

    def loss(
        self, predictions: Float[Tensor, "batch ..."], batch: Batch, progress: float
    ) -> Float[Tensor, ""]:
        """The training loss: weighted squared error or cross-entropy."""
        weights = batch.read_weights
        return (read_errors(predictions, batch) * weights).sum() / weights.sum().clamp_min(1e-12)

    def predict(self, predictor: Predictor, batch: Batch) -> Float[Tensor, "batch ..."]:
        """What `run.predict` returns. Override it where an answer takes several passes."""
        return predictor(batch)

    def references(self, batch: Batch) -> dict[str, Tensor]:
        """Predictions to hold a model against, by name, the best first."""
        return {}

    def roles(self, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
        """Names for the parts that tokens play, and each token's index among them."""
        names = ["other", *batch.positions]
        roles = torch.zeros(len(batch), batch.length + 1, dtype=torch.long)
        for index, name in enumerate(batch.positions, start=1):
            roles.scatter_(1, batch.position(name).cpu() % (batch.length + 1), index)
        return names, roles[:, :-1].to(batch.inputs.device)

    def pairs(
        self, size: int, variable: str | None = None, seed: int = 0, n: int | None = None
    ) -> Pairs:
        """`size` pairs of size `n` that differ in `variable`, by default the first of `variables`."""
        self.check_request(size, n)
        require(self.variables, f"The {self.name} task defines no `variables` and `make_pairs`.")
        variable = self.variables[0] if variable is None else variable
        require_choice("variable", variable, self.variables)
        return self.make_pairs(size, variable, seed, self.typical_n if n is None else n)

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        """What `pairs` returns. A task that lists `variables` implements it."""
        raise NotImplementedError

    def probe_targets(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        """The latents worth probing at each named position, the most telling first.

        By default: at every single position, each latent that is a class or a vector and varies.
        """
        latents = {
            name: value
            for name, value in batch.latents.items()
            if value.ndim <= 1 + value.is_floating_point() and (value != value[:1]).any(0).all()
        }
        return {name: latents for name, at in batch.positions.items() if at.ndim == 1}

    def prefix_batch(self, size: int, seed: int = 0, n: int | None = None) -> Batch | None:
        """Prompts with a repeated token, for a task whose ordinary prompts have none."""
        return None

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """Headline figures on fresh prompts of size `n`, the most telling first."""
        batch = self.sample(size, seed, self.typical_n if n is None else n)
        predictions = {"model": predictor(batch), **self.references(batch)}
        figures = {}
        if batch.targets is not None and not batch.targets.is_floating_point():
            right = predictions["model"].argmax(-1) == batch.targets
            figures["accuracy"] = mean_over_reads(right, batch)
        for name, prediction in predictions.items():
            label = "error" if name == "model" else f"{name}_error"
            figures[label] = mean_over_reads(read_errors(prediction, batch), batch)
        return figures
