"""Reading a table of models × benchmarks from CSV, TSV or Parquet."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cfinterp.capabilities.cells import Cells, folded, loose
from cfinterp.capabilities.columns import OUTSIZED, not_benchmarks
from cfinterp.capabilities.groups import MIN_ROWS, as_names, spans
from cfinterp.capabilities.lineage import infer_bases
from cfinterp.errors import require, unknown
from cfinterp.sheets import parse_number

LEADERBOARD = ("IFEval", "BBH", "MATH Lvl 5", "GPQA", "MUSR", "MMLU-PRO")
GROUPS = ("Identified base model", "base", "group", "family")
NAMES = ("fullname", "model", "model name", "name")
SUMMARIES = ("total", "sum", "mean", "average")
PARENT, BILLIONS, TOKENS = "Base Model", "#Params (B)", "Pretraining tokens (T)"


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A table of benchmark scores, as `read_table` returns it."""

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
    skipped: dict[str, str] = field(default_factory=dict)
    """The columns of numbers that were not taken for benchmarks, each with the reason."""

    def usable_bases(self, factors: int = 3) -> "pd.Series[int]":
        """Find the bases that HCA can fit: those with 30 rows that vary in enough directions.

        Args:
            factors: The number of factors to fit.

        Returns:
            Each one's number of rows, largest first.
        """
        sizes, by_base = self.scores["base"].value_counts(), self.scores.groupby("base")
        sizes, directions = sizes[sizes >= MIN_ROWS], min(max(factors, 1), len(self.benchmarks))
        parts = (by_base.get_group(base)[self.benchmarks].to_numpy() for base in sizes.index)
        return sizes.loc[[spans(x, min(directions, len(x))) for x in parts]]

    def base(self, name: str) -> str:
        """Look up a base.

        Args:
            name: Its name, in any letter case.

        Returns:
            The table's spelling of it.
        """
        spellings = {folded(base): base for base in self.scores["base"].value_counts().index}
        if folded(name) not in spellings:
            raise unknown("base", name, list(spellings.values())[:40])
        return str(spellings[folded(name)])


def read_table(
    path: str | Path | pd.DataFrame,
    group: str | None = None,
    benchmarks: Sequence[str] | None = None,
) -> Table:
    """Read a table of models × benchmarks. Names of columns and bases match in any letter case.

    Args:
        path: A CSV, TSV or Parquet file, or a DataFrame, with one row for each model.
        group: The column of bases. By default one with a usual name, or else the bases are inferred
            from the models' names and lineage.
        benchmarks: The columns of scores. By default the Open LLM Leaderboard's six if they are
            there, and otherwise every column of numbers that is not metadata or a summary.

    Returns:
        The table. Pass its `scores` to `fit`.

    Example:
        >>> import pandas as pd
        >>> from cfinterp import capabilities
        >>> models = pd.DataFrame({"base": ["a", "b"], "MMLU": [61.2, 70.5], "FLOPs": [1e23, 4e23]})
        >>> table = capabilities.read_table(models)
        >>> table.benchmarks, table.skipped
        (['MMLU'], {'FLOPs': 'metadata'})
    """
    cells = Cells(path)
    path = cells.path
    cells.table = cells.table[~cells.table.iloc[:, 0].str.casefold().isin(SUMMARIES)]
    names, parents = cells.text(*NAMES), cells.text(PARENT, "metadata_base_model")
    grouping = cells.need(group) if group else cells.find(*GROUPS)
    # On the leaderboard this column is the declared parent; elsewhere it names the base itself.
    if grouping is None and cells.find("fullname") is None:
        grouping = cells.find(PARENT)
    if grouping is not None:
        bases = cells.text(grouping)
        bases = bases.groupby(bases.map(folded)).transform("first").where(bases != "")
    else:
        require(
            cells.find(*NAMES),
            f"{path} has no column of bases or model names. Name one with --group: {cells}.",
        )
        billions = cells.numbers(cells.find("metadata_params_billions") or BILLIONS)
        inferred = infer_bases(names.tolist(), parents.tolist(), billions.tolist())
        bases = pd.Series(inferred, names.index, dtype=object)

    skipped: dict[str, str] = {}
    if benchmarks:
        chosen = list(dict.fromkeys(map(cells.need, as_names(benchmarks))))
    elif all(map(cells.find, LEADERBOARD)):
        chosen = list(LEADERBOARD)
    else:
        others = (name for name in cells.table if name not in (grouping, cells.find(*NAMES)))
        parsed = {
            name: cells.text(name).replace("", None).dropna().map(parse_number) for name in others
        }
        numeric = {
            name: values.dropna() for name, values in parsed.items() if values.notna().mean() > 0.5
        }
        skipped = not_benchmarks({name: values.max() for name, values in numeric.items()})
        chosen = [name for name in numeric if name not in skipped]
        for name, reason in skipped.items():
            if reason == OUTSIZED:  # a guess from its values, which may be wrong
                warnings.warn(f"{name} is {reason}, so it is left out unless named.", stacklevel=2)
    require(chosen, f"{path} has no columns of scores. Check its header and separator: {cells}.")
    usual = {loose(name): name for name in LEADERBOARD}
    scores = pd.DataFrame({usual.get(loose(name), name): cells.numbers(name) for name in chosen})
    for name in ("base", "factor", "compute", "tuned"):
        require(name not in scores, f"A benchmark cannot be called {name}. Rename that column.")
    whole = pd.Series(np.isfinite(scores).all(axis=1))

    kind, size = cells.text("Type").map(loose), cells.numbers(BILLIONS) * cells.numbers(TOKENS)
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
        skipped=skipped,
        scaling=scaling[
            whole & official & (tuned | kind.str.fullmatch(r"\W*pretrained")) & (size > 0)
        ],
    )
