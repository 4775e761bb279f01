"""What a swap should do to the outputs, and how well it did."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, cast

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from cfinterp import metrics
from cfinterp.arguments import tensor
from cfinterp.errors import InputError, require, require_choice
from cfinterp.hooks.core.swapping import Minibatch
from cfinterp.models import Adapter
from cfinterp.stats import Estimate, caveat, estimate, proportion_interval, ratio_interval
from cfinterp.tasks import Batch

ROUNDING, NEGLIGIBLE = 1e-6, 1e-4
"""Real answers count as equal within the first share of their size plus the second of their spread."""

Scoring = Literal["candidates", "top_token"] | metrics.Metric | None
TOP_TOKEN = "top_token_accuracy"


def differs(
    one: Shaped[Tensor, "batch ..."], other: Shaped[Tensor, "batch ..."]
) -> Bool[Tensor, "batch ..."]:
    """Whether two answers differ at each read, by more than rounding."""
    if not one.is_floating_point():
        return one != other
    rows = one.flatten(0, -2).cpu()  # a read of weight 0 may have NaN for its answer
    centre = rows.nanmedian(0).values
    spread = (rows - centre).abs().nanmedian(0).values.to(one.device)
    slack = ROUNDING * one.abs() + NEGLIGIBLE * ((one - centre.to(one.device)).abs() + spread)
    return ((one - other).abs() > slack).any(-1)


@dataclass(frozen=True, eq=False)
class Objective:
    """For each pair, the class that a swap should give, or the change that it should make."""

    wanted: Shaped[Tensor, "pairs ..."]
    weights: Float[Tensor, "pairs ..."]
    own: Shaped[Tensor, "pairs ..."]
    """The answer with no swap."""
    scales: Float[Tensor, " output"]
    """Real changes are divided by these, so that no output counts for more because of its unit."""
    allowed: Int[Tensor, "pairs ... candidate"] | None = None
    """The classes among which each answer is chosen, if not all."""
    top_token: bool = False

    @classmethod
    def of(
        cls, base: Batch, answer: Tensor | None, adapter: Adapter, metric: Scoring = None
    ) -> "Objective":
        """The objective of turning the base's targets into `answer`."""
        if base.targets is None or answer is None:
            raise InputError(
                "Alignment needs each base prompt's own answer and its answer after the swap. Make "
                "the pairs with `causal.swaps`, or give `answers` and `wrong` to `hooks.text_pairs`."
            )
        device = adapter.device
        scales = torch.tensor(adapter.output_scales, device=device)
        own, answer = base.targets.to(device), tensor("answer", answer, device=device)
        require(
            answer.shape == own.shape and answer.is_floating_point() == own.is_floating_point(),
            f"The answers must be like the base's targets, {own.dtype} {list(own.shape)}, not "
            f"{answer.dtype} {list(answer.shape)}.",
        )
        weights, new = base.read_weights.to(device), answer
        if own.is_floating_point():
            require((answer - own)[weights > 0].isfinite().all(), "Some answer is NaN or infinite.")
            counted = (differs(own, answer) & (weights > 0))[..., None]
            answer = (answer - own).where(counted, 0) / scales
        if callable(metric):
            wrong = None if own.is_floating_point() else own
            asked = base.to(device).replace(targets=new, wrong_targets=wrong)
            return MetricObjective(
                answer, weights, own, scales, measure=metric, asked=asked
            ).signed(adapter.d_output)
        if metric is not None:
            require_choice("metric", metric, ("candidates", "top_token"), "Or give a function.")
            require(not own.is_floating_point(), f"metric={metric!r} is for classes. Leave it out.")
        allowed = base.candidates if own.ndim == 1 else None
        if allowed is None and base.wrong_targets is not None:
            allowed = torch.stack([base.targets, base.wrong_targets], -1)
        require(
            allowed is not None or metric != "candidates",
            "These pairs have no rival answers to score among. Give `wrong` to `hooks.text_pairs`.",
        )
        allowed = None if allowed is None or metric == "top_token" else allowed.to(device)
        return cls(answer, weights, own, scales, allowed, metric == "top_token")

    @property
    def real(self) -> bool:
        """Whether the outputs are real values, and not classes."""
        return self.wanted.is_floating_point()

    @property
    def metric(self) -> str:
        """The score's name in a table."""
        if self.top_token:
            return TOP_TOKEN
        return "explained_change" if self.real else "interchange_accuracy"

    @property
    def fits_change(self) -> bool:
        """Whether the aim is a given change in real outputs, and not a margin that should rise."""
        return self.real

    @cached_property
    def changed(self) -> Bool[Tensor, " pairs"]:
        """The pairs whose answer the swap changes."""
        moved = self.wanted.any(-1) if self.real else self.wanted != self.own
        return (moved & (self.weights > 0)).reshape(len(moved), -1).any(1)

    def shuffled(self, generator: torch.Generator) -> "Objective":
        """The same answers, dealt to other pairs."""
        order = torch.randperm(len(self.wanted), generator=generator).to(self.wanted.device)
        wanted = self.wanted[order]
        if self.allowed is not None:  # another prompt's answer may be no candidate here
            place = (self.allowed == self.wanted[..., None]).long().argmax(-1, True)[order]
            wanted = self.allowed.gather(-1, place)[..., 0]
            if self.changed.all() and self.allowed.shape[-1] == 2:  # dealing would change nothing
                heads = torch.rand(self.own.shape, generator=generator).to(self.own.device) < 0.5
                wanted = self.wanted.where(heads, self.own)
        return replace(self, wanted=wanted, weights=self.weights * self.weights[order])

    def among_candidates(self, logits: Float[Tensor, "batch ..."], rows: Tensor) -> Tensor:
        """The logits, with those of classes that cannot be the answer far below the rest."""
        if self.allowed is None:
            return logits
        allowed = torch.cat([self.allowed[rows], self.wanted[rows][..., None]], -1)
        return logits.where(
            torch.zeros_like(logits, dtype=torch.bool).scatter(-1, allowed, True), -1e4
        )

    def margin(self, logits: Tensor, unswapped: Tensor, rows: Tensor) -> Float[Tensor, " batch"]:
        """The wanted class's logit, less the base's answer's, or the runner-up's if they are one."""
        wanted, own = self.wanted[rows][..., None], self.own[rows][..., None]
        others = self.among_candidates(unswapped, rows).scatter(-1, wanted, -torch.inf)
        rival = own.where(own != wanted, others.argmax(-1, True))
        margins = (logits.gather(-1, wanted) - logits.gather(-1, rival))[..., 0].float()
        return (margins * self.weights[rows]).reshape(len(rows), -1).sum(1)

    def loss(self, outputs: Float[Tensor, "batch ..."], part: Minibatch) -> Float[Tensor, ""]:
        """The squared error of the change, or the cross-entropy of the answer."""
        wanted, weights = self.wanted[part.rows], self.weights[part.rows]
        if self.real:
            errors = self._errors(outputs, part)
        else:
            logits = self.among_candidates(outputs, part.rows).flatten(0, -2)
            errors = F.cross_entropy(logits, wanted.flatten(), reduction="none")
        return (errors.view_as(weights) * weights).where(weights > 0, 0).sum()

    def terms(
        self, outputs: Float[Tensor, "batch ..."], part: Minibatch
    ) -> Float[Tensor, "batch 2"]:
        """Each pair's part of the score's numerator and of its denominator."""
        wanted, weights = self.wanted[part.rows], self.weights[part.rows]
        if self.real:
            bottom = wanted.square().sum(-1)
            top = bottom - self._errors(outputs, part)
        else:
            bottom = (wanted != self.own[part.rows]).float()
            top = bottom * (self.among_candidates(outputs, part.rows).argmax(-1) == wanted)
        both = (torch.stack([top, bottom]) * weights).where(weights > 0, 0)
        return both.reshape(2, len(wanted), -1).sum(2).T

    def _errors(
        self, outputs: Float[Tensor, "batch ..."], part: Minibatch
    ) -> Float[Tensor, "batch ..."]:
        change = (outputs - part.replay.outputs) / self.scales
        return (change - self.wanted[part.rows]).square().sum(-1)

    def score(self, terms: Float[Tensor, "pairs 2"], seed: int) -> Estimate:
        """The score with its interval over pairs."""
        top, bottom = terms.cpu().T
        if not self.real:
            return estimate(proportion_interval(top, bottom))
        value, low, high = ratio_interval(top, bottom, seed)
        return estimate(torch.stack([value, low, high.clamp_max(1)]), caveat(bottom, "pairs"))


