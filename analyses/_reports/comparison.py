"""What the ablation studies share: train the variants at a scale, or draw the stored tables."""

import datetime
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from analyses._reports.introduction import new_report
from analyses._reports.learning_rates import search_learning_rates
from analyses._reports.study import StudyOptions
from analyses._reports.subject import quick_config
from analyses._reports.variants import Sweep
from analyses._reports.variants import Variant as Variant
from analyses._reports.verdicts import TERMS, how_claims_are_judged
from cfinterp import Config, plots, tasks
from cfinterp.devices import describe_device, resolve_device
from cfinterp.errors import require
from cfinterp.training import PRESETS, resolve_config, run_name

STORED = Path(__file__).parents[1] / "stored"
PAPER = '"Counterfactual reasoning: an analysis of in-context emergence"'
TYPES = {"seed": "Int64", "layer": "Int64", "heads": str}
Tables = dict[str, pd.DataFrame]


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


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Options):
    """Options of this study."""

    task: str | None = None
    """Train on this task, such as confounder or one from --plugin, in place of the paper's."""


def base_config(scale: str, task: str = "regression") -> Config:
    """The full transformer at this scale. Smoke is far too short to learn anything."""
    if scale != "paper":
        config = resolve_config(quick_config(task), recipe="first")  # that of the stored tables
    elif f"{task}-paper" in PRESETS:
        config = PRESETS[f"{task}-paper"]
    else:
        config = PRESETS["regression-paper"].override(task=tasks.make(task))
    if scale == "smoke":
        return config.override(steps=8, d_model=16, batch_size=4, checkpoints=1)
    return config.override(checkpoints=1)


def comparison(
    name: str,
    title: str,
    question: str,
    options: Options,
    variants: Callable[[str], list[Variant]],
    seeds: int,
    mechanisms: bool = False,
) -> tuple[plots.Report, pd.DataFrame]:
    """The study's table of errors, and a report that holds its tables and says where they came from."""
    task = options.task if isinstance(options, TaskOptions) else None
    if options.scale is None:
        asked = options.seed or options.seeds or options.runs or options.workers or options.ray
        require(
            not (asked or task),
            "The stored results are fixed. To train with these options, add --scale.",
        )
        files = sorted((STORED / name).glob("*.csv"))
        tables = {file.stem: pd.read_csv(file, dtype=TYPES) for file in files}
        origin = json.loads((STORED / name / "provenance.json").read_bytes())
    else:
        models = variants(options.scale)
        tables, origin = _measure(options, options.scale, models, seeds, mechanisms)
    count = len(origin["seeds"])
    report = new_report(
        title,
        f"{origin['scale']} scale, seed{'s' if count > 1 else ''} {', '.join(map(str, origin['seeds']))}; "
        f"{origin['hardware']}; {origin['date']}",
        base_config(origin["scale"], task or "regression").task,
    )
    report.define(TERMS)
    borrowed = ", and are tested here on another task" if task not in (None, "regression") else ""
    report.introduce(
        f"{question} The claims are from the paper {PAPER}{borrowed}. "
        + how_claims_are_judged(count, origin["scale"])
    )
    if options.scale is None:
        report.findings.append(
            f"These are stored results at the {origin['scale']} scale. To recompute them, run "
            f"`python -m analyses.{name} --scale {origin['scale']} --seeds {count}`."
        )
    if origin["scale"] == "smoke":
        report.warn("The smoke scale only checks that the study runs. Its figures mean nothing.")
    for failure in origin["failed"]:
        report.warn(f"Left out, because it failed: {failure}")
    report.tables |= tables
    report.results |= {"stored": options.scale is None, "provenance": origin, "claims": []}
    return report, tables["errors"]


def _measure(
    options: Options, scale: str, variants: list[Variant], default_seeds: int, mechanisms: bool
) -> tuple[Tables, dict[str, Any]]:
    count = options.seeds if options.seeds is not None else default_seeds if scale == "quick" else 1
    require(1 <= count <= 100, f"--seeds must be from 1 to 100, not {count}.")
    seeds = list(range(options.seed, options.seed + count))
    shared = options.out.parent == Path("reports")
    root = options.runs or (options.out.parent if shared else options.out) / "runs"
    # Starting a process takes longer than a smoke run.
    workers = options.workers or (1 if scale == "smoke" and not options.ray else None)
    sweep = Sweep(root, options.device, workers, options.ray, smoke=scale == "smoke")

    searched = {}
    if any(variant.search for variant in variants):
        variants, searched["learning_rates"] = search_learning_rates(sweep, variants, seeds)
    plan = [(variant, variant.config.override(seed=s)) for variant in variants for s in seeds]
    failures, seconds = sweep.train([config for _, config in plan])
    failed = [
        f"{variant.task} {variant.name}, seed {config.seed}. {failures[run_name(config)]}"
        for variant, config in plan
        if run_name(config) in failures
    ]
    finished = [(variant, config) for variant, config in plan if run_name(config) not in failures]
    require(finished, f"Every run failed. The first: {failed[0] if failed else ''}")
    return sweep.measure(finished, options.seed, mechanisms) | searched, {
        "scale": scale,
        "seeds": seeds,
        "prompts": sweep.prompts,
        "failed": failed,
        "training_seconds": round(seconds),
        "hardware": "a Ray cluster"
        if options.ray
        else describe_device(resolve_device(options.device)),
        "device": str(resolve_device(options.device)),
        "date": datetime.date.today().isoformat(),
        "versions": plots.Report.versions(),
        "configs": {
            f"{v.task}/{v.name}/{run_name(v.config)}": v.config.to_dict() for v in variants
        },
    }
