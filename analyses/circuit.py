"""Find a small set of heads that keeps a behaviour, and test it against the task's causal model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch

from analyses._circuit_views import draw_edges, draw_interchange
from analyses._study import launch
from analyses._subject import ModelOptions, Subject, open_subject, require_causal
from analyses._words import figure_of, head_names
from cfinterp import hooks, plots
from cfinterp.commands import working
from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.hooks.circuits import Resampler
from cfinterp.hooks.sites import Head
from cfinterp.models.running import lens_of, read
from cfinterp.stats import Estimate, estimate, ratio_interval
from cfinterp.tasks import Pairs
from cfinterp.tasks.scoring import sum_over_reads

RANDOM_SETS = 8
WEAK = 0.3
"""A model whose interchange ceiling is below this does not have the behaviour."""
NAMED = 0.2
"""A head is named after a kind of score only if it is this far above chance."""


@dataclass(frozen=True, kw_only=True)
class Options(ModelOptions):
    """Options of this study."""

    variable: str | None = None
    """The variable whose effect the circuit must keep; by default the task's first."""
    keep: float = 0.9
    """The share of that effect to keep."""
    prompts: int | None = None
    """Pairs to measure on: by default 256, or 8 for a pretrained model. The search uses others."""


def study(options: Options) -> plots.Report:
    """Run the study."""
    subject = open_subject(options.model, options, options.train)
    require_causal(subject)
    task, seed = subject.task, options.seed
    n = (
        options.n
        if options.n is not None
        else task.typical_n
        if subject.run
        else min(10, task.typical_n)
    )
    size = subject.size(256, 8) if options.prompts is None else options.prompts
    require(size >= 2, f"--prompts must be at least 2, for an interval, not {size}.")
    fresh = task.pairs(size, options.variable, seed, n)
    working("Searching")
    search = task.pairs(max(size * 3 // 4, min(size, 8)), fresh.variable, seed + 1, n)
    circuit = hooks.find_circuit(subject.model, search, options.keep)
    core = _core(Resampler(subject.model, search), circuit, options.keep)

    working("Measuring on fresh prompts")
    report = plots.Report(
        f"The circuit for {fresh.variable}", f"{subject}; {size} pairs of size {n}"
    )
    report.results |= {"n": n, "variable": fresh.variable, "circuit": circuit, "core": core}
    last = [lens_of(subject.model).cfg.n_layers - 1]
    response = hooks.interchange(subject.model, fresh, by="layer", layers=last, seed=seed).iloc[0]
    report.results["response"] = figure_of(response, "score")
    if not response["low"] > WEAK:
        report.warn(
            f"When {fresh.variable} changes, this model moves only {figure_of(response, 'score'):.2f} of "
            "the way to the right answer. The circuit explains that response, not the task."
        )
    resampler = Resampler(subject.model, fresh)
    _faithfulness(report, resampler, circuit, fresh.variable, seed)
    if core:
        _necessity(report, subject, resampler, fresh, core, seed)
    table = report.tables["circuit"] = _members(subject, resampler, fresh, circuit, seed)
    if circuit:
        working("Patching paths")
        draw_edges(report, subject, fresh, table, seed)
    working("Scoring interchanges")
    draw_interchange(report, subject, size, n, seed)
    return report


def _core(resampler: Resampler, circuit: list[Head], share: float) -> list[Head]:
    """The fewest of the circuit's heads, chosen greedily, that carry `share` of the effect."""
    core: list[Head] = []
    while rest := [head for head in circuit if head not in core]:
        carried = resampler.lost([[*core, head] for head in rest])[0]
        core.append(rest[int(carried.argmax())])
        if carried.max() >= (1 + share) / 2:  # with room to spare on fresh prompts
            break
    return sorted(core)


def _random_sets(heads: list[Head], count: int, seed: int) -> list[list[Head]]:
    orders = (
        torch.randperm(len(heads), generator=seeded("sets", seed, i)) for i in range(RANDOM_SETS)
    )
    return [[heads[index] for index in order[:count]] for order in orders]


def _faithfulness(
    report: plots.Report, resampler: Resampler, circuit: list[Head], variable: str, seed: int
) -> None:
    sets = [circuit, [], *_random_sets(resampler.heads, len(circuit), seed)]
    kept = 1 - resampler.lost([resampler.outside(heads) for heads in sets], seed)[[0, 2, 1]]
    lost = resampler.lost(sets, seed)
    figures = {"kept": estimate(kept[:, 0]), "lost_without": estimate(lost[:, 0])}
    chance = {"random_kept": kept[0, 2:].mean().item(), "random_lost": lost[0, 2:].mean().item()}
    report.results |= figures | chance | {"kept_with_no_heads": kept[0, 1].item()}
    report.findings.append(
        f"The circuit has {len(circuit)} of {len(resampler.heads)} heads ({head_names(circuit)}). "
        f"With all others resampled it keeps {figures['kept']:.2f} of the effect of changing "
        f"{variable}, and without it {figures['lost_without']:.2f} is lost. Random sets of that size, "
        "drawn from all heads, "
        f"keep {chance['random_kept']:z.2f} and lose {chance['random_lost']:.2f} on average; with no "
        f"heads at all, {kept[0, 1].item():z.2f} is kept."
    )
    names = ["circuit", "no heads", *["random"] * RANDOM_SETS]
    columns = [f"{name}{end}" for name in ("kept", "lost") for end in ("", "_low", "_high")]
    table = pd.DataFrame(torch.cat([kept, lost]).T.numpy(), columns=columns)
    report.tables["sets"] = table.assign(set=names, heads=list(map(head_names, sets)))[
        ["set", "heads", *columns]
    ]
    report.section(
        "Is it enough, and is it needed?",
        f"A head is resampled by taking its value from a prompt that differs only in {variable}. Kept "
        "is the share of that change's effect left when every head outside the set is resampled; "
        "lost is the share gone when the set itself is. These prompts were not used in the search.",
    )
    report.show(report.tables["sets"].round(3))


def _necessity(
    report: plots.Report,
    subject: Subject,
    resampler: Resampler,
    pairs: Pairs,
    core: list[Head],
    seed: int,
) -> None:
    carried = report.results["core_carries"] = estimate(resampler.lost([core], seed)[:, 0])
    text = f"Resampling just {head_names(core)} carries over {carried:.2f} of the effect."
    exact = [next(iter(subject.task.references(batch).values()), None) for batch in pairs[1:3]]
    if exact[0] is not None and exact[1] is not None and pairs.answer.is_floating_point():
        ideal, predict = exact[1] - exact[0], partial(read, subject.model)
        start, room = predict(pairs.base), sum_over_reads(ideal.square().sum(-1), pairs.base)

        def slope(heads: list[Head]) -> Estimate:
            """The variable changes, while these heads keep their values from before the change."""
            with hooks.ablate(subject.model, heads, mode="resample", reference=pairs.base):
                moved = ((predict(pairs.source) - start) * ideal).sum(-1)
            return estimate(ratio_interval(sum_over_reads(moved, pairs.base), room, seed))

        before, after = slope([]), slope(core)
        outside = resampler.outside(report.results["circuit"])
        sets = _random_sets(outside, len(core), seed) if len(outside) >= len(core) else []
        others = [slope(heads).value for heads in sets]
        report.results["slope"] = {"intact": before, "core_resampled": after, "random_sets": others}
        text += f" It takes the {pairs.variable} slope from {before:.2f} to {after:.2f}."
        if others:
            text += f" Random sets from outside the circuit leave it at {min(others):.2f} or more."
    report.findings.append(text)


def _members(
    subject: Subject, resampler: Resampler, pairs: Pairs, circuit: list[Head], seed: int
) -> pd.DataFrame:
    """Each head's role, and how much more is lost when it is resampled along with the outsiders."""
    scores = hooks.head_scores(subject.model, pairs.base, seed=seed)
    scores = scores[(scores["kind"] != "copying") & (scores["score"] - scores["chance"] >= NAMED)]
    roles = scores.sort_values("score").groupby(["layer", "head"])["kind"].last()
    outside = resampler.outside(circuit)
    found = resampler.values([outside, *([*outside, head] for head in circuit)])
    effects = ratio_interval(found.values - found.values[:, :1], found.source - found.base, seed)
    rows = [
        (*head, roles.get(head, "other"), *own)
        for head, own in zip(circuit, effects.T[1:].tolist(), strict=True)
    ]
    return pd.DataFrame(rows, columns=["layer", "head", "role", "effect", "low", "high"])


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command."""
    launch("circuit", Options, study, arguments)


if __name__ == "__main__":
    main()
