"""Reading a table of models × benchmarks from CSV, TSV or Parquet."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cfinterp.capabilities.lineage import infer_bases
from cfinterp.errors import InputError, require, unknown
from cfinterp.files import check_file
from cfinterp.sheets import MISSING, Sheet, parse_number

MAX_BYTES, MAX_CELLS = 2**27, 20_000_000
LEADERBOARD = ("IFEval", "BBH", "MATH Lvl 5", "GPQA", "MUSR", "MMLU-PRO")
GROUPS = ("Identified base model", "base", "group", "family")
NAMES = ("fullname", "model", "model name", "name")
SUMMARIES = ("total", "sum", "mean", "average")
METADATA = re.compile(
    r"\b(id|idx|index|rank|avg|average|mean|total|year|date|size|param\w*|tokens|likes|downloads|unnamed)\b",
    re.I,
)
"""Columns of numbers that are no benchmark unless they are asked for."""
PARENT, BILLIONS, TOKENS = "Base Model", "#Params (B)", "Pretraining tokens (T)"


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `read_table` returns."""

    scores: pd.DataFrame
    """`base` and the benchmarks, for every row that has them all, indexed by the model's name."""
    benchmarks: list[str]
    rows: int
    """Rows in the file."""
    incomplete: int
    """Rows dropped for a missing score."""
    inferred: bool
    """Whether the bases come from names and lineage, for want of a group column."""
    scaling: pd.DataFrame
    """`compute`, `tuned` and the benchmarks, for official pretrained and domain-tuned models."""

    def base(self, name: str) -> str:
        """The table's spelling of a base."""
        spellings = {base.casefold(): base for base in self.scores["base"].value_counts().index}
        if name.casefold() not in spellings:
            raise unknown("base", name, list(spellings.values())[:40])
        return str(spellings[name.casefold()])


def read_table(
    path: str | Path, group: str | None = None, benchmarks: Sequence[str] | None = None
) -> Table:
    """Read scores. Names of columns and bases match in any letter case.

    By default the benchmarks are the Open LLM Leaderboard's six if they are there, and otherwise
    every column of numbers.
    """
    cells = _Cells(Path(path))
    cells.table = cells.table[~cells.table.iloc[:, 0].str.casefold().isin(SUMMARIES)]
    names, parents = cells.text(*NAMES), cells.text(PARENT)
    grouping = cells.need(group) if group else cells.find(*GROUPS)
    # On the leaderboard this column is the declared parent; elsewhere it names the base itself.
    if grouping is None and cells.find("fullname") is None:
        grouping = cells.find(PARENT)
    if grouping is not None:
        bases = cells.text(grouping)
        bases = bases.groupby(bases.str.casefold()).transform("first").where(bases != "")
    else:
        require(
            cells.find(*NAMES),
            f"{path} has no column of bases or model names. Name one with --group: {cells}.",
        )
        inferred = infer_bases(names.tolist(), parents.tolist(), cells.numbers(BILLIONS).tolist())
        bases = pd.Series(inferred, names.index, dtype=object)

    if benchmarks:
        chosen = list(dict.fromkeys(map(cells.need, benchmarks)))
    elif all(map(cells.find, LEADERBOARD)):
        chosen = list(LEADERBOARD)
    else:
        skipped = {grouping, cells.find(*NAMES)}
        chosen = [
            name
            for name in cells.table
            if name not in skipped and not METADATA.search(name) and cells.mostly_numbers(name)
        ]
    require(chosen, f"{path} has no columns of scores. Check its header and separator: {cells}.")
    usual = {_key(name): name for name in LEADERBOARD}
    scores = pd.DataFrame({usual.get(_key(name), name): cells.numbers(name) for name in chosen})
    for name in ("base", "factor", "compute", "tuned"):
        require(name not in scores, f"A benchmark cannot be called {name}. Rename that column.")
    whole = pd.Series(np.isfinite(scores).all(axis=1))

    kind, size = cells.text("Type").map(_key), cells.numbers(BILLIONS) * cells.numbers(TOKENS)
    official = cells.text("Official Providers").str.casefold().isin(("true", "yes", "1"))
    tuned = kind.str.contains("finetunedon")
    scaling = scores.assign(compute=np.log10(6 * size.where(size > 0)), tuned=tuned)
    if cells.sheet is not None:
        cells.sheet.check_commas()
    labelled = scores.assign(base=bases)[["base", *scores]].set_index(
        names.where(names != "", names.index.astype(str)).rename("model")
    )
    return Table(
        scores=labelled[(whole & bases.notna()).to_numpy()],
        benchmarks=list(scores),
        rows=len(scores),
        incomplete=int((~whole).sum()),
        inferred=grouping is None,
        scaling=scaling[
            whole & official & (tuned | kind.str.fullmatch(r"\W*pretrained")) & (size > 0)
        ],
    )


def _key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


class _Cells:
    """A file's cells as text, indexed by line, with its columns found by loose names."""

    def __init__(self, path: Path) -> None:
        self.path, self.sheet = path, None
        if path.suffix.lower() in (".parquet", ".pq"):
            self.table = _read_parquet(path)
        else:
            self.sheet = Sheet(path, MAX_BYTES, "\t;|,")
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
        for name, spell in itertools.product(names, (str, str.casefold, _key)):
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

    def mostly_numbers(self, name: str) -> bool:
        filled = [cell for cell in self.text(name) if cell]
        return sum(parse_number(cell) is not None for cell in filled) > len(filled) / 2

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
        table = parquet.read_table(path).to_pandas()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is truncated or not Parquet ({error}). Save it again.") from None
    table = table.reset_index(drop=table.index.name is None).astype(object)
    return (
        table.where(table.notna(), "")
        .map(lambda cell: str(cell).strip())
        .astype(object)
        .rename(columns=str)
    )
