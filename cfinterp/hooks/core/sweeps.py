"""Sweeps: many passes over the same prompts, each under its own interventions, with a progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from cfinterp import metrics
from cfinterp.errors import require
from cfinterp.hooks.core.engine import Cell, Replay
from cfinterp.models import Adapter
from cfinterp.tasks import Batch

Advance = Callable[[float], Any]

PROGRESS_AFTER = 3.0
"""The seconds that a sweep runs before it shows a progress bar."""
GRADIENT_BYTES = 2**30


@contextlib.contextmanager
def progress(what: str, total: float) -> Iterator[Advance]:
    """Yield `advance(amount)`, which drives a bar on stderr once the work proves slow."""
    # A terminal or a notebook redraws the bar in place. A log file keeps every line of it.
    live = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    with tqdm(
        desc=what,
        total=total,
        delay=PROGRESS_AFTER,
        mininterval=0.2 if live else 3 * PROGRESS_AFTER,
        miniters=0,
        leave=False,
        bar_format="{l_bar}{bar}| {elapsed} elapsed, {remaining} left",
    ) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))


def sweep(
    adapter: Adapter,
    batch: Batch,
    cells: Sequence[Cell],
    metric: metrics.Metric,
    what: str,
    max_bytes: int | None = None,
    exact: bool = True,
) -> tuple[Float[Tensor, " batch"], Float[Tensor, "batch cell"]]:
    """Each prompt's metric as it is, and under each cell. `what` labels the progress bar.

    Without `exact` the changes are to first order, from one backward pass for all the cells.
    """
    intact, changed = [], []
    if not exact:  # every layer's pass is kept
        max_bytes = max_bytes or GRADIENT_BYTES // adapter.n_layers
    with progress(what, len(batch)) as advance:
        for chunk in adapter.chunks(batch, max_bytes):
            replay = Replay(adapter, chunk, max_bytes=max_bytes)
            measure = partial(metrics.measure, metric, batch=with_clean(chunk, replay.outputs))
            intact.append(measure(replay.outputs))
            if exact:
                changed.append(replay.measure(cells, measure, advance))
            else:
                if not changed:
                    _require_estimable(measure, replay.outputs, chunk.targets)
                changed.append(intact[-1][:, None] + replay.slopes(cells, measure))
                advance(len(chunk))
    return torch.cat(intact), torch.cat(changed)


def _require_estimable(
    measure: Callable[[Tensor], Tensor], outputs: Float[Tensor, "batch ..."], targets: Tensor | None
) -> None:
    """Refuse a metric that is at its best where a model is, or where training takes it."""
    uneven = torch.linspace(0.25, 0.75, outputs.shape[-1], device=outputs.device)
    elsewhere = outputs * uneven  # also for a metric that ignores the outputs' scale
    metrics.require_slope(measure, outputs, elsewhere, "Use exact=True.")
    if targets is not None and targets.shape == outputs.shape and targets.is_floating_point():
        require(
            metrics.has_slope(measure, targets.to(outputs), elsewhere),
            "The mean gradient of an error such as the squared one is near zero in a trained "
            "model, so it estimates no effect. Use exact=True, or a metric such as "
            "`metrics.logit_diff`.",
        )


def with_clean(chunk: Batch, outputs: Float[Tensor, "batch ..."]) -> Batch:
    """The chunk as a metric sees it: with `outputs` as its clean ones, unless it has its own."""
    return chunk if chunk.clean_outputs is not None else chunk.replace(clean_outputs=outputs)
