"""From the searches and the comparisons to a verdict on each algorithm."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch

from cfinterp import causal, hooks, probes
from cfinterp.errors import require, require_choice
from cfinterp.experiments.algorithms.rivals import compare_rivals, own_variables
from cfinterp.experiments.algorithms.survey import (
    FOUND,
    Design,
    Survey,
    Variable,
    best_of,
    is_found,
    stream_sites,
    survey,
    survey_spread,
    writing_sites,
)
from cfinterp.hooks import Alignment
from cfinterp.hooks.alignment.align import checked_ranks
from cfinterp.hooks.alignment.fitting import BATCH_SIZE, LR, checked_recipe
from cfinterp.hooks.alignment.joint import Swapper
from cfinterp.hooks.alignment.result import CONTROLS
from cfinterp.hooks.core.positions import named_positions
from cfinterp.tasks import Batch
from cfinterp.training import Run

COMPLETE = 0.8
"""A variable that scores less at every single site is also looked for across sites."""
FEWEST, MOST = 128, 65_536
_SCORES = ["rank", "score", "low", "high", "validation", "metric", *CONTROLS, "found"]
_PLACES = ["algorithm", "variable", "source", "site", "layer", "position"]


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """What `compare_algorithms` returns.

    Attributes:
        standing: Each algorithm's standing. `"supported"`: a variable that sets it apart is found,
            and no rival leads it. `"behind"`: a rival leads it. `"ruled out"`: a rival leads it by
            far, where its own variable is not found. `"no evidence"`: none of these.
        variables: One row for each variable of each algorithm, at its best single site under the
            first kind of source. The figures are empty if its swap changes no answer.
        alignments: One row for each variable, source, site and rank. `model` is "untrained" in the
            rows of that control.
        comparisons: One row for each test of two algorithms, with the paired `lead`.
        spread: The variables that were also fitted at several sites at once.
        joint: For each supported algorithm, the score when the `variables` that lead straight to
            its answer are swapped at once. Each algorithm has its own swaps, so this ranks none.
        probes: What a linear probe reads of each variable at each site, beside the `swap` score.
        subspaces: The best `hooks.Alignment` for each (algorithm, variable).
        positions: The positions that were searched, in the order in which they come.
    """

    standing: dict[str, str]
    variables: pd.DataFrame
    alignments: pd.DataFrame
    comparisons: pd.DataFrame
    spread: pd.DataFrame
    joint: pd.DataFrame
    probes: pd.DataFrame
    subspaces: dict[tuple[str, str], Alignment]
    positions: list[str]

    def __repr__(self) -> str:
        shown = ["algorithm", "variable", "layer", "position", "rank", "score", "found"]
        return f"Verdict({self.standing})\n{self.variables[shown].round(2)}"

    @property
    def winners(self) -> list[str]:
        """The supported algorithms. If there are several, the data do not separate them."""
        return [name for name, standing in self.standing.items() if standing == "supported"]


@torch.inference_mode(False)
def compare_algorithms(
    run: Run,
    algorithms: Mapping[str, causal.Graph] | None = None,
    *,
    n: int | None = None,
    quick: bool = False,
    sources: Iterable[str] | None = None,
    positions: Iterable[str] | None = None,
    ranks: Iterable[int] | None = None,
    pairs: int | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> Verdict:
    """Find where a model holds each variable of rival algorithms, and judge between the rivals.

    Each variable is looked for in the residual stream by `hooks.align`. It is found where the
    interval of its score lies above 0.5, and 0.25 above the controls. Two rivals are compared by
    their outputs if those differ, and at the last sites where a variable of just one is found.

    Args:
        run: The run. Its model is not changed.
        algorithms: The rivals by name; by default `run.task.algorithms`.
        n: The size of each prompt; by default the task's typical one.
        quick: Take a few seconds, for a survey of many runs. This searches the last two positions
            at one rank under one source, and leaves out the controls that take a fit, the search
            across sites, the joint swap and the probes.
        sources: Kinds of source, from `run.task.sources`; by default all.
        positions: Named positions. By default the last two are searched in full. Earlier ones cost
            ten times as much, and are searched at the highest rank under the first source,
            in half the steps.
        ranks: By default 1 and 4 for each channel of a real output, and for classes 4 and half the
            width. No default exceeds that half.
        pairs: The pairs of prompts for each kind of source; by default 3072, or 768 if quick.
        steps: The steps of each fit at one site; by default 45, or 30 if quick, and twice that for
            classes. A fit across sites takes five times as many.
        seed: Seeds the prompts, the fits and the intervals.

    Returns:
        The standing of each algorithm, with the tables that it rests on.

    Example:
        >>> import cfinterp
        >>> from cfinterp import experiments
        >>> run = cfinterp.load("regression")
        >>> verdict = experiments.compare_algorithms(run, n=16, quick=True, positions=["index"])
        >>> verdict.standing["shift"], verdict.subspaces["abduct", "noise"].site.layer
        ('ruled out', 2)
    """
    require(isinstance(run, Run), f"Give a run from `cfinterp.load`, not a {type(run).__name__}.")
    task, width = run.task, run.config.model.d_model
    rivals = _checked_rivals(run, algorithms)
    kinds = list(task.sources)[: 1 if quick else None] if sources is None else _listed(sources)
    require(kinds, "Give at least one kind of source.")
    for kind in kinds:
        require_choice("source", kind, task.sources)
    pairs = (768 if quick else 3072) if pairs is None else pairs
    require(FEWEST <= pairs <= MOST, f"pairs must be from {FEWEST} to {MOST:,}, not {pairs}.")
    n, graph = task.typical_n if n is None else n, next(iter(rivals.values()))
    base = causal.swaps(task, graph, graph.answer, pairs, n=n, seed=seed).base
    real = base.targets.is_floating_point()
    channels, half = task.spec.d_output, max(1, width // 2)
    usual = [min(rank, half) for rank in ((channels, 4 * channels) if real else (4, half))]
    sizes = checked_ranks(usual[quick:] if ranks is None else ranks)
    steps = (30 if quick else 45) * (1 if real else 2) if steps is None else steps
    design = Design(run, rivals, n, pairs, checked_recipe(steps, BATCH_SIZE, LR, seed), not quick)

    named = named_positions(base)
    chosen = named[-2:] if positions is None else _listed(positions)
    require(chosen, "Give at least one position.")
    early = named[:-2] if positions is None and not quick else []
    late, writing = stream_sites(run, base, chosen), () if quick else writing_sites(run, chosen)
    # The first source goes last, because its recorded passes are used again.
    source, others = kinds[0], {k: survey(design, design.search(k), sizes, late) for k in kinds[1:]}
    search = design.search(source)
    first = survey(design, search, sizes, late, stream_sites(run, base, early), writing)
    surveys = {source: first} | others
    comparisons = compare_rivals(design, base[:512], surveys, named)
    single = {variable: best_of(results) for variable, results in first.found.items()}
    standing = _standing(design, first, {}, comparisons)

    open_ = [a for a in rivals if standing[a] == "supported"]
    open_ = open_ or [a for a in rivals if standing[a] == "no evidence"]
    weak = [v for v in single if v.algorithm in open_ and single[v].validation < COMPLETE]
    spread = survey_spread(search, weak, writing, sizes[-1]) if weak and writing else {}
    best = single | {v: r for v, r in spread.items() if r.validation > single[v].validation + 0.05}
    standing = _standing(design, first, spread, comparisons)
    joint = [
        _joint_swap(design, source, name, best)
        for name in rivals
        if standing[name] == "supported" and not quick
    ]
    alignments = _alignment_table(surveys)
    return Verdict(
        standing=standing,
        variables=_table([_row(v, source, single.get(v)) for v in design.variables]),
        alignments=alignments,
        comparisons=comparisons,
        spread=pd.DataFrame(
            [
                _row(v, source, r) | {"sites": "; ".join(map(str, r.sites))}
                for v, r in spread.items()
            ],
            columns=[*_PLACES[:3], "sites", *_SCORES],
        ),
        joint=pd.DataFrame(
            [row for row in joint if row],
            columns=["algorithm", "variables", "source", "score", "low", "high", "apart", "random"],
        ),
        probes=_probe_table(design, base[:2048], first, [] if quick else chosen),
        subspaces={(v.algorithm, v.name): result for v, result in best.items()},
        positions=[name for name in named if name in (*early, *chosen)],
    )


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _checked_rivals(
    run: Run, given: Mapping[str, causal.Graph] | None
) -> Mapping[str, causal.Graph]:
    rivals = run.task.algorithms if given is None else given
    require(
        isinstance(rivals, Mapping) and all(isinstance(g, causal.Graph) for g in rivals.values()),
        'Give the algorithms as a dict of graphs, such as {"mine": causal.Graph(...)}.',
    )
    require(
        any(graph.variables for graph in rivals.values()),
        f"There is no algorithm with an intermediate variable to look for. With these options the "
        f"{run.task.name} task lists none; give your own to `experiments.compare_algorithms`.",
    )
    return rivals


def _standing(
    design: Design, first: Survey, spread: Mapping[Variable, Alignment], tests: pd.DataFrame
) -> dict[str, str]:
    """An algorithm whose answers the model does not give is no rival: anything differs from it."""
    beaten = set(tests.query("test == 'outputs' and outcome == 'ruled out'")["rival"])
    found = {v for v, results in first.found.items() if any(map(is_found, results))}
    found |= {v for v, result in spread.items() if is_found(result)}

    def judge(name: str) -> str:
        outcomes = set(tests.loc[tests["rival"] == name, "outcome"])
        for outcome in ("ruled out", "behind"):
            if outcome in outcomes:
                return outcome
        rivals = [other for other in design.algorithms if other not in {name, *beaten}]
        own = own_variables(design, first, name, rivals)
        return "supported" if found.intersection(own) else "no evidence"

    return {name: judge(name) for name in design.algorithms}


def _joint_swap(
    design: Design, source: str, algorithm: str, best: Mapping[Variable, Alignment]
) -> dict[str, Any]:
    """Swap every variable that no other swapped one makes irrelevant, on prompts of another seed."""
    graph, (task, model) = design.algorithms[algorithm], (design.run.task, design.run.model)
    testable = [name for name in graph.order if Variable(algorithm, name) in best]
    names = [name for name in testable if name in graph.ancestors(graph.answer, stop_at=testable)]
    if len(names) < 2:
        return {}
    found, seed = [best[Variable(algorithm, name)] for name in names], design.recipe.seed
    hold = task.sources[source]
    swaps = causal.joint_swaps(
        task, graph, names, design.pairs // 2, n=design.n, hold=hold, seed=seed + 1
    )
    swapper = Swapper(model, swaps, found, seed, held_out=True)
    return {
        "algorithm": algorithm,
        "variables": ", ".join(names),
        "source": source,
        **dict(
            zip(("score", "low", "high"), swapper.refitted(2 * design.recipe.steps), strict=True)
        ),
        "apart": swapper.as_fitted().value,
        "random": swapper.at_random().value,
    }


def _row(variable: Variable, source: str, result: Alignment | None) -> dict[str, Any]:
    figures = {"found": False} if result is None else result.row() | {"found": is_found(result)}
    return figures | {"algorithm": variable.algorithm, "variable": variable.name, "source": source}


def _table(rows: Sequence[dict[str, Any]], *first: str) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=[*first, *_PLACES, *_SCORES])
    return table.astype({"layer": "Int64", "rank": "Int64", "found": bool})


def _alignment_table(surveys: Mapping[str, Survey]) -> pd.DataFrame:
    trained, untrained = [], []
    for source, each in surveys.items():
        for variable, results in each.found.items():
            for result in results:
                trained.append(_row(variable, source, result) | {"model": "trained"})
                if (score := result.controls.get("untrained")) is not None:
                    control = replace(result, score=score, validation=math.nan, controls={})
                    found = {"model": "untrained", "found": score.low > FOUND}
                    untrained.append(_row(variable, source, control) | found)
    return _table(trained + untrained, "model")


def _probe_table(
    design: Design, base: Batch, first: Survey, positions: Sequence[str]
) -> pd.DataFrame:
    """A linear probe for each variable's own value, at the sites where it was swapped."""
    values = {name: graph.run(base.latents) for name, graph in design.algorithms.items()}
    variables, labels = {str(v): v for v in first.same_as.values()}, {}
    for key, variable in variables.items():
        value = values[variable.algorithm][variable.name].reshape(len(base), -1)
        if (value != value[:1]).any(0).all() and (value.is_floating_point() or value.shape[1] == 1):
            labels[key] = value if value.is_floating_point() else value[:, 0]
    rows = []
    for position in positions if labels else ():
        layers = [site.layer for site in stream_sites(design.run, base, [position])]
        seen = hooks.collect(design.run.model, base, "resid_post", position, layers=layers)
        for row in probes.fit(seen, labels, seed=design.recipe.seed).to_dict("records"):
            variable, site = (
                variables[row["target"]],
                hooks.Site("resid_post", row["layer"], position),
            )
            swap = best_of([each for each in first.found[variable] if each.site == site])
            names = {"algorithm": variable.algorithm, "variable": variable.name}
            rows.append(row | names | {"position": position, "swap": swap.score.value})
    columns = ["algorithm", "variable", "layer", "position", "metric", "score", "low", "high"]
    return pd.DataFrame(rows, columns=[*columns, "control", "swap"])
