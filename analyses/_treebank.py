"""Tagged sentences from CoNLL-U files, and a model's vector for each of their words."""

import re
from pathlib import Path
from typing import NamedTuple

import conllu
import numpy as np
import torch
from conllu.exceptions import ParseException
from torch import Tensor

from cfinterp import hooks
from cfinterp.errors import InputError, require
from cfinterp.files import read_text
from cfinterp.models.lens import Lens
from cfinterp.models.running import is_causal
from cfinterp.probes.features import Site

MAX_BYTES, MAX_FEATURE_BYTES = 2**26, 2**33
SAMPLE = Path(__file__).parent / "stored" / "tagged_sample.txt"
SENTENCES_A_PASS = 64


class Sentence(NamedTuple):
    """Words and their universal part-of-speech tags."""

    words: tuple[str, ...]
    tags: tuple[str, ...]


def read_conllu(path: Path) -> list[Sentence]:
    """A file's sentences. Multiword ranges and empty nodes are not words."""
    sentences = []
    tokens: list[tuple[str, str]] = []
    for number, line in enumerate([*read_text(path, MAX_BYTES).split("\n"), ""], start=1):
        if not line.strip() and tokens:
            sentences.append(Sentence(*zip(*tokens, strict=True)))
            tokens = []
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        # The library also splits at double spaces, which a word may hold.
        row = re.sub(" +", " ", line) if "\t" in line else line
        try:
            [[token]] = conllu.parse(row, fields=("id", "form", "lemma", "upos"))
        except (ParseException, ValueError) as error:
            raise InputError(f"{path}, line {number} is not CoNLL-U: {error}") from None
        if isinstance(token["id"], tuple):
            continue
        require(
            token["id"] == len(tokens) + 1,
            f"{path}, line {number}: expected word {len(tokens) + 1}. Number words from 1, and put "
            "a blank line between sentences.",
        )
        require(
            token.get("upos") not in (None, "", "_"),
            f"{path}, line {number}: the word has no UPOS tag in column 4.",
        )
        tokens.append((token["form"], token["upos"]))
    require(sentences, f"{path} holds no sentences. Give a CoNLL-U file.")
    return sentences


def read_sample() -> list[Sentence]:
    """The built-in sentences, a line each, as word/TAG."""
    lines = [line for line in SAMPLE.read_text("utf-8").splitlines() if not line.startswith("#")]
    return [
        Sentence(*zip(*(pair.split("/") for pair in line.split()), strict=True)) for line in lines
    ]


def word_vectors(lens: Lens, sentences: list[Sentence]) -> dict[Site, Tensor]:
    """[words, d_model] for each layer, 0 being the embedding: the mean over a word's pieces."""
    starts = np.cumsum([0, *(len(sentence.words) for sentence in sentences)])
    shape = (lens.cfg.n_layers + 1, int(starts[-1]), lens.cfg.d_model)
    require(
        4 * np.prod(shape) <= MAX_FEATURE_BYTES,
        f"The vectors of {shape[1]:,} words would take over 8 GiB. Give fewer sentences.",
    )
    encoded = [
        _pieces(lens, s.words, int(start)) for s, start in zip(sentences, starts, strict=False)
    ]
    encoded.sort(key=lambda each: len(each[0]))
    device = next(lens.parameters()).device
    sums, counts = torch.zeros(shape, device=device), torch.zeros(shape[1], 1, device=device)
    pad = torch.nn.utils.rnn.pad_sequence
    for first in range(0, len(encoded), SENTENCES_A_PASS):
        ids, owners = zip(*encoded[first : first + SENTENCES_A_PASS], strict=True)
        mask = pad([torch.ones_like(row) for row in ids], batch_first=True)
        acts = hooks.collect(
            lens, pad(list(ids), batch_first=True), ["resid_pre", "resid_post"], attention_mask=mask
        )
        layers = [acts["resid_pre", 0], *(acts["resid_post", i] for i in range(lens.cfg.n_layers))]
        owner = pad(list(owners), batch_first=True, padding_value=-1).to(device)
        for total, layer in zip(sums, layers, strict=True):
            total.index_add_(0, owner[owner >= 0], layer[owner >= 0].float())
        counts[:, 0] += owner[owner >= 0].bincount(minlength=len(counts))
    return {Site("resid", layer): vectors for layer, vectors in enumerate(sums.div_(counts))}


def _pieces(lens: Lens, words: tuple[str, ...], first_word: int) -> tuple[Tensor, Tensor]:
    """A sentence's token ids, and the number of the word that each belongs to; -1 for none."""
    tokenizer = lens.tokenizer
    # A tokenizer may drop a word whole, such as one of control characters.
    words = tuple(w if tokenizer.tokenize(w) else tokenizer.unk_token or "?" for w in words)
    encoded = tokenizer(
        " ".join(words), return_offsets_mapping=True, return_special_tokens_mask=True
    )
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    ids = list(encoded["input_ids"])
    owners = [
        -1 if special else first_word + int(np.searchsorted(ends, stop))
        for (_, stop), special in zip(
            encoded["offset_mapping"], encoded["special_tokens_mask"], strict=True
        )
    ]
    if is_causal(lens) and owners[0] >= 0 and tokenizer.bos_token_id is not None:
        ids, owners = [tokenizer.bos_token_id, *ids], [-1, *owners]
    opening = " ".join(words[:6])
    require(
        len(ids) <= lens.cfg.n_ctx,
        f'The sentence "{opening} ..." has {len(ids)} tokens and the model takes {lens.cfg.n_ctx}. Split it.',
    )
    require(
        len(set(owners) - {-1}) == len(words),
        f'This tokenizer joins words in "{opening} ...", so they cannot be told apart. Remove it.',
    )
    return torch.tensor(ids), torch.tensor(owners)
