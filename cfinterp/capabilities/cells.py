"""A table's cells as text, from CSV, TSV, Parquet or a DataFrame."""

import itertools
import re
import unicodedata
from pathlib import Path

import pandas as pd

from cfinterp.errors import InputError, require, unknown
from cfinterp.files import check_file
from cfinterp.sheets import MISSING, Sheet, parse_number

MAX_BYTES, MAX_CELLS = 2**27, 20_000_000


def loose(name: str) -> str:
    """A name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[ _-]", "", folded(name))


def folded(name: str) -> str:
    """A name in one letter case, with one kind of space and one spelling of each accent."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


class Cells:
    """A file's cells as text, indexed by line, with its columns found by loose names."""

    def __init__(self, source: str | Path | pd.DataFrame) -> None:
        path = Path("the table" if isinstance(source, pd.DataFrame) else source)
        self.path, self.sheet = path, None
        if isinstance(source, pd.DataFrame):
            self.table = _as_text(source)
        elif path.suffix.lower() in (".parquet", ".pq"):
            self.table = _as_text(_read_parquet(path))
        else:
            self.sheet = Sheet(path, MAX_BYTES, "\t;|,", has_header=True)
            rows = iter(self.sheet)
            header = next(rows, (0, []))[1]
            body = dict(
                itertools.islice(
                    ((n, row) for n, row in rows if row != header),
                    MAX_CELLS // max(len(header), 1) + 1,
                )
            )
            require(
                len(body) * len(header) <= MAX_CELLS,
                f"{path} has over {MAX_CELLS:,} cells. Give a part of it.",
            )
            for line, row in body.items():
                require(
                    not any(row[len(header) :]),
                    f"{path}, line {line}: {len(row)} cells under {len(header)} headings. "
                    "Quote any that holds a separator.",
                )
            padded = [(row + [""] * len(header))[: len(header)] for row in body.values()]
            self.table = pd.DataFrame(padded, list(body), header, dtype=object)
        self.table = self.table.loc[:, self.table.columns != ""]
        require(len(self.table), f"{path} has a header but no rows.")
        repeated = self.table.columns[self.table.columns.duplicated()]
        require(repeated.empty, f"{path} has two columns called {', '.join(repeated)}. Rename one.")

    def __str__(self) -> str:
        return ", ".join(self.table.columns[:40])

    def find(self, *names: str) -> str | None:
        for name, spell in itertools.product(names, (str, str.casefold, loose)):
            found = [column for column in self.table if spell(column) == spell(name)]
            if len(found) == 1:
                return str(found[0])
        return None

    def need(self, name: str) -> str:
        column = self.find(name)
        if column is None:
            raise unknown(f"column of {self.path.name}", name, self.table.columns[:40])
        return column

    def text(self, *names: str) -> "pd.Series[str]":
        """The first of these columns, with "" for a missing cell; all "" if there is none."""
        column = self.find(*names)
        cells = self.table[column] if column else pd.Series("", self.table.index, dtype=object)
        return cells.where(~cells.str.casefold().isin(MISSING), "")

    def numbers(self, name: str) -> "pd.Series[float]":
        cells = self.text(name)
        percent, fraction = cells.str.endswith("%"), cells.str.match(r"0?[.,]\d*[1-9]\d*$")
        require(
            not (percent.any() and fraction.any()),
            f"{self.path}: {name} has both percentages and fractions. Use one scale.",
        )
        if self.sheet is not None:
            return pd.Series(
                [self.sheet.number(c, n) for n, c in zip(cells.index, cells, strict=True)],
                cells.index,
                float,
            )
        wrong = cells[(cells != "") & cells.map(parse_number).isna()]
        require(
            wrong.empty,
            f"{self.path}: {name} holds {wrong.head(1).tolist()}, which is not a number.",
        )
        return cells.map(parse_number).astype(float)


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    from pyarrow import parquet

    check_file(path, MAX_BYTES)
    try:
        about = parquet.read_metadata(path)
        require(
            about.num_rows * about.num_columns <= MAX_CELLS,
            f"{path} has over {MAX_CELLS:,} cells. Give a part of it.",
        )
        return parquet.read_table(path).to_pandas()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is truncated or not Parquet ({error}). Save it again.") from None


def _as_text(table: pd.DataFrame) -> pd.DataFrame:
    table = table.reset_index(drop=table.index.name in (None, *table)).astype(object)
    return (
        table.where(table.notna(), "")
        .map(lambda cell: str(cell).strip())
        .astype(object)
        .rename(columns=str)
    )
