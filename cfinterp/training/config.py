"""Everything that decides a run's weights."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from cfinterp import tasks
from cfinterp.errors import InputError, require, unknown
from cfinterp.models import ModelConfig
from cfinterp.options import at_least, build, check_types, field_names
from cfinterp.training.memory import check_prompts

FREE_ON_RESUME = ("compile", "cuda_graphs", "fused_optimizer", "deterministic", "log_every")
"""The fields that change a run's speed, and its weights by no more than rounding."""


@dataclass(frozen=True)
class Config:
    """A task, a model and a way to train it. Each field's own text says what it does.

    `cfinterp train PRESET --help` lists the fields, with those of the preset's task and model.

    Example:
        >>> from cfinterp import Config, tasks
        >>> Config(tasks.Repeat(), steps=500).override(n_layers=2).model.n_layers
        2
    """

    task: tasks.Task
    """The task, with its options."""
    model: ModelConfig = field(default_factory=ModelConfig)
    """The architecture."""
    seed: int = 0
    """Seeds the first weights and the data of every step."""
    steps: int = 2000
    """Optimiser steps."""
    batch_size: int = 16
    """Sequences in a step."""
    optimizer: Literal["muon", "adam"] = "muon"
    """muon puts Muon on the blocks' matrices and Adam on the rest; adam puts Adam on all."""
    lr: float = 0.003
    """Adam's peak learning rate."""
    muon_lr: float = 0.005
    """Muon's peak learning rate."""
    beta2: float = 0.98
    """Adam's second-moment decay."""
    weight_decay: float = 0.1
    """Decoupled weight decay on the blocks' matrices."""
    warmup: int = 50
    """Steps over which the learning rates rise."""
    decay: float = 0.9
    """The final share of training over which they fall linearly to zero."""
    clip: float | None = 1.0
    """The largest gradient norm."""
    precision: Literal["auto", "float32", "tf32", "bfloat16"] = "auto"
    """The blocks' products; auto is bfloat16 on a GPU or CPU that has it in hardware, else float32."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Use torch.compile. auto does for a transformer on CUDA, in runs of 1,000 steps or more, if it can."""
    cuda_graphs: bool = True
    """Replay the compiled pass as CUDA graphs."""
    fused_optimizer: bool = True
    """Update all of Adam's weights in one kernel."""
    log_every: int = 200
    """Steps between evaluating, logging and saving the state that a resume starts from."""
    checkpoints: int = 16
    """Log-spaced checkpoints to keep, beside the untrained one."""
    deterministic: bool = False
    """Use only kernels that give the same result every time. It matters on CUDA, and is slower."""
    curriculum_from: float = 0.0
    """How far through the task's curriculum to start, 0 to 1. Fine-tuning sets it by itself."""
    extended_from: tuple[int, ...] = ()
    """The steps at which the run ended before it was extended. Extending sets it by itself."""

    def __post_init__(self) -> None:
        check_types(self)
        at_least(self, 1, "steps", "batch_size", "log_every", "checkpoints")
        at_least(self, 0, "seed", "lr", "muon_lr", "beta2", "weight_decay", "warmup", "decay")
        require(
            min(self.checkpoints, self.steps) <= 10**6,
            "A run keeps at most a million checkpoints. Lower checkpoints.",
        )
        require(self.decay <= 1, f"decay is a share of training, 0 to 1, not {self.decay}.")
        require(self.beta2 < 1, f"beta2 must be below 1, not {self.beta2}.")
        require(self.clip is None or self.clip > 0, "clip must be positive, or None for no limit.")
        require(
            self.compile != "on" or not self.model.recurrent,
            "torch.compile does not trace recurrent layers; set compile to auto or off.",
        )
        require(
            0 <= self.curriculum_from <= 1,
            f"curriculum_from is a share of the curriculum, 0 to 1, not {self.curriculum_from}.",
        )
        ends = sorted({step for step in self.extended_from if 0 < step < self.steps})
        object.__setattr__(self, "extended_from", tuple(ends))
        check_prompts(self.task, self.model, self.batch_size)
        self.task.check_request(self.batch_size, None)

    @property
    def stretches(self) -> list[tuple[int, int]]:
        """The first and last step of the run as first trained, then of each extension."""
        return list(itertools.pairwise((0, *self.extended_from, self.steps)))

    def progress(self, step: int) -> float:
        """Say how far the task's curriculum has got. An extension stays at its end.

        Args:
            step: The number of steps done.

        Returns:
            A share from 0 to 1.
        """
        done = min(step / self.stretches[0][1], 1.0)
        return self.curriculum_from + (1 - self.curriculum_from) * done

    def lr_factor(self, step: int) -> float:
        """Give the learning rates' schedule. Each extension warms up and decays anew.

        Args:
            step: The number of steps done.

        Returns:
            The next step's rates as a share of their peaks.
        """
        start, end = next(each for each in reversed(self.stretches) if each[0] <= step)
        rising = (step - start + 1) / max(self.warmup, 1)
        falling = (1 - (step - start) / (end - start)) / self.decay if self.decay else 1
        return min(rising, 1, falling)

    def override(self, **changes: Any) -> "Config":
        """Copy the config with some fields changed.

        Args:
            **changes: Such as `steps=10`, `n_layers=2`, `task={"dim": 2}` or
                `**{"model.n_layers": 2}`. A bare name is looked for in the config, then in the
                model, then in the task.

        Returns:
            The new config, checked.
        """
        owners = {"": self, "model": changes.pop("model", self.model)}
        owners["task"] = changes.pop("task", self.task)
        groups: dict[str, dict[str, Any]] = {owner: {} for owner in owners}
        for owner in ("model", "task"):
            if isinstance(owners[owner], Mapping):
                changes |= {f"{owner}.{key}": value for key, value in owners[owner].items()}
                owners[owner] = getattr(self, owner)
            kind = tasks.Task if owner == "task" else ModelConfig
            require(
                isinstance(owners[owner], kind), f"{owner} must be a {kind.__name__} or a dict."
            )
        known = {
            f"{owner}.{name}".lstrip("."): (owner, name)
            for owner, options in owners.items()
            for name in field_names(options)
        }
        bare = {name: (owner, name) for owner, name in reversed(known.values())}
        for key, value in changes.items():
            if key not in known and key not in bare:
                raise unknown("field", key, known)
            owner, name = known.get(key) or bare[key]
            groups[owner][name] = value
        parts = {key: dataclasses.replace(owners[key], **groups[key]) for key in ("model", "task")}
        return dataclasses.replace(self, **parts, **groups[""])

    def to_dict(self) -> dict[str, Any]:
        """Turn the config into plain data.

        Returns:
            The fields as `config.json` holds them.
        """
        plain = dataclasses.asdict(self)
        return plain | {"task": {"name": self.task.name, **plain["task"]}}

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "Config":
        """Build a config from plain data.

        Args:
            plain: What `to_dict` returns. Fields left out take their defaults.

        Returns:
            The config, checked.
        """
        task, model = plain.get("task"), plain.get("model", {})
        if not isinstance(task, Mapping) or not isinstance(task.get("name"), str):
            raise InputError('A config needs a task, such as "task": {"name": "regression"}.')
        require(isinstance(model, Mapping), '"model" must be an object of options.')
        options = {key: value for key, value in task.items() if key != "name"}
        parts = {
            "task": tasks.make(task["name"], **options),
            "model": build(ModelConfig, model, "model option"),
        }
        return build(cls, {**plain, **parts}, "field")

    def flat(self) -> dict[str, Any]:
        """List every field, the task's and the model's included.

        Returns:
            Each value by its dotted name, such as "model.n_layers".
        """
        plain = self.to_dict()
        nested = {
            f"{part}.{k}": v for part in ("task", "model") for k, v in plain.pop(part).items()
        }
        return nested | plain

    def differences(self, other: "Config", ignore: Collection[str] = ()) -> list[str]:
        """Compare this config with another.

        Args:
            other: The other config.
            ignore: Dotted names of fields to pass over.

        Returns:
            A phrase for each field that differs, such as "steps is 12, not 13".
        """
        ours, theirs = self.flat(), other.flat()
        return [
            f"{key} is {value!r}, not {theirs.get(key)!r}"
            for key, value in ours.items()
            if theirs.get(key) != value and key not in ignore
        ]
