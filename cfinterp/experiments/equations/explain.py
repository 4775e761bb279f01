"""What crosses each site, found by swapping the whole site and fitting the change in the output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cfinterp import arguments
from cfinterp.arguments import count
from cfinterp.causal import Graph
from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.experiments.equations.accounts import (
    Account,
    Finding,
    Part,
    VariableSets,
    quantity_graphs,
    real_parts,
)
from cfinterp.experiments.equations.story import story
from cfinterp.experiments.equations.swaps import Asked, Reading, places, run_swaps
from cfinterp.experiments.equations.terms import MOST_FACTORS, candidate_terms, spelled
from cfinterp.experiments.subject import model_and_task, usual_pairs
from cfinterp.metrics import Metric
from cfinterp.models import Adapter
from cfinterp.tasks import Batch, Task
from cfinterp.training import Run

NOTHING, NOTHING_OF_CLASSES = 1e-3, 1e-2
"""Below this `size`, nothing is said to cross a site."""
ENOUGH, ENOUGH_OF_CLASSES = 0.8, 2 / 3
"""Below this `explained`, the terms are no finding. Classes predict logits less closely."""
CLOSE = 0.9
EXPLAINED, NOT_EXPLAINED, NOTHING_CROSSES = "explained", "not explained", "nothing crosses"

_INPUTS = "A swap of a whole site cannot tell a variable from inputs that act only through it."
_NAMES = ["source", "site", "layer", "position", "head", "part"]
_SITES = [*_NAMES, "size", "explained", "low", "high", "status", "equation"]
_TERMS = [*_NAMES, "term", "coefficient", "low", "high", "share", "stability", "rivals"]


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. Printing it gives the equations."""

    sites: pd.DataFrame
    """A row for each kind of source, site and part of the answer.

    `size` is the swap's effect as a share of the difference between whole prompts. `explained` is
    the share of that effect which the `equation` predicts, with a 95% interval from `low` to
    `high`. `status` is `explained`, `not explained` or `nothing crosses`. `shown` marks the one
    kind of source that stands for each site: the first that is explained to 0.9, or else the best.
    """
    terms: pd.DataFrame
    """A row for each term of each equation, with its `coefficient` and 95% interval.

    `share` is what `explained` would lose without the term.
    `stability` is the share of resamples that choose the term again. `rivals` lists terms that fit
    no worse in its place. `trusted` says whether the site's equation explains enough to be read.
    """
    notes: tuple[str, ...] = ()
    """What to know before reading the tables."""

    @property
    def sentences(self) -> list[str]:
        """The algorithm in words, from the `shown` equations of the residual stream, if it has any."""
        terms = self.terms[self.terms["shown"] & self.terms["trusted"]]
        if "resid_post" not in set(self.sites["site"]):
            return []
        positions = list(self.sites["position"].dropna().unique())
        return story(
            terms[terms["site"] == "resid_post"].sort_values("layer", kind="stable"), positions
        )

    def __repr__(self) -> str:
        shown = self.sites[self.sites["status"] != NOTHING_CROSSES].drop(
            columns=["status", "shown"]
        )
        table = shown.dropna(axis=1, how="all").to_string(index=False, float_format="{:.3f}".format)
        rest = f"Nothing crosses {len(self.sites) - len(shown)} of the {len(self.sites)} rows."
        return "\n".join([table, rest, *self.notes] if len(shown) else [rest, *self.notes])


