"""A run's behaviour, heads and probes at each of its checkpoints."""

import math
from collections.abc import Iterator
from functools import partial

import pandas as pd
from rich.console import Console
from rich.progress import track

from cfinterp import hooks, probes
from cfinterp.errors import require
from cfinterp.tasks import Batch
from cfinterp.training import Run, load

COLUMNS = ["step", "measure", "line", "value", "low", "high"]
Row = tuple[str, str, float, float, float]


def emergence_curves(run: Run, seed: int = 0) -> pd.DataFrame:
    """Measure the behaviour, the head scores and a probe at every checkpoint, on the same prompts.

    The head scores are those of the task's first relation, or else the standard ones. The probe is
    a ridge probe for the task's first latent variable, after each layer.

    Args:
        run: A run that has checkpoints. A bundled run stores this table in place of them, as
            `run.curves("emergence")`.
        seed: Seeds the prompts and the intervals.

    Returns:
        The columns step, measure, line, value, low and high. `measure` is the quantity, such as
        "error" or "abduction score", and `line` is the predictor, head or layer that it is of.
    """
    require(run.checkpoints, f"{run.path} has no checkpoints. Give a folder from `cfinterp train`.")
    task = run.task
    batch = task.sample(1024, seed, task.typical_n)
    places = [name for name, latents in task.probe_targets(batch).items() if latents]
    place = "query" if "query" in places else next(iter(places), None)
    if place is not None:
        batch = batch[: max(256, len(batch) // batch.position(place).shape[1])]
    rows, console = [], Console(stderr=True)
    for step in track(
        run.checkpoints,
        "Checkpoints",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ):
        past = load(run.path, step=step, device=run.model.device)
        past = past if past.task == task else past.with_task(task)
        found = list(_behaviour(past, seed))
        if run.config.model.has_attention:
            found += _heads(past, batch[:128], seed)
        if place is not None:
            found += _probe(past, batch, place, seed)
        rows += [(step, *row) for row in found]
    return pd.DataFrame(rows, columns=COLUMNS).sort_values(
        "measure", key=lambda names: names != "error", kind="stable", ignore_index=True
    )


def _behaviour(run: Run, seed: int) -> Iterator[Row]:
    for name, figure in run.task.evaluate(partial(hooks.predict, run.model), 1024, seed).items():
        if name.endswith("error"):
            yield "error", name.removesuffix("error").rstrip("_") or "model", *figure
        elif name in ("slope", "accuracy", "correct") and not math.isnan(figure.value):
            yield "index slope" if name == "slope" else name, "model", *figure


def _heads(run: Run, batch: Batch, seed: int) -> Iterator[Row]:
    kinds = [batch.relations[0].kind] if batch.relations else None
    scores = hooks.head_scores(run.model, batch, kinds, seed=seed)
    for row in scores[~scores["kind"].isin(("copying", "duplicate_token"))].itertuples():
        yield f"{row.kind} score", f"head {row.layer}.{row.head}", row.score, row.low, row.high


def _probe(run: Run, batch: Batch, place: str, seed: int) -> Iterator[Row]:
    target, values = next(iter(run.task.probe_targets(batch)[place].items()))
    activations = hooks.collect(run.model, batch, "resid_post", place)
    found = probes.fit(activations, {target: values}, probe="ridge", seed=seed)
    for row in found.itertuples():
        yield f"probe for {target}", f"layer {row.layer}", row.score, row.low, row.high
    yield f"probe for {target}", "control", found["control"].max(), math.nan, math.nan
