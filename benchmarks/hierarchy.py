"""How often HCA's verdict is positive, on tables with a hierarchy and on tables with none."""

import warnings

import numpy as np
import tyro

from benchmarks.timing import show
from cfinterp import capabilities

KINDS = ("hierarchy", "identical", "unrelated", "similar, with no order")


def draw(kind: str, rows: int, seed: int) -> dict[int, np.ndarray]:
    """Four bases' scores on six benchmarks, from three factors."""
    if kind in ("hierarchy", "identical"):
        bases = 4 if kind == "hierarchy" else 1
        table = capabilities.synthetic(4 * rows // bases, bases, seed=seed).table
        return dict(enumerate(table.drop(columns="base").to_numpy().reshape(4, rows, 6)))
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(4, 3, 3))
    mixing = mixing if kind == "unrelated" else np.eye(3) + 0.3 * mixing
    loadings = np.eye(3, 6) + random.uniform(0, 0.3, (3, 6))
    return dict(enumerate(random.laplace(size=(4, rows, 3)) @ mixing @ loadings))


def main(trials: int = 40, rows: tuple[int, ...] = (200, 1000), seed: int = 5000) -> None:
    """Judge `trials` tables of each kind, for each number of `rows` in a base."""

    def positive(kind: str, size: int, trial: int) -> bool:
        fitted = capabilities.fit(draw(kind, size, seed + trial))
        return capabilities.stability(fitted, 10, trial).supported

    with warnings.catch_warnings(action="ignore"):
        show(
            [
                {"bases": kind}
                | {
                    f"{size} rows": np.mean([positive(kind, size, t) for t in range(trials)])
                    for size in rows
                }
                for kind in KINDS
            ]
        )


if __name__ == "__main__":
    tyro.cli(main)
