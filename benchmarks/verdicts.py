"""How often the verdict supports a wrong algorithm, and how often the true one.

Each model has one variable planted at a site. Each hypothesis is offered alone, with no rival to
lose to, and all but those of the kind `wrong answer` give exactly the true algorithm's answers.
"""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import tyro
from torch import Tensor

import cfinterp
from benchmarks.timing import show
from cfinterp import causal, experiments, hooks

PLANTED = {
    "regression": ("abduct", "noise", 2, "index", 16),
    "mediator": ("total_effect", "residual", 2, "query", 16),
    "confounder": ("total_effect", "residual", 2, "query", 16),
    "equality": ("graph", "left", 0, "b", 1),
}
"""For each bundled run: the algorithm, its variable, the layer, the position and the prompts' size."""

Values = dict[str, Tensor]
Formula = Callable[[Values], Tensor]
Hypothesis = tuple[str, str, causal.Graph]


def planted(name: str, seed: int, runs: Path) -> cfinterp.Run:
    """The bundled run, trained on until the variable is at the site."""
    start, (algorithm, variable, layer, position, n) = cfinterp.load(name), PLANTED[name]
    site = hooks.Site("resid_post", layer, position)
    loss = experiments.planting_loss(start.task, algorithm, variable, site, n=n, seed=seed)
    config = start.config.override(steps=500, lr=0.001, muon_lr=0.002, seed=seed, checkpoints=1)
    how: dict[str, Any] = {"init": start, "extra_loss": loss, "resume": True, "progress": False}
    return cfinterp.train(config, runs / f"{name}-{seed}", **how)


def over(inputs: tuple[str, ...], formula: Formula) -> Callable[..., Tensor]:
    """A node whose parents are these inputs."""

    def node(**given: Tensor) -> Tensor:
        return formula(given)

    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in inputs]
    node.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return node


def hypotheses(run: cfinterp.Run, name: str) -> Iterator[Hypothesis]:
    """The true algorithm, and then the wrong ones, each with its kind and its name."""
    algorithm, variable, _, _, n = PLANTED[name]
    true, real = run.task.algorithms[algorithm], name != "equality"
    inputs = true.inputs

    def known(given: Values) -> Values:
        return given | true.run(given)

    def route(formula: Formula) -> causal.Graph:
        """The true answers, by way of a variable `v` whose swap moves the answer by its change."""

        def answer(given: Values) -> Tensor:
            own = known(given)
            moved = own[true.answer] + given["v"] - formula(own)
            return moved if real else moved % 2

        return causal.Graph(
            v=over(inputs, lambda x: formula(known(x))), answer=over(("v", *inputs), answer)
        )

    def renaming(shown: str) -> causal.Graph:
        others = tuple(each for each in inputs if each != shown)
        answer = over(("v", *others), lambda x: true.run(x | {shown: x["v"]})[true.answer])
        return causal.Graph(v=over((shown,), lambda x: x[shown]), answer=answer)

    def answering(formula: Formula) -> causal.Graph:
        answer = over(("v", *inputs), lambda x: formula(known(x) | {"v": x["v"]}))
        return causal.Graph(v=over(inputs, lambda x: known(x)[variable]), answer=answer)

    yield "true", algorithm, true
    yield "true", f"{variable} alone", route(lambda x: x[variable])
    sample = known(run.task.sample(2048, 1, n).latents)
    near, other, shown, wrong = _real(name, variable, true, sample) if real else _classes()
    yield from (("near miss", label, route(formula)) for label, formula in near.items())
    yield from (("another route", label, route(formula)) for label, formula in other.items())
    yield from (("renamed input", each, renaming(each)) for each in shown)
    yield from (("wrong answer", label, answering(formula)) for label, formula in wrong.items())


Families = tuple[dict[str, Formula], dict[str, Formula], list[str], dict[str, Formula]]


def _real(name: str, v: str, true: causal.Graph, sample: Values) -> Families:
    query, index = ("x_cf", "z") if name == "regression" else ("value", "index")
    # Sources keep regression's θ, so its noise moves by its own spread of 1 and not by θ's.
    spread = 1.0 if name == "regression" else float(sample[v].std())

    def elsewhere(x: Values) -> Tensor:
        return true.run(x | {index: (x[index] + 1) % x["n"]})[v]

    near: dict[str, Formula] = {
        "plus a sine of the query": lambda x: x[v] + 0.7 * spread * torch.sin(3 * x[query]),
        "rounded": lambda x: (x[v] / (1.75 * spread)).round() * 1.75 * spread,
        "rippled": lambda x: x[v] + 0.6 * spread * torch.sin(5 * x[v] / spread),
        "mixed with the next example's": lambda x: 0.7 * x[v] + 0.3 * elsewhere(x),
    }
    other: dict[str, Formula] = {
        "the next example's": elsewhere,
        "a sine of the index": lambda x: spread * torch.sin(2.0 * x[index])[:, None],
    }
    wrong: dict[str, Formula] = {
        "ignores the query": lambda x: x["v"],
        "doubles the variable": lambda x: x[true.answer] + 2 * x["v"] - x[v],
    }
    return near, other, [query, index], wrong


def _classes() -> Families:
    near: dict[str, Formula] = {
        "wrong when a is 0": lambda x: x["left"] ^ (x["a"] == 0),
        "wrong when b is 8 or 9": lambda x: x["left"] ^ (x["b"] > 7),
        "a and b at most 1 apart": lambda x: ((x["a"] - x["b"]).abs() < 2).long(),
        "a and b of one parity": lambda x: (x["a"] + x["b"] + 1) % 2,
    }
    other: dict[str, Formula] = {
        "a equals c": lambda x: (x["a"] == x["c"]).long(),
        "b above d": lambda x: (x["b"] > x["d"]).long(),
    }
    wrong: dict[str, Formula] = {
        "left alone": lambda x: x["v"],
        "both": lambda x: x["v"] & x["right"],
    }
    return near, other, ["a", "d"], wrong


def main(
    seeds: tuple[int, ...] = (1, 2),
    models: tuple[str, ...] = tuple(PLANTED),
    runs: Path = Path("runs/verdicts"),
    out: Path | None = None,
) -> None:
    """Plant a variable in each model, and judge each hypothesis about it.

    Args:
        seeds: One model of each kind for each. The thresholds were set with seed 0.
        models: The bundled runs to start from.
        runs: Where to keep the planted models.
        out: A CSV file for each hypothesis's standing and reason.
    """
    rows = []
    for seed in seeds:
        for name in models:
            run = planted(name, seed, runs)
            how: dict[str, Any] = {"n": PLANTED[name][4], "sources": list(run.task.sources)[:1]}
            for kind, label, graph in hypotheses(run, name):
                verdict = experiments.compare_algorithms(
                    run, {"h": graph}, pairs=1536, seed=seed, **how
                )
                names = {"model": name, "seed": seed, "kind": kind, "hypothesis": label}
                rows.append(
                    names | {"standing": verdict.standing["h"], "reason": verdict.reasons["h"]}
                )
                print(*rows[-1].values(), sep=" | ", flush=True)
    table = pd.DataFrame(rows)
    if out is not None:
        table.to_csv(out, index=False)
    supported = table["standing"] == "supported"
    groups = [*supported.groupby(table["kind"]), ("all wrong", supported[table["kind"] != "true"])]
    show(
        [{"kind": k, "offered": len(s), "supported": s.sum(), "share": s.mean()} for k, s in groups]
    )


if __name__ == "__main__":
    tyro.cli(main)
