"""The positive control for induction heads: a span of random tokens that occurs twice."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.options import at_least
from cfinterp.stats import DOMINANCE, Estimate, estimate
from cfinterp.tasks import draws
from cfinterp.tasks.base import Pairs, Predictor, Spec, Task
from cfinterp.tasks.batch import Batch, take
from cfinterp.tasks.registry import register
from cfinterp.tasks.scoring import read_errors, usual_figures


@register
@dataclass(frozen=True)
class Repeat(Task):
    """Token 0, then distinct random tokens, among which one span is copied further on.

    The span's length, its start and the gap all vary, so no fixed offset finds the first copy.
    The targets are the second copy's tokens after its first.
    """

    name = "repeat"
    variables = ("tokens",)

    vocab: int = 64
    """The number of token ids, the leading 0 included."""
    length: int = 48
    """Tokens in a prompt."""
    n_min: int = 3
    """The shortest span."""
    n_max: int = 16
    """The longest span."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 2, "n_min")
        at_least(self, self.n_min, "n_max")
        require(self.length > 2 * self.n_max, "length must exceed 2 * n_max, to hold both copies.")
        require(self.vocab >= self.length, "vocab must be at least length, for distinct tokens.")

    @property
    def spec(self) -> Spec:
        return Spec(n_ctx=self.length, n_tokens=self.vocab, d_output=self.vocab)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(range(self.n_min, self.n_max + 1))

    @property
    def typical_n(self) -> int:
        return (self.n_min + self.n_max + 1) // 2

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        span = draws.integers(generator, size, 1, low=n or self.n_min, high=n or self.n_max)
        slack = draws.below(generator, (self.length - 2 * span).expand(-1, 2)).sort(1).values
        first, second = 1 + slack[:, :1], 1 + slack[:, 1:] + span
        order = draws.uniform(generator, size, self.vocab - 1).argsort(1)
        distinct = F.pad(1 + order[:, : self.length - 1], (1, 0))
        place = torch.arange(self.length, device=generator.device)
        copied = (place >= second) & (place < second + span)
        tokens = distinct.gather(1, torch.where(copied, place - second + first, place))
        return _ask(tokens, first, second, span, n or self.n_max)

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        """The source has other tokens in the same places, so the copies lie where they did."""
        base = self.sample(size, seed, n)
        start, generator = base.inputs[:, :1], seeded("pairs", seed, device=self.device)
        shift = draws.integers(generator, size, 1, low=1, high=self.vocab - 2)
        tokens = (
            start + 1 + ((base.inputs - start - 1) % self.vocab + shift) % (self.vocab - 1)
        ) % self.vocab
        tokens[:, :1] = start
        targets = take(tokens, base.read_at + 1)
        source = base.replace(
            inputs=tokens, targets=targets, latents=base.latents | {"next_token": targets}
        )
        return Pairs.of(variable, base, source)

    @property
    def algorithms(self) -> dict[str, Graph]:
        """`induction` looks the present token up; `pointer` keeps the position to copy from."""
        return {
            "induction": Graph(
                token=lambda tokens, step: take(tokens, step),
                answer=lambda tokens, token: take(tokens, _first_place(tokens, token) + 1),
            ),
            "pointer": Graph(
                place=lambda step, offset: step - offset + 1,
                answer=lambda tokens, place: take(tokens, place),
            ),
        }

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        return {"shuffled_span": ()}

    def draw_base(self, size: int, generator: torch.Generator, n: int) -> Batch:
        batch = self.generate(size, generator, n)
        second = batch.positions["query"][:, 0]
        return _one_step(batch.inputs, second, batch.latents, generator)

    def draw_source(
        self, base: Batch, generator: torch.Generator, n: int, hold: tuple[str, ...]
    ) -> Batch:
        """The span keeps its places and its tokens, so a swapped variable always has an answer.

        Its tokens come in another order, and so do the others. The last stays last, since it has
        no successor in the span.
        """
        place = torch.arange(base.length, device=generator.device)
        second, offset = (base.latents[name][:, None] for name in ("second_copy", "offset"))
        since_first = place - second + offset
        copied = (place >= second) & (place < second + n)
        fixed = copied | (place == 0) | (since_first == n - 1)
        group = torch.where(fixed, 2 + place, (since_first >= 0) & (since_first < n))
        shuffled = draws.uniform(generator, *group.shape, high=0.5).add(group).argsort(1)
        by_group = group.argsort(dim=1, stable=True)
        tokens = base.inputs.scatter(1, by_group, base.inputs.gather(1, shuffled))
        tokens = tokens.gather(1, place - offset * copied)
        return _one_step(tokens, second[:, 0], base.latents, generator)

    def probe_targets(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        return {
            "query": {
                "next_token": batch.latents["next_token"],
                "offset": batch.latents["offset"].float(),
            }
        }

    def references(self, batch: Batch) -> dict[str, Tensor]:
        """Logits of `copy`, which continues the first occurrence, and of a `uniform` guess."""
        earliest = (batch.inputs[:, None] == take(batch.inputs, batch.read_at)[..., None]).byte()
        follows = take(batch.inputs, earliest.argmax(-1) + 1)
        uniform = torch.zeros(*follows.shape, self.vocab, device=follows.device)
        return {"copy": uniform.scatter(-1, follows[..., None], 100.0), "uniform": uniform}

    def roles(self, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
        same = batch.inputs[:, :, None] == batch.inputs[:, None]
        roles = 1 + same.triu(1).any(-1) + 2 * same.tril(-1).any(-1)
        return ["start", "other", "first copy", "second copy"], F.pad(roles[:, 1:], (1, 0))


@dataclass(frozen=True)
class RepeatedTokens(Repeat):
    """The usual test of a pretrained model: its start token, then n distinct tokens twice.

    Args:
        start_token: The id that opens every prompt. The other options are those of `Repeat`.
    """

    start_token: int = 0
    """The id that opens every prompt."""

    @classmethod
    def for_model(cls, model: Any) -> "RepeatedTokens":
        """The task in a text model's own vocabulary, with spans of up to 50 tokens.

        Args:
            model: A TransformerLens model with a tokenizer.

        Returns:
            The task, sampling on the CPU.
        """
        vocab, start = model.cfg.d_vocab, model.tokenizer.bos_token_id or 0
        longest = min(50, (min(model.cfg.n_ctx, vocab) - 1) // 2)
        return cls(vocab=vocab, length=2 * longest + 1, n_max=longest, start_token=start)

    @property
    def typical_n(self) -> int:
        return self.n_max

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        n = n or self.n_max
        span = draws.uniform(generator, size, self.vocab - 1).topk(n).indices
        span = span + (span >= self.start_token)
        tokens = F.pad(span.repeat(1, 2), (1, 0), value=self.start_token)
        one = torch.ones_like(span[:, :1])
        return _ask(tokens, one, one + n, one * n, n)

    def evaluate(
        self, predictor: Predictor, size: int = 1024, seed: int = 0, n: int | None = None
    ) -> dict[str, Estimate]:
        """As `Task.evaluate`. The error has a caveat if a few ids that are ruled out dominate it."""
        batch = self.sample(size, seed, self.typical_n if n is None else n)
        outputs = predictor(batch)
        figures = usual_figures(
            {"model": outputs, **self.references(batch)}, batch, self.answer_parts
        )
        losses, error = read_errors(outputs, batch).flatten(), figures["error"]
        extreme = losses > 5 * math.log(self.vocab)
        if (share := losses[extreme].sum() / losses.sum()) >= DOMINANCE and not extreme.all():
            reason = (
                f"{extreme.sum():,} of {len(losses):,} tokens cost over five times as much as a "
                "uniform guess, as ids do that a model never saw in training. They make up "
                f"{share:.0%} of this mean, which is {losses[~extreme].mean():.3g} without them."
            )
            interval = torch.tensor(error, dtype=torch.float64)
            figures["error"] = estimate(interval, f"{reason} {error.caveat}".strip())
        return figures


def _ask(
    tokens: Int[Tensor, "batch pos"],
    first: Int[Tensor, "batch 1"],
    second: Int[Tensor, "batch 1"],
    span: Int[Tensor, "batch 1"],
    longest: int,
) -> Batch:
    """The batch that asks for the rest of each second copy."""
    steps = torch.arange(longest - 1, device=tokens.device)
    scored = steps < span - 1
    read_at = (second + steps) * scored
    targets = take(tokens, read_at + 1)
    return Batch(
        inputs=tokens,
        read_at=read_at,
        targets=targets,
        weights=scored.float(),
        latents={"n": span[:, 0], "offset": (second - first)[:, 0], "next_token": targets},
        positions={
            "first_copy": torch.where(scored, first + steps, -1),
            "query": torch.where(scored, second + steps, -1),
        },
    )


def _one_step(
    tokens: Int[Tensor, "batch pos"],
    second: Int[Tensor, " batch"],
    latents: dict[str, Tensor],
    generator: torch.Generator,
) -> Batch:
    """The batch that asks for one random token of each second copy, which starts at `second`."""
    step = second + draws.below(generator, latents["n"] - 1)
    targets = take(tokens, step + 1)
    own = {"tokens": tokens, "second_copy": second, "step": step, "next_token": targets}
    return Batch(
        inputs=tokens,
        read_at=step,
        targets=targets,
        latents=latents | own,
        positions={"step": step},
    )


def _first_place(
    tokens: Int[Tensor, "batch pos"], token: Int[Tensor, " batch"]
) -> Int[Tensor, " batch"]:
    return (tokens == token[:, None]).byte().argmax(1)
