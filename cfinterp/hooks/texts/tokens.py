"""Texts as a batch, in which stretches of characters become named positions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from cfinterp.errors import InputError, require
from cfinterp.models import Adapter
from cfinterp.models.prompts import padded, tokenise
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Batch

Span = tuple[int, int]
"""The characters `text[start:end]`."""


def text_batch(
    model: Lens,
    texts: Sequence[str],
    spans: Sequence[Mapping[str, Sequence[Span]]] = (),
    rows: Sequence[str] = (),
) -> Batch:
    """Texts as a batch, padded on the right. Each is read at its last token, named "last".

    Args:
        model: A TransformerLens language model with a tokenizer.
        texts: The prompts.
        spans: For each text, where each name occurs. Its position is each span's last token:
            [batch], or [batch, k] if it occurs up to k times. An empty or absent span is -1.
        rows: What a message calls each text; by default its number.
    """
    adapter, tokenizer = Adapter(model), getattr(model, "tokenizer", None)
    require(tokenizer is not None, "This model has no tokenizer. For a run, use `run.task.pairs`.")
    require(
        adapter.is_causal,
        "This model predicts no next token. Give its texts to `hooks.patch`, with read_at.",
    )
    tokens = tokenise(model, texts, rows)
    ids, real = padded(tokens, adapter.n_ctx, rows)
    positions = {"last": real.sum(1) - 1}
    found = [
        last_tokens(tokenizer, text, own.tolist(), named)
        for text, own, named in zip(texts, tokens, spans, strict=bool(spans))
    ]
    for name in dict.fromkeys(name for each in found for name in each):
        places = [each.get(name, []) for each in found]
        most = max(1, *map(len, places))
        filled = [at + [-1] * (most - len(at)) for at in places]
        positions[name] = torch.tensor(filled, device=ids.device).squeeze(1)
    return Batch(
        inputs=ids,
        mask=None if real.all() else real,
        read_at=real.sum(1) - 1,
        positions=positions,
        describe=partial(_labels, tokenizer),
    )


def last_tokens(
    tokenizer: Any, text: str, tokens: list[int], spans: Mapping[str, Sequence[Span]]
) -> dict[str, list[int]]:
    """Where each span ends among `tokens`, which are the text's and any start token."""
    plain = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    own = plain["input_ids"]
    shift = next((i for i in range(len(tokens)) if tokens[i : i + len(own)] == own), None)
    if shift is None or "offset_mapping" not in plain:
        raise InputError(
            "This tokenizer does not say which characters each token covers, so words cannot be "
            "found. Load its fast version, or give positions as indices."
        )

    def last(start: int, end: int) -> int:
        end = start + len(text[start:end].rstrip(" "))  # a space belongs to the next word's token
        begun = [i for i, (first, _) in enumerate(plain["offset_mapping"]) if first < end]
        return shift + begun[-1] if begun and start < end else -1

    return {name: [last(*span) for span in each] for name, each in spans.items()}


def shown(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """The text of each token."""
    return [tokenizer.decode([token]) for token in tokens]


def _labels(tokenizer: Any, batch: Batch) -> list[list[str]]:
    return [shown(tokenizer, row) for row in batch.inputs.tolist()]
