"""Representations and labels in files: delimited text, .npy and .safetensors."""

import itertools
import math
import re
import unicodedata
import warnings
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch

from cfinterp.errors import InputError, require
from cfinterp.files import check_file
from cfinterp.probes.inputs.labels import IGNORE, warn_of_spellings
from cfinterp.sheets import MISSING, Row, Sheet, parse_number

MAX_TEXT_BYTES, MAX_ARRAY_BYTES = 2**29, 2**32
ARRAYS = (".npy", ".safetensors")
LABEL_NAMES = ("label", "labels")
OTHER_LABEL_NAMES = ("class", "target", "tag", "y")
INDEX_NAMES = ("", "unnamed: 0", "index", "idx", "id", "row")


def read_representation(
    path: Path, label_file: Path | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Features [rows, dim] and class numbers. Without `label_file`, labels are the last column."""
    read = _from_arrays if path.suffix.lower() in ARRAYS else _from_text
    features, labels = read(path, label_file is None)
    if label_file is not None:
        whole = (features[:1000] % 1 == 0).all(0)
        if whole[-1] and whole.sum() == 1 < len(whole) and features[:, -1].std():
            warnings.warn(
                f"{path}: only the last column holds whole numbers. It is read as a feature, since "
                f"the labels come from {label_file.name}. If it holds labels too, remove it.",
                stacklevel=2,
            )
        return features, read_labels(label_file, len(features), path)
    return features, _classes(labels, path)


def read_labels(path: Path, rows: int, partner: Path) -> np.ndarray:
    """Class numbers from a file with one label for each of `partner`'s rows."""
    if path.suffix.lower() in ARRAYS:
        arrays = _arrays(path)
        require(len(arrays) == 1, f"{path} must hold one array, not {', '.join(arrays)}.")
        labels = list(enumerate(next(iter(arrays.values())).ravel().tolist(), start=1))
    else:
        labels = []
        for line, cells in Sheet(path, MAX_TEXT_BYTES, "\t;,"):
            require(not any(cells[1:]), f"{path}, line {line}: give one label a line.")
            labels.append((line, cells[0]))
        require(labels, f"{path} holds no labels. Give one a line, in its first column.")
        first, rest = labels[0][1], {text for _, text in labels[1:]}
        numeric = all(parse_number(text) is not None for text in rest)
        if first not in rest and len(labels) == rows + 1:
            # pandas heads an unnamed column 0. Any other number may be a label too many.
            labels = labels[parse_number(first) is None or (first == "0" and not numeric) :]
        elif first not in rest and (
            first.casefold() in (*LABEL_NAMES, "class", "target", "tag")
            or (numeric and len(rest) > 1 and first.isalpha() and first.casefold() not in MISSING)
        ):
            labels = labels[1:]  # or else it would hide a missing row, and shift every label
    require(
        len(labels) == rows,
        f"{path} has {len(labels):,} labels and {partner} has {rows:,} rows. Give one for each, "
        "under a header that is a word or under none.",
    )
    return _classes(labels, path)


def _classes(labels: list[tuple[int, Any]], path: Path) -> np.ndarray:
    """Numbered as they first appear, so that renaming the classes changes no result."""
    texts = [unicodedata.normalize("NFC", str(label)) for _, label in labels]
    numbers = {text: parse_number(text) for text in set(texts)}
    finite = {text for text, n in numbers.items() if n is not None and math.isfinite(n)}
    numeric = sum(text in finite for text in texts) > len(texts) / 2
    # Among other names, "none" or "-" may be a class.
    named = any(text.casefold() not in MISSING for text in numbers.keys() - finite)
    missing = ("", "#n/a") if named else MISSING
    for (line, _), text in zip(labels, texts, strict=True):
        require("\n" not in text, f"{path}, line {line}: a label has an unclosed quote.")
        require(
            text.casefold() not in missing
            and (not numeric or float(numbers[text] or 0).is_integer()),
            f"{path}, line {line}: the label is {text!r}. The last column must hold a whole number "
            "or a name, unless label_location gives the labels.",
        )
    spellings = {text: _spelling(text) for text in numbers}
    values = np.array([spellings[text] for text in texts], dtype=object)
    kept, codes = values != str(IGNORE), np.full(len(values), IGNORE)
    codes[kept], names = pd.factorize(values[kept])
    require(len(names) > 1, f"{path} has fewer than two classes, so there is nothing to predict.")
    warn_of_spellings(str(path), names)
    return codes


def _spelling(label: str) -> str:
    """One spelling for what programs write in several: 7, 7.0 and 7.000e+00; True and TRUE."""
    number = label.lower().replace("−", "-").replace(",", ".")
    plain = re.fullmatch(r"[+-]?(0|[1-9]\d{0,99})(\.\d*(e\+\d\d)?)?", number)
    if plain and not label.endswith(",000") and (whole := int(Decimal(number))) == Decimal(number):
        return str(whole)
    return label.upper() if label.casefold() in ("true", "false") else " ".join(label.split())


def _from_text(path: Path, labelled: bool) -> tuple[np.ndarray, list[tuple[int, Any]]]:
    sheet = Sheet(path, MAX_TEXT_BYTES)
    rows = iter(sheet)
    first, following = next(rows, (0, [])), list(itertools.islice(rows, 20))
    names = [cell.casefold() for cell in first[1]]
    width = max((i + 1 for i, name in enumerate(names) if name), default=0)
    require(
        width > labelled, f"{path} needs columns of numbers, then a label. Check its separator."
    )
    has_header, columns, label_at = _layout(names[:width], following, labelled, path)
    rows = itertools.chain([] if has_header else [first], following, rows)
    vectors, labels = [], []
    for line, cells in rows:
        require(
            len(cells) >= width and not any(cells[width:]),
            f"{path}, line {line}: {len(cells)} columns, where line {first[0]} has {width}.",
        )
        chosen = [cells[i] for i in columns]
        try:
            vector = np.array(chosen, dtype=np.float64)
            sheet.note_marks("".join(chosen), line)
        except ValueError:
            vector = np.array([sheet.number(cell, line) for cell in chosen])
        if not (finite := np.abs(vector) < 3e38).all():
            cell = chosen[finite.argmin()]
            what = "is missing" if cell.casefold() in MISSING else "is out of range"
            raise InputError(
                f"{path}, line {line}: a value ({cell!r}) {what}. Fill or drop the row."
            )
        vectors.append(vector)
        labels.append((line, cells[label_at]))
    require(vectors and columns, f"{path} has a header but no rows of numbers.")
    sheet.check_commas()
    far = max(np.abs(vector).max() for vector in vectors) > 1e4  # so float32 may blur them
    features = np.stack(vectors, dtype=np.float64 if far else np.float32)
    if not labelled and label_at not in columns and names[label_at] in OTHER_LABEL_NAMES:
        if any((parse_number(cell) or 0) % 1 > 0 for _, cell in labels):  # so they are no classes
            values = [sheet.number(cell, line) for line, cell in labels]
            features = np.insert(features, sum(i < label_at for i in columns), values, 1)
        else:
            warnings.warn(
                f"{path}: the column {names[label_at]!r} is taken for labels and left out. If it "
                "is a feature, rename it.",
                stacklevel=2,
            )
    require(
        len(features) < 8 or features[0, 0] > 1 or (np.diff(features[:, 0]) != 1).any(),
        f"The first column of {path} counts the rows, which can leak the label. Remove it, or head "
        "it index.",
    )
    return features, labels


def _layout(
    names: list[str], following: list[Row], labelled: bool, path: Path
) -> tuple[bool, list[int], int]:
    """From a file's first row: whether it is a header, the columns of features, and the label's."""
    start, last = int(names[0] in INDEX_NAMES), len(names) - 1
    leading = names[start : len(names) - labelled]
    worded = all(parse_number(name) is None and name not in MISSING for name in leading)
    counting = leading and any(leading == [str(i + k) for i in range(len(leading))] for k in (0, 1))
    titled = names[last] in (*LABEL_NAMES, *OTHER_LABEL_NAMES)
    # pandas numbers unnamed columns. Only among whole numbers could that be a row of data.
    numbered = counting and (not labelled or names[last] in ("0", str(int(leading[-1]) + 1)))
    fractions = any(
        re.search("[.,]", "".join(cells[start:last] or cells)) for _, cells in following
    )
    sure = titled or start or (len(leading) > 2 and leading[0] == "0") or (numbered and fractions)
    if not (worded or (counting and sure)):
        if numbered:
            warnings.warn(
                f"{path}: the first row, {' '.join(names[:6])}, is read as data. If it is a header, "
                "remove it or name the columns.",
                stacklevel=2,
            )
        return False, list(range(len(names) - labelled)), last
    named = [i for i, name in enumerate(names) if name in LABEL_NAMES]
    others = [i for i, name in enumerate(names) if name in OTHER_LABEL_NAMES]
    require(
        len(named) + len(others) <= 1,
        f"{path} has several columns that may be the label: "
        f"{', '.join(names[i] for i in (*named, *others))}. Keep one, or rename the features.",
    )
    [label_at] = named or others or [last]
    dropped = label_at if labelled or named or others else None
    return True, [i for i in range(start, len(names)) if i != dropped], label_at


def _from_arrays(path: Path, labelled: bool) -> tuple[np.ndarray, list[tuple[int, Any]]]:
    arrays = _arrays(path)
    labels = next((arrays.pop(name) for name in LABEL_NAMES if name in arrays), None)
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    features = next(iter(arrays.values()), np.zeros(0))
    require(
        len(arrays) == 1 and features.ndim == 2 and features.dtype.kind in "fiub" and features.size,
        f'{path} must hold one [rows, dim] array of numbers, and may hold "labels"; it has {shapes}.',
    )
    if labels is None and labelled:
        features, labels = features[:, :-1], features[:, -1]
    require(
        labels is None or labels.size == len(features),
        f"{path} must have one label for each of its {len(features):,} rows.",
    )
    finite = np.isfinite(features).all(1)
    require(finite.all(), f"{path}, row {finite.argmin() + 1}: NaN or infinity. Fill or drop it.")
    return features, [] if labels is None else list(enumerate(labels.ravel().tolist(), start=1))


def _arrays(path: Path) -> dict[str, np.ndarray]:
    check_file(path, MAX_ARRAY_BYTES)
    try:
        if path.suffix.lower() == ".npy":
            return {"array": np.lib.format.open_memmap(path, "r")}
        tensors = safetensors.torch.load_file(path)
    except (ValueError, EOFError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} is truncated, or not a plain array ({error}). Save it again."
        ) from None
    narrow = {k: t.float() for k, t in tensors.items() if t.is_floating_point() and t.itemsize < 4}
    return {name: tensor.numpy() for name, tensor in (tensors | narrow).items()}