def explain(
    run: Run | Any,
    *,
    task: Task | None = None,
    n: int | None = None,
    quantities: Graph | None = None,
    sites: Asked | Sequence[Asked] = "resid_post",
    sources: str | Sequence[str] | None = None,
    pairs: int | None = None,
    metric: Metric | None = None,
    seed: int = 0,
) -> Explanation:
    """Find what crosses each site, as a short equation for the effect of swapping it.

    A site's activation in a base prompt is replaced by that in a source prompt, and the change in
    the output is fitted by a few terms. A term is a product of up to three quantities, less the same
    product on the base alone: `b * source.x_z` says that x_z crosses the site and is multiplied by b
    later, and `y_z(source.z)` that the index crosses and the base's example is looked up later.

    With two rival answers, the equation is of the swapped logit difference, and `same(q)` is 1 if the
    source has the base's class q and -1 if not. With more classes, the result is the smallest set
    of an algorithm's variables whose swap predicts the model's class.

    Args:
        run: A run, or a TransformerLens model together with `task`.
        task: The task that draws the prompts; by default the run's.
        n: The size of the prompts; by default the task's `typical_n`.
        quantities: A graph whose inputs are in `batch.latents` and whose every node is a quantity;
            by default the task's own. `x_cf_=lambda x_cf: x_cf` makes an input a quantity under its
            own name. For many classes the last node must be the answer.
        sites: What to swap, one entry at a time. An entry is a name such as `"attn_out"`,
            `"mlp_out"` or `"z"`, for every layer, head and named position; a `Site`; a list of
            them to swap together; or an `Alignment`, for its subspace.
        sources: Names from `task.sources`; by default all.
        pairs: By default 2048, or 256 for a pretrained model. Half choose
            the terms, and the others give the figures.
        metric: A metric to explain in place of the output, scored against the base's answers.
        seed: Seeds the pairs and the intervals.

    Returns:
        The tables of sites and of terms. `plots.equations` draws them.

    Example:
        >>> import cfinterp
        >>> from cfinterp import experiments, hooks
        >>> site = hooks.Site("resid_post", 0, "query")
        >>> found = experiments.explain(cfinterp.load("regression"), n=8, sites=site, pairs=256)
        >>> found.terms["term"].unique().tolist()
        ['b * source.x_cf']
    """
    model, task = model_and_task(run, task)
    pairs = usual_pairs(model, 2048, 256) if pairs is None else pairs
    n, pairs = task.typical_n if n is None else n, count("pairs", pairs, 40, 100_000)
    task.check_request(pairs, n)
    kinds = arguments.names(task.sources if sources is None else sources)
    require(kinds, f"`sources` is empty. Choose from {list(task.sources)}.")
    for kind in kinds:
        require_choice("source", kind, task.sources)
    graphs, adapter = quantity_graphs(task, quantities), Adapter(model)
    require(graphs, "This task has no quantities. Pass `quantities`, a causal.Graph.")
    base = task.draw_base(pairs, seeded("base", seed, device=task.device), n)
    base = base.replace(encoding=task.spec.encoding)
    drawn = {
        kind: task.draw_source(
            base, seeded("source", seed, 0, device=task.device), n, task.sources[kind]
        )
        for kind in kinds
    }
    for graph in graphs.values():  # a fault in a quantity shows before the model is run
        graph.run(base[:2].latents)
    asked: Any = sites if isinstance(sites, list | tuple) else [sites]
    where = places(adapter, base, asked)
    form, read = _reading(adapter, base, metric)
    outputs = run_swaps(adapter, base, list(drawn.values()), where, read)

    site_rows, term_rows = [], []
    enough = ENOUGH if form == "change" else ENOUGH_OF_CLASSES
    notes = list(run.caveats if isinstance(run, Run) else ())
    for number, (kind, source) in enumerate(drawn.items()):
        if form == "class":
            parts = _class_parts(task, VariableSets(task, graphs, base, source), outputs.base)
            notes.append(_INPUTS)
        else:
            channels, level = outputs.base.shape[1], form == "level"
            terms = candidate_terms(graphs, base, source, channels, classes=level)
            parts = real_parts(terms, channels, level, seed)
            if terms.most_factors < MOST_FACTORS:
                notes.append(f"With so many quantities, a term has at most {terms.most_factors}.")
        for part, (place, swapped) in product(
            parts, zip(where, outputs.swapped[number], strict=True)
        ):
            before, after, whole = map(part.pick, (outputs.base, swapped, outputs.whole[number]))
            names, size = (
                {"source": kind, **place.labels(), "part": part.name},
                _size(before, after, whole),
            )
            crosses = size >= (NOTHING_OF_CLASSES if form == "class" else NOTHING)
            found = part.account(before, after) if crosses else None
            site_rows.append(names | {"size": size} | _site_figures(found, enough, seed))
            for each in found.findings if found else []:
                term_rows.append(names | _term_figures(each) | {"row": len(site_rows) - 1})
    return Explanation(*_tables(site_rows, term_rows), tuple(dict.fromkeys(notes)))


