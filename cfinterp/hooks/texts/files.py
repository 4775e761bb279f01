"""The prompts and answers in a file of pairs: a delimited table, JSON or JSON Lines."""

import csv
import difflib
import itertools
import json
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cfinterp.errors import InputError, require
from cfinterp.files import read_text

MAX_BYTES = 2**24
MAX_CHARACTERS = 2**17
"""The longest text, which is also the longest cell that `csv` reads."""
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_ID = "(_token)?_(idx|ids?)"
_RIGHT, _WRONG = "(clean|correct|right)", "(corrupt|corrupted|patch|incorrect|wrong)"
COLUMNS = {
    "clean": ["clean", "clean_(prefix|prompt|text)"],
    "corrupt": ["corrupt|corrupted", "(corrupt|corrupted|patch)_(prefix|prompt|text)"],
    "answer": ["answer", f"(correct|({_RIGHT}_)?answers?){_ID}", f"({_RIGHT}_)?answers?"],
    "wrong": ["wrong", f"(incorrect|wrong|{_WRONG}_answers?){_ID}", f"{_WRONG}_answers?"],
}
"""The names that each column may have. A file that has several uses the first."""
_ANSWER_WORDS = [
    "answer",
    "answers",
    "wrong",
    "correct",
    "incorrect",
    "right",
    "label",
    "labels",
    "target",
    "targets",
    "gold",
    "truth",
    "expected",
    "completion",
    "continuation",
    "solution",
    "response",
    "output",
    "distractor",
    "foil",
    "rival",
    "next",
    "token",
]

Record = tuple[str, dict[str, Any]]
"""What a message calls a row, and its value in each column."""


def read_columns(path: Path) -> tuple[list[str], dict[str, list[Any]]]:
    """What a message calls each row, and the values of those `COLUMNS` that the file has."""
    text = read_text(path, MAX_BYTES)
    require("\0" not in text, f"{path} holds a NUL character. Save it as CSV or JSON in UTF-8.")
    is_json = path.suffix.lower() in JSON_SUFFIXES
    records = list(_json_records(path, text) if is_json else _table_records(path, text))
    require(records, f"{path} has no pairs. Add a row for each.")
    names = list(dict.fromkeys(name for _, record in records for name in record))
    several = {name for _, record in records for name in record if _several(name, record[name])}
    chosen = _choose(path, [name for name in names if name not in several])
    require(
        {"clean", "corrupt"} <= set(chosen),
        f"{path} needs the JSON keys clean and corrupt in each pair, and has {names[:12]}.",
    )
    if ignored := [name for name in names if name not in chosen.values() and _like_answer(name)]:
        used = [chosen[column] for column in ("answer", "wrong") if column in chosen]
        warnings.warn(
            f"{path}: ignoring {', '.join(map(repr, ignored))}. "
            + (
                f"The answers are read from {' and '.join(used)}. "
                if used
                else "It has no answers. "
            )
            + "Answers are one token a row: as text in the columns answer and wrong, or as token "
            "ids in correct_idx and incorrect_idx.",
            stacklevel=2,
        )
    table = {
        column: [_value(row, column, name, record.get(name), is_json) for row, record in records]
        for column, name in chosen.items()
    }
    rows = [row for row, _ in records]
    return rows, _composed(rows, table)


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip(' "\ufeff').strip().casefold())


def _choose(path: Path, names: list[str]) -> dict[str, str]:
    """The file's name for each of the `COLUMNS` that it has."""
    chosen = {}
    for column, patterns in COLUMNS.items():
        for pattern in patterns:
            found = [name for name in names if re.fullmatch(pattern, _key(name))]
            require(len(found) < 2, f"{path} has a column twice: {found}. Keep one.")
            if found:
                chosen[column] = found[0]
                break
    if "answer" not in chosen and _key(chosen.get("wrong", "wrong")) != "wrong":
        del chosen["wrong"]
    return chosen


def _several(name: str, value: Any) -> bool:
    """Whether a value lists several answers, which only a metric of the user's own can score."""
    if isinstance(value, str) and _key(name) not in ("answer", "wrong") and "answer" in _key(name):
        return bool(re.fullmatch(r"\s*\[.+\]\s*", value))
    return isinstance(value, list) and len(value) > 1


