"""Removing heads, neurons, attention layers and MLPs: for a block of code, or each in turn."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp import metrics
from cfinterp.activations import Activations
from cfinterp.errors import InputError, require, require_choice
from cfinterp.hooks.core.collection import collect, stream
from cfinterp.hooks.core.interventions import Intervention, intervening
from cfinterp.hooks.core.positions import Positions, locate, resolve_positions
from cfinterp.hooks.core.repeats import pooled
from cfinterp.hooks.core.sites import (
    Head,
    Key,
    Site,
    by_layer,
    check_heads,
    check_layers,
    check_site,
    check_sites,
    index_pairs,
)
from cfinterp.hooks.core.sweeps import sweep
from cfinterp.models import Adapter, Model
from cfinterp.models.prompts import Prompts
from cfinterp.models.seam.lens import Lens
from cfinterp.stats import caveat, mean_interval, ratio_interval
from cfinterp.tasks import Batch, Pairs

Mode = Literal["zero", "mean", "resample"]


class Replacements:
    """What stands in for the activation at each of `sites`."""

    def __init__(
        self,
        adapter: Adapter,
        sites: list[Site],
        mode: Mode,
        reference: Prompts | Activations | None,
        by_position: bool,
    ) -> None:
        require_choice("mode", mode, ("zero", "mean", "resample"))
        require(mode == "mean" or not by_position, 'by_position applies to mode="mean" only.')
        check_sites(adapter, {site.name for site in sites})
        for site in sites:
            check_site(adapter, site)
        self.mode, self.by_position = mode, by_position
        self.values: dict[Key, Tensor] = {}
        if mode == "zero":
            require(reference is None, 'mode="zero" takes no reference; use "mean" or "resample".')
            return
        if reference is None:
            raise InputError(f'mode="{mode}" needs reference=, a batch of prompts to draw on.')
        if isinstance(reference, Activations):
            keys = {site.key for site in sites}
            require(
                reference.position == "all" and keys <= set(reference),
                f"The reference needs {sorted(keys)} at all positions, and is {reference}. Collect "
                "those sites without `positions`, or give the prompts themselves.",
            )
            self.known = reference.mask.to(adapter.device)
            self._add({key: reference[key].to(adapter.device) for key in keys})
        else:
            prompts = adapter.as_batch(
                reference.source if isinstance(reference, Pairs) else reference
            )
            self.known = prompts.real_tokens.to(adapter.device)
            for name in dict.fromkeys(site.name for site in sites):
                layers = [site.layer for site in sites if site.name == name]
                if mode == "resample":
                    self._add(collect(adapter.model, prompts, name, layers=layers))
                    continue
                for part in stream(adapter.model, prompts, name, layers=layers):
                    self._add(part)
        for key, total in self.values.items() if mode == "mean" else ():
            each = self.known.sum(0).view(-1, *[1] * (total.ndim - 1))
            mean = total / each.clamp_min(1) if by_position else total.sum(0, True) / each.sum()
            self.values[key] = mean[None]

    def _add(self, part: Mapping[Key, Tensor]) -> None:
        """Keep these activations to resample from, or add them to the sums that become means."""
        if self.mode == "mean":
            part = {k: self.values.get(k, 0) + t.float().sum(0) for k, t in part.items()}
        self.values |= part

    def lent(self, prompts: Batch) -> list[Batch]:
        """Under resampling, what tells apart the reference rows that these prompts are given."""
        if self.mode != "resample":
            return []
        first = next(iter(self.values.values()))[: len(prompts)].flatten(2)[..., :2]
        return [Batch(inputs=first, read_at=prompts.read_at)]

    def at(self, site: Site) -> Intervention:
        """The ablation of one of the sites."""
        return Intervention(site, partial(self._value, site))

    def _value(self, site: Site, _: Tensor, chunk: Batch) -> Float[Tensor, "..."]:
        if self.mode == "zero":
            return torch.zeros((), device=chunk.inputs.device)
        whole, real = self.values[site.key], chunk.real_tokens
        if self.mode == "resample" or self.by_position:
            require(
                real.shape[1] == self.known.shape[1],
                f"The reference has {self.known.shape[1]} positions and the prompts have "
                f"{real.shape[1]}. Give a reference of the same length, or use the mean over all "
                "positions.",
            )
            covered = self.known.any(0)
            if self.mode == "resample":
                require(
                    chunk.numbers.max() < len(whole),
                    f"Resampling needs a reference prompt for every prompt, and has only {len(whole)}.",
                )
                if (total := chunk.total or len(chunk)) < len(whole):
                    warnings.warn(
                        f"The model is running {total} prompts and the reference has {len(whole)}, so "
                        f"only its first {total} are used, in every call. If you run minibatches, "
                        "open the block for each with its own rows of the reference.",
                        stacklevel=2,
                    )
                whole, covered = whole[chunk.numbers], self.known[chunk.numbers]
            require(
                (covered | ~real).all(),
                "The reference has padding where a prompt has a token. Give prompts of equal length.",
            )
        return site.read(whole.expand(*real.shape, *whole.shape[2:]), locate(chunk, site.positions))


def _head_sites(adapter: Adapter, heads: Iterable[Head], positions: Positions) -> list[Site]:
    layers = by_layer(check_heads(adapter, heads))
    return [Site("z", layer, positions, chosen) for layer, chosen in layers.items()]


def _require_a_later_target(prompts: Batch, positions: Positions) -> None:
    at = resolve_positions(prompts, positions).reshape(len(prompts), -1)
    require(
        ((at >= 0) & (at < prompts.position("last"))).any(),
        "The loss is over next tokens, and none follows these positions, so every effect would be 0. "
        "Append the answer and ablate at -2, or give a metric such as `metrics.kl`.",
    )


@contextlib.contextmanager
def ablate(
    model: Model | Lens,
    heads: Iterable[Head] = (),
    *,
    attention: Iterable[int] = (),
    mlps: Iterable[int] = (),
    neurons: Iterable[tuple[int, int]] = (),
    positions: Positions = None,
    mode: Mode = "zero",
    reference: Prompts | Activations | None = None,
    by_position: bool = False,
) -> Iterator[None]:
    """Run the model without some of its components inside a `with` block.

    Args:
        model: `run.model`, or a TransformerLens model.
        heads: (layer, head) pairs, which are replaced at `z`.
        attention: Layers in which every head is replaced.
        mlps: Layers whose MLP is replaced, at `mlp_out`.
        neurons: (layer, neuron) pairs, which are replaced at `mlp_post`.
        positions: The positions at which to ablate, as in `Site`; all by default.
        mode: What replaces an activation: `"zero"`, its `"mean"` over the reference's tokens, or
            with `"resample"`, in prompt i, its value in the reference's prompt i.
        reference: The prompts to draw on. Of `Pairs`, the source prompts are used. To run them
            only once for many calls, give their activations from `hooks.collect`.
        by_position: Take the mean at each position separately.

    Returns:
        A context manager, which leaves the model as it was even if your code raises.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> with hooks.ablate(run.model, [(1, 0)], positions="index"):
        ...     print(abs(run.evaluate(64, n=8)["slope"].value) < 0.1)
        True
    """
    adapter, layers = Adapter(model), by_layer(index_pairs(neurons, "neuron"))
    sites = _head_sites(adapter, heads, positions)
    sites += [Site("z", layer, positions) for layer in check_layers(adapter, attention)]
    sites += [Site("mlp_out", layer, positions) for layer in check_layers(adapter, mlps)]
    sites += [Site("mlp_post", layer, positions, neurons=own) for layer, own in layers.items()]
    replacements = Replacements(adapter, sites, mode, reference, by_position)
    with intervening(adapter, map(replacements.at, sites)):
        yield


def ablation_sweep(
    model: Model | Lens,
    batch: Prompts,
    metric: metrics.Metric | None = None,
    *,
    heads: Iterable[Head] | None = None,
    mlps: Iterable[int] = (),
    neurons: Iterable[tuple[int, int]] = (),
    groups: Mapping[Any, Iterable[Head | Site]] | None = None,
    positions: Positions = None,
    mode: Mode = "zero",
    reference: Prompts | Activations | None = None,
    by_position: bool = False,
    attention_mask: Shaped[Tensor, "..."] | None = None,
    max_bytes: int | None = None,
    exact: bool = True,
    seed: int = 0,
) -> pd.DataFrame:
    """Ablate each component in turn, and measure the change in a metric.

    Args:
        model: `run.model`, or a TransformerLens model.
        batch: The prompts. Of `Pairs` the base prompts run, and the sources are the reference.
        metric: `metric(outputs, batch)`. The default is the error, so a larger effect is more harm.
            Where the prompts have wrong answers it is the logit difference, and harm is negative.
        heads: (layer, head) pairs. By default every head, unless other components are given.
        mlps: Layers whose MLP to ablate.
        neurons: (layer, neuron) pairs.
        groups: Sets to ablate together, by name. A member is a (layer, head) pair or a `Site`.
        positions: As in `ablate`. A `Site` that has its own keeps them.
        mode: As in `ablate`.
        reference: As in `ablate`.
        by_position: As in `ablate`.
        attention_mask: For token ids, 0 at padding.
        max_bytes: About how much memory one layer of a pass may take.
        exact: With False, estimate every effect from the gradient, in one backward pass. That
            can understate a large effect or give it the wrong sign, so ablate the leaders exactly.
        seed: Seeds the intervals.

    Returns:
        One row per component: layer and head (with site, neuron or group where there are other
        components), effect, low, high, baseline, metric, direction, caveat. `effect` is the rise in
        the mean metric over its `baseline`, with a paired 95% interval over prompts. `caveat` gives
        the median where the prompts are too few, or a few of them dominate the mean.

    Example:
        >>> import cfinterp
        >>> from cfinterp import hooks
        >>> run = cfinterp.load("regression")
        >>> table = hooks.ablation_sweep(run.model, run.task.sample(64, n=8), mlps=range(4))
        >>> table[["site", "layer", "metric"]].values[0].tolist()
        ['mlp_out', 0, 'mse']
    """
    adapter = Adapter(model)
    prompts = adapter.as_batch(batch, attention_mask)
    if isinstance(batch, Pairs) and reference is None and mode != "zero":
        reference = batch
    others = [Site("mlp_out", layer, positions) for layer in check_layers(adapter, mlps)]
    others += [Site("mlp_post", a, positions, neurons=b) for a, b in index_pairs(neurons, "neuron")]
    chosen = check_heads(adapter, () if heads is None and (others or groups) else heads)
    cells = [[site] for site in (*(Site("z", a, positions, b) for a, b in chosen), *others)]
    rows: list[dict[str, Any]] = [
        {"site": site.name if others else None, "layer": site.layer, "head": site.head}
        | {"neuron": site.neurons}
        for [site] in cells
    ]
    for name, members in (groups or {}).items():
        listed = list(members)
        sites = [each for each in listed if isinstance(each, Site)]
        cells.append(
            [replace(s, positions=positions) if s.positions is None else s for s in sites]
            + _head_sites(adapter, [e for e in listed if not isinstance(e, Site)], positions)
        )
        rows.append({"group": name})
    require(cells, "heads is empty; give at least one, or None for all.")
    replacements = Replacements(
        adapter, [s for c in cells for s in c], mode, reference, by_position
    )
    default = metrics.error if prompts.wrong_targets is None else metrics.logit_diff
    metric = default if metric is None else metric
    built_in = getattr(metric, "__module__", None) == metrics.__name__  # these score the reads only
    plain_tokens = not isinstance(batch, Batch | Pairs)
    if built_in and plain_tokens:
        if metric is metrics.kl:  # it needs no next token, so the last one counts too
            prompts = prompts.replace(weights=prompts.real_tokens.float())
        elif positions is not None and adapter.is_causal:
            _require_a_later_target(prompts, positions)
    ablations = [list(map(replacements.at, cell)) for cell in cells]
    intact, ablated = sweep(adapter, prompts, ablations, metric, "Ablating", max_bytes, exact)
    scored = ((prompts.total_weights > 0) | (not built_in)).to(intact.device)
    require(scored.any(), "No prompt has a target to score. Give longer prompts, or a metric.")
    rises = (ablated - intact[:, None])[scored]
    if plain_tokens and positions is not None and adapter.is_causal and not rises.any():
        _require_a_later_target(prompts, positions)
    rows_of = [
        each[scored.to(each.inputs.device)] for each in (prompts, *replacements.lent(prompts))
    ]
    sums, copies = pooled(rows_of, rises, torch.ones_like(rises[:, 0]))
    interval = (
        ratio_interval(sums, copies, seed) if copies.max() > 1 else mean_interval(rises, seed)
    )
    effect, low, high = interval.numpy()
    table = pd.DataFrame(rows).dropna(axis=1, how="all")
    table = table.astype({n: "Int64" for n in table.select_dtypes(float) if n != "group"})
    return table.assign(
        effect=effect,
        low=low,
        high=high,
        baseline=intact[scored].mean().item(),
        metric=metrics.name_of(metric, prompts),
        direction="ablate",
        caveat=[caveat(rise) for rise in (sums.T / copies).cpu()],
    )
