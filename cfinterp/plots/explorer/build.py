"""From a model and prompts to an explorer, in one call."""

import textwrap
from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import Tensor

from cfinterp import hooks
from cfinterp.arguments import count
from cfinterp.errors import InputError, require
from cfinterp.models import Adapter, Model
from cfinterp.plots.attention import check_start
from cfinterp.plots.explorer.content import MAX_WEIGHTS, Scores, Slider, check_size
from cfinterp.plots.explorer.prompts import read_prompts, reads_text
from cfinterp.plots.explorer.sliders import make_slider, settings_of
from cfinterp.plots.explorer.view import Explorer
from cfinterp.tasks import Batch, Task
from cfinterp.training import Run

SAMPLED = 128
"""The prompts that a run draws for itself, and the most that the default scores are measured on."""


def attention_explorer(
    model: Any,
    prompts: Any = None,
    *,
    scores: Scores | None = None,
    start: tuple[int, int] | None = None,
    shown: int = 4,
    vary: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Explorer:
    """Explore every head's attention on a few prompts, in a notebook, a report or a file.

    Heads are thumbnails that any score can sort, and two can be open side by side. Where the
    prompts come from a task that can `vary` them, a slider sets a causal variable, and the model's
    answer is drawn against it, intact and with each open head ablated.

    Args:
        model: A run, its `model`, or a TransformerLens model.
        prompts: A batch, token ids, a text or a list of texts. A run can sample its own.
        scores: Scores to sort the heads by: a table from `hooks.head_scores`, or a dict of named
            tables with the columns `layer`, `head` and one of `score`, `effect` or `value`, or of
            [layer, head] tensors. By default, `hooks.head_scores` of the first 128 prompts, and for
            a run's model with at least 32 prompts of one length, each head's ablation effect too.
        start: The (layer, head) that is open at first. By default, the best by the first score.
        shown: How many of the prompts can be opened, from the first on.
        vary: The settings of each slider, by the name of its latent, such as
            `{"beta": [-2, 0, 2]}`; `{}` for no slider. By default, those of `task.settings`, as
            many as fit in the page.
        seed: Seeds the sampled prompts and the scores' intervals.

    Returns:
        An `Explorer`, which shows itself in a notebook and has `save`.

    Example:
        >>> import cfinterp
        >>> from cfinterp import plots
        >>> run = cfinterp.load("regression")
        >>> explorer = plots.attention_explorer(run.model, run.task.sample(16, n=6), shown=1)
        >>> explorer.start
        (1, 0)
        >>> explorer.save("explorer.html")
    """
    count("shown", shown, most=1024)
    require(isinstance(vary, Mapping | None), 'Give vary as a dict, such as {"z": [0, 1, 2]}.')
    if isinstance(model, Run):
        if prompts is None:
            n = min(model.task.sizes, key=lambda size: abs(size - 8))
            prompts = model.task.sample(max(SAMPLED, shown), seed, n)
        model = model.model
    adapter = Adapter(model)
    require(prompts is not None, "Give prompts, or a run, which can sample its own.")
    batch, layers, heads = adapter.as_batch(prompts), adapter.n_layers, adapter.n_heads
    require(heads, "A recurrent model has no attention heads to explore.")
    if start is not None:
        check_start(start, layers, heads)
    chosen = [batch[row] for row in range(min(shown, len(batch)))]
    sizes = [layers * heads * int(one.real_tokens.sum()) ** 2 for one in chosen]
    check_size(sum(sizes))

    sliders = _sliders(model, batch.task, chosen, sizes, vary, seed)
    entries = {}
    for row, one in enumerate(chosen):
        (prompt,) = read_prompts(model, one)
        words = textwrap.shorten("".join(prompt.tokens[1:]), 40, placeholder="…")
        entries[f"{row}: {words}" if reads_text(model) else f"prompt {row}"] = prompt, sliders[row]
    tables = _default_scores(model, batch[:SAMPLED], seed) if scores is None else [scores]
    return Explorer(entries, tables, meanings=_meanings(batch), start=start, text=reads_text(model))


def _sliders(
    model: Any,
    task: Task | None,
    prompts: list[Batch],
    sizes: list[int],
    vary: Mapping[str, Any] | None,
    seed: int,
) -> list[list[Slider]]:
    """Each prompt's sliders. Of the task's own, the first prompts' and variables' get the room."""
    if task is None:
        if vary:
            raise InputError("vary needs prompts from `task.sample`, whose latents are known.")
        return [[] for _ in prompts]
    wanted = [
        (rank, row, name, values)
        for row, prompt in enumerate(prompts)
        for rank, (name, values) in enumerate(settings_of(task, prompt, vary).items())
    ]
    total = sum(sizes)
    kept: list[tuple[int, str, Tensor]] = []
    for _, row, name, values in sorted(wanted, key=lambda each: each[:2]):
        total += sizes[row] * len(values)
        if vary is None and total > MAX_WEIGHTS / (3 if kept else 1):
            break
        check_size(total)
        kept.append((row, name, values))
    sliders: list[list[Slider]] = [[] for _ in prompts]
    for row, name, values in kept:
        sliders[row].append(make_slider(model, task, prompts[row], name, values, seed))
    return sliders


def _default_scores(model: Any, batch: Batch, seed: int) -> list[Scores]:
    scores = hooks.head_scores(model, batch, seed=seed)
    first = "induction" if not batch.relations else batch.relations[0].kind
    tables: list[Scores] = [
        pd.concat([scores[scores["kind"] == first], scores[scores["kind"] != first]])
    ]
    one_length = (batch.real_tokens == batch.real_tokens[0]).all()
    if isinstance(model, Model) and batch.targets is not None and len(batch) >= 32 and one_length:
        effects = hooks.ablation_sweep(
            model, batch, mode="mean", reference=batch, by_position=True, seed=seed
        )
        tables.append({"ablation effect": effects})
    return tables


def _meanings(batch: Batch) -> dict[str, str]:
    meanings = {}
    for kind, _, key in batch.relations:
        queries = [relation.query for relation in batch.relations if relation.kind == kind]
        better = ", whichever is higher" if len(queries) > 1 else ""
        meanings[kind.replace("_", " ")] = (
            f"The mean attention to {key} from the {' or the '.join(queries)} position{better}."
        )
    return meanings
