"""A task defined outside the package: a switch decides which of two causes sets the outcome."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.tasks import Batch, Pairs, Relation, Spec, Task, register


@register
@dataclass(frozen=True)
class Switch(Task):
    """A prompt is a, b, the switch, then a query. The outcome is `gain` times the chosen cause."""

    name = "switch"
    variables = ("switch",)

    gain: float = 2.0

    @property
    def spec(self) -> Spec:
        # Token id 0 carries a value. Ids 1 and 2 are the switch, and 3 is the query.
        return Spec(n_ctx=4, n_tokens=4, d_input=1, d_output=1, scales=(1.0,))

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        causes = torch.randn(size, 2, generator=generator, device=generator.device)
        return self.ask(
            causes, torch.randint(2, (size,), generator=generator, device=generator.device)
        )

    def ask(self, causes: Float[Tensor, "batch 2"], switch: Int[Tensor, " batch"]) -> Batch:
        chosen, zero = causes.gather(1, switch[:, None]), torch.zeros_like(switch)
        return Batch(
            inputs=torch.cat([causes, 0 * causes], 1)[..., None],
            token_ids=torch.stack([zero, zero, 1 + switch, zero + 3], 1),
            read_at=zero + 3,
            targets=self.gain * chosen,
            latents={"chosen": chosen, "switch": switch, "causes": causes},
            positions={"cause": switch, "switch": zero + 2, "query": zero + 3},
            relations=(Relation("lookup", "switch", "cause"), Relation("lookup", "query", "cause")),
        )

    def references(self, batch: Batch) -> dict[str, Tensor]:
        """The exact answer, and the best one that ignores the switch."""
        blind = batch.latents["causes"].mean(1, keepdim=True)
        return {"exact": self.gain * batch.latents["chosen"], "switch_blind": self.gain * blind}

    @property
    def algorithms(self) -> dict[str, Graph]:
        """Parents that a graph does not define, here causes and switch, come from the latents."""
        select = Graph(
            selected=lambda causes, switch: causes.gather(1, switch[:, None]),
            answer=lambda selected: self.gain * selected,
        )
        return {"select": select}

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        base = self.sample(size, seed)
        return Pairs.of(
            variable, base, self.ask(base.latents["causes"], 1 - base.latents["switch"])
        )
