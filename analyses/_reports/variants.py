"""Training a study's variants into a sweep folder, and measuring each run once."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import cfinterp
from cfinterp import Config, experiments, hooks, plots, tasks
from cfinterp.commands import announce
from cfinterp.files import write_atomic
from cfinterp.training import plan_sweep, run_name, spread_sizes

COLUMNS = ["task", "variant", "seed", "n", "mse", "low", "high"]
ABDUCTION = [f"{name}{end}" for name in ("share", "slope") for end in ("", "_low", "_high")]
METHOD = 2
"""Raise this when a measurement changes, so that those kept in sweep folders are taken again."""
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Variant:
    """One model of a study."""

    name: str
    config: Config
    task: str = "regression"
    """The `task` column: variants that share it share their reference predictors."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Further columns of its rows."""
    tests: Mapping[str, tasks.Task] | None = None
    """Tasks to evaluate it on, by `eval_distribution`, in place of its own."""
    search: bool = False
    """Whether its learning rates are searched for, in place of being the transformer's."""


@dataclass(frozen=True)
class Sweep:
    """Where and how a study trains. Its measurements are kept in the folder `measurements`."""

    root: Path
    device: str
    workers: int | None
    ray: str | None
    smoke: bool

    @property
    def prompts(self) -> int:
        """The number of prompts behind each error."""
        return 64 if self.smoke else 4096

    def train(self, configs: list[Config]) -> tuple[dict[str, str], float]:
        """Train what is unfinished. Returns each failed run's message, and the total seconds."""
        plan = plan_sweep(configs, self.root, device=self.device, workers=self.workers)
        seconds = plan["seconds"].sum()
        size, unit = next(
            u
            for u in ((3600, "hours"), (60, "minutes"), (1, "seconds"))
            if seconds >= 2 * u[0] or u[0] == 1
        )
        print(
            f"{len(plan)} runs, {(~plan['finished']).sum()} still to train. Estimated time on this "
            f"machine: about {seconds / size:,.0f} {unit}.",
            flush=True,
        )
        runs = cfinterp.sweep(
            configs, self.root, device=self.device, workers=self.workers, ray=self.ray
        ).set_index("run")
        failures = runs.loc[runs["status"] == "failed", "message"].to_dict()
        return failures, runs["seconds"].sum() if "seconds" in runs else 0

    def load(self, config: Config) -> cfinterp.Run:
        """The finished run of this config."""
        return cfinterp.load(self.root / run_name(config), device=self.device)

    def errors(self, run: cfinterp.Run, task: tasks.Task, n: int, seed: int) -> Rows:
        """A row for the model, which has no `variant`, and one for each reference predictor."""

        def measure() -> Rows:
            on_device = task.to(run.model.device)
            figures = on_device.evaluate(partial(hooks.predict, run.model), self.prompts, seed, n)
            own = {}
            if "share" in figures:
                own = dict(zip(ABDUCTION, (*figures["share"], *figures["slope"]), strict=True))
            return [
                (own if name == "error" else {"variant": name.removesuffix("_error")})
                | dict(zip(COLUMNS[4:], figure, strict=True))
                for name, figure in figures.items()
                if name.endswith("error")
            ]

        tested_on = run_name(run.config.override(task=task))
        return self._once(run, ["errors", tested_on, n, seed], measure)

    def measure(
        self, plan: Sequence[tuple[Variant, Config]], seed: int, mechanisms: bool
    ) -> dict[str, pd.DataFrame]:
        """The table `errors`, and `mechanisms` if it is asked for and the task is regression."""
        rows, parts = [], []
        for count, (variant, config) in enumerate(plan, start=1):
            announce(f"Measuring {variant.name}, seed {config.seed} ({count} of {len(plan)})")
            run = self.load(config)
            who = {"task": variant.task, "variant": variant.name, "seed": config.seed}
            rows += self._error_rows(variant, run, who, seed)
            if mechanisms and isinstance(run.task, tasks.Regression):
                found = self._once(run, ["mechanism", seed], partial(self._mechanism, run, seed))
                size = {"layers": config.model.n_layers, "model": config.model.kind}
                parts += [who | size | row for row in found]
        errors = pd.DataFrame(rows)
        errors = errors.drop_duplicates(
            errors.columns.intersection([*COLUMNS[:4], "eval_distribution"]), ignore_index=True
        )
        order = list(dict.fromkeys([*COLUMNS, *ABDUCTION, *errors.columns]))
        whole = dict.fromkeys(("seed", "parameters", "steps"), "Int64")
        tables = {"errors": errors.reindex(columns=order).astype(whole)}
        if parts:
            tables["mechanisms"] = pd.DataFrame(parts).astype({"layer": "Int64"})
        return tables

    def _error_rows(
        self, variant: Variant, run: cfinterp.Run, who: dict[str, Any], seed: int
    ) -> Rows:
        """The model's rows, and those of its references, which have no seed. All share their prompts."""
        own = who | {"steps": run.step, "parameters": run.model.n_parameters, **variant.columns}
        rows = []
        for distribution, task in (variant.tests or {"": run.task}).items():
            sizes = {*spread_sizes(task, 5), task.sizes[-1]}
            for n in sorted({15, 20, 25} if task.name == "sde" else sizes):
                where = {"task": variant.task, "n": n}
                where |= {"eval_distribution": distribution} if distribution else {}
                rows += [
                    where | ({} if "variant" in row else own) | row
                    for row in self.errors(run, task, n, seed)
                ]
        return rows

    def _mechanism(self, run: cfinterp.Run, seed: int) -> Rows:
        n = headline_size(run.task)
        found = experiments.compare_runs(
            [run], 16 if self.smoke else 256, n=n, variables=not self.smoke, seed=seed
        )
        table = found.table.drop(columns="run")
        table.insert(0, "n", n)
        return table.astype(object).where(table.notna(), float("nan")).to_dict("records")

    def _once(self, run: cfinterp.Run, what: list[Any], measure: Callable[[], Rows]) -> Rows:
        """Measure, unless these weights have been measured in this way before."""
        about = [*what, METHOD, self.prompts, run.model.device.type, plots.Report.versions()]
        digest = hashlib.sha256(json.dumps(about).encode())
        for weights in run.model.parameters():
            digest.update(weights.detach().float().cpu().numpy().tobytes())
        file = self.root / "measurements" / f"{run.path.name}-{digest.hexdigest()[:16]}.json"
        if not file.exists():
            write_atomic(file, json.dumps(measure()))
        return json.loads(file.read_bytes())


def headline_size(task: tasks.Task) -> int:
    """The size of prompt at which models are compared: the paper's where the task has it."""
    paper = 20 if task.name == "sde" else 35
    return paper if paper in task.sizes else task.sizes[-1]
