"""Probing a model for the true latent variables of its task, everywhere at once."""

from typing import Any

import pandas as pd
import torch

from cfinterp import hooks, probes
from cfinterp.activations import Activations
from cfinterp.errors import require
from cfinterp.experiments.subject import working_sites
from cfinterp.hooks.core.repeats import prompt_groups
from cfinterp.models import Adapter
from cfinterp.tasks import Batch
from cfinterp.training import Run


def probe_latents(
    run: Run | Any, batch: Batch, *, probe: str | None = None, seed: int = 0
) -> pd.DataFrame:
    """Probe the embedding and every layer, head and MLP for each of the task's latent variables.

    Args:
        run: A run, or a TransformerLens model. Only the parts that the model has are probed.
        batch: Prompts from `task.sample`. The task's `probe_targets` names the latents and the
            positions at which to probe for them.
        probe: As in `probes.fit`; by default ridge for real values and logistic for classes.
        seed: Seeds the split, the control and the intervals.

    Returns:
        The table of `probes.fit`, with a row for each site, position and latent, and the column
        `validation` to choose among them by.

    Example:
        >>> import cfinterp
        >>> run = cfinterp.load("regression")
        >>> table = probe_latents(run, run.task.sample(200, n=3))
        >>> bool(table.query("target == 'theta' and position == 'query'")["score"].max() > 0.9)
        True
    """
    model, task = (run.model, run.task) if isinstance(run, Run) else (run, batch.task)
    require(task is not None, "Draw the prompts with `task.for_model(model).sample`.")
    targets = {name: each for name, each in task.probe_targets(batch).items() if each}
    require(
        targets,
        f"The {task.name} task has nothing to probe. Give its batches latents and positions.",
    )
    sites = working_sites(Adapter(model), ("resid_pre", "z", "mlp_out", "resid_post"))
    whole = hooks.collect(model, batch, sites, torch.cat(list(map(batch.position, targets)), 1))
    tables, start, groups = [], 0, prompt_groups(batch)
    for name, latents in targets.items():
        width = batch.position(name).shape[1]
        own = slice(start, start + width) if batch.positions[name].ndim > 1 else start
        start += width
        # Only layer 0's resid_pre is not also a resid_post.
        kept = {key: t[:, own] for key, t in whole.items() if key[0] != "resid_pre" or key[1] == 0}
        here = Activations(kept, whole.mask[:, own], name)
        tables.append(
            probes.fit(here, latents, probe=probe, groups=groups, validation=True, seed=seed)
        )
    return pd.concat(tables, ignore_index=True)


def locate_latents(
    trained: pd.DataFrame, untrained: pd.DataFrame, margin: float = 0.1
) -> pd.DataFrame:
    """Say where in the residual stream each latent variable can be read, and where it is read best.

    Args:
        trained: The table of `probe_latents` for a run.
        untrained: The same for `run.untrained()`.
        margin: How far a probe's interval must lie above both its control and the untrained score.

    Returns:
        The trained model's rows for the residual stream, by depth. `blocks` counts the layers passed,
        `after` names the last, and `untrained` is the other table's score. `decodable` rows clear the
        control, and `readable` ones the untrained model too. `first` marks each target's earliest
        readable row at each position. `best` marks its row with the highest `validation` score, so
        that the rows which choose the place are not those that score it.
    """
    keys = ["target", "position", "site", "layer"]
    table = trained[trained["site"].str.startswith("resid")]
    table = table.join(
        untrained[untrained["head"].isna()].set_index(keys)["score"].rename("untrained"), on=keys
    )
    late = table["site"] == "resid_post"
    table["blocks"] = table["layer"] + late
    table["after"] = ("layer " + table["layer"].astype(str)).where(late, "embedding")
    table = table.sort_values("blocks", kind="stable", ignore_index=True)
    table["decodable"] = table["low"] > table["control"] + margin
    table["readable"] = table["low"] > table[["control", "untrained"]].max(axis=1) + margin
    table["first"] = table["readable"] & ~table.duplicated(["target", "position", "readable"])
    ranked = table.sort_values("validation", ascending=False, kind="stable")
    return table.assign(best=~ranked.duplicated("target"))
