"""Pairs of prompts from the user's own texts, given as lists or as a table."""

import itertools
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from cfinterp.errors import InputError, require
from cfinterp.models import Adapter
from cfinterp.models.prompts import read_tokens
from cfinterp.models.seam.lens import Lens
from cfinterp.sheets import Sheet
from cfinterp.tasks import Batch, Pairs

Answers = str | int | Iterable[str | int] | None
Place = int | str | tuple[str, int]
"""A token's index, a word, or a word and which of its occurrences is meant."""

MAX_BYTES = 2**24
COLUMNS = {
    "clean": "clean",
    "corrupt": "corrupt",
    "corrupted": "corrupt",
    "answer": "answer",
    "wrong": "wrong",
}
_WORDS_MEET = re.compile(r"[\w,.:;?!][^\W\d_]|[^\W\d_]\d")
"""A text's last character and an answer's first, where a space usually stands between them."""


def text_pairs(
    model: Lens,
    clean: str | Iterable[str],
    corrupt: str | Iterable[str],
    answers: Answers = None,
    wrong: Answers = None,
    positions: Mapping[str, Place | Iterable[Place]] | None = None,
) -> Pairs:
    """Pair clean and corrupt texts for the hook tools. Each prompt is read at its last token.

    Pairs may differ in length from each other, but the two texts of a pair need the same number of
    tokens. With `answers` and `wrong`, the tools' default metric is the logit difference.

    Args:
        model: A TransformerLens language model with a tokenizer.
        clean: The texts on which the model shows the behaviour.
        corrupt: For each, a text that differs in what the behaviour depends on.
        answers: Each clean text's next token, as text or as an id, or one for all. A leading space
            is part of a token: after "to", the answer is " Mary" and not "Mary".
        wrong: A rival to each answer. It serves as the corrupt text's answer in `interchange`.
        positions: Named positions, each given once for all prompts or as a list with an entry for
            each. An index counts tokens, the start token included, and a negative one counts from
            the end. A word means the last token of its last occurrence in the clean text, and
            `("John", 0)` that of its first. "last" is always named.

    Returns:
        `Pairs` whose base prompts are the clean ones.

    Example:
        >>> from cfinterp import hooks
        >>> from cfinterp.models import load_pretrained
        >>> gpt2 = load_pretrained("gpt2")
        >>> clean = ["Ann met Tom, and Tom waved at", "Once Sam saw Kate, Kate ran over to"]
        >>> corrupt = ["Ann met Tom, and Ann waved at", "Once Sam saw Kate, Sam ran over to"]
        >>> right, wrong, subject = [" Ann", " Sam"], [" Tom", " Kate"], ["Tom", "Kate"]
        >>> pairs = hooks.text_pairs(gpt2, clean, corrupt, right, wrong, {"subject": subject})
        >>> pairs.base.positions["subject"].tolist(), pairs.base.positions["last"].tolist()
        ([6, 6], [8, 9])
    """
    clean, corrupt = ([each] if isinstance(each, str) else list(each) for each in (clean, corrupt))
    rows = [f"Pair {index}" for index in range(len(clean))]
    return _pairs(model, rows, clean, corrupt, answers, wrong, positions or {})


def read_pairs(model: Lens, path: str | Path) -> Pairs:
    """Read `text_pairs` from a table with the columns clean, corrupt, answer and wrong.

    The last two are optional, `corrupted` also names the second, and other columns are ignored. An
    answer keeps its leading space. Accents are composed (NFC). Spaces around a prompt are dropped,
    except at its end when the answer starts with none. Line breaks are kept.

    Args:
        model: A TransformerLens language model with a tokenizer.
        path: A CSV or TSV file of up to 16 MiB.

    Returns:
        `Pairs` in the file's order. An error names the line at fault.
    """
    lines, table = _read_columns(Path(path))
    answers, wrong = (
        [re.sub("^ +", " ", cell.rstrip()) for cell in table[name]] if name in table else None
        for name in ("answer", "wrong")
    )
    spaced = [answer[0] == " " for answer in answers] if answers else [True] * len(lines)
    clean, corrupt = (list(map(_trimmed, table[name], spaced)) for name in ("clean", "corrupt"))
    return _pairs(model, [f"{path}, line {n}" for n in lines], clean, corrupt, answers, wrong, {})


def _trimmed(text: str, answer_has_space: bool) -> str:
    text = re.sub(r"\A[^\S\n]+", "", text)
    return text[: max(len(text.rstrip()), text.rfind("\n") + 1)] if answer_has_space else text