def _like_answer(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).casefold())
    close = any(difflib.get_close_matches(word, _ANSWER_WORDS, 1, 0.8) for word in words)
    return close or "idx" in words[1:] or "ans" in words or "answer" in name.casefold()


def _value(row: str, column: str, name: str, value: Any, is_json: bool) -> str | int:
    """One prompt or answer. A prompt is never trimmed."""
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    blank = value is None or not str(value).strip("" if is_json else " ")
    require(not blank, f"{row} has no {name.strip()}. Fill it in or delete the row.")
    if re.search(f"{_ID}$", _key(name)):
        digits = re.fullmatch(r"\s*\[?([0-9]{1,12})(\.0)?\]?\s*", str(value))
        if digits is None:
            raise InputError(f"{row}: {name} must be one token id, not {value!r:.60}.")
        return int(digits[1])
    require(
        isinstance(value, str),
        f"{row}: {name} must be a JSON string, not {value!r:.60}. Put quotation marks around a "
        "text, and give token ids as correct_idx and incorrect_idx.",
    )
    require(
        len(value) <= MAX_CHARACTERS,
        f"{row}: {name} has over {MAX_CHARACTERS:,} characters. Shorten it.",
    )
    require(
        not re.search("[\ud800-\udfff]", value),
        f"{row}: {name} holds half of a character, such as a cut emoji. Remove it.",
    )
    if column in ("answer", "wrong") and not is_json and value.strip():
        return re.sub("^ +", " ", value.rstrip(" \t"))  # one token has no further spaces
    return str(value)


def _composed(rows: list[str], table: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """The table with accents and their letters as one character, as models mostly saw them."""
    composed = {
        column: [unicodedata.normalize("NFC", v) if isinstance(v, str) else v for v in values]
        for column, values in table.items()
    }
    for index, row in enumerate(rows):
        if any(values[index] != table[column][index] for column, values in composed.items()):
            warnings.warn(
                f"{row}: characters such as separate accents are read in their composed Unicode "
                "form (NFC). To keep them as they are, give the texts to `hooks.text_pairs`.",
                stacklevel=2,
            )
            break
    return composed


def _json_records(path: Path, text: str) -> Iterator[Record]:
    """The pairs in each of the file's JSON values, since JSON Lines is often named .json too."""
    decoder, visible, end, line = json.JSONDecoder(), re.compile(r"\S"), 0, 1
    while following := visible.search(text, end):
        start = following.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}. Correct it.") from None
        for number, record in enumerate(pairs := _unwrapped(value), start=1):
            row = f"{path}, line {line}" if pairs[0] is value else f"{path}, pair {number}"
            require(
                isinstance(record, dict),
                f"{row} must be a JSON object with the keys clean and corrupt, not {record!r:.60}.",
            )
            yield row, record
        line += text.count("\n", start, end)


