"""How often the 95% intervals hold the truth, on samples from populations whose figure is known."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import tyro
from torch import Tensor

from benchmarks.timing import show
from cfinterp import hooks, load, probes, stats

SIZES = (8, 32, 128, 512, 2048)
Population = tuple[Tensor, Tensor]
"""Each unit's part of a ratio's numerator and denominator."""


@torch.no_grad()
def path_errors(name: str, n: int, size: int) -> dict[str, Population]:
    """Each prompt's squared error under a bundled model and under its task's references."""
    run, parts = load(name, device="cpu"), []
    for seed in range(size // 2048):
        batch = run.task.sample(2048, seed, n)
        assert batch.targets is not None
        outputs = {"model": run.model.read_unhooked(batch), **run.task.references(batch)}
        errors = torch.stack([(p - batch.targets).square().mean(-1) for p in outputs.values()])
        sums = (errors * batch.read_weights).reshape(len(outputs), len(batch), -1).sum(2)
        parts.append(torch.cat([sums, batch.total_weights[None]]))
    *totals, weights = torch.cat(parts, 1).double()
    return {key: (total, weights) for key, total in zip(outputs, totals, strict=True)}


def coverage(
    interval: Callable[..., Tensor], terms: tuple[Tensor, ...], truth: Tensor, trials: int
) -> dict[str, float]:
    """For each sample size, the share of `trials` samples whose interval holds `truth`."""
    generator, shares = torch.Generator().manual_seed(0), {}
    for size in SIZES:
        picks = torch.randint(len(terms[0]), (size, trials), generator=generator)
        _, low, high = interval(*(term[picks] for term in terms))
        shares[str(size)] = ((low <= truth) & (truth <= high)).double().mean().item()
    return shares


def attention(size: int) -> Population:
    """Each prompt's attention from the index to example z, in the `regression` run's lookup head."""
    run = load("regression", device="cpu")
    batch = run.task.sample(size, 0, 12)
    pattern = hooks.collect(run.model, batch, "pattern", "index", layers=[1])["pattern", 1][:, 0]
    share = pattern.gather(1, batch.position("y_z"))[:, 0].double()
    return share, torch.ones_like(share)


def tool_rows(trials: int) -> list[dict[str, Any]]:
    """The coverage of intervals that a whole tool makes, which is run anew on every sample."""
    run = load("confounder", device="cpu")
    edges = hooks.attribute(run.model, run.task.pairs(64, "index", n=3))

    @functools.cache
    def circuit(size: int, seed: int) -> Any:
        pairs = run.task.pairs(size, "index", seed, n=3)
        return hooks.faithfulness(run.model, pairs, edges, random=0)

    def repeated(size: int, seed: int, copies: int = 8) -> stats.Estimate:
        rows = torch.arange(size).repeat(copies)
        once = run.task.pairs(size, "index", seed, n=3)
        table = hooks.patch(
            run.model,
            once.base[rows],
            once.source[rows],
            site="attn_out",
            layers=[1],
            positions="query",
        )
        return stats.Estimate(*table[["effect", "low", "high"]].iloc[0])

    @functools.cache
    def nothing_to_find(size: int, seed: int) -> Any:
        generator, rows = torch.Generator().manual_seed(seed), 5 * size  # a fifth are test rows
        sites = {f"site {i}": torch.randn(rows, 4, generator=generator) for i in range(24)}
        coin = torch.randint(2, (rows,), generator=generator)
        return probes.fit(sites, {"coin": coin}, validation=True, seed=seed)

    def best(by: str, size: int, seed: int) -> stats.Estimate:
        row = nothing_to_find(size, seed).nlargest(1, by).iloc[0]
        return stats.Estimate(*row[["score", "low", "high"]])

    figures: dict[tuple[str, str], tuple[Callable[[int, int], stats.Estimate], float]] = {
        ("CPR", "studentised"): (lambda *each: circuit(*each).cpr, circuit(8192, 1).cpr.value),
        ("CMD", "pointwise"): (lambda *each: circuit(*each).cmd, circuit(8192, 1).cmd.value),
        ("pairs given 8 times", "studentised"): (repeated, repeated(8192, 1, 1).value),
        ("best of 24 sites", "on validation rows"): (functools.partial(best, "validation"), 0.5),
        ("best of 24 sites", "on its test rows"): (functools.partial(best, "score"), 0.5),
    }
    rows: list[dict[str, Any]] = []
    for (name, method), (measure, truth) in figures.items():
        rows.append({"figure": name, "method": method})
        for size in SIZES[:3]:
            found = [measure(size, 2 + trial) for trial in range(trials)]
            rows[-1][str(size)] = sum(each.low <= truth <= each.high for each in found) / trials
    return rows


def main(trials: int = 2000, population: int = 32_768, tool_trials: int = 200) -> None:
    """Draw `trials` samples of each size from `population` prompts, and `tool_trials` for a tool."""
    normal = torch.randn(population, generator=torch.Generator().manual_seed(1)).double()
    ones, sde = torch.ones_like(normal), path_errors("sde", 20, population)["model"]
    model, bayes, blind = (e for e, _ in path_errors("regression", 12, population).values())
    ratios = {
        "Gaussian mean": (normal, ones),
        "log-normal mean": (normal.exp(), ones),
        "regression error": (model, ones),
        "abduction share": (blind - model, blind - bayes),
        "sde error": sde,
    }
    methods: dict[str, Any] = {
        "studentised": stats.ratio_interval,
        "percentile": lambda *terms: stats.bootstrap(torch.div, *terms),
    }
    rows = [
        {"figure": name, "method": method}
        | coverage(interval, (top, bottom), top.sum() / bottom.sum(), trials)
        for name, (top, bottom) in ratios.items()
        for method, interval in methods.items()
    ]
    paths, right = (sde[0] / sde[1])[sde[1] > 0], normal < 2
    parts = attention(population)
    rows += [
        {"figure": "attention score", "method": "Bayesian bootstrap"}
        | coverage(stats.share_interval, parts, parts[0].mean(), trials),
        {"figure": "sde median error", "method": "order statistics"}
        | coverage(stats.median_interval, (paths,), paths.median(), trials),
        {"figure": "accuracy of 0.98", "method": "Clopper-Pearson"}
        | coverage(stats.mean_interval, (right,), right.double().mean(), trials),
    ]
    with warnings.catch_warnings(action="ignore"):  # of samples that are small on purpose
        show(rows + tool_rows(tool_trials))


if __name__ == "__main__":
    tyro.cli(main)