def _read_columns(path: Path) -> tuple[list[int], dict[str, list[str]]]:
    """Each row's line in the file, and the cells of the columns that are known."""
    separator, header = _find_header(path)
    names = list(map(_column, header))
    known = [name for name in names if name]
    require(len(set(known)) == len(known), f"{path} has a column twice: {known}. Keep one of each.")
    padded = any(name and cell[0] == " " for name, cell in zip(names[1:], header[1:], strict=True))
    require(
        not (padded and "answer" in known),
        f"{path} has spaces after its separators, so an answer's own leading space cannot be told "
        "from them. Remove those spaces, in the header too.",
    )
    sheet = Sheet(path, MAX_BYTES, separator, keep_spaces=not padded)
    rows = itertools.dropwhile(lambda row: not _is_header(row[1]), sheet)
    lines, table = [], {name: [] for name in known}  # type: ignore[var-annotated]
    for line, cells in rows:
        if _is_header(cells):
            require(
                list(map(_column, cells)) == names,
                f"{path}, line {line} is a second header, with other columns. Make the parts alike.",
            )
            continue
        require(
            not any(cell.strip() for cell in cells[len(header) :]),
            f"{path}, line {line} has {len(cells)} cells and the header has {len(header)}. Put "
            f"quotation marks around any text that contains {sheet.separator!r}.",
        )
        for name, cell in zip(names, cells + [""] * len(names), strict=False):
            if name:
                require(
                    cell.strip(),
                    f"{path}, line {line} has no {name}. Fill it in or delete the row.",
                )
                table[name].append(unicodedata.normalize("NFC", cell))
        lines.append(line)
    require(lines, f"{path} has a header and no pairs. Add a row for each.")
    return lines, table


def _find_header(path: Path) -> tuple[str, list[str]]:
    """The separator and the header's cells. Prompts may hold any mark, so the header decides."""
    for separator in ",;\t|":
        for _, cells in itertools.islice(Sheet(path, MAX_BYTES, separator, keep_spaces=True), 20):
            if _is_header(cells):
                return separator, cells
    raise InputError(
        f"{path} needs a header row that names the columns clean and corrupt, and perhaps answer "
        "and wrong."
    )


def _column(cell: str) -> str | None:
    return COLUMNS.get(cell.strip(' "').casefold())


def _is_header(cells: list[str]) -> bool:
    return {"clean", "corrupt"} <= set(map(_column, cells))


def _pairs(
    model: Lens,
    rows: list[str],
    clean: list[str],
    corrupt: list[str],
    answers: Answers,
    wrong: Answers,
    positions: Mapping[str, Any],
) -> Pairs:
    """`text_pairs`, where `rows` is what a message calls each pair."""
    adapter, tokenizer = Adapter(model), getattr(model, "tokenizer", None)
    require(tokenizer is not None, "This model has no tokenizer. For a run, use `run.task.pairs`.")
    require(
        adapter.is_causal,
        "This model predicts no next token. Give its texts to `hooks.patch`, with read_at.",
    )
    require(
        0 < len(clean) == len(corrupt),
        f"Give a corrupt text for each clean one; there are {len(clean)} and {len(corrupt)}.",
    )
    require(wrong is None or answers is not None, "Wrong answers need right ones beside them.")
    for row, *texts in zip(rows, clean, corrupt, strict=True):
        require(
            all(isinstance(t, str) and t for t in texts), f"{row} needs two texts, not {texts}."
        )
    (ids, real), (other, other_real) = (read_tokens(model, texts) for texts in (clean, corrupt))
    assert real is not None and other_real is not None
    tokens = [each[kept].tolist() for each, kept in zip(ids, real, strict=True)]
    for row, own, each, kept in zip(rows, tokens, other, other_real, strict=True):
        if len(own) != len(rival := each[kept].tolist()):
            raise InputError(
                f"{row}: the clean text has {len(own)} tokens and the corrupt one {len(rival)}. "
                f"Reword one so that they match. Clean: {_shown(tokenizer, own)}. Corrupt: "
                f"{_shown(tokenizer, rival)}."
            )
        require(
            len(own) <= adapter.n_ctx,
            f"{row} has {len(own)} tokens, and the model reads at most {adapter.n_ctx}. Shorten it.",
        )
    require(not ids.equal(other), "Every corrupt text is the same as its clean one. Change them.")

    def each_row(what: str, given: Any, single: bool, read: Any) -> torch.Tensor:
        values = [given] * len(rows) if single else list(given)
        require(
            len(values) == len(rows),
            f"Give {what} once, or for each of the {len(rows)} pairs; there are {len(values)}.",
        )
        found = [read(*each) for each in zip(rows, clean, tokens, values, strict=True)]
        return torch.tensor(found, device=ids.device)

    doubts: list[str] = []
    answer = partial(_answer, tokenizer, adapter.d_output, doubts)
    right, rivals = (
        None if given is None else each_row(what, given, isinstance(given, str | Integral), answer)
        for what, given in (("the answer", answers), ("the wrong answer", wrong))
    )
    if doubts:
        warnings.warn(doubts[0], stacklevel=3)
    if right is not None and rivals is not None:
        for index in (right == rivals).nonzero()[:1, 0].tolist():
            raise InputError(
                f"{rows[index]}: the right and wrong answers are the same. Change one."
            )
    places = {"last": real.sum(1) - 1}
    for name, given in positions.items():
        place = partial(_position, tokenizer, name)
        places[name] = each_row(f"the position {name!r}", given, _is_place(given), place)
    base = Batch(
        inputs=ids,
        mask=None if real.all() else real,
        read_at=real.sum(1) - 1,
        targets=right,
        wrong_targets=rivals,
        positions=places,
        describe=partial(_labels, tokenizer),
    )
    source = base.replace(inputs=other)
    if rivals is not None:
        source = source.replace(targets=rivals, wrong_targets=right)
    unknown = torch.full_like(base.read_at, -1)
    return Pairs("the text", base, source, unknown if source.targets is None else source.targets)


