"""Measures of a fitted probe on held-out rows."""

import math
from typing import ClassVar, Literal

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from cfinterp.probes.fitters.base import row_losses


class ProbeMetric:
    """A measure of a probe. Subclass it with a `name` and `per_row`.

    The score is the mean over the test rows. For a figure that is no mean, override `terms` and `value`:
    the intervals resample whole groups, so a metric must be a function of sums over rows.
    """

    name: ClassVar[str]
    labels: ClassVar[Literal["classes", "values"]] = "classes"
    """The kind of target that it measures."""

    def per_row(
        self,
        outputs: Float[Tensor, "rows site labelling output"],
        labels: Shaped[Tensor, "rows 1 labelling ..."],
    ) -> Shaped[Tensor, "rows site labelling"]:
        """Score each row. A labelling is a target's true labels, or its control's.

        Args:
            outputs: Logits, or predicted values.
            labels: Class numbers, or true values with a last axis of channels.

        Returns:
            A number for each row. Booleans make the score a proportion.
        """
        raise NotImplementedError(f"Give {type(self).__name__} a per_row method.")

    def terms(
        self,
        outputs: Float[Tensor, "rows site labelling output"],
        labels: Shaped[Tensor, "rows 1 labelling ..."],
    ) -> tuple[Tensor, ...]:
        """Give the quantities to sum over rows.

        Args:
            outputs: As for `per_row`.
            labels: As for `per_row`.

        Returns:
            Tensors with rows first.
        """
        return self.per_row(outputs, labels), torch.ones_like(outputs[:, :1, :1, 0])

    def value(self, *sums: Float[Tensor, "..."]) -> Float[Tensor, "draws site labelling"]:
        """Compute the figure.

        Args:
            *sums: The sum of each of `terms`, with a first axis of resamples.

        Returns:
            The figure for each resample.
        """
        return sums[0] / sums[1]


class Accuracy(ProbeMetric):
    """The share of rows whose most likely class is right."""

    name = "accuracy"

    def per_row(
        self,
        outputs: Float[Tensor, "rows site labelling output"],
        labels: Int[Tensor, "rows 1 labelling"],
    ) -> Shaped[Tensor, "rows site labelling"]:
        return outputs.max(-1).indices == labels


class CrossEntropy(ProbeMetric):
    """Mean cross-entropy, in bits."""

    name = "cross_entropy"

    def per_row(
        self,
        outputs: Float[Tensor, "rows site labelling output"],
        labels: Int[Tensor, "rows 1 labelling"],
    ) -> Shaped[Tensor, "rows site labelling"]:
        return row_losses(outputs.movedim(0, -1), labels.movedim(0, -1)).movedim(-1, 0) / math.log(
            2
        )


class R2(ProbeMetric):
    """1 - squared error / variance on the test rows, averaged over channels."""

    name = "r2"
    labels = "values"

    def terms(
        self,
        outputs: Float[Tensor, "rows site labelling output"],
        labels: Float[Tensor, "rows 1 labelling output"],
    ) -> tuple[Tensor, ...]:
        return (
            (outputs - labels).square(),
            labels,
            labels.square(),
            torch.ones_like(labels[..., :1, :1]),
        )

    def value(self, *sums: Float[Tensor, "..."]) -> Float[Tensor, "draws site labelling"]:
        errors, total, squares, count = sums
        spread = squares - total.square() / count
        return (1 - errors / spread.where(spread > 1e-13 * squares, math.nan)).mean(-1)


def hypervolume(
    complexity: Float[Tensor, " probes"], accuracy: Float[Tensor, "*draws probes"], bound: float
) -> Float[Tensor, "*draws"]:
    """The area under the best accuracy at or below each complexity, up to `bound`, over `bound`."""
    levels, order = complexity.clamp_max(bound).sort()
    widths = levels.diff(append=levels.new_tensor([bound]))
    return (accuracy[..., order].cummax(-1).values * widths).sum(-1) / bound
