"""`hooks.align` against TransformerLens 4's `fit_das`, on the bundled token model `repeat`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tyro
from jaxtyping import Float, Int
from torch import Tensor

import cfinterp
from benchmarks.timing import show, timed
from cfinterp import causal, hooks, stats, tasks

HOOK, SITE = "blocks.0.hook_out", hooks.Site("resid_post", 0, "step")
FITTED = 1280
"""The five eighths of 2,048 pairs that `align` fits on."""


def main(rank: int = 16, device: str = "auto") -> None:
    """Both learn the subspace that carries the present token, with equal steps and data.

    200 steps of 128 pairs is `fit_das`'s default here, and 100 of 64 is ours. Our time includes
    scoring on held-out pairs. TransformerLens measures every accuracy, on the same fresh pairs.
    """
    from transformer_lens.tools.analysis import interchange

    run = cfinterp.load("repeat", device=device)
    pairs, fresh = (causal.swaps(run.task, "induction", "token", 2048, seed=s) for s in (0, 1))
    lens = run.model.to_lens(pairs.base)[0].eval()

    def tagged(batch: tasks.Batch) -> Int[Tensor, "batch pos"]:
        """The tokens, then the position to read, since `task_logits` is given nothing else."""
        return torch.cat([batch.inputs, batch.read_at[:, None]], 1)

    def logits(rows: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch vocab"]:
        return lens(rows[:, :-1]).take_along_dim(rows[:, -1, None, None], 1)[:, 0]

    lent = interchange.collect_activations(
        lens, HOOK, tagged(fresh.source), logits, positions=fresh.source.read_at
    )

    def accuracy(basis: Float[Tensor, "width rank"]) -> str:
        swap, base = interchange.SubspaceInterchange(basis), fresh.base
        outputs = interchange.intervened_logits(
            lens, HOOK, swap, tagged(base), lent, logits, positions=base.read_at
        )
        right = (outputs.argmax(-1) == fresh.answer.cpu())[(fresh.answer != base.targets).cpu()]
        return format(stats.estimate(stats.mean_interval(right)), ".3f")

    def theirs(**options: Any) -> Any:
        base, source = pairs.base[:FITTED], pairs.source[:FITTED]
        places = {"base_positions": base.read_at, "source_positions": source.read_at}
        data = tagged(base), tagged(source), pairs.answer[:FITTED]
        return interchange.fit_das(lens, HOOK, *data, logits, rank=rank, **places, **options)

    ours = partial(hooks.align, run.model, pairs, SITE, rank, controls=False)
    fits: dict[str, Callable[[], Any]] = {
        "align, 200 × 128": partial(ours, steps=200, batch_size=128),
        "fit_das, 200 × 128": theirs,
        "align, 100 × 64": ours,
        "fit_das, 100 × 64": partial(theirs, epochs=5, batch_size=64),
    }
    ours(steps=1), theirs(epochs=1)
    results = {name: timed(fit) for name, fit in fits.items()}
    rows = [
        {"fit, steps × pairs": name, "s": seconds, "accuracy": accuracy(found.basis)}
        | {"ratio": seconds / results[name.replace("fit_das", "align")][0]}
        for name, (seconds, found) in results.items()
    ]
    show(rows, device)


if __name__ == "__main__":
    tyro.cli(main)
