"""The token that an answer is, after the text that it continues."""

import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.hooks.texts.tokens import shown
from cfinterp.models import Adapter
from cfinterp.models.seam.lens import Lens

_WORDS_MEET = re.compile(r"[\w,.:;?!][^\W\d_]|[^\W\d_]\d")
"""A text's last character and an answer's first, where a space usually stands between them."""


def answer_ids(
    model: Lens,
    texts: Sequence[str],
    answers: Sequence[Sequence[str | int]],
    rows: Sequence[str] = (),
    first_token: bool = False,
) -> Int[Tensor, "batch answer"]:
    """The tokens of each text's rival answers. One warning covers spaces that look misplaced.

    Args:
        model: A TransformerLens language model with a tokenizer.
        texts: The prompts.
        answers: For each text, the same number of answers, as texts or token ids.
        rows: What a message calls each text; by default its number.
        first_token: An answer of several tokens counts as its first. Otherwise it is refused.
    """
    adapter, tokenizer = Adapter(model), model.tokenizer
    ids, doubt = [], None
    for index, (text, rivals) in enumerate(zip(texts, answers, strict=True)):
        row = rows[index] if rows else f"Text {index}"
        found = [(each, _tokens(tokenizer, adapter.d_output, row, text, each)) for each in rivals]
        for (one, own), (other, theirs) in itertools.combinations(found, 2):
            require(one != other, f"{row}: the right and wrong answers are the same. Change one.")
            if own[0] == theirs[0]:
                raise InputError(
                    f"{row}: the answers {one!r} and {other!r} start with the same token, "
                    f"{tokenizer.decode(own[:1])!r}, so the next token cannot tell them apart. "
                    "Change one, or move what they share into the text."
                )
        for answer, own in found:
            if len(own) > 1 and not first_token:
                remedy = "Start it with a space, or choose" if _joined(text, answer) else "Choose"
                raise InputError(
                    f"{row}: the answer {answer!r} must be one token, and it is "
                    f"{shown(tokenizer, own)}. {remedy} another. To score its first token alone, "
                    f"give that token's id, {own[0]}."
                )
            if doubt is None and (reason := _doubt(tokenizer, text, answer, own)):
                doubt = f"{row}: {reason}"
        ids.append([own[0] for _, own in found])
    if doubt:
        warnings.warn(doubt, stacklevel=2)
    return torch.tensor(ids, device=adapter.device)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False))


def _tokens(tokenizer: Any, d_output: int, row: str, text: str, answer: Any) -> list[int]:
    """An answer's tokens. Some tokenizers split a text differently at its start, so it is appended."""
    if not isinstance(answer, str):
        whole = isinstance(answer, int) and not isinstance(answer, bool)
        require(
            whole and 0 <= answer < d_output,
            f"{row}: an answer is a text or a token id below {d_output}, not {answer!r}.",
        )
        return [answer]
    before, joined = _encode(tokenizer, text), _encode(tokenizer, text + answer)
    merges = joined[: len(before)] != before
    found = _encode(tokenizer, answer) if merges else joined[len(before) :]
    # GPT-2 names its end of text as the unknown token, and that is a fair answer.
    if not found or (found[0] == tokenizer.unk_token_id and answer != tokenizer.unk_token):
        raise InputError(
            f"{row}: the answer {answer!r} must be one known token, and it is "
            f"{shown(tokenizer, found)}. Choose another."
        )
    if merges and tokenizer.decode(before + found) != tokenizer.decode(joined):
        raise InputError(
            f"{row}: the answer {answer!r} merges with the text's last token, and the two end in "
            f"{shown(tokenizer, joined[-3:])}. If it is a word of its own, start it with a space. "
            "Otherwise end the text where a token ends, or give the answer's id."
        )
    return found


def _joined(text: str, answer: str | int) -> bool:
    return isinstance(answer, str) and bool(_WORDS_MEET.fullmatch(text[-1:] + answer[:1]))


def ends_in_a_space(tokenizer: Any, text: str) -> bool:
    """Whether the text ends in a space that the tokenizer does not drop."""
    return text.endswith(" ") and _encode(tokenizer, text) != _encode(tokenizer, text.rstrip(" "))


SPACE_AT_END = (
    "the text ends in a space, which becomes a token of its own and is where the prompt is read."
)


def _doubt(tokenizer: Any, text: str, answer: str | int, found: list[int]) -> str | None:
    """Why the answer may not be the token that was meant."""
    if ends_in_a_space(tokenizer, text):
        word = answer if isinstance(answer, str) else tokenizer.decode(found)
        follows = _encode(tokenizer, text + word) == _encode(tokenizer, text) + found
        if word.startswith(" ") or not follows:
            return f"{SPACE_AT_END} Remove it, and write the answer as {' ' + word.lstrip()!r}."
    if _joined(text, answer) and (
        _encode(tokenizer, f"{text} {answer}") != _encode(tokenizer, text) + found
    ):
        return (
            f"the answer {answer!r} has no leading space, so it continues the text as "
            f"{f'{text[-12:]}{answer}'!r}. If it is a word of its own, write {f' {answer}'!r}."
        )
    return None
