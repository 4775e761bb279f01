"""Reading a model's attention on prompts, with their tokens as a reader knows them."""

from typing import Any

import torch

from cfinterp import hooks
from cfinterp.errors import require
from cfinterp.models import Model
from cfinterp.models.read_in import token_ids
from cfinterp.plots.explorer.content import Prompt
from cfinterp.tasks import Batch, GraphTask

MAX_CHANNELS = 5


def read_prompts(model: Any, batch: Batch) -> list[Prompt]:
    """Every prompt of the batch with each head's attention on it, and without its padding."""
    layers = hooks.collect(model, batch, "pattern").values()
    patterns = torch.stack([layer.float().cpu() for layer in layers], 1)
    batch, prompts = batch.to("cpu"), []
    for row, weights in enumerate(patterns):
        one = batch[row]
        real = one.real_tokens[0].nonzero()[:, 0].tolist()
        kept = weights[:, :, real][..., real]
        require(kept.isfinite().all(), "The model's attention holds NaN. Check its weights.")
        tokens, values = _tokens(model, one), _values(model, one)
        named = {name: one.position(name)[0].tolist() for name in one.positions}
        places = {
            name: [real.index(at) for at in each if at in real] for name, each in named.items()
        }
        keys = {key: places[key] for _, _, key in one.relations}
        copies = places.get("first_copy", []), places.get("query", [])
        prompts.append(
            Prompt(
                kept,
                [tokens[at] for at in real],
                None if values is None else [values[at] for at in real],
                marks={name: each[0] for name, each in keys.items() if len(each) == 1}
                | (
                    {"first copy": copies[0][0], "second copy": copies[1][0]} if all(copies) else {}
                ),
                queries=sorted({at for _, query, _ in one.relations for at in places[query]}),
            )
        )
    return prompts


def reads_text(model: Any) -> bool:
    """Whether the model has a tokenizer."""
    return getattr(model, "tokenizer", None) is not None


def _tokens(model: Any, prompt: Batch) -> list[str]:
    if not reads_text(model):
        return prompt.labels[0]
    return [_token_text(model.tokenizer, token) for token in prompt.inputs[0].tolist()]


def _token_text(tokenizer: Any, token: int) -> str:
    """A token as text, or as its entry in the vocabulary where it is only a part of a character."""
    entry, text = tokenizer.convert_ids_to_tokens(token) or f"<{token}>", tokenizer.decode([token])
    if not text or "\ufffd" in text:
        return entry
    if entry.startswith("▁") and not text.startswith(" "):  # decoding drops a leading space
        text = f" {text}"
    return text.replace("\n", "↵").replace("\t", "⇥")


def _values(model: Any, prompt: Batch) -> list[str] | None:
    """The numbers in each token, one channel a line, unless its label already is its number."""
    if not (isinstance(model, Model) and prompt.inputs.is_floating_point() and prompt.describe):
        return None
    task, tokens = prompt.task, prompt.inputs[0].tolist()
    lines = [
        [format(v, ".0f" if 100 <= abs(v) < 1e7 else ".3g") for v in token] for token in tokens
    ]
    if isinstance(task, GraphTask) and len(tokens[0]) > 1:  # each channel is an observed node
        query, asked = int(prompt.read_at[0]), task.observed.index(task.intervene)
        value = lines[query][asked]
        lines = [list(map(" ".join, zip(task.observed, each, strict=True))) for each in lines]
        lines[query] = [value]
    valued = (token_ids(prompt)[0] < len(model.spec.scales)).tolist()
    return [
        "\n".join([*each[:MAX_CHANNELS], "…"] if len(each) > MAX_CHANNELS else each)
        if carries
        else ""
        for each, carries in zip(lines, valued, strict=True)
    ]
