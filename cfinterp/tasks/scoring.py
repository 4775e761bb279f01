"""The error of predictions: squared error for real targets, cross-entropy in nats for classes."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor

from cfinterp.errors import InputError
from cfinterp.stats import Estimate, caveat, estimate, proportion_interval, ratio_interval
from cfinterp.tasks.batch import Batch


def read_errors(
    predictions: Float[Tensor, "batch *reads output"], batch: Batch
) -> Float[Tensor, "batch *reads"]:
    """The error at each of the batch's `read_at`, averaged over channels."""
    if batch.targets is None:
        raise InputError(
            "These prompts have no targets, so they have no error. Use `task.sample`, "
            "set them with `batch.replace(targets=...)`, or pass a metric of your own."
        )
    targets = batch.targets.to(predictions.device)
    if targets.is_floating_point():
        return (predictions - targets).square().mean(-1)
    flat = F.cross_entropy(predictions.flatten(0, -2).float(), targets.flatten(), reduction="none")
    return flat.view(targets.shape)


def sum_over_reads(values: Shaped[Tensor, "batch *reads"], batch: Batch) -> Float[Tensor, " batch"]:
    """Each prompt's weighted sum, with whatever stands at padding left out."""
    weights = batch.read_weights.to(values.device)
    return (values * weights).where(weights > 0, 0).reshape(len(batch), -1).sum(1)


def mean_over_reads(
    values: Shaped[Tensor, "batch *reads"], batch: Batch, seed: int = 0
) -> Estimate:
    """The weighted mean over all reads, with an interval over prompts. Booleans give a proportion."""
    sums, weights = sum_over_reads(values, batch).cpu(), batch.total_weights.cpu()
    if values.dtype == torch.bool:
        return estimate(proportion_interval(sums, weights))
    return estimate(ratio_interval(sums, weights, seed), caveat((sums / weights)[weights > 0]))


def sequence_errors(
    predictions: Float[Tensor, "batch *reads output"], batch: Batch
) -> Float[Tensor, " batch"]:
    """Each prompt's mean error over its reads; 0 for a prompt that has none."""
    totals = sum_over_reads(read_errors(predictions, batch), batch)
    return totals / batch.total_weights.to(totals.device).clamp_min(1e-30)


def usual_figures(
    predictions: dict[str, Tensor], batch: Batch, parts_of: Callable[[Tensor], dict[str, Tensor]]
) -> dict[str, Estimate]:
    """The error of "model" and of each reference. Classes also get the accuracy, whole and by part."""
    errors = {
        "error" if name == "model" else f"{name}_error": mean_over_reads(
            read_errors(each, batch), batch
        )
        for name, each in predictions.items()
    }
    if batch.targets is None or batch.targets.is_floating_point():
        return errors
    answers = predictions["model"].argmax(-1)
    given = parts_of(answers)
    by_part = {
        f"{part}_accuracy": mean_over_reads(given[part] == true, batch)
        for part, true in parts_of(batch.targets).items()
    }
    return {"accuracy": mean_over_reads(answers == batch.targets, batch), **errors, **by_part}
