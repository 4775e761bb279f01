"""The circuit study's prompts when they come from the user's file."""

from pathlib import Path

import torch

from analyses._reports.edge_circuit import noting_doubts
from analyses._reports.subject import Subject
from analyses._reports.words import counted
from cfinterp import hooks, metrics, plots, tasks
from cfinterp.devices import seeded
from cfinterp.errors import require

FEW = 16
"""With fewer pairs than this to test on, the report warns."""


def open_pairs(
    subject: Subject, path: Path, most: int, seed: int
) -> tuple[plots.Report, tasks.Pairs, tasks.Pairs, metrics.Metric]:
    """A report that shows the prompts, pairs to search on, others to test on, and their metric."""
    require(
        subject.run is None,
        f"--pairs takes texts, and {subject.name} reads none. Add a language model, as in --model gpt2.",
    )
    with noting_doubts() as doubts:
        pairs = hooks.read_pairs(subject.model, path)
    rows = _distinct(pairs, seed)
    require(
        len(rows) >= 4,
        f"{path} has {len(rows)} different pairs. Give at least 4, and better 50: half of them "
        "choose the circuit and half test it.",
    )
    order = torch.tensor(rows)
    search, fresh = (
        tasks.Pairs(pairs.variable, *(part[half[:most]] for part in pairs[1:]))  # type: ignore[arg-type]
        for half in order.chunk(2)
    )
    detail = f"{len(search.base)} pairs to search on and {len(fresh.base)} to test on, of {len(pairs.base):,}"
    report = subject.report(f"The circuit for {path.name}", detail, with_task=False)
    report.introduce(_example(subject, pairs))
    for doubt in doubts:
        report.warn(doubt)
    if repeats := len(pairs.base) - len(rows):
        report.paragraph(
            f"Left out: {counted(repeats, 'row')} with the same clean text as another, or with the "
            "same two texts the other way round."
        )
    if len(fresh.base) < FEW:
        report.warn(
            f"Only {len(fresh.base)} pairs test the circuit, so its intervals may be too narrow."
        )
    report.results["rows"] = {
        name: sorted(half[:most].tolist())
        for name, half in zip(("search", "test"), order.chunk(2), strict=True)
    }
    metric = metrics.kl if pairs.base.targets is None else metrics.cross_entropy
    return report, search, fresh, metric if pairs.base.wrong_targets is None else metrics.logit_diff


def _distinct(pairs: tasks.Pairs, seed: int) -> list[int]:
    """The rows in random order, without repeats, which could be both searched and tested on."""
    clean, corrupt = (list(map(tuple, part.inputs.tolist())) for part in (pairs.base, pairs.source))
    taken: dict[tuple[int, ...], int] = {}
    for row in torch.randperm(len(clean), generator=seeded("split", seed)).tolist():
        mirror = taken.get(corrupt[row])
        if mirror is None or corrupt[mirror] != clean[row]:
            taken.setdefault(clean[row], row)
    return list(taken.values())


def _example(subject: Subject, pairs: tasks.Pairs) -> str:
    decode = subject.model.tokenizer.decode
    clean, corrupt = (
        decode(each.inputs[0, each.real_tokens[0]], skip_special_tokens=True)
        for each in (pairs.base, pairs.source)
    )
    text = (
        "A circuit is a small part of the model that is enough to tell each clean prompt from its "
        f"corrupt one. The first clean prompt is “{clean}”, and its corrupt one is “{corrupt}”."
    )
    for name, tokens in (
        ("answer", pairs.base.targets),
        ("wrong answer", pairs.base.wrong_targets),
    ):
        text += "" if tokens is None else f" The {name} is “{decode(tokens[:1])}”."
    return text
