"""Pairs of prompts from the user's own texts, given as lists or in a file."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from cfinterp.errors import require, require_choice
from cfinterp.hooks.texts.answers import SPACE_AT_END, answer_ids, ends_in_a_space
from cfinterp.hooks.texts.files import read_columns
from cfinterp.hooks.texts.places import Place, Text, is_place
from cfinterp.hooks.texts.tokens import text_batch
from cfinterp.models.seam.lens import Lens
from cfinterp.tasks import Batch, Pairs

Answers = str | int | Iterable[str | int] | None
Named = Mapping[str, Place | Iterable[Place]] | None


def text_pairs(
    model: Lens,
    clean: str | Iterable[str],
    corrupt: str | Iterable[str],
    answers: Answers = None,
    wrong: Answers = None,
    positions: Named = None,
    *,
    corrupt_positions: Named = None,
    variable: str = "the text",
) -> Pairs:
    """Pair clean and corrupt texts for the hook tools. Each prompt is read at its last token.

    Texts may have any lengths, but a tool that copies activations from token to token refuses a
    pair whose two texts differ in length. With `answers` and `wrong`, the tools' default metric is
    the logit difference.

    Args:
        model: A TransformerLens language model with a tokenizer.
        clean: The texts on which the model shows the behaviour.
        corrupt: For each, a text that differs in what the behaviour depends on.
        answers: Each clean text's next token, as text or as an id, or one for all. A leading space
            is part of a token: after "to", the answer is " Mary" and not "Mary".
        wrong: A rival to each answer. It is the corrupt text's answer in `interchange` and `align`.
        positions: Named positions, each given once for all prompts or as a list with an entry for
            each. An index counts tokens, the start token included, and a negative one counts from
            the end. A word means the last token of its last occurrence, and `("John", 0)` that of
            its first. It is found in each text; where the corrupt text has replaced it, the word
            in its place counts. "last" is always named.
        corrupt_positions: Where some of those names are in the corrupt texts, in the same forms.
        variable: What tables and figures call the thing in which the texts differ.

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
    require(isinstance(variable, str) and variable, f"variable is a name, not {variable!r}.")
    clean, corrupt = _listed("the clean texts", clean), _listed("the corrupt texts", corrupt)
    require(
        0 < len(clean) == len(corrupt),
        f"Give a corrupt text for each clean one; there are {len(clean)} and {len(corrupt)}.",
    )
    rows = [f"Pair {index}" for index in range(len(clean))]
    pairs = _pairs(model, rows, clean, corrupt, answers, wrong)
    positions, corrupt_positions = positions or {}, corrupt_positions or {}
    for name in corrupt_positions:
        require_choice("position", name, positions, "Name it in positions too.")
    base, source = pairs.base, pairs.source
    own, theirs = _texts(model, base, clean, rows), _texts(model, source, corrupt, rows)
    for name, given in positions.items():
        what = f"the position {name!r}"
        places = _each(what, given, len(rows))
        at = [text.position(name, place) for text, place in zip(own, places, strict=True)]
        if name in corrupt_positions:
            places = _each(what, corrupt_positions[name], len(rows))
            lent = [text.position(name, place) for text, place in zip(theirs, places, strict=True)]
        else:
            lent = [
                text.counterpart(first, name, place)
                for text, first, place in zip(theirs, own, places, strict=True)
            ]
        base, source = _naming(base, name, at), _naming(source, name, lent)
    return Pairs(variable, base, source, pairs.answer)


def read_pairs(model: Lens, path: str | Path, *, variable: str = "the text") -> Pairs:
    """Read `text_pairs` from a file with the columns or keys clean, corrupt, answer and wrong.

    The last two are optional. The names of published files are known too, such as `corrupted`,
    `clean_prefix`, `patch_prefix`, `answers` and `wrong_answers`, and for token ids `correct_idx`,
    `incorrect_idx`, `clean_answer_idx` and `corrupted_answer_idx`. Ids must be those of this model's
    tokenizer. A warning names any other column that looks like an answer.

    Prompts keep their spaces, quotation marks and line breaks. Accents that are stored apart from
    their letters are composed (NFC), with a warning. If a table's header has a space after each
    separator, such spaces are dropped in its rows too.

    Args:
        model: A TransformerLens language model with a tokenizer.
        path: A file of up to 16 MiB. It is JSON or JSON Lines if its name ends in .json, .jsonl or
            .ndjson, and otherwise a table, such as CSV or TSV.
        variable: What tables and figures call the thing in which the texts differ.

    Returns:
        `Pairs` in the file's order. An error names the line at fault.
    """
    rows, table = read_columns(Path(path))
    given = table["clean"], table["corrupt"], table.get("answer"), table.get("wrong")
    return _pairs(model, rows, *given)._replace(variable=variable)


