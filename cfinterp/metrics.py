"""What an intervention is measured by.

A metric is any function `metric(outputs, batch)` that returns one number for each prompt. `outputs`
are the model's outputs at `batch.read_at`, as `hooks.predict` returns them. The tools call it on a
chunk of prompts at a time, and `batch.rows` says which prompts those are.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.arguments import convert_arguments
from cfinterp.errors import InputError, require
from cfinterp.tasks import Batch
from cfinterp.tasks.scoring import sequence_errors, sum_over_reads

__all__ = ["Metric", "cross_entropy", "error", "kl", "logit_diff", "mse"]

Metric = Callable[[Tensor, Batch], Tensor]
"""`metric(outputs, batch)`: one number for each prompt, from the outputs at `batch.read_at`."""


def logit_diff(outputs: Float[Tensor, "batch ..."], batch: Batch) -> Float[Tensor, " batch"]:
    """The logit of the right answer minus that of the wrong one. Higher is better.

    Args:
        outputs: Logits at `batch.read_at`.
        batch: Prompts with class `targets` and `wrong_targets`. A tool that takes clean and corrupt
            prompts uses the corrupt prompt's target where no wrong answer is given.

    Returns:
        The difference for each prompt, summed over the positions at which it is read.

    Example:
        >>> import torch
        >>> from cfinterp import metrics, tasks
        >>> ids = torch.tensor([[0]])
        >>> batch = tasks.Batch(inputs=ids, read_at=ids[0], targets=ids[0], wrong_targets=ids[0] + 2)
        >>> metrics.logit_diff(torch.tensor([[5.0, 0.0, 2.0]]), batch)
        tensor([3.])
    """
    right, wrong = batch.targets, batch.wrong_targets
    if right is None or wrong is None or right.is_floating_point():
        raise InputError(
            "logit_diff needs a right and a wrong class for each prompt. Give `answers` and `wrong` "
            "to `hooks.text_pairs`, or set them with `batch.replace(targets=..., wrong_targets=...)`. "
            "For real-valued outputs use `metrics.mse`."
        )
    _check(outputs, batch, right, wrong)
    both = outputs.gather(-1, torch.stack([wrong, right], -1).clamp_min(0).to(outputs.device))
    return sum_over_reads(both.diff()[..., 0], batch)


def kl(outputs: Float[Tensor, "batch ..."], batch: Batch) -> Float[Tensor, " batch"]:
    """The Kullback-Leibler divergence KL(clean ‖ outputs), in nats. Lower is better.

    Args:
        outputs: Logits at `batch.read_at`.
        batch: Prompts with `clean_outputs`, the model's logits on the clean prompts before any
            intervention. The hook tools set them.

    Returns:
        The divergence for each prompt, averaged over the positions at which it is read.
    """
    if batch.clean_outputs is None:
        raise InputError(
            "kl needs the outputs to compare with. The hook tools supply them. To call it yourself, "
            "pass `batch.replace(clean_outputs=hooks.predict(model, batch))`."
        )
    example = batch.inputs if batch.targets is None else batch.targets
    require(
        outputs.shape[-1] > 1 and not example.is_floating_point(),
        "kl needs logits, and this task's outputs are real values. Use `metrics.mse`.",
    )
    _check(outputs, batch, batch.clean_outputs)
    clean = batch.clean_outputs.to(outputs.device).log_softmax(-1)
    terms = (clean.exp() * (clean - outputs.log_softmax(-1))).where(clean > -torch.inf, 0)
    totals = sum_over_reads(terms.sum(-1), batch)
    return totals / batch.total_weights.to(totals.device).clamp_min(1e-30)


def mse(outputs: Float[Tensor, "batch ..."], batch: Batch) -> Float[Tensor, " batch"]:
    """The mean squared error against real-valued targets. Lower is better.

    Args:
        outputs: Predictions at `batch.read_at`, in the task's units.
        batch: Prompts with real-valued `targets`.

    Returns:
        The error of each prompt, averaged over channels and the positions at which it is read.
    """
    require(
        batch.targets is None or batch.targets.is_floating_point(),
        "mse needs real-valued targets, and these are classes. Use `metrics.cross_entropy`.",
    )
    return error(outputs, batch)


def cross_entropy(outputs: Float[Tensor, "batch ..."], batch: Batch) -> Float[Tensor, " batch"]:
    """The cross-entropy against class targets, in nats. Lower is better.

    Args:
        outputs: Logits at `batch.read_at`.
        batch: Prompts with class `targets`.

    Returns:
        The loss of each prompt, averaged over the positions at which it is read.
    """
    require(
        batch.targets is None or not batch.targets.is_floating_point(),
        "cross_entropy needs class targets, and these are real values. Use `metrics.mse`.",
    )
    return error(outputs, batch)


def error(outputs: Float[Tensor, "batch ..."], batch: Batch) -> Float[Tensor, " batch"]:
    """`mse` for real-valued targets and `cross_entropy` for classes.

    Args:
        outputs: The outputs at `batch.read_at`.
        batch: Prompts with `targets`.

    Returns:
        The error of each prompt.
    """
    _check(outputs, batch, batch.targets)
    return sequence_errors(outputs, batch)


def _check(outputs: Float[Tensor, "batch ..."], batch: Batch, *compared: Tensor | None) -> None:
    """Refuse shapes that would broadcast, and classes that the outputs lack."""
    reads = list(batch.read_at.shape)
    require(
        list(outputs.shape[:-1]) == reads,
        f"A metric takes the outputs at `batch.read_at`, {[*reads, outputs.shape[-1]]}, not "
        f"{list(outputs.shape)}. `hooks.predict(model, batch)` returns them.",
    )
    for each in (tensor for tensor in compared if tensor is not None):
        wanted = list(outputs.shape) if each.is_floating_point() else reads
        require(
            list(each.shape) == wanted,
            f"These outputs need targets of shape {wanted}, not {list(each.shape)}.",
        )
        require(
            each.is_floating_point() or ((each >= 0) | (batch.read_weights == 0)).all(),
            "A target class is negative, such as the label -100. To leave a position out, give it "
            "the weight 0 in `batch.weights`.",
        )


def name_of(metric: Metric, batch: Batch) -> str:
    """What a table's `metric` column calls this metric on these prompts."""
    if metric is error:
        real = batch.targets is not None and batch.targets.is_floating_point()
        return "mse" if real else "cross_entropy"
    named = getattr(metric, "func", metric)  # a partial goes by its function's name
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def measure(
    metric: Metric, outputs: Float[Tensor, "batch ..."], batch: Batch
) -> Float[Tensor, " batch"]:
    """`metric(outputs, batch)`, held to one finite number for each prompt."""
    require(callable(metric), f"Give the metric as a function, like metrics.kl, not {metric!r}.")
    values = torch.as_tensor(metric(outputs, batch))
    require(
        values.shape == (len(batch),),
        f"The metric must return one number a prompt, shape [{len(batch)}], not "
        f"{list(values.shape)}: intervals are taken over prompts. Leave out the last mean.",
    )
    require(
        values.isfinite().all(),
        "The metric is NaN or infinite for some prompt. Each needs a target to score.",
    )
    return values.float()


def has_slope(measured: Callable[[Tensor], Tensor], at: Tensor, elsewhere: Tensor) -> bool:
    """False if the metric is at an extreme `at` these outputs, where every estimate is 0 or NaN."""
    slopes = []
    for outputs in (at, elsewhere):
        with torch.inference_mode(False), torch.enable_grad():
            total = measured(outputs := outputs.clone().requires_grad_()).sum()
        if not total.requires_grad:  # the engine refuses that in words of its own
            return True
        slopes.append(torch.autograd.grad(total, outputs, materialize_grads=True)[0].norm())
    return bool(slopes[0].isfinite() and not slopes[0] < 1e-5 * slopes[1])


def require_slope(
    measured: Callable[[Tensor], Tensor], at: Tensor, elsewhere: Tensor, remedy: str
) -> None:
    """Refuse a metric that has no slope `at` the clean prompts' outputs."""
    require(
        has_slope(measured, at, elsewhere),
        f"This metric has no gradient on the clean prompts, like the KL divergence. {remedy}",
    )


convert_arguments(globals())
