"""Removing heads, attention layers and MLPs: for a block of code, or each head in turn."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp.errors import InputError, require, require_choice
from cfinterp.hooks.collection import Key, collect, stream
from cfinterp.hooks.edits import Edit
from cfinterp.hooks.replay import Metric, checked, replays
from cfinterp.hooks.sites import Head, check_heads, check_layers, check_sites, hook_name
from cfinterp.models import Model
from cfinterp.models.lens import Lens, attached
from cfinterp.models.model import RUNNING
from cfinterp.models.running import Prompts, as_batch, lens_of
from cfinterp.stats import mean_interval


class _Replacements:
    """What stands in for each ablated activation."""

    def __init__(
        self,
        model: Model | Lens,
        keys: list[Key],
        mode: str,
        reference: Prompts | None,
        by_position: bool,
    ) -> None:
        require_choice("mode", mode, ("zero", "mean", "resample"))
        require(mode == "mean" or not by_position, 'by_position applies to mode="mean" only.')
        self.mode, self.aligned = mode, by_position or mode == "resample"
        self.values = dict.fromkeys(keys, torch.zeros(()))
        if mode == "zero":
            require(reference is None, 'mode="zero" takes no reference; use "mean" or "resample".')
            return
        if reference is None:
            raise InputError(f'mode="{mode}" needs reference=, a batch of prompts to draw on.')
        self.reference = prompts = as_batch(model, reference)
        for site in {site for site, _ in keys}:
            layers = [layer for other, layer in keys if other == site]
            if mode == "resample":
                self.values |= collect(model, prompts, site, layers=layers)
                continue
            for part in stream(model, prompts, site, layers=layers):
                self.values |= {key: self.values[key] + t.float().sum(0) for key, t in part.items()}
        if mode == "mean":
            counts = prompts.real_tokens.sum(0)
            for key, total in self.values.items():
                each = counts.to(total.device).view(-1, *[1] * (total.ndim - 1))
                self.values[key] = (
                    total / each.clamp_min(1) if by_position else total.sum(0) / each.sum()
                )

    def get(
        self, key: Key, rows: Int[Tensor, " batch"], real: Shaped[Tensor, "batch pos"]
    ) -> Float[Tensor, "..."]:
        """The stand-in for the prompts numbered `rows`, whose real tokens are `real`."""
        if not self.aligned:
            return self.values[key]
        known, rows = self.reference.real_tokens.to(real.device), rows.to(real.device)
        require(
            real.shape[1] == known.shape[1],
            f"The reference has {known.shape[1]} positions and the prompts have {real.shape[1]}. "
            "Give a reference of the same length, or use the mean over all positions.",
        )
        if self.mode == "resample":
            require(
                rows.max() < len(known),
                f"Resampling needs a reference prompt for every prompt, and has only {len(known)}.",
            )
        covered = known[rows] if self.mode == "resample" else known.any(0)
        require(
            (covered | ~real).all(),
            "The reference has padding where a prompt has a token. Give prompts of equal length.",
        )
        return self.values[key][rows] if self.mode == "resample" else self.values[key]


@contextlib.contextmanager
def ablate(
    model: Model | Lens,
    heads: Iterable[Head] = (),
    *,
    attention: Iterable[int] = (),
    mlps: Iterable[int] = (),
    mode: str = "zero",
    reference: Prompts | None = None,
    by_position: bool = False,
) -> Iterator[None]:
    """Inside the block, the model runs without these heads, attention layers and MLPs.

    Heads are replaced at `z`, MLPs at `mlp_out`: by zero; by their mean over the reference's
    tokens, or over its prompts alone if `by_position`; or, in prompt i, by their value in the
    reference's prompt i.
    """
    lens = lens_of(model)
    chosen = check_heads(lens, heads)
    chosen += [
        (layer, head) for layer in check_layers(lens, attention) for head in range(lens.cfg.n_heads)
    ]
    parts: dict[Key, list[int] | None] = {
        ("z", layer): [head for other, head in chosen if other == layer] for layer, _ in chosen
    }
    parts |= {("mlp_out", layer): None for layer in check_layers(lens, mlps)}
    check_sites(lens, {site for site, _ in parts})
    replacements = _Replacements(model, list(parts), mode, reference, by_position)

    def hook_for(key: Key) -> Callable[..., Tensor]:
        def replace(
            activation: Float[Tensor, "batch ..."], hook: Any
        ) -> Float[Tensor, "batch ..."]:
            chunk = RUNNING.get()
            rows = torch.arange(len(activation)) if chunk is None else chunk.numbers
            # In a call made straight to the lens, the padding is unknown.
            real = (
                activation.new_zeros(activation.shape[:2]).bool()
                if chunk is None
                else chunk.real_tokens
            )
            return Edit(*key, replacements.get(key, rows, real), parts[key]).apply(activation)

        return replace

    with attached(lens, [(hook_name(*key), hook_for(key)) for key in parts]):
        yield


def ablation_sweep(
    model: Model | Lens,
    batch: Prompts,
    metric: Metric | None = None,
    *,
    heads: Iterable[Head] | None = None,
    mode: str = "zero",
    reference: Prompts | None = None,
    by_position: bool = False,
    attention_mask: Shaped[Tensor, "..."] | None = None,
    max_bytes: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Ablate each head in turn. A row a head: layer, head, effect, low, high, baseline.

    `effect` is the rise in the metric over its `baseline`, with a paired 95% interval over
    prompts. The default metric is the error, so a larger effect is more harm.
    """
    prompts, measure = as_batch(model, batch, attention_mask), checked(metric)
    chosen = check_heads(lens_of(model), heads)
    require(chosen, "heads is empty; give at least one, or None for all.")
    keys = list(dict.fromkeys(("z", layer) for layer, _ in chosen))
    replacements = _Replacements(model, keys, mode, reference, by_position)
    intact, ablated = [], []
    for replay in replays(model, prompts, max_bytes):
        chunk = replay.chunk
        values = {key: replacements.get(key, chunk.numbers, chunk.real_tokens) for key in keys}
        intact.append(measure(replay.outputs, chunk))
        cells = [[Edit("z", layer, values["z", layer], [head])] for layer, head in chosen]
        ablated.append(replay.measure(cells, measure))
    scored = (prompts.total_weights > 0) | (metric is not None)  # an error needs something to read
    require(scored.any(), "No prompt has a target to score. Give longer prompts, or a metric.")
    baseline, after = (torch.cat(part)[scored.to(part[0].device)] for part in (intact, ablated))
    effect, low, high = mean_interval(after - baseline[:, None], seed).numpy()
    table = pd.DataFrame(chosen, columns=["layer", "head"])
    return table.assign(effect=effect, low=low, high=high, baseline=baseline.mean().item())