def _tables(
    site_rows: list[dict[str, Any]], term_rows: list[dict[str, Any]]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    whole_numbers = {"layer": "Int64", "head": "Int64"}
    sites = pd.DataFrame(site_rows, columns=_SITES).astype(whole_numbers)
    terms = pd.DataFrame(term_rows, columns=[*_TERMS, "row"]).astype(whole_numbers)
    closeness = (
        sites["explained"].clip(upper=CLOSE).dropna().sort_values(ascending=False, kind="stable")
    )
    # Every kind of source has the same sites in the same order.
    place = closeness.index % (len(sites) // sites["source"].nunique())
    sites["shown"] = sites.index.isin(closeness.index[~place.duplicated()])
    own = sites.loc[terms.pop("row")].reset_index()
    return sites, terms.assign(trusted=own["status"] == EXPLAINED, shown=own["shown"])


def _reading(adapter: Adapter, base: Batch, metric: Metric | None) -> tuple[str, Reading]:
    """The form of what is explained (`change`, `level` or `class`), and how it is read."""
    require(
        base.read_at.ndim == 1 and base.targets is not None,
        "`explain` needs prompts with one answer each. Give the task a `draw_base` that asks for one.",
    )
    assert base.targets is not None
    real, here = base.targets.is_floating_point(), base.to(adapter.device)
    if metric is not None:
        return "change" if real else "level", lambda out, rows, own: metric(
            out, here[rows].replace(clean_outputs=own)
        ).reshape(len(rows), 1)
    if real:
        return "change", lambda out, rows, own: out.reshape(len(rows), -1).float()
    right = base.targets.to(adapter.device)[:, None]
    among = here.candidates
    if among is None and adapter.d_output == 2:
        among = torch.arange(2, device=adapter.device)
    among = None if among is None else among.expand(len(base), -1)
    if among is not None and among.shape[1] > 2:
        return "class", lambda out, rows, own: among[rows].gather(
            1, out.gather(1, among[rows]).argmax(1, True)
        )[:, 0]
    if among is None and here.wrong_targets is None:
        return "class", lambda out, rows, own: out.argmax(1)
    rival: Any = here.wrong_targets if among is None else among.sum(1) - right[:, 0]
    wrong = rival[:, None]
    return "level", lambda out, rows, own: (
        out.gather(1, right[rows]) - out.gather(1, wrong[rows])
    ).float()


def _class_parts(task: Task, sets: VariableSets, classes: Tensor) -> list[Part]:
    def part(name: str) -> Part:
        def pick(whole: Tensor) -> Tensor:
            return task.answer_parts(whole)[name]

        return Part(name, pick, partial(sets.account, part=pick))

    return [*map(part, task.answer_parts(classes))] or [Part(None, lambda x: x, sets.account)]


def _size(before: Tensor, after: Tensor, whole: Tensor) -> float:
    """The swap's effect over the whole source's: in squared error, or in classes changed."""

    def distance(other: Tensor) -> float:
        if before.is_floating_point():
            return float((other.double() - before.double()).square().sum())
        return float((other != before).sum())

    require(
        distance(whole) or not distance(after),
        "The model's output is the same for each base and its source, so a swap's effect has no "
        "scale. Choose another kind of source.",
    )
    return distance(after) / (distance(whole) or 1.0)


def _site_figures(found: Account | None, enough: float, seed: int) -> dict[str, Any]:
    if found is None:
        return {"status": NOTHING_CROSSES, "equation": NOTHING_CROSSES}
    figures = dict(zip(("explained", "low", "high"), found.explained(seed), strict=True))
    if not figures["explained"] >= enough:
        return figures | {"status": NOT_EXPLAINED, "equation": "not explained by these quantities"}
    return figures | {"status": EXPLAINED, "equation": str(found)}


def _term_figures(found: Finding) -> dict[str, Any]:
    return {
        "term": spelled(found.factors),
        "coefficient": found.coefficient,
        "low": found.coefficient - found.margin,
        "high": found.coefficient + found.margin,
        "share": found.share,
        "stability": found.stability,
        "rivals": "; ".join(found.rivals),
    }