@dataclass(frozen=True, eq=False, kw_only=True)
class MetricObjective(Objective):
    """A swap should improve a metric, on the pairs whose answer it changes."""

    measure: metrics.Metric
    asked: Batch
    """The base prompts, with the answer after the swap as the right one."""
    signs: Float[Tensor, " pairs"] | None = None
    """-1 where the metric should fall: everywhere for a loss, and at random in the shuffled control."""

    def signed(self, d_output: int) -> "MetricObjective":
        """Learn which way is better, by scoring outputs that give the new answer and the old one."""
        rows = self.changed.nonzero()[:64, 0]
        if not len(rows):
            return self
        asked = self.asked[rows]
        new, old = (
            each
            if self.real
            else torch.zeros(*each.shape, d_output, device=each.device).scatter(
                -1, each.clamp_min(0)[..., None], 10.0
            )
            for each in (cast(Tensor, asked.targets), self.own[rows])
        )
        asked = asked.replace(clean_outputs=(new + old) / 2)
        good, bad = (metrics.measure(self.measure, each, asked) for each in (new, old))
        gains = (good - bad)[(good - bad).abs() > 1e-4 * (good.abs() + bad.abs())].sign()
        require(
            len(gains) and gains.mean().abs() > 0.9,
            f"The metric {metrics.name_of(self.measure, asked)} does not tell the answer after the "
            "swap from the base's own, or favours now one and now the other, so nothing says which "
            "way is better. Use one that reads `batch.targets`, such as `metrics.logit_diff`.",
        )
        return replace(self, signs=gains.mean().sign().expand(len(self.wanted)))

    @property
    def metric(self) -> str:
        return f"{metrics.name_of(self.measure, self.asked)}_gain"

    @property
    def fits_change(self) -> bool:
        return False

    def shuffled(self, generator: torch.Generator) -> "Objective":
        signs = 2.0 * torch.randint(2, (len(self.wanted),), generator=generator) - 1
        return replace(self, signs=signs.to(self.wanted.device))

    def margin(self, logits: Tensor, unswapped: Tensor, rows: Tensor) -> Float[Tensor, " batch"]:
        """The metric, signed so that higher is better."""
        values = self.measure(logits, self.asked[rows].replace(clean_outputs=unswapped))
        return values * self.changed[rows] * (1 if self.signs is None else self.signs[rows])

    def loss(self, outputs: Float[Tensor, "batch ..."], part: Minibatch) -> Float[Tensor, ""]:
        return -self.margin(outputs, part.replay.outputs, part.rows).sum()

    def terms(
        self, outputs: Float[Tensor, "batch ..."], part: Minibatch
    ) -> Float[Tensor, "batch 2"]:
        own = part.replay.outputs
        gain = self.margin(outputs, own, part.rows) - self.margin(own, own, part.rows)
        return torch.stack([gain, self.changed[part.rows].to(gain)], 1).float()

    def score(self, terms: Float[Tensor, "pairs 2"], seed: int) -> Estimate:
        top, bottom = terms.cpu().T
        return estimate(ratio_interval(top, bottom, seed))
