"""Following the indexed example of a regression prompt through the heads to the prediction."""

import pandas as pd
import torch.nn.functional as F

from cfinterp import hooks
from cfinterp.devices import seeded
from cfinterp.errors import InputError
from cfinterp.tasks import Batch, Regression, Relation, draws
from cfinterp.training import Run

STEPS = (
    ("bind", "y_z", "x_z", "x_z"),
    ("fetch_y", "index", "y_z", "y_z"),
    ("fetch_y", "query", "y_z", "y_z"),
    ("fetch_x", "index", "x_z", "x_z"),
    ("fetch_x", "query", "x_z", "x_z"),
    ("carry", "query", "index", "y_z"),
)
"""Each step's role, the token where the head acts, the token that it reads, and what it moves."""
COLUMNS = ["role", "layer", "head", "position", "key", "changed", "attention", "chance"]
CANDIDATE = 0.2
"""How far above chance a head's attention must be for the head to be tested."""
NUDGE = 0.3
"""The standard deviation of the change in x_z, small enough to leave the example plausible."""


def trace_abduction(
    run: Run, prompts: int = 128, *, n: int | None = None, seed: int = 0
) -> pd.DataFrame:
    """Find the heads that move the indexed example (x_z, y_z) to the prediction, and test each.

    There are four roles. A `bind` head copies x_z to the token y_z. A `fetch_y` or `fetch_x` head
    reads y_z or x_z from the index token or the query. A `carry` head reads the index token from
    the query. A head is a candidate if its attention fits the role. To test it, x_z or y_z is
    changed in a copy of the prompt, and that head's output at that one token is patched in.

    Args:
        run: A run of the regression task whose model has attention.
        prompts: The number of prompts.
        n: The number of examples in each; by default the task's typical one.
        seed: Seeds the prompts and the intervals.

    Returns:
        One row for each candidate and role, the largest effect of each role first. `attention` is
        from the token `position` to the token `key`, beside its `chance` level. `effect`, with
        `low` and `high`, is the share of the model's response to the `changed` value that passes
        through the head there: 1 if all of it does, and 0 if none.

    Example:
        >>> import cfinterp
        >>> steps = trace_abduction(cfinterp.load("regression"), 32, n=12)
        >>> steps[steps["effect"] > 0.5][["role", "layer", "head"]].values.tolist()
        [['bind', 0, 0], ['fetch_y', 1, 0], ['carry', 3, 3]]
    """
    task = run.task
    if not isinstance(task, Regression) or not run.config.model.has_attention:
        raise InputError(
            f"Tracing abduction needs a model with attention on the regression task, not "
            f"{run.config.model.kind} layers on {task.name}."
        )
    _, base, other_noise, _ = task.pairs(prompts, "u_z", seed, n)
    changed = {"y_z": other_noise, "x_z": nudge_x(task, base, seed)}
    relations = tuple(Relation(f"{role} {at}", at, key) for role, at, key, _ in STEPS)
    scores = hooks.head_scores(
        run.model, base.replace(relations=relations), [each.kind for each in relations], seed=seed
    )
    scores = scores[scores["score"] >= scores["chance"] + CANDIDATE]
    tables = []
    for role, at, key, value in STEPS:
        found = scores[scores["kind"] == f"{role} {at}"].rename(columns={"score": "attention"})
        if found.empty:
            continue
        effects = hooks.patch(
            run.model,
            base,
            changed[value],
            by="head",
            positions=at,
            layers=found["layer"].unique().tolist(),
            direction="noise",
            seed=seed,
        )
        found = found.assign(role=role, position=at, key=key, changed=value)[COLUMNS]
        tables.append(found.merge(effects[["layer", "head", "effect", "low", "high"]]))
    if not tables:
        return pd.DataFrame(columns=[*COLUMNS, "effect", "low", "high"])
    table = pd.concat(tables).sort_values("effect", ascending=False)
    order = [step[0] for step in STEPS].index
    return table.sort_values(
        "role", key=lambda roles: roles.map(order), kind="stable", ignore_index=True
    )


def nudge_x(task: Regression, batch: Batch, seed: int) -> Batch:
    """The same prompts with x_z a little changed, and y_z as it was."""
    x, y, z, x_cf = (batch.latents[name] for name in ("x", "y", "z", "x_cf"))
    shift = NUDGE * draws.normal(seeded("nudge", seed, device=x.device), len(x), 1, task.dim)
    return task.prompt(x=x + shift * F.one_hot(z, x.shape[1])[..., None], y=y, z=z, x_cf=x_cf)
