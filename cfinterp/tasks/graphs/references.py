"""Averages over a graph's roots, on fixed points that no name, order or unit has a part in."""

from functools import lru_cache

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.tasks.batch import Batch
from cfinterp.tasks.graphs.declaration import SURVEY, Declaration

DRAWS = 1024


def interventional_mean(declared: Declaration, batch: Batch) -> Float[Tensor, "batch outcome"]:
    """The outcomes at each prompt's new value and true parameters, averaged over fresh noise.

    The noise is the same for every prompt, and each root takes evenly spaced quantiles. So the
    mean is exact for additive symmetric noise, and does not depend on the batch.
    """
    own = [name for name in _by_influence(declared) if not declared.graph.roots[name].shared]
    noise = {
        name: declared.graph.roots[name].quantile(levels).to(batch.inputs.device)
        for name, levels in zip(own, _sobol(len(own), DRAWS), strict=True)
    }
    means = []
    for chunk in batch.chunks(256):
        roots = {
            name: noise[name].expand(len(chunk), -1)
            if name in noise
            else chunk.latents[name][:, :1]
            for name in declared.graph.roots
        }
        outcomes = declared.stack(declared.run(roots, chunk.latents["value"]), declared.outcomes)
        means.append(outcomes.mean(1))
    return torch.cat(means)


@lru_cache(16)
def typical_covariance(declared: Declaration) -> Float[Tensor, " node"]:
    """Each observed node's covariance with the intervened one over a short prompt, in float64."""
    names = _by_influence(declared)
    levels, roots = iter(_sobol(2 * len(names), 16 * DRAWS)), {}
    for name in names:
        root = declared.graph.roots[name]
        drawn = [next(levels) for _ in range(1 if root.shared else 2)]
        roots[name] = root.quantile(torch.stack(drawn, 1)).float()
    change = declared.stack(declared.run(roots), declared.observed).double().diff(dim=1)[:, 0]
    place = declared.observed.index(declared.intervene)
    return (change[:, place, None] * change).mean(0) / 2 * (1 - 1 / SURVEY[1])


def _sobol(dimensions: int, points: int) -> Float[Tensor, "dimension point"]:
    return torch.quasirandom.SobolEngine(dimensions).draw(points).T + 0.5 / points


@lru_cache(16)
def _by_influence(declared: Declaration) -> list[str]:
    """The roots, by how far each moves the outcomes alone. Sobol's first dimensions are its best."""
    roots, levels = declared.graph.roots, _sobol(1, 64).T
    fixed = {name: root.quantile(torch.full_like(levels, 0.63)) for name, root in roots.items()}

    def influence(name: str) -> tuple[list[float], str]:
        values = declared.run(fixed | {name: roots[name].quantile(levels)})
        spreads = [
            values[v].double().std().item() for v in (*declared.outcomes, declared.intervene)
        ]
        return [float(f"{spread:.4g}") for spread in spreads], type(roots[name]).__name__

    return sorted(roots, key=influence, reverse=True)
