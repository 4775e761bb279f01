"""The positive control for induction heads: a span of random tokens that occurs twice."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from cfinterp.devices import seeded
from cfinterp.errors import require
from cfinterp.options import at_least
from cfinterp.tasks import draws
from cfinterp.tasks.base import Pairs, Spec, Task
from cfinterp.tasks.batch import Batch, take
from cfinterp.tasks.registry import register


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
    """The usual test of a pretrained model: its start token, then n distinct tokens twice."""

    start_token: int = 0
    """The id that opens every prompt."""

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