def _answer(
    tokenizer: Any, d_output: int, doubts: list[str], row: str, text: str, _: Any, answer: Any
) -> int:
    """An answer's token. Some tokenizers split a text differently at its start, so it is appended."""
    if not isinstance(answer, str):
        require(
            hasattr(answer, "__index__") and 0 <= int(answer) < d_output,
            f"{row}: an answer is a text or a token id below {d_output}, not {answer!r}.",
        )
        return int(answer)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    before, joined = encode(text), encode(text + answer)
    merges = joined[: len(before)] != before
    found = encode(answer) if merges else joined[len(before) :]
    missing_space = _WORDS_MEET.fullmatch(text[-1] + answer[:1])
    require(
        len(found) == 1 and found[0] != tokenizer.unk_token_id,
        f"{row}: the answer {answer!r} must be one known token, and it is {_shown(tokenizer, found)}. "
        + ("Start it with a space, or choose another." if missing_space else "Choose another."),
    )
    require(
        not merges or tokenizer.decode(before + found) == tokenizer.decode(joined),
        f"{row}: the answer {answer!r} merges with the text's last token, and the two end in "
        f"{_shown(tokenizer, joined[-3:])}. End the text where a token ends, or give the answer's id.",
    )
    if text[-1] == " " and before != encode(text.rstrip(" ")) and (merges or answer[0] == " "):
        doubts.append(
            f"{row}: the text ends in a space, which becomes a token of its own and is where the "
            f"prompt is read. Remove it, and write the answer as {' ' + answer.lstrip()!r}."
        )
    elif missing_space and encode(f"{text} {answer}")[len(before) :] != found:
        doubts.append(
            f"{row}: the answer {answer!r} has no leading space, so it continues the text as "
            f"{text[-12:] + answer!r}. If it is a word of its own, write {' ' + answer!r}."
        )
    return found[0]


def _is_place(given: Any) -> bool:
    kinds = [isinstance(part, str) for part in given] if isinstance(given, tuple) else None
    return isinstance(given, str | Integral) or kinds == [True, False]


def _position(tokenizer: Any, name: str, row: str, text: str, tokens: list[int], place: Any) -> int:
    if hasattr(place, "__index__"):
        require(
            -len(tokens) <= int(place) < len(tokens),
            f"{row} has no position {place} for {name!r}: its tokens are {_shown(tokenizer, tokens)}.",
        )
        return int(place) % len(tokens)
    require(
        _is_place(place),
        f"{row}: give the position {name!r} as an index, a word or (word, occurrence), not {place!r}.",
    )
    word, which = (place, -1) if isinstance(place, str) else place
    word = word.strip()
    pattern = r"\b" * word[:1].isalnum() + re.escape(word) + r"\b" * word[-1:].isalnum()
    ends = [match.end() for match in re.finditer(pattern, text) if word]
    require(
        -len(ends) <= which < len(ends),
        f"{row}: the position {name!r} is {place!r}, and that word occurs {len(ends)} times in {text!r}.",
    )
    plain = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    own = plain["input_ids"]
    shift = next(start for start in range(len(tokens)) if tokens[start:][: len(own)] == own)
    return shift + max(
        i for i, (start, _) in enumerate(plain["offset_mapping"]) if start < ends[which]
    )


def _shown(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    return [tokenizer.decode([token]) for token in tokens]


def _labels(tokenizer: Any, batch: Batch) -> list[list[str]]:
    return [_shown(tokenizer, row) for row in batch.inputs.tolist()]
