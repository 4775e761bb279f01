"""How a template's prompts become tokens: by a vocabulary of its own, or by a model's tokenizer."""

import bisect
import hashlib
import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from cfinterp.errors import require
from cfinterp.tasks.templates.template import Template

_TOKEN = re.compile(r"\w+|[^\w\s]")


class Tokens(NamedTuple):
    """One prompt."""

    ids: list[int]
    ends: list[int]
    """The last token of each piece. For an empty piece it is the token before."""


class OwnVocabulary:
    """A start token, then one token for each word, number or mark. The outputs are the answer's classes."""

    def __init__(self, template: Template) -> None:
        options = [
            template.tables[p].words if i % 2 else [p] for i, p in enumerate(template.pieces)
        ]
        cut = {text: _TOKEN.findall(text) for texts in options for text in texts}
        self._names = ["<start>", *dict.fromkeys(itertools.chain(*cut.values()))]
        numbers = {name: number for number, name in enumerate(self._names)}
        self._ids = {text: [numbers[name] for name in names] for text, names in cut.items()}
        self.n_tokens, self.d_output = len(self._names), template.classes[template.answer]
        digest = hashlib.sha256(repr(self._names).encode()).hexdigest()[:6]
        self.meaning = f"the text {template.text!r}, answer {template.answer}, vocabulary {digest}"
        self.n_ctx = 1 + sum(max(len(cut[text]) for text in texts) for texts in options)
        index = template.answers.places
        self.answers = torch.arange(len(index)).view(-1, *[1] * (index.ndim - 1)).expand_as(index)

    def encode(self, prompts: Sequence[Sequence[str]]) -> list[Tokens]:
        """Tokenize each prompt, given as its pieces."""
        pieces = ([self._ids[piece] for piece in prompt] for prompt in prompts)
        return [
            Tokens([0, *itertools.chain(*own)], [*itertools.accumulate(map(len, own))])
            for own in pieces
        ]

    def name(self, token: int) -> str:
        """A token as text."""
        return self._names[token]


class ModelVocabulary:
    """A pretrained model's tokenizer, which reads each prompt whole."""

    def __init__(self, template: Template, model: Any, first_token: bool) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        require(
            tokenizer.is_fast, "A template needs a fast tokenizer, which says where tokens lie."
        )
        start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._start = [] if start is None or not model.cfg.default_prepend_bos else [start]
        self.n_tokens, self.d_output = model.cfg.d_vocab, model.cfg.d_vocab_out
        self.n_ctx = model.cfg.n_ctx
        example = "".join(template.written({n: v[:1] for n, v in template.survey.items()})[0])
        ids = [self._answer(example, word, first_token) for word in template.answers.words]
        self.answers: Int[Tensor, "..."] = torch.tensor(ids)[template.answers.places]
        for rivals in template.answers.places.reshape(len(self.answers), -1).T.tolist():
            words = {ids[i]: template.answers.words[i] for i in rivals}
            same = [
                template.answers.words[i]
                for i in rivals
                if [ids[j] for j in rivals].count(ids[i]) > 1
            ]
            require(
                len(words) == len(rivals),
                f"The answers {same} begin with the same token, so the model's next token cannot "
                "tell them apart. Choose other words.",
            )

    def encode(self, prompts: Sequence[Sequence[str]]) -> list[Tokens]:
        """Tokenize each prompt, given as its pieces."""
        texts = ["".join(prompt) for prompt in prompts]
        read = self._tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        found = []
        for prompt, ids, spans in zip(
            prompts, read["input_ids"], read["offset_mapping"], strict=True
        ):
            starts, shift = [start for start, _ in spans], len(self._start) - 1
            ends = [len("".join(prompt[: i + 1]).rstrip(" ")) for i in range(len(prompt))]
            places = [max(0, bisect.bisect_left(starts, end) + shift) for end in ends]
            found.append(Tokens(self._start + ids, places))
        return found

    def name(self, token: int) -> str:
        """A token as text."""
        return str(self._tokenizer.decode([token]))

    def _answer(self, prompt: str, word: str, first_token: bool) -> int:
        before, after = self._tokenizer([prompt, prompt + word], add_special_tokens=False)[
            "input_ids"
        ]
        added = after[len(before) :]
        require(
            added and after[: len(before)] == before,
            f"The answer {word!r} joins the last token of {prompt!r}. A space belongs at the start "
            "of the answer, as in ' is', and not at the end of the text.",
        )
        require(
            len(added) == 1 or first_token,
            f"The answer {word!r} is {len(added)} tokens for this model, {[*map(self.name, added)]}, "
            "and only the next token is scored. Choose words of one token.",
        )
        require(
            len(added) == 1 or self.name(added[0]).strip(),
            f"Only the first token of the answer {word!r} is scored, and it is blank. Remove the "
            "extra space, or choose another word.",
        )
        if prompt[-1:].isalpha() and word[:1].isalpha():
            warnings.warn(
                f"The answer {word!r} has no leading space, so it continues the last word of "
                f"{prompt!r}. Write {' ' + word!r} unless that is meant.",
                stacklevel=2,
            )
        return int(added[0])
