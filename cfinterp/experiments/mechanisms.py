"""Comparing the mechanisms of several regression runs, with heads matched by role."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp import hooks
from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.experiments.abduction import nudge_x, trace_abduction
from cfinterp.experiments.algorithms.verdict import compare_algorithms
from cfinterp.stats import ratio_interval
from cfinterp.tasks import Batch, Regression
from cfinterp.training import Run

ROLES = ("bind", "relay", "fetch_y", "fetch_x", "carry")
MATTERS = 0.1
"""A head has its role if its effect is clearly above this."""
COLUMNS = [
    *("run", "kind", "part", "found", "algorithm", "layer", "position", "heads", "pattern"),
    *("attention", "score", "low", "high", "error", "ablated_error", "control_error"),
    *("slope", "ablated_slope", "control_slope"),
]
Row = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class RunComparison:
    """What `compare_runs` returns.

    Attributes:
        table: One row for each run and `part`, whether or not it is `found`. There are three kinds.

            `"role"`: `heads` lists all that have the role, such as "1.0 2.3". `layer`, `position`,
            `attention` and `pattern` (from `hooks.head_roles`) describe the first, whose effect is
            the `score`. `ablated_error` and `ablated_slope` are the error and the index slope with
            those heads replaced by their mean at that token. `error` and `slope` are the intact
            model's, and the `control` columns ablate as many other heads there, if there are any.

            `"variable"`: a variable of an `algorithm`, with the alignment `score` at its best site.

            `"route"`: the `score` is the share of the response to x_z that passes through the
            attention patterns, as against the values. `layer` has the largest share alone.
    """

    table: pd.DataFrame

    def __repr__(self) -> str:
        return repr(self.layout)

    @property
    def layout(self) -> pd.DataFrame:
        """A row for each run, and a column for each role and variable that says where it is.

        A head can fetch from either of two tokens, and the table holds that of the strongest alone.
        Weaker fetching heads therefore follow it with no token, as in "2.1 at query, also 0.0".
        """
        rows = self.table[self.table["kind"] != "route"]
        sites = "layer " + rows["layer"].astype("Int64").astype(str)
        where = rows["heads"].astype(object).where(rows["kind"] == "role", sites).astype(str)
        where = (where + " at " + rows["position"].astype(str)).where(rows["found"], "")
        reordered = where.str.replace(r"^(\S+) (.+) (at \S+)$", r"\1 \3, also \2", regex=True)
        where = reordered.where(rows["part"].isin(["fetch_y", "fetch_x"]), where)
        wide = rows.assign(where=where).pivot(index="run", columns="part", values="where")
        return wide.reindex(index=rows["run"].unique(), columns=rows["part"].unique()).fillna("")

    @property
    def mechanisms(self) -> dict[str, tuple[tuple[str, str], ...]]:
        """Each run's roles, with the token of each one's strongest head, for comparing runs."""
        used = self.table[(self.table["kind"] == "role") & self.table["found"]]
        return {
            run: tuple(map(tuple, used.loc[used["run"] == run, ["part", "position"]].to_numpy()))
            for run in self.table["run"].unique()
        }


def compare_runs(
    runs: Mapping[str, Run] | Iterable[Run],
    prompts: int = 256,
    *,
    n: int | None = None,
    variables: bool = True,
    seed: int = 0,
) -> RunComparison:
    """Find the mechanism of each regression run, and line the runs up by what their heads do.

    Two seeds rarely give a job to the same head, so heads are matched by role. The roles are those
    of `trace_abduction`, in which `fetch_y` is the abduction head, and `relay`: copying z from the
    index token to the query, for a later head that fetches from there. A head has a role if its
    attention fits, and clearly more than a tenth of the effect passes through it. A relay is scored
    on the effect of changing z, so if it is also a `carry` head, its score includes what it carries.

    Args:
        runs: Runs of the regression task, by name. In a list they are named after their folders.
            They may differ in size. A model without attention has no head in any role.
        prompts: The number of prompts on which heads are tested.
        n: The number of examples in each; by default the smallest of the tasks' typical ones.
        variables: Also look for the variables of each task's algorithms, with the quick search of
            `compare_algorithms`. This takes most of the time.
        seed: Seeds the prompts, the controls and the intervals.

    Returns:
        The table of every run's parts, with a `layout` to read and the `mechanisms` to compare.

    Example:
        >>> import cfinterp
        >>> from cfinterp import experiments
        >>> run = cfinterp.load("regression")
        >>> runs = {"trained": run, "untrained": run.untrained()}
        >>> found = experiments.compare_runs(runs, 32, n=12, variables=False)
        >>> found.layout["fetch_y"].to_dict()
        {'trained': '1.0 at index', 'untrained': ''}
    """
    named = _named(runs)
    n = min(run.task.typical_n for run in named.values()) if n is None else n
    require(n >= 2, f"With n = {n} there is no example to choose. Give n of 2 or more.")
    rows = []
    for name, run in named.items():
        own = [*_roles(run, prompts, n, seed), *_route(run, prompts, n, seed)]
        own += _variables(run, n, seed) if variables and run.task.algorithms else []
        rows += [row | {"run": name} for row in own]
    table = pd.DataFrame(rows, columns=COLUMNS)
    return RunComparison(table.astype({"layer": "Int64", "found": bool}))


def _named(runs: Mapping[str, Run] | Iterable[Run]) -> Mapping[str, Run]:
    given = runs.values() if isinstance(runs, Mapping) else runs
    listed = list(given) if isinstance(given, Iterable) else []
    require(
        listed and all(isinstance(run, Run) for run in listed),
        "Give a list or a dict of runs from `cfinterp.load`.",
    )
    names = list(runs) if isinstance(runs, Mapping) else [run.path.name for run in listed]
    require(len(set(names)) == len(names), "Two runs' folders share a name. Name them in a dict.")
    for name, run in zip(names, listed, strict=True):
        require(
            isinstance(run.task, Regression),
            f"{name} is a run of {run.task.name}, and these roles are those of regression. For other "
            "tasks, use `hooks.head_roles` and `experiments.compare_algorithms` on each run.",
        )
    return dict(zip(names, listed, strict=True))


def _roles(run: Run, prompts: int, n: int, seed: int) -> Iterator[Row]:
    if not run.config.model.has_attention:
        yield from ({"kind": "role", "part": role, "found": False} for role in ROLES)
        return
    steps = trace_abduction(run, prompts, n=n, seed=seed)
    candidates = {role: steps[steps["role"] == role] for role in ROLES}
    candidates["relay"] = _relays(run, steps, prompts, n, seed)
    batch = run.task.sample(prompts, seed + 1, n)
    patterns = hooks.head_roles(run.model, batch, seed=seed).set_index(["layer", "head"])["role"]

    def behaviour(label: str, sites: Sequence[tuple[int, int, str]]) -> Row:
        with contextlib.ExitStack() as stack:
            for at in dict.fromkeys(at for *_, at in sites):
                heads = [(layer, head) for layer, head, where in sites if where == at]
                stack.enter_context(
                    hooks.ablate(
                        run.model,
                        heads,
                        positions=at,
                        mode="mean",
                        reference=batch,
                        by_position=True,
                    )
                )
            figures = run.task.evaluate(partial(hooks.predict, run.model), prompts, seed, n)
        return {label + name: figures[name].value for name in ("error", "slope")}

    intact = behaviour("", [])
    used = {role: rows[rows["low"] > MATTERS] for role, rows in candidates.items()}
    sites = {
        role: list(rows[["layer", "head", "position"]].itertuples(index=False, name=None))
        for role, rows in used.items()
    }
    busy = {site for own in sites.values() for site in own}
    for role, rows in used.items():
        row = {"kind": "role", "part": role, "found": bool(len(rows)), **intact}
        if len(rows):
            first = rows.iloc[0]
            row |= first[["layer", "position", "attention", "low", "high"]].to_dict()
            row |= {
                "heads": " ".join(dict.fromkeys(f"{a}.{b}" for a, b, _ in sites[role])),
                "pattern": patterns[first["layer"], first["head"]],
                "score": first["effect"],
            }
            row |= behaviour("ablated_", sites[role])
            if others := _controls(list(patterns.index), sites[role], busy, seed):
                row |= behaviour("control_", others)
        yield row


def _relays(run: Run, steps: pd.DataFrame, prompts: int, n: int, seed: int) -> pd.DataFrame:
    """The heads that read the index token from the query, below a head that fetches from there."""
    fetching = steps["role"].isin(["fetch_y", "fetch_x"]) & (steps["position"] == "query")
    layers = steps.loc[fetching & (steps["low"] > MATTERS), "layer"].tolist()
    heads = steps[(steps["role"] == "carry") & (steps["layer"] < max(layers, default=0))]
    if heads.empty:
        return heads
    effects = hooks.patch(
        run.model,
        run.task.pairs(prompts, "index", seed, n),
        by="head",
        positions="query",
        layers=heads["layer"].unique().tolist(),
        direction="noise",
        seed=seed,
    )
    figures = ["effect", "low", "high"]
    tested = heads.drop(columns=figures).merge(effects[["layer", "head", *figures]])
    return tested.sort_values("effect", ascending=False)


def _controls(
    heads: Sequence[tuple[int, int]],
    sites: Sequence[tuple[int, int, str]],
    busy: set[tuple[int, int, str]],
    seed: int,
) -> list[tuple[int, int, str]]:
    """For each site, a random head with no role at that token, in the nearest layer that has one."""
    order = torch.randperm(len(heads), generator=seeded("control heads", seed)).tolist()
    chosen: list[tuple[int, int, str]] = []
    for layer, _, at in sites:
        there = [(heads[i][0], heads[i][1], at) for i in order]
        free = [site for site in there if site not in busy and site not in chosen]
        if not free:
            return []
        chosen.append(min(free, key=lambda site: abs(site[0] - layer)))
    return chosen


def _route(run: Run, prompts: int, n: int, seed: int) -> Iterator[Row]:
    """Change x_z in a copy of each prompt, and take only the queries and keys from the copy."""
    model, task = run.model, run.task
    if not (run.config.model.has_attention and isinstance(task, Regression)):
        return
    base = task.sample(prompts, seed, n)
    changed = nudge_x(task, base, seed)
    before = hooks.predict(model, base)
    response = hooks.predict(model, changed) - before
    source = hooks.collect(model, changed, ["q", "k"])

    def copied(key: Any, _: Tensor, chunk: Batch) -> Float[Tensor, "batch pos head d_head"]:
        return source[key][chunk.numbers]

    def share(*layers: int) -> list[float]:
        with contextlib.ExitStack() as stack:
            for key in itertools.product(("q", "k"), layers):
                stack.enter_context(hooks.intervene(model, hooks.Site(*key), partial(copied, key)))
            moved = hooks.predict(model, base) - before
        return ratio_interval((moved * response).sum(1), (response**2).sum(1), seed).tolist()

    layers = range(run.config.model.n_layers)
    score, low, high = share(*layers)
    row = {"kind": "route", "part": "patterns", "found": low > MATTERS}
    row["layer"] = max(layers, key=lambda layer: share(layer)[0]) if row["found"] else None
    yield row | {"score": score, "low": low, "high": high}


def _variables(run: Run, n: int, seed: int) -> list[Row]:
    """The variables that belong to one algorithm alone. Those that rivals share tell nothing."""
    table = compare_algorithms(run, n=n, quick=True, seed=seed).variables.dropna(subset="score")
    table = table.drop_duplicates("variable", keep=False).rename(columns={"variable": "part"})
    places = table[["layer", "position"]].where(table["found"])
    figures = table[["part", "algorithm", "found", "score", "low", "high"]]
    return figures.join(places).assign(kind="variable").to_dict("records")
