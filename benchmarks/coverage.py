"""How often the 95% intervals hold the truth, on samples from populations whose figure is known."""

from collections.abc import Callable
from typing import Any

import torch
import tyro
from torch import Tensor

from benchmarks.timing import show
from cfinterp import load, stats

SIZES = (8, 32, 128, 512, 2048)
Population = tuple[Tensor, Tensor]
"""Each unit's part of a ratio's numerator and denominator."""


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


@torch.no_grad()
def main(trials: int = 2000, population: int = 32_768) -> None:
    """Draw `trials` samples of each size from `population` prompts."""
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
    rows += [
        {"figure": "sde median error", "method": "order statistics"}
        | coverage(stats.median_interval, (paths,), paths.median(), trials),
        {"figure": "accuracy of 0.98", "method": "Clopper-Pearson"}
        | coverage(stats.mean_interval, (right,), right.double().mean(), trials),
    ]
    show(rows)


if __name__ == "__main__":
    tyro.cli(main)
