"""Latent causal probing of grid-world runs: the probe programs, their labels and the grids of probes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import pandas as pd
import torch
from torch import Tensor

import cfinterp
from cfinterp import hooks, probes
from cfinterp.commands import working
from cfinterp.errors import require
from cfinterp.probes.features import Site
from cfinterp.probes.mediation import paper_probes
from cfinterp.tasks import GridWorld
from cfinterp.tasks.gridworld.task import LABELS
from cfinterp.tasks.gridworld.world import ACTIONS, BASELINES

PAPER_BASELINES = ("cycle", "swap_move_left", "swap_turns")


@dataclass(frozen=True)
class Scale:
    """How much data the probes get."""

    programs: int
    examples: dict[str, int | None]
    """By training setting; None is the paper's number."""


SCALES = {
    "smoke": Scale(120, {"main": 600, "no_dropout": 600}),
    "quick": Scale(3000, {"main": 42_000, "no_dropout": 84_000}),
    "paper": Scale(33_334, {"main": None, "no_dropout": None}),
}


class Prober:
    """One set of probe programs, which every model and checkpoint of a study is probed on."""

    def __init__(self, run: cfinterp.Run, scale: str, seed: int) -> None:
        self.task, self.scale, self.seed = cast(GridWorld, run.task), SCALES[scale], seed
        task, self.batch = self.task, self.task.probe_programs(self.scale.programs, seed)
        self.step = torch.arange(1, task.n_probe + 1).repeat(len(self.batch))
        self.groups = torch.arange(len(self.batch)).repeat_interleave(task.n_probe)
        self.bound = (self.step >= task.n_min) & (self.step <= task.n_max)
        require(
            not self.bound.all(), "Training covered every step of this run, so no state is free."
        )
        ranges = {"early": self.step < task.n_min, "late": self.step > task.n_max}
        self.ranges = {name: rows for name, rows in ranges.items() if rows.any()}
        self.labels = {name: self.batch.latents[name].flatten() for name in LABELS}
        # A baseline permutes the effects that this run was trained on, whatever those were.
        self.dynamics = {
            name: tuple(effects[ACTIONS.index(own)] for own in task.dynamics)
            for name, effects in BASELINES.items()
        }

    def layer_mean(self, run: cfinterp.Run) -> dict[Site, Tensor]:
        """The mean of the residual stream over layers, at each action's token."""
        parts = hooks.stream(run.model, self.batch, "resid_post", "actions")
        means = [torch.stack(list(part.values())).mean(0) for part in parts]
        return {Site("layer_mean"): torch.cat(means).flatten(0, 1)}

    def mediate(
        self, features: Any, baselines: Iterable[str], training: str = "main", **options: Any
    ) -> pd.DataFrame:
        """`probes.mediate` on these programs."""
        relabelled = {
            name: self.task.relabel(self.batch, self.dynamics[name]) for name in baselines
        }
        others = {
            name: {k: latents[k].flatten() for k in LABELS} for name, latents in relabelled.items()
        }
        defaults: dict[str, Any] = {
            "groups": self.groups,
            "ranges": self.ranges,
            "examples": self.scale.examples[training],
        }
        table = probes.mediate(
            features,
            self.labels,
            others,
            self.bound,
            training=training,
            seed=self.seed,
            **defaults | options,
        )
        return table.assign(training=training)

    def maps(self, run: cfinterp.Run) -> pd.DataFrame:
        """The linear probe on each layer and head, against the cycle."""
        sites = ["resid_post"] if run.config.model.recurrent else ["resid_post", "z"]
        features: dict[Site, Tensor] = {}
        for (site, layer), tensor in hooks.collect(
            run.model, self.batch, sites, "actions", max_bytes=2**35
        ).items():
            rows = tensor.flatten(0, 1)
            heads = enumerate(rows.unbind(1)) if site == "z" else [(None, rows)]
            features |= {Site(site, layer, head): part for head, part in heads}
        linear = paper_probes(int(self.bound.sum()), examples=self.scale.examples["main"])["linear"]
        return self.mediate(features, ["cycle"], probes={"linear": linear}, ranges=None)

    def curves(self, run: cfinterp.Run, steps: Iterable[int]) -> pd.DataFrame:
        """The paper's whole grid at each of these checkpoints."""
        tables = []
        for step in steps:
            working(f"Probing step {step}")
            features = self.layer_mean(cfinterp.load(run.path, step=step, device=run.model.device))
            both = (
                self.mediate(features, PAPER_BASELINES),
                self.mediate(features, ["cycle"], "no_dropout"),
            )
            tables.append(pd.concat(both).assign(step=step))
        return pd.concat(tables, ignore_index=True)


def spread_checkpoints(run: cfinterp.Run, count: int) -> list[int]:
    """The untrained model, and up to `count` - 1 checkpoints that end at the last."""
    later = run.checkpoints[1:]
    return sorted({0, *later[:: -max(1, round(len(later) / (count - 1)))][: count - 1]})
