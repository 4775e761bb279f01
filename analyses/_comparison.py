"""What the ablation studies share: train the variants at a scale, or draw the stored table."""

import datetime
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd

import cfinterp
from analyses._study import StudyOptions
from cfinterp import Config, plots
from cfinterp.commands import working
from cfinterp.devices import describe_device, resolve_device
from cfinterp.errors import require
from cfinterp.plots.report import installed_versions
from cfinterp.tasks import Task
from cfinterp.training import PRESETS
from cfinterp.training.evaluation import spread_sizes
from cfinterp.training.sweeps import is_finished, run_name
from cfinterp.training.workers import estimate_seconds, slots

STORED = Path(__file__).parent / "stored"
COLUMNS = ["task", "variant", "seed", "n", "mse", "low", "high"]
ABDUCTION = [f"{name}{end}" for name in ("share", "slope") for end in ("", "_low", "_high")]


@dataclass(frozen=True, kw_only=True)
class Options(StudyOptions):
    """Options of this study."""

    scale: Literal["smoke", "quick", "paper"] | None = None
    """Train at this scale. By default the stored quick results are drawn, and nothing is trained."""
    seeds: int | None = None
    """How many seeds to train, counted from --seed. The study has a default."""
    runs: Path | None = None
    """The sweep folder. Studies share reports/runs; with another --out it is OUT/runs."""
    workers: int | None = None
    """Runs that train at once: by default one a core, or four a GPU."""
    ray: str | None = None
    """The address of a Ray cluster to train on."""


@dataclass(frozen=True)
class Variant:
    """One model of a study."""

    name: str
    config: Config
    task: str = "regression"
    """The `task` column: variants that share it share their reference predictors."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Further columns of its rows."""
    tests: Mapping[str, Task] | None = None
    """Tasks to evaluate it on, by `eval_distribution`, in place of its own."""


def base_config(scale: str, task: str = "regression") -> Config:
    """The full transformer at this scale. Smoke is far too short to learn anything."""
    config = PRESETS[f"{task}-{'paper' if scale == 'paper' else 'quick'}"]
    if scale == "smoke":
        return config.override(steps=8, d_model=16, batch_size=4, checkpoints=1)
    return config.override(checkpoints=1)


def comparison(
    name: str, title: str, options: Options, variants: Callable[[str], list[Variant]], seeds: int
) -> tuple[plots.Report, pd.DataFrame]:
    """The study's table of errors, and a report that says where the table came from."""
    if options.scale is None:
        asked = options.seed or options.seeds or options.runs or options.workers or options.ray
        require(
            not asked, "The stored results are fixed. To train with these options, add --scale."
        )
        errors = pd.read_csv(STORED / name / "errors.csv", dtype={"seed": "Int64"})
        origin = json.loads((STORED / name / "provenance.json").read_bytes())
    else:
        errors, origin = _measure(options, options.scale, variants(options.scale), seeds)
    report = plots.Report(
        title,
        f"{origin['scale']} scale, seeds {', '.join(map(str, origin['seeds']))}; "
        f"{origin['hardware']}; {origin['date']}",
    )
    if options.scale is None:
        report.findings.append(
            f"These are stored results at the {origin['scale']} scale. To recompute them, run "
            f"`python -m analyses.{name} --scale {origin['scale']}`."
        )
    if origin["scale"] == "smoke":
        report.warn("The smoke scale only checks that the study runs. Its figures mean nothing.")
    for failure in origin["failed"]:
        report.warn(f"Left out, because it failed: {failure}")
    report.tables["errors"] = errors
    report.results |= {"stored": options.scale is None, "provenance": origin, "claims": []}
    return report, errors


