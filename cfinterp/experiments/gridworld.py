"""Latent causal probing of grid-world runs: the probe programs, their labels and the probes."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp import hooks, probes
from cfinterp.errors import InputError, require, require_choice
from cfinterp.tasks import GridWorld, Task
from cfinterp.tasks.gridworld.task import LABELS
from cfinterp.tasks.gridworld.world import ACTIONS, BASELINES
from cfinterp.training import Config, Run, load
from cfinterp.training.checkpoints import checkpoint_steps

PAPER_BASELINES = ("cycle", "swap_move_left", "swap_turns")
SCALES: dict[str, tuple[int, dict[str, int | None]]] = {
    "smoke": (120, {"main": 600, "no_dropout": 600}),
    "quick": (3000, {"main": 42_000, "no_dropout": 84_000}),
    "paper": (33_334, {"main": None, "no_dropout": None}),
}
"""The number of programs, and a probe's training examples by setting; None is the paper's number."""


class GridWorldProbes:
    """One set of probe programs, on which any model or checkpoint of a grid-world task is probed.

    The state after an action is read at that action's token. Every table is that of
    `probes.mediate`, with a column `training` for the probes' training setting.

    Args:
        task: A grid-world task, such as `run.task`.
        scale: "quick" uses 3,000 programs and 42,000 examples a probe, and "paper" 33,334 and
            2,000,000. "smoke" is only large enough to check that code runs.
        seed: Seeds the programs, the probes and the intervals.

    Example:
        >>> import cfinterp
        >>> run = cfinterp.load("gridworld")
        >>> table = GridWorldProbes(run.task, "smoke").mediate(run, ["cycle"])
        >>> heading = table.query("target == 'heading' and measurement == 'deductive_knowledge'")
        >>> bool((heading["accuracy"] > heading["baseline_accuracy"]).all())
        True
    """

    def __init__(
        self, task: Task, scale: Literal["smoke", "quick", "paper"] = "quick", seed: int = 0
    ) -> None:
        if not isinstance(task, GridWorld):
            raise InputError(f"Give a grid-world task, such as `run.task`, not {task!r}.")
        require_choice("scale", scale, SCALES)
        count, self._examples = SCALES[scale]
        self.task, self._seed = task, seed
        self.programs = task.probe_programs(count, seed)
        """The batch that every model reads."""
        step = torch.arange(1, task.n_probe + 1).repeat(count)
        self._groups = torch.arange(count).repeat_interleave(task.n_probe)
        self._bound = (step >= task.n_min) & (step <= task.n_max)
        require(
            not self._bound.all(), "Training covered every step of this run, so no state is free."
        )
        ranges = {"early": step < task.n_min, "late": step > task.n_max}
        self._ranges = {name: rows for name, rows in ranges.items() if rows.any()}
        self._labels = {name: self.programs.latents[name].flatten() for name in LABELS}
        # A baseline permutes the effects that this run was trained on, whatever those were.
        self._dynamics = {
            name: tuple(effects[ACTIONS.index(own)] for own in task.dynamics)
            for name, effects in BASELINES.items()
        }

    def mediate(
        self, run: Run, baselines: Iterable[str] = PAPER_BASELINES, *, twin: Run | None = None
    ) -> pd.DataFrame:
        """Fit the paper's three probes on the mean of the residual stream over layers.

        Args:
            run: The run to probe.
            baselines: Any of "cycle", "swap_move_left", "swap_turns" and "markers_turn".
            twin: The same model trained on one baseline's dynamics. That baseline's rows then also
                hold the necessary indirect effect and the baseline's validity.

        Returns:
            One row for each baseline, probe, label, measurement and range of steps.
        """
        twins = {} if twin is None else {self._baseline_of(twin, run): self._layer_mean(twin)}
        return self._mediate(self._layer_mean(run), [*baselines, *twins], twins=twins)

    def by_component(self, run: Run) -> pd.DataFrame:
        """Fit the linear probe on each layer's output and on each head, against the cycle.

        Args:
            run: The run to probe.

        Returns:
            One row for each layer or head, label and measurement.
        """
        sites = ["resid_post", "z"] if run.config.model.has_attention else ["resid_post"]
        collected = hooks.collect(run.model, self.programs, sites, "actions", max_bytes=2**35)
        features: dict[Any, Tensor] = {}
        for (site, layer), tensor in collected.items():
            rows = tensor.flatten(0, 1)
            heads = enumerate(rows.unbind(1)) if site == "z" else [(None, rows)]
            features |= {(site, layer, head): part for head, part in heads}
        linear = probes.paper_probes(int(self._bound.sum()), examples=self._examples["main"])
        return self._mediate(features, ["cycle"], probes={"linear": linear["linear"]}, ranges=None)

    def over_training(self, run: Run, steps: Iterable[int] | int) -> pd.DataFrame:
        """Repeat `mediate` at checkpoints, and also with the paper's other probe training.

        Args:
            run: The run to probe.
            steps: The checkpoints, or about how many to spread from step 0 to the last.

        Returns:
            The rows of `mediate` with a column `step`.
        """
        if isinstance(steps, int):
            require(steps > 1 and run.checkpoints, "Ask for 2 or more of a run's checkpoints.")
            later = sorted(checkpoint_steps(run.config).intersection(run.checkpoints[1:]))
            steps = sorted({0, *later[:: -max(1, round(len(later) / (steps - 1)))][: steps - 1]})
        tables = []
        for step in steps:
            features = self._layer_mean(load(run.path, step=step, device=run.model.device))
            tables.append(self._mediate(features, PAPER_BASELINES).assign(step=step))
            tables.append(self._mediate(features, ["cycle"], "no_dropout").assign(step=step))
        return pd.concat(tables, ignore_index=True)

    def read_poses(self, run: Run, programs: int = 1) -> Float[Tensor, "program step cell 4"]:
        """Read the robot's pose with the one-layer MLP probe, for `plots.program_view`.

        Args:
            run: The run to probe.
            programs: How many of the first programs to read. The probe is fitted on the bound
                steps of all the others.

        Returns:
            The probe's probability of each cell and heading after each action.
        """
        most = len(self.programs) // 2
        require(1 <= programs <= most, f"Read 1 to {most} programs, not {programs}.")
        [features] = self._layer_mean(run).values()
        rows, shown = self._bound & (self._groups >= programs), programs * self.task.n_probe
        here = rows.to(features.device)
        bank = probes.fit_bank(
            features[here],
            {name: self._labels[name].cpu()[rows] for name in ("cell", "heading")},
            probe=probes.paper_probes(int(rows.sum()), examples=self._examples["main"])["mlp1"],
            control=None,
            groups=self._groups[rows],
            seed=self._seed,
        )
        cell, heading = torch.zeros(shown, self.task.side**2), torch.zeros(shown, 4)
        for chances, fitted in ((cell, bank.get("cell")), (heading, bank.get("heading"))):
            outputs = fitted.outputs(features[:shown])
            chances[:, list(fitted.classes or ())] = outputs.softmax(-1).cpu()
        return (cell[..., None] * heading[:, None]).unflatten(0, (programs, -1))

    def _layer_mean(self, run: Run) -> dict[str, Float[Tensor, "row d_model"]]:
        parts = hooks.stream(run.model, self.programs, "resid_post", "actions")
        means = [torch.stack(list(part.values())).mean(0) for part in parts]
        return {"layer_mean": torch.cat(means).flatten(0, 1)}

    def _mediate(
        self,
        features: Mapping[Any, Tensor],
        baselines: Iterable[str],
        training: Literal["main", "no_dropout"] = "main",
        **options: Any,
    ) -> pd.DataFrame:
        others = {}
        for name in baselines:
            require_choice("baseline", name, self._dynamics)
            latents = self.task.relabel(self.programs, self._dynamics[name])
            others[name] = {label: latents[label].flatten() for label in LABELS}
        table = probes.mediate(
            features,
            self._labels,
            others,
            self._bound,
            groups=self._groups,
            training=training,
            examples=self._examples[training],
            seed=self._seed,
            **{"ranges": self._ranges, **options},
        )
        return table.assign(training=training)

    def _baseline_of(self, twin: Run, run: Run) -> str:
        """The baseline whose dynamics `twin` was trained on."""
        refusal = f"{twin.path.name} is no twin of {run.path.name}"
        require(
            (twin.config.model, twin.step) == (run.config.model, run.step),
            f"{refusal}: it needs the same architecture and number of steps.",
        )
        for baseline, dynamics in self._dynamics.items():
            if twin.config.task == Config(self.task).override(dynamics=dynamics).task:
                return baseline
        raise InputError(
            f"{refusal}: its task must be the same but for the dynamics of a baseline, such as "
            f"--task.dynamics {' '.join(self._dynamics['cycle'])}."
        )
