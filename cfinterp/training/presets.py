"""Named configs. docs/training.md says what each is for."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from cfinterp.errors import require, require_choice, unknown
from cfinterp.models import ModelConfig
from cfinterp.tasks import Confounder, GridWorld, LotkaVolterra, Mediator, Regression, Repeat
from cfinterp.tasks.graphs import GraphTask
from cfinterp.tasks.gridworld import BASELINES
from cfinterp.tasks.registry import make, task_names
from cfinterp.training.config import Config
from cfinterp.training.folder import RunFolder, read_config

_SMALL = ModelConfig(gated_mlp=True, mlp_ratio=1.5)
_REGRESSION = replace(_SMALL, embedding_init="sinusoidal")
_PAPER = ModelConfig(n_layers=12, n_heads=8, d_model=256, mlp_ratio=4.0, read_in="shared")
_PAPER_LOOP: dict[str, Any] = {
    "batch_size": 64,
    "optimizer": "adam",
    "lr": 1e-4,
    "beta2": 0.999,
    "weight_decay": 0.0,
    "warmup": 0,
    "decay": 0.0,
    "clip": None,
    "log_every": 1000,
}
_QUICK: dict[str, Any] = {
    "steps": 1900,
    "batch_size": 20,
    "lr": 0.005,  # at higher rates, some seeds never learn to look example z up
    "muon_lr": 0.006,
    "warmup": 100,
    "curriculum_pace": 2.0,
}
_FIRST_LOOP = {"batch_size": 16, "lr": 0.003, "muon_lr": 0.007}
_GRIDWORLD = Config(
    GridWorld(), replace(_SMALL, positions="rotary"), steps=8000, batch_size=12, log_every=500
)
_SDE = Config(
    LotkaVolterra(),
    replace(_SMALL, n_layers=3, read_in="shared"),  # so that one head can serve both species
    steps=24_000,
    batch_size=8,
    muon_lr=0.002,
    precision="float32",  # the drift is a hundredth of the state, about bfloat16's rounding
    log_every=1000,
)

PRESETS = {
    "regression-quick": Config(Regression(long_bias=1.0, first_noise=6.0), _REGRESSION).override(
        **_QUICK
    ),
    "regression": Config(
        Regression(n_max=50, groups=8, long_bias=1.0),
        _REGRESSION,
        steps=12_000,
        batch_size=12,
        log_every=500,
    ),
    "regression-5d": Config(
        Regression(dim=5, n_max=50, groups=8, long_bias=1.0, first_noise=6.0),
        replace(_REGRESSION, d_model=96, n_heads=6),
        steps=20_000,
        batch_size=12,
        log_every=500,
    ),
    "regression-paper": Config(
        Regression(
            dim=5,
            n_max=50,
            index_token="scalar",
            rescale=False,
            groups=1,
            group_size=1,
            paired_weight=0.0,
            weight_by_n=False,
            curriculum=False,
        ),
        _PAPER,
        steps=200_000,
        **_PAPER_LOOP,
    ),
    "confounder": Config(Confounder(), _REGRESSION, steps=6000, muon_lr=0.007, log_every=500),
    "mediator": Config(Mediator(), _REGRESSION, steps=6000, muon_lr=0.007, log_every=500),
    "repeat": Config(
        Repeat(), ModelConfig("attn_only", n_layers=2), steps=2000, batch_size=32, weight_decay=0.5
    ),
    "gridworld-quick": _GRIDWORLD.override(steps=3000),
    "gridworld": _GRIDWORLD,
    "gridworld-cycle": _GRIDWORLD.override(dynamics=BASELINES["cycle"]),
    "gridworld-synthesis": Config(
        GridWorld("synthesis", side=4, curriculum=True),
        _GRIDWORLD.model,
        steps=14_000,
        batch_size=32,
        log_every=1000,
    ),
    "gridworld-paper": Config(
        GridWorld("synthesis", n_pairs=5, action_weights=(5.0, 3.0, 3.0, 2.0, 2.0)),
        ModelConfig(n_layers=20, n_heads=16, d_model=1024, mlp_ratio=4.0, positions="rotary"),
        steps=80_000,
        **_PAPER_LOOP,
    ).override(batch_size=80, lr=5e-5, warmup=3000, decay=0.95, clip=1.0),
    "sde-quick": _SDE.override(steps=9000),
    "sde": _SDE,
    "sde-attention-only": _SDE.override(kind="attn_only", n_layers=8, n_heads=1, steps=12_000),
    "sde-paper": Config(
        LotkaVolterra(
            dim=5,
            n_min=2,
            n_max=40,
            lengths="poisson",
            alignment="absolute",
            learned_delimiter=False,
            recipe=False,
        ),
        _PAPER,
        steps=10_000,
        **_PAPER_LOOP,
    ),
}


def with_first_recipe(
    config: Config, named: Collection[str] = (), like: Collection[Config] | None = None
) -> Config:
    """`config` with the first recipe's values where it has those of the present one.

    Fields that are `named` are the user's own choice and stay. With `like`, which are stored runs,
    a field changes only if that brings the config closer to the nearest of them.
    """
    if isinstance(config.task, Regression):
        now, then = _QUICK, _FIRST_LOOP | {"steps": 3000, "warmup": 50, "curriculum_pace": 1.0}
    elif isinstance(config.task, GraphTask):
        now, then = GraphTask.training_options(config.task), _FIRST_LOOP | {"steps": 4000}
    else:
        return config
    asked, chosen = vars(config.task) | vars(config), {n.removeprefix("task.") for n in named}
    changed = [name for name in then if asked[name] == now.get(name) and name not in chosen]
    if like is not None:
        stored = [vars(c.task) | vars(c) for c in like if c.task.name == config.task.name]
        apart = [
            {name: each[name] for name in then if each[name] != asked[name]} for each in stored
        ]
        nearest = min(
            apart,
            key=lambda own: (sum(n not in changed or own[n] != then[n] for n in own), len(own)),
            default={},
        )
        changed = [name for name in changed if nearest.get(name) == then[name]]
    return config.override(**{name: then[name] for name in changed}) if changed else config


def warn_of_first_recipe(folder: Path, first: Config, asked: Config) -> None:
    """Say which settings a folder keeps, since they are not the ones that it was given."""
    warnings.warn(
        f"{folder} was begun with the first recipe and keeps it: "
        f"{'; '.join(first.differences(asked))}. For the present recipe, choose another folder.",
        stacklevel=4,
    )


def resolve_config(
    config: Config | str | Path, recipe: Literal["present", "first"] = "present"
) -> Config:
    """Find the config that a name or a path stands for.

    Args:
        config: A config, the name of a preset or a task, a JSON file or a run folder.
        recipe: With "first", `regression-quick` and a graph's task take more steps on smaller
            batches, as the runs of the stored studies did.

    Returns:
        The config.
    """
    require_choice("recipe", recipe, ("present", "first"))
    if recipe == "first":
        return with_first_recipe(resolve_config(config))
    if isinstance(config, Config):
        return config
    if isinstance(config, str) and config in PRESETS:
        require(
            config not in task_names() or PRESETS[config].task.name == config,
            f"{config!r} names both a preset and a task of yours. Give the task another name.",
        )
        return PRESETS[config]
    if isinstance(config, str) and config in task_names():
        task = make(config)
        return Config(task, _SMALL).override(**task.training_options())
    if config == "equality":  # no preset, since a user's own task may well have this name
        return resolve_config("hierarchical_equality")
    path = Path(config).expanduser()
    if path.is_file():
        return read_config(path)
    if path.is_dir():
        return RunFolder(path).config()
    raise unknown(
        "preset",
        str(config),
        PRESETS,
        "Or give a config file, a run folder, or the name of a task of your own with --plugin FILE.",
    )
