"""Turning what a user gives as prompts into a `Batch`."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Batch, Pairs

Prompts = Batch | Pairs | Shaped[Tensor, "..."] | str | Iterable[Any]
"""A batch, pairs (their base prompts), token ids [batch, pos], texts, or what a tokenizer returns."""
MAX_PADDING = 2**25
"""The most pad tokens in one batch."""


def read_tokens(
    lens: Lens | None, given: Any, attention_mask: Any = None
) -> tuple[Shaped[Tensor, "..."], Shaped[Tensor, "..."] | None]:
    """Token ids and their mask, from ids, texts or a tokenizer's output."""
    if isinstance(given, Mapping):
        require("input_ids" in given, "A mapping of prompts needs the key input_ids.")
        require(
            not _stacked(given.get("token_type_ids", [0]))[0].any(),
            "These prompts are sentence pairs, and the hook tools do not pass on token_type_ids. "
            "Tokenise each prompt as one text.",
        )
        if attention_mask is None and "attention_mask" in given:
            attention_mask = _stacked(given["attention_mask"])[0]
        given = given["input_ids"]
    require(
        isinstance(given, Iterable) and not isinstance(given, set | frozenset),
        f"Give a Batch, token ids, a text or a list of texts, not {type(given).__name__}.",
    )
    rows = (
        given if isinstance(given, Tensor) else [given] if isinstance(given, str) else list(given)
    )
    if isinstance(rows, list) and rows and all(isinstance(row, str) for row in rows):
        require(attention_mask is None, "Texts get a mask of their own; leave attention_mask out.")
        return padded(tokenise(lens, rows), lens.cfg.n_ctx)  # type: ignore[union-attr]
    tokens, ragged = _stacked(rows)
    if attention_mask is not None:
        return tokens, torch.as_tensor(attention_mask)
    ids = tokens.ndim in (1, 2) and tokens.numel() and not tokens.is_floating_point()
    return tokens, padding_mask(lens, torch.atleast_2d(tokens)) if ids and ragged.all() else ragged


def _stacked(rows: Any) -> tuple[Shaped[Tensor, "..."], Bool[Tensor, "..."]]:
    """Rows of any lengths as one tensor, padded on the right, and where they had an entry."""
    try:
        if isinstance(rows, Tensor) or not len(rows) or not torch.as_tensor(rows[0]).ndim:
            return (whole := torch.as_tensor(rows)), torch.ones_like(whole, dtype=torch.bool)
        return padded([torch.as_tensor(row) for row in rows])
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError):
        raise InputError("Give a Batch, token ids, a text or a list of texts.") from None


def padded(
    prompts: Sequence[Shaped[Tensor, "..."]], n_ctx: int | None = None, rows: Sequence[str] = ()
) -> tuple[Shaped[Tensor, "..."], Bool[Tensor, "..."]]:
    """Prompts padded on the right, and their mask. `rows` is what a message calls each."""
    lengths = [len(each) for each in prompts]
    longest = max(lengths)
    row = rows[lengths.index(longest)] if rows else f"Prompt {lengths.index(longest)}"
    require(
        n_ctx is None or longest <= n_ctx,
        f"{row} has {longest} tokens and the model's context holds {n_ctx}. Shorten it.",
    )
    require(
        longest * len(lengths) - sum(lengths) <= MAX_PADDING,
        f"{row} has {longest} tokens. Padding the others to it would take over {MAX_PADDING:,} "
        "tokens. Shorten it, or give fewer prompts at a time.",
    )
    pad = torch.nn.utils.rnn.pad_sequence
    ones = [torch.ones_like(each, dtype=torch.bool) for each in prompts]
    return pad(list(prompts), True), pad(ones, True)


