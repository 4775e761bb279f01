"""Tagged sentences from CoNLL-U files."""

import re
from pathlib import Path
from typing import NamedTuple

import conllu
from conllu.exceptions import ParseException

from cfinterp.errors import InputError, require
from cfinterp.files import read_text

MAX_BYTES = 2**26


class Sentence(NamedTuple):
    """Words and their universal part-of-speech tags."""

    words: tuple[str, ...]
    tags: tuple[str, ...]


def read_conllu(path: str | Path) -> list[Sentence]:
    """Read the words and part-of-speech tags of a treebank, such as for `hooks.word_vectors`.

    Args:
        path: A CoNLL-U file of at most 64 MiB.

    Returns:
        Its sentences, each with `words` and their universal `tags`. Multiword ranges and empty
        nodes are not words, and are left out.
    """
    sentences = []
    tokens: list[tuple[str, str]] = []
    for number, line in enumerate([*read_text(Path(path), MAX_BYTES).split("\n"), ""], start=1):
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