def _pairs(
    model: Lens, rows: list[str], clean: list[str], corrupt: list[str], answers: Any, wrong: Any
) -> Pairs:
    """`text_pairs` without named positions, where `rows` is what a message calls each pair."""
    require(wrong is None or answers is not None, "Wrong answers need right ones beside them.")
    for row, *texts in zip(rows, clean, corrupt, strict=True):
        require(
            all(isinstance(t, str) and t for t in texts), f"{row} needs two texts, not {texts}."
        )
    both = text_batch(model, clean + corrupt, rows=rows * 2)
    base, source = both[: len(rows)], both[len(rows) :]
    require(
        not base.inputs.equal(source.inputs),
        "Every corrupt text is the same as its clean one. Change them.",
    )
    _doubt_spaces(model.tokenizer, rows, clean, corrupt, answered=answers is not None)
    rivals = [
        _each(what, given, len(rows))
        for what, given in (("the answer", answers), ("the wrong answer", wrong))
        if given is not None
    ]
    if rivals:
        ids = answer_ids(model, clean, list(zip(*rivals, strict=True)), rows).to(both.inputs.device)
        base = base.replace(targets=ids[:, 0], wrong_targets=None if wrong is None else ids[:, 1])
        source = source.replace(
            targets=ids[:, -1], wrong_targets=None if wrong is None else ids[:, 0]
        )
    unknown = torch.full_like(base.read_at, -1)
    return Pairs("the text", base, source, unknown if source.targets is None else source.targets)


def _doubt_spaces(
    tokenizer: Any, rows: list[str], clean: list[str], corrupt: list[str], answered: bool
) -> None:
    """Warn of the first space at a text's start or end that looks like a slip."""
    for row, one, other in zip(rows, clean, corrupt, strict=True):
        ends = [ends_in_a_space(tokenizer, text) for text in (one, other)]
        # After a clean text, the answer shows whether the space is meant.
        if ends == [False, True] or (any(ends) and not answered):
            doubt = SPACE_AT_END
        elif one.startswith(" ") != other.startswith(" "):
            doubt = "only one of the two texts starts with a space, which is part of its prompt."
        else:
            continue
        warnings.warn(f"{row}: {doubt} Remove it unless it is meant.", stacklevel=2)
        return


def _listed(what: str, given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    require(
        not isinstance(given, Mapping | set | frozenset) and getattr(given, "ndim", 1) == 1,
        f"Give {what} as a list or as one column, not as a {type(given).__name__}.",
    )
    return [each.tolist() if isinstance(each, torch.Tensor) else each for each in given]


def _each(what: str, given: Any, count: int) -> list[Any]:
    """A value for each pair, from one for all or a list of them."""
    if isinstance(given, torch.Tensor):
        given = given.tolist()
    if is_place(given) or not isinstance(given, Iterable):
        return [given] * count
    values = _listed(what, given)
    require(
        len(values) == count,
        f"Give {what} once, or for each of the {count} pairs; there are {len(values)}.",
    )
    return values


def _texts(model: Lens, batch: Batch, texts: list[str], rows: list[str]) -> list[Text]:
    return [
        Text(model.tokenizer, text, ids[: last + 1], row)
        for text, ids, last, row in zip(
            texts, batch.inputs.tolist(), batch.read_at.tolist(), rows, strict=True
        )
    ]


def _naming(batch: Batch, name: str, at: list[int]) -> Batch:
    return batch.replace(positions=batch.positions | {name: batch.read_at.new_tensor(at)})