def padding_mask(lens: Lens | None, tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    """False at the pad tokens that open or close a row, for ids that came without a mask."""
    tokenizer = getattr(lens, "tokenizer", None)
    if (pad := getattr(tokenizer, "pad_token_id", None)) is None:
        return torch.ones_like(tokens, dtype=torch.bool)
    is_pad = (tokens == pad).long()
    before, after = is_pad.cumprod(1).sum(1), is_pad.flip(1).cumprod(1).sum(1)
    after = after.where(before < tokens.shape[1], 0)  # such a row is a start token and nothing else
    if pad in (tokenizer.bos_token_id, tokenizer.eos_token_id):  # type: ignore[union-attr]
        # A pad token that every row has in the same place is a real start or end token.
        doubtful = bool(after.any() or before.max() > 1 or before.min() < before.max())
        before, after = before - before.min().clamp_max(1), after - after.min().clamp_max(1)
        if doubtful:
            warnings.warn(
                "These ids came without a mask, and this model's pad token is also its start or end "
                f"token. {int((before + after).sum())} of them are read as padding. To say which are, "
                "pass the texts, the tokenizer's output or an attention_mask.",
                stacklevel=2,
            )
    place = torch.arange(tokens.shape[1], device=tokens.device)
    return (place >= before.clamp_max(len(place) - 1)[:, None]) & (
        place < len(place) - after[:, None]
    )


def token_batch(
    tokens: Shaped[Tensor, "..."], attention_mask: Shaped[Tensor, "..."] | None, causal: bool
) -> Batch:
    """Token ids as a batch. For a causal model, each token's target is the next real one."""
    require(
        not tokens.is_floating_point() and tokens.ndim in (1, 2) and tokens.numel() > 0,
        f"Expected token ids, [batch, pos], or a task's Batch; got {tokens.dtype} of shape "
        f"{list(tokens.shape)}. For real-valued tasks pass the batch, not `batch.inputs`.",
    )
    tokens = torch.atleast_2d(tokens).long()
    real = torch.ones_like(tokens, dtype=torch.bool)
    if attention_mask is not None:
        real = torch.atleast_2d(attention_mask).to(tokens.device) != 0
        require(
            real.shape == tokens.shape and real.any(1).all(),
            f"attention_mask must have the tokens' shape, {list(tokens.shape)}, and a 1 in each row.",
        )
    place = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return Batch(
        inputs=tokens,
        mask=None if real.all() else real,
        read_at=place,
        targets=tokens.roll(-1, 1) if causal else None,
        weights=(real & real.roll(-1, 1) & (place < place[:, -1:])).float(),
        positions={"last": (place * real).argmax(1)},
    )


def tokenise(
    lens: Lens | None, texts: Sequence[str], rows: Sequence[str] = ()
) -> list[Int[Tensor, " _"]]:
    """Each text's tokens, as `to_tokens` gives them for that text alone."""
    if lens is None or lens.tokenizer is None:
        raise InputError("This model has no tokenizer; give token ids, not text.")
    found = [lens.to_tokens(text, truncate=False)[0] for text in texts]
    start = lens.tokenizer.bos_token_id
    rows = rows or [f"Text {index}" for index in range(len(texts))]
    for row, tokens in zip(rows, found, strict=True):
        require(len(tokens), f"{row} has no tokens. Fill it in or leave it out.")
    if doubled := [i for i, tokens in enumerate(found) if tokens[:2].tolist() == [start, start]]:
        warnings.warn(
            f"{rows[doubled[0]]} begins with the start token, and the model adds another. Remove it "
            "from the text, or pass token ids.",
            stacklevel=2,
        )
    return found


def check_tokens(ids: Int[Tensor, "batch pos"], n_ctx: int, d_vocab: int) -> None:
    """Refuse a prompt that is too long for the model, or a token that it does not know."""
    require(
        ids.shape[1] <= n_ctx,
        f"The prompt has {ids.shape[1]} tokens and the model's context holds {n_ctx}. "
        "Shorten it, or train with a longer context.",
    )
    require(
        ((ids >= 0) & (ids < d_vocab)).all(),
        f"A token id is out of range: this model knows 0 to {d_vocab - 1}.",
    )
