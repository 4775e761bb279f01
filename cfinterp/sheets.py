"""Delimited text as people save it: any common separator, title rows, blank rows, decimal commas."""

import csv
import io
import itertools
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from cfinterp.errors import InputError, require
from cfinterp.files import read_text

MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "--", "–", "—", "#n/a"}
Row = tuple[int, list[str]]
"""A line's number in the file, from 1, and its cells."""


class Sheet:
    """A file's rows, from its header or first row of data on. Cells stay text until asked for.

    A short row of numbers at the top is data, unless the file `has_header`.
    """

    def __init__(
        self,
        path: Path,
        max_bytes: int,
        separators: str = "\t;|, ",
        has_header: bool = False,
    ) -> None:
        self._has_header = has_header
        self.path, self._text = path, read_text(path, max_bytes)
        require("\0" not in self._text, f"{path} is not a text file. Save it as CSV in UTF-8.")
        declared = re.match(r"sep=(.)\n", self._text)
        self._skip = int(bool(declared))
        self._marks: dict[str, int] = {}
        self._commas_are_decimal = False
        self.separator, self.width, self._widest = separators[0], 1, 1
        for separator in declared[1] if declared else separators:
            sample = [cells for _, cells in itertools.islice(self._split(separator, True), 40)]
            require(sample, f"{path} has no rows. Check that it was saved.")
            if max(statistics.multimode(map(len, sample))) > 1:
                filled = [sum(map(bool, cells)) for cells in sample]
                self.separator, self.width = separator, max(statistics.multimode(filled))
                self._widest = max(filled)
                break

    def __iter__(self) -> Iterator[Row]:
        def is_title(row: Row) -> bool:
            filled = [cell for cell in row[1] if cell]
            few = len(filled) == 1 < self.width or (
                len(filled) == 2 < self.width and self._widest > 4
            )
            return few and (self._has_header or any(parse_number(cell) is None for cell in filled))

        return itertools.dropwhile(is_title, self._split(self.separator))

    def _split(self, separator: str, trying: bool = False) -> Iterator[Row]:
        # Between tabs a lone quotation mark is a word or a tag, and opens nothing.
        tabs = separator == "\t"
        reader = csv.reader(
            io.StringIO(self._text),
            delimiter=separator,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if tabs else csv.QUOTE_MINIMAL,
        )
        try:
            for cells in itertools.islice(reader, self._skip, None):
                if tabs:
                    cells = [
                        c[1:-1].replace('""', '"') if c[:1] == c[1:][-1:] == '"' else c
                        for c in cells
                    ]
                if any(stripped := [cell.strip() for cell in cells]):
                    yield reader.line_num, stripped
        except csv.Error as error:
            # While separators are being tried, a long line is one field under the wrong one.
            if not trying or "field larger" not in str(error):
                raise InputError(f"{self.path}, line {reader.line_num}: {error}.") from None
            yield reader.line_num, [""]

    def number(self, cell: str, line: int) -> float:
        """A cell's value, NaN if it is marked as missing. A percent sign is dropped."""
        if cell.casefold() in MISSING:
            return math.nan
        value = parse_number(cell)
        if value is None:
            raise InputError(
                f"{self.path}, line {line}: {cell[:40]!r} is not a number. Correct it."
            )
        self.note_marks(cell, line)
        if "," in cell and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
            self._commas_are_decimal = True
        return value

    def check_commas(self) -> None:
        """Once all numbers are read, refuse commas that might all be thousands separators."""
        require(
            "," not in self._marks or self._commas_are_decimal or self.separator == ";",
            f"{self.path}, line {self._marks.get(',')}: the comma may mark decimals or thousands. "
            "Use a decimal point and no thousands separator.",
        )

    def note_marks(self, text: str, line: int) -> None:
        """Refuse a file whose numbers have both decimal marks."""
        for mark in ".,":
            if mark in text:
                self._marks.setdefault(mark, line)
        require(
            len(self._marks) < 2,
            f"{self.path} has numbers with a point (line {self._marks.get('.')}) and with a comma "
            f"(line {self._marks.get(',')}). Use one decimal mark and no thousands separator.",
        )


def parse_number(cell: str) -> float | None:
    """The number that `cell` spells, with either decimal mark; None if it spells none."""
    try:
        return float(cell.replace("−", "-").replace(",", ".").removesuffix("%").replace("_", "x"))
    except ValueError:
        return None