def _measure(
    options: Options, scale: str, variants: list[Variant], default_seeds: int
) -> tuple[pd.DataFrame, dict[str, Any]]:
    count = options.seeds if options.seeds is not None else default_seeds if scale == "quick" else 1
    require(1 <= count <= 100, f"--seeds must be from 1 to 100, not {count}.")
    seeds = list(range(options.seed, options.seed + count))
    shared = options.out.parent == Path("reports")
    root = options.runs or (options.out.parent if shared else options.out) / "runs"
    plan = [(variant, variant.config.override(seed=s)) for variant in variants for s in seeds]
    # Starting a process takes longer than a smoke run.
    workers = options.workers or (1 if scale == "smoke" and not options.ray else None)
    _announce([config for _, config in plan], root, options, workers)
    runs = cfinterp.sweep(
        [config for _, config in plan],
        root,
        device=options.device,
        workers=workers,
        ray=options.ray,
    ).set_index("run")

    working("Evaluating")
    rows, failed, prompts = [], [], 64 if scale == "smoke" else 4096
    for variant, config in plan:
        outcome = runs.loc[run_name(config)]
        if outcome["status"] == "failed":
            failed.append(
                f"{variant.task} {variant.name}, seed {config.seed}. {outcome['message']}"
            )
        else:
            run = cfinterp.load(root / run_name(config), device=options.device)
            rows += _rows(variant, run, prompts, options.seed)
    require(rows, f"Every run failed. The first: {failed[0] if failed else ''}")
    errors = pd.DataFrame(rows).drop_duplicates(ignore_index=True)
    order = list(dict.fromkeys([*COLUMNS, *ABDUCTION, *errors.columns]))
    whole = dict.fromkeys(("seed", "parameters", "steps"), "Int64")
    return errors.reindex(columns=order).astype(whole), {
        "scale": scale,
        "seeds": seeds,
        "prompts": prompts,
        "failed": failed,
        "training_seconds": round(runs["seconds"].sum()),
        "hardware": "a Ray cluster"
        if options.ray
        else describe_device(resolve_device(options.device)),
        "date": datetime.date.today().isoformat(),
        "versions": installed_versions(),
        "configs": {
            f"{v.task}/{v.name}/{run_name(v.config)}": v.config.to_dict() for v in variants
        },
    }


def _announce(configs: list[Config], root: Path, options: Options, workers: int | None) -> None:
    left = [config.override(seed=0) for config in set(configs) if not is_finished(config, root)]
    at_once = len(slots(options.device, workers, 4))
    each = {config: estimate_seconds(config, options.device, at_once) for config in set(left)}
    seconds = sum(map(each.__getitem__, left))
    size, unit = next(
        u
        for u in ((3600, "hours"), (60, "minutes"), (1, "seconds"))
        if seconds >= 2 * u[0] or u[0] == 1
    )
    print(
        f"{len(set(configs))} runs, {len(left)} still to train. Estimated time on this machine: "
        f"about {seconds / size:,.0f} {unit}.",
        flush=True,
    )


def _rows(variant: Variant, run: cfinterp.Run, prompts: int, seed: int) -> list[dict[str, Any]]:
    """The model's rows, and those of its references, which have no seed. All share their prompts."""

    rows = []
    for distribution, task in (variant.tests or {"": run.task}).items():
        sizes = {*spread_sizes(task, 5), task.sizes[-1]}
        for n in sorted({15, 20, 25} if task.name == "sde" else sizes):
            figures = task.to(run.model.device).evaluate(run.model.read_unhooked, prompts, seed, n)
            where = {"task": variant.task, "n": n}
            where |= {"eval_distribution": distribution} if distribution else {}
            own = {"variant": variant.name, "seed": run.config.seed, "steps": run.step}
            own |= {"parameters": run.model.n_parameters, **variant.columns}
            if "share" in figures:
                own |= dict(zip(ABDUCTION, (*figures["share"], *figures["slope"]), strict=True))
            for name, figure in figures.items():
                if name.endswith("error"):
                    who = own if name == "error" else {"variant": name.removesuffix("_error")}
                    rows.append(where | who | dict(zip(COLUMNS[4:], figure, strict=True)))
    return rows
