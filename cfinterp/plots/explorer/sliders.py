"""Stepping a prompt through the settings of a causal variable, with each head intact and ablated."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp import hooks
from cfinterp.errors import InputError, require, require_choice
from cfinterp.hooks.core.interventions import intervening
from cfinterp.hooks.core.sites import check_heads
from cfinterp.hooks.patching.ablation import Replacements
from cfinterp.models import Adapter
from cfinterp.plots.explorer.content import Slider
from cfinterp.plots.explorer.prompts import read_prompts
from cfinterp.tasks import Batch, Task

REFERENCE_PROMPTS = 128
MAX_OUTPUTS = 8
NOTES = {
    "bayes": "“Bayes” is the best possible answer, given the prompt.",
    "index_blind": "“Index blind” is the best answer that ignores the index.",
    "interventional": "“Interventional” is the mean outcome at the new value, given the true "
    "parameters.",
    "ignores_graph": "“Ignores graph” regresses the outcome on the intervened variable alone.",
    "factual": "“Factual” is the outcome that the example really had.",
}


def settings_of(task: Task, prompt: Batch, vary: Mapping[str, Any] | None) -> dict[str, Tensor]:
    """Each variable's settings in rising order, shaped like its latent: the user's, or the task's.

    A prompt that its latents do not give back, such as one that was edited, has none by default.
    """
    asked, settings = task.settings(prompt) if vary is None else vary, {}
    for name, given in asked.items():
        require_choice("latent to vary", name, prompt.latents)
        own = prompt.latents[name]
        if not _follows_from_latents(task, prompt, name):
            require(vary is None, "Only prompts as `task.sample` made them can be varied.")
            return {}
        values = _shaped_like(own, name, given)
        if own.numel() == 1:
            values = torch.cat([values, own]).unique(dim=0)
        if len(values) > 1:
            settings[name] = values[values.reshape(len(values), -1)[:, 0].argsort()]
    return settings


def make_slider(
    model: Any, task: Task, prompt: Batch, name: str, values: Shaped[Tensor, "..."], seed: int
) -> Slider:
    """Run the prompt at each of `values`: intact, then with each head replaced by its mean."""
    varied = task.vary(prompt[[0] * len(values)], **{name: values})
    prompts, trimmed = read_prompts(model, varied), _trimmed(varied)
    n = int(prompt.latents["n"]) if "n" in prompt.latents else task.typical_n
    others = _trimmed(task.sample(REFERENCE_PROMPTS, seed + 1, n))
    by_position = others.length == trimmed.length and all(
        each.real_tokens.all() for each in (others, trimmed)
    )
    ablated = [
        _answers(outputs, varied)
        for outputs in _with_each_head_ablated(model, trimmed, others, by_position)
    ]
    intact = _answers(hooks.predict(model, trimmed), varied)
    references = {key: _answers(each, varied) for key, each in task.references(varied).items()}
    notes = [
        f"The slider sets {name}, and the rest of the prompt follows from the causal model.",
        f"An ablated head's output is replaced by its mean {'at each position ' if by_position else ''}over "
        f"{REFERENCE_PROMPTS} other prompts.",
        *(NOTES[key] for key in references if key in NOTES),
    ]
    if _has_classes(varied):
        outputs = ["probability of the right answer"]
    else:
        count = intact.shape[1]
        outputs = [f"prediction, output {i}" for i in range(count)] if count > 1 else ["prediction"]
        if varied.targets is not None:
            references["true answer"] = _answers(varied.targets, varied)
    first = values.reshape(len(values), -1)[:, 0]
    return Slider(
        name=name,
        settings=_spelt(first.tolist()),
        start=int((first - prompt.latents[name].flatten()[0]).abs().argmin()),
        prompts=prompts,
        outputs=outputs,
        intact=intact,
        ablated=torch.stack(ablated),
        references={
            key.replace("_", " ").replace("bayes", "Bayes"): v for key, v in references.items()
        },
        note=" ".join(notes),
    )


def _spelt(settings: list[float]) -> list[str]:
    """Four digits, and more for settings that lie close together: the plot is drawn at these."""
    gap = min((abs(b - a) for a, b in itertools.pairwise(settings) if a != b), default=math.inf)
    digits = 3 + int(math.log10(max(10, max(map(abs, settings)) / gap)))
    return [f"{value:.{digits}g}" for value in settings]


def _with_each_head_ablated(
    model: Any, batch: Batch, others: Batch, by_position: bool
) -> Iterator[Float[Tensor, "setting ..."]]:
    """As `hooks.ablate(mode="mean")` for each head in turn, with one pass over `others` for all."""
    adapter = Adapter(model)
    sites = [hooks.Site("z", layer, head=head) for layer, head in check_heads(adapter, None)]
    means = Replacements(adapter, sites, "mean", others, by_position)
    for site in sites:
        with intervening(adapter, [means.at(site)]):
            outputs = hooks.predict(model, batch)
        yield outputs


def _shaped_like(own: Shaped[Tensor, "1 ..."], name: str, given: Any) -> Shaped[Tensor, "..."]:
    """Settings as [setting, ...]. A plain number stands for every channel of the latent."""
    try:
        values = torch.as_tensor(given, device=own.device)
        values = values.reshape(*values.shape, *[1] * (own.ndim - values.ndim))
        values = values.expand(-1, *own.shape[1:])
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"Give {name} a list of settings, each a number or of shape {list(own.shape[1:])}."
        ) from None
    whole = own.is_floating_point() or (values == values.to(own.dtype)).all()
    require(
        len(values) and values.isfinite().all() and whole,
        f"The settings of {name} must be {'finite' if own.is_floating_point() else 'whole'} numbers.",
    )
    return values.to(own.dtype)


def _follows_from_latents(task: Task, prompt: Batch, name: str) -> bool:
    if prompt.targets is None:  # a user's own data, with no world behind it
        return False
    again = task.vary(prompt, **{name: prompt.latents[name]}).inputs
    return again.shape == prompt.inputs.shape and torch.allclose(again, prompt.inputs, atol=1e-4)


def _trimmed(batch: Batch) -> Batch:
    """The batch without the padding that ends all of its prompts."""
    length = int(batch.real_tokens.any(0).nonzero().max()) + 1
    names = ("inputs", "mask", "token_ids", "position_ids", "segment_ids")
    fields = {name: getattr(batch, name) for name in names}
    cut: dict[str, Any] = {name: t[:, :length] for name, t in fields.items() if t is not None}
    return dataclasses.replace(batch, **cut)


def _has_classes(batch: Batch) -> bool:
    return batch.targets is not None and not batch.targets.is_floating_point()


def _answers(
    outputs: Float[Tensor, "setting ..."], batch: Batch
) -> Float[Tensor, "setting output"]:
    """The first few real outputs, or the mean probability of the right class."""
    if batch.targets is None or not _has_classes(batch):
        return outputs.flatten(1)[:, :MAX_OUTPUTS].float().cpu()
    chances = outputs.to(batch.targets.device).softmax(-1).gather(-1, batch.targets[..., None])
    weighted = (chances[..., 0] * batch.read_weights).reshape(len(batch), -1)
    return (weighted.sum(1) / batch.total_weights)[:, None].cpu()
