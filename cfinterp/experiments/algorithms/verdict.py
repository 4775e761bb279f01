"""From the searches and the comparisons to a verdict on each algorithm."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch

from cfinterp import arguments, causal
from cfinterp.arguments import count
from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.experiments.algorithms import tables
from cfinterp.experiments.algorithms.near_misses import check_subspaces
from cfinterp.experiments.algorithms.outputs import Outputs
from cfinterp.experiments.algorithms.rivals import COLUMNS, renamed_inputs, swap_tests
from cfinterp.experiments.algorithms.standings import Evidence, lost_on_outputs
from cfinterp.experiments.algorithms.survey import (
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
from cfinterp.experiments.subject import model_and_task, usual_pairs
from cfinterp.hooks import Alignment
from cfinterp.hooks.alignment.align import checked_ranks
from cfinterp.hooks.alignment.fitting import BATCH_SIZE, LR, checked_recipe
from cfinterp.hooks.core.positions import named_positions
from cfinterp.models import Adapter
from cfinterp.stats import UNDEFINED, Estimate
from cfinterp.tasks import Batch, Task
from cfinterp.training import Run

COMPLETE = 0.8
"""A variable that scores less at every single site is also looked for across sites."""
FEWEST, MOST = 128, 65_536


@dataclass(frozen=True, eq=False, repr=False)
class Verdict:
    """What `compare_algorithms` returns.

    Attributes:
        standing: Each algorithm's standing. `"supported"`: the model gives its answers, a variable
            that sets it apart is found, and nothing fits clearly better. `"behind"`: a rival or an
            equation fits better. `"ruled out"`: the model does not give its answers, or a rival
            leads it by far. `"no evidence"`: none of these, or the model cannot do the task.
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
        reasons: The reason for each standing, in words.
        skill: 1 - the model's error / that of the best constant answer.
        does_task: Whether the skill is above chance, and at least half the best algorithm's.
        outputs: For each algorithm, its `agreement` with the model's answers, and both errors.
        checks: For each variable that is found, how its subspace compares with the whole site
            (`isolation`), and whether the `equation` of its swaps makes it a `near_miss`.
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
    reasons: dict[str, str] = field(default_factory=dict)
    skill: Estimate = UNDEFINED
    does_task: bool = True
    outputs: pd.DataFrame = field(default_factory=pd.DataFrame)
    checks: pd.DataFrame = field(default_factory=pd.DataFrame)

    def __repr__(self) -> str:
        shown = ["algorithm", "variable", "layer", "position", "rank", "score", "found"]
        reasons = "".join(f"{name}: {reason}\n" for name, reason in self.reasons.items())
        return f"Verdict({self.standing})\n{reasons}{self.variables[shown].round(2)}"

    @property
    def winners(self) -> list[str]:
        """The supported algorithms. If there are several, the data do not separate them."""
        return [name for name, standing in self.standing.items() if standing == "supported"]