def _unwrapped(value: Any) -> list[Any]:
    """The pairs in one pair, in a list of them, in an object around that list, or in columns."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    shared = {  # an answer that stands beside the pairs holds for all of them
        name: each
        for name, each in value.items()
        if isinstance(each, str | int) and (_is(name, "corrupt") or _like_answer(name))
    }
    clean = next((each for name, each in value.items() if _is(name, "clean")), None)
    if isinstance(clean, list | dict):  # as `DataFrame.to_json` writes by default
        columns = {
            name: each if isinstance(each, dict) else dict(enumerate(each))
            for name, each in value.items()
            if isinstance(each, list | dict)
        }
        index = dict.fromkeys(itertools.chain(*columns.values()))
        require(len(columns) * len(index) <= MAX_BYTES, "These JSON columns have unlike rows.")
        return [shared | {name: each.get(key) for name, each in columns.items()} for key in index]
    lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if clean is not None or len(lists) != 1:
        return [value]
    return [shared | pair if isinstance(pair, dict) else pair for pair in lists[0]]


def _is(name: str, column: str) -> bool:
    return any(re.fullmatch(pattern, _key(name)) for pattern in COLUMNS[column])


def _table_records(path: Path, text: str) -> Iterator[Record]:
    lines = [f"{line}\n" for line in text.split("\n")]
    first, separator, header = _find_header(path, lines)
    _choose(path, header)  # a record cannot show that a name occurs twice
    keys = list(map(_key, header))
    known = [name for name in header[1:] if any(_is(name, column) for column in COLUMNS)]
    spaced = any(name.startswith(" ") for name in known)
    words = [
        place
        for place, key in enumerate(keys)
        if (_is(key, "answer") or _is(key, "wrong")) and not re.search(f"{_ID}$", key)
    ]
    for line, cells in _split(path, lines[first:], first, separator, spaced)[1:]:
        row, cells = f"{path}, line {line}", cells + [""] * (len(header) - len(cells))
        if _is_header(cells):
            require(
                list(map(_key, cells)) == keys,
                f"{row} is a second header, with other columns. Make the parts alike.",
            )
            continue
        require(
            not any(cell.strip() for cell in cells[len(header) :]),
            f"{row} has {len(cells)} cells and the header has {len(header)}. Put quotation marks "
            f"around any text that contains {separator!r}.",
        )
        require(
            not spaced or all(cells[place].startswith(" ") for place in words),
            f"{path} has spaces after its separators, so an answer's own leading space cannot be "
            "told from them. Remove those spaces, in the header too.",
        )
        if not spaced and any(re.fullmatch(' +".*" *', cell) for cell in cells):
            warnings.warn(
                f"{path}: a quoted cell follows a space, so the space and the quotation marks are "
                "read as part of it. If they are not, remove the spaces after the separators.",
                stacklevel=2,
            )
        yield row, dict(zip(header, cells, strict=False))


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line, separator and cells. Prompts may hold any mark, so the header decides."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip())
    for (index, line), separator in itertools.product(itertools.islice(filled, 40), ",;\t|"):
        header = next(csv.reader([line[:MAX_CHARACTERS]], delimiter=separator))
        if _is_header(header):
            return index, separator, header
    raise InputError(
        f"{path} needs a header row that names the columns clean and corrupt, and perhaps answer "
        "and wrong. If it is JSON, end its name in .json."
    )


def _is_header(cells: list[str]) -> bool:
    return all(any(_is(cell, column) for cell in cells) for column in ("clean", "corrupt"))


def _split(
    path: Path, lines: list[str], before: int, separator: str, spaced: bool
) -> list[tuple[int, list[str]]]:
    """The first line and the cells of each row that is not blank."""

    def read(quoting: Any) -> list[tuple[int, list[str]]]:
        reader = csv.reader(
            lines, delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True
        )
        rows, line = [], before + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    rows.append((line, cells))
                line = before + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: a cell has over {MAX_CHARACTERS:,} characters. Shorten it, "
                "or close its quotation marks."
                if "field larger" in str(error)
                else f"{path}, line {line}: a cell starts with a quotation mark and does not end "
                "with one, or has a space after it. If the marks belong to the prompt, double them "
                'and add a pair: """Hi,"" I said".'
            ) from None
        return rows

    if separator != "\t":
        return read(csv.QUOTE_MINIMAL)
    # Spreadsheets and pandas quote cells between tabs, and other programs write them as they are.
    plain = read(csv.QUOTE_NONE)
    regular = all(len(cells) == len(plain[0][1]) for _, cells in plain)
    try:
        quoted = read(csv.QUOTE_MINIMAL)
        if not regular or [len(row) for _, row in quoted] == [len(row) for _, row in plain]:
            bare = any('"' in cell and not cell.startswith('"') for _, row in plain for cell in row)
            if bare and regular and quoted != plain:
                warnings.warn(
                    f"{path}: the quotation marks around a cell are dropped, though other cells "
                    "have bare ones. If they belong to the prompt, save the file as JSON or CSV.",
                    stacklevel=2,
                )
            return quoted
    except InputError:
        if not regular:
            raise
    for line in [line for line, row in plain if any(c[:1] == c[1:][-1:] == '"' for c in row)][:1]:
        warnings.warn(
            f"{path}, line {line}: the quotation marks around a cell are read as part of it, "
            "because some of this file's marks cannot be those of quoted cells.",
            stacklevel=2,
        )
    return plain