@torch.inference_mode(False)
def compare_algorithms(
    run: Run | Any,
    algorithms: Mapping[str, causal.Graph] | None = None,
    *,
    task: Task | None = None,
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

    The verdict asks three questions of each algorithm. Does the model do the task, and give the
    algorithm's answers? Is one of its variables in the residual stream, by `hooks.align`? Does a
    rival's variable, or an equation from `explain`, fit the swaps clearly better?

    Args:
        run: A run, or a TransformerLens model together with `task`. The model is not changed.
        algorithms: The rivals by name; by default `task.algorithms`.
        task: The task that draws the prompts; by default the run's.
        n: The size of each prompt; by default the task's typical one.
        quick: Take a few seconds, for a survey of many runs. This searches the last two positions
            at one rank under one source, and leaves out the controls that take a fit, the search
            across sites, the joint swap and the probes.
        sources: Kinds of source, from `task.sources`; by default all.
        positions: Named positions; by default all. Sources after the first search the last two.
        ranks: By default 1 and 4 for each channel of a real output, and for classes 4 and half the
            width. No default exceeds that half, or 64.
        pairs: The pairs of prompts for each kind of source; by default 3072, 768 if quick,
            and 512 for a pretrained model.
        steps: The steps of each fit that is trained through the model; by default 30, and twice
            that for classes. A fit across sites takes four times as many.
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
    model, task = model_and_task(run, task)
    adapter, rivals = Adapter(model), _checked_rivals(task, algorithms)
    kinds = (
        list(task.sources)[: 1 if quick else None] if sources is None else arguments.names(sources)
    )
    require(kinds, "Give at least one kind of source.")
    for kind in kinds:
        require_choice("source", kind, task.sources)
    pairs = (
        usual_pairs(model, 768 if quick else 3072, 512) if pairs is None else count("pairs", pairs)
    )
    require(FEWEST <= pairs <= MOST, f"pairs must be from {FEWEST} to {MOST:,}, not {pairs}.")
    n = task.typical_n if n is None else n
    size = usual_pairs(model, 3072, 512)  # the outputs are cheap to compare, whatever `pairs` is
    task.check_request(max(pairs, size), n)
    base = task.draw_base(size, seeded("base", seed, device=task.device), n)
    base = base.replace(encoding=task.spec.encoding)
    if base.targets is None:  # the first algorithm then says what is right
        base = base.replace(targets=task.answer_of(next(iter(rivals.values())), base))
    assert base.targets is not None
    real = base.targets.is_floating_point()
    channels, half = adapter.d_output, max(1, min(adapter.d_model // 2, 64))
    usual = [min(rank, half) for rank in ((channels, 4 * channels) if real else (4, half))]
    sizes = checked_ranks(usual[quick:] if ranks is None else ranks)
    require(
        sizes[-1] <= adapter.d_model,
        f"The residual stream has {adapter.d_model} dimensions, so the rank can be at most that.",
    )
    recipe = checked_recipe(
        (30 if real else 60) if steps is None else steps, BATCH_SIZE, LR, seed, "linear"
    )
    blank = run.untrained().model if isinstance(run, Run) and not quick else None
    design = Design(model, task, blank, rivals, n, pairs, recipe, not quick)
    named = named_positions(base)
    chosen = named[-2 if quick else 0 :] if positions is None else arguments.names(positions)
    require(chosen, "Give at least one position.")
    return _judge(design, base, kinds, chosen, sizes)


def _judge(
    design: Design,
    base: Batch,
    kinds: Sequence[str],
    positions: Sequence[str],
    ranks: Sequence[int],
) -> Verdict:
    adapter, source, thorough = Adapter(design.model), kinds[0], design.fit_controls
    stream_sites(adapter, base, positions)  # refuses a name that is no position
    positions = [name for name in named_positions(base) if name in positions]
    sites, late = (stream_sites(adapter, base, own) for own in (positions, positions[-2:]))

    outputs = Outputs(design, base)
    tests = list(outputs.tests())
    lost = lost_on_outputs(outputs, tests)
    closed = list(lost if outputs.does_task else design.algorithms)

    # The first source goes last, because its recorded passes are used again.
    others = {kind: survey(design, design.search(kind), ranks, late, closed) for kind in kinds[1:]}
    search = design.search(source)
    first = survey(design, search, ranks, sites, closed)
    surveys, renamed = {source: first} | others, renamed_inputs(design, base)
    remaining = [name for name in design.algorithms if name not in lost]
    tests += map(outputs.fair, swap_tests(design, surveys, remaining, renamed, positions))
    comparisons = pd.DataFrame(tests, columns=COLUMNS).astype({"layer": "Int64"})
    evidence = Evidence(design, outputs, lost, first, renamed, comparisons)
    single = {variable: best_of(results) for variable, results in first.found.items()}
    checks = check_subspaces(design, search, _found(first, single))

    weak = _worth_spreading(evidence, checks, single) if thorough else []
    writing = writing_sites(adapter, positions[-2:])
    spread = survey_spread(search, weak, writing, ranks[-1]) if weak else {}
    better = {v: r for v, r in spread.items() if r.validation > single[v].validation + 0.05}
    best = single | better
    if better:
        checks = check_subspaces(design, search, _found(first, single) | _found(first, better))

    standings = {name: evidence.standing(name, checks) for name in design.algorithms}
    winners = [name for name, each in standings.items() if each.name == "supported"]
    return Verdict(
        standing={name: each.name for name, each in standings.items()},
        variables=tables.variable_table(design, source, single),
        alignments=tables.alignment_table(surveys),
        comparisons=comparisons,
        spread=tables.spread_table(source, spread),
        joint=tables.joint_table(design, source, winners if thorough else [], best),
        probes=tables.probe_table(
            design,
            base[: min(2048, design.pairs)],
            first,
            positions[-2:] if thorough else [],
            search.untrained.adapter.model if thorough else None,
        ),
        subspaces={(v.algorithm, v.name): result for v, result in best.items()},
        positions=positions,
        reasons={name: each.reason for name, each in standings.items()},
        skill=outputs.skill,
        does_task=outputs.does_task,
        outputs=outputs.table,
        checks=checks,
    )


def _found(first: Survey, best: Mapping[Variable, Alignment]) -> dict[Variable, Alignment]:
    """For each variable, its best result that counts as found, if it has one."""
    found = {v: [r for r in (own, *first.found[v]) if is_found(r)] for v, own in best.items()}
    return {v: own[0] if own[0] is best[v] else best_of(own) for v, own in found.items() if own}


def _worth_spreading(
    evidence: Evidence, checks: pd.DataFrame, single: Mapping[Variable, Alignment]
) -> list[Variable]:
    """The weak variables of the supported algorithms, or else of those that nothing speaks against."""
    standing = {name: evidence.standing(name, checks).name for name in evidence.design.algorithms}
    wanted = "supported" if "supported" in standing.values() else "no evidence"
    return [
        v for v, r in single.items() if standing[v.algorithm] == wanted and r.validation < COMPLETE
    ]


def _checked_rivals(
    task: Task, given: Mapping[str, causal.Graph] | None
) -> Mapping[str, causal.Graph]:
    rivals = task.algorithms if given is None else given
    require(
        isinstance(rivals, Mapping) and all(isinstance(g, causal.Graph) for g in rivals.values()),
        'Give the algorithms as a dict of graphs, such as {"mine": causal.Graph(...)}.',
    )
    require(
        any(graph.variables for graph in rivals.values()),
        f"There is no algorithm with an intermediate variable to look for. With these options the "
        f"{task.name} task lists none; give your own to `experiments.compare_algorithms`.",
    )
    return rivals
