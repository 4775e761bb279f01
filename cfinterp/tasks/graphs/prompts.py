"""Writing a graph's examples and queries as tokens, and naming their positions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.tasks import layout
from cfinterp.tasks.batch import Batch, Relation, take
from cfinterp.tasks.graphs.declaration import Declaration
from cfinterp.tasks.layout import Tokens
from cfinterp.tasks.spec import Spec, Units


@dataclass(frozen=True)
class Prompts:
    """The examples, then a learned token for the index if there is one, then the new value.

    Token ids count the tokens of an example, then the value, then each index.
    """

    declared: Declaration
    query: str
    token_per_variable: bool

    @property
    def indexed(self) -> bool:
        """Whether a query names an example."""
        return self.query == "counterfactual"

    @property
    def stride(self) -> int:
        """The tokens of one example."""
        return len(self.declared.observed) if self.token_per_variable else 1

    def spec(self, n_max: int) -> Spec:
        """The shape of prompts of up to `n_max` examples."""
        declared, stride = self.declared, self.stride
        asked = declared.units if self.query == "observational" else declared.intervened_units
        shown, value = tuple(declared.units.values()), asked[declared.intervene]
        input_units: tuple[Units, ...]
        if self.token_per_variable:
            input_units = tuple((units,) for units in (*shown, value))
        else:
            beside = (value if v == declared.intervene else (0.0, 1.0) for v in declared.observed)
            input_units = (shown, tuple(beside))
        return Spec(
            n_ctx=stride * n_max + 1 + self.indexed,
            n_tokens=stride + 1 + n_max * self.indexed,
            d_input=len(input_units[0]),
            d_output=len(declared.outcomes),
            scales=(1.0,) * (stride + 1),
            stride=stride,
            counting_from=stride + 1 if self.indexed else None,
            input_units=input_units,
            output_units=tuple(asked[name] for name in declared.outcomes),
            meaning=f"examples of ({', '.join(declared.observed)}) and {self.query} queries about "
            f"({', '.join(declared.outcomes)}) given {declared.intervene}",
        )

    def ordinary(
        self,
        examples: Float[Tensor, "batch longest node"],
        n: Int[Tensor, " batch"],
        z: Int[Tensor, " batch"] | None,
        value: Float[Tensor, "batch 1"],
    ) -> Batch:
        """One query a prompt, with the latents that the prompt itself shows."""
        observed, seen = self.declared.observed, self.stride * n
        latents = {"examples": examples, "n": n, "value": value}
        latents |= dict(zip(observed, examples.unbind(2), strict=True))
        positions, relations = {}, []
        if z is not None:
            latents |= {"index": z} | ({} if "z" in self.declared.graph.nodes else {"z": z})
            latents |= {f"{name}_z": take(latents[name], z[:, None]) for name in observed}
            parts = observed if self.token_per_variable else ("example",)
            positions = {f"{name}_z": self.stride * z + i for i, name in enumerate(parts)}
            main = self.declared.outcomes[0] if self.token_per_variable else "example"
            kinds = {main: "abduction"} | {v: f"abduction_{v}" for v in parts if v != main}
            relations = [
                Relation(kind, query, f"{name}_z")
                for name, kind in kinds.items()
                for query in ("index", "query")
            ]
        positions |= {"last_example": seen - 1} if z is None else {"index": seen}
        tokens = self._tokens(examples, None if z is None else z[:, None], value)
        return layout.ordinary(*tokens, seen).replace(
            latents=latents,
            positions=positions | {"query": seen + self.indexed},
            relations=tuple(relations),
            describe=self._labels,
        )

    def packed(
        self,
        examples: Float[Tensor, "batch longest node"],
        n: Int[Tensor, "batch queries"],
        z: Int[Tensor, "batch queries"] | None,
        value: Float[Tensor, "batch queries"],
    ) -> Batch:
        """Many queries after one context, for training."""
        return layout.packed(*self._tokens(examples, z, value), self.stride * n)

    def _tokens(
        self,
        examples: Float[Tensor, "batch longest node"],
        z: Int[Tensor, "batch queries"] | None,
        value: Float[Tensor, "batch queries"],
    ) -> tuple[Tokens, Tokens]:
        values, ids = value[..., None], torch.full_like(value, self.stride, dtype=torch.long)
        if self.token_per_variable:
            examples = examples.flatten(1)[..., None]
        else:
            place = self.declared.observed.index(self.declared.intervene)
            values = F.pad(values, (place, examples.shape[2] - place - 1))
        if z is not None:
            values = torch.stack([torch.zeros_like(values), values], 2).flatten(1, 2)
            ids = torch.stack([self.stride + 1 + z, ids], 2).flatten(1)
        kinds = torch.arange(examples.shape[1], device=value.device) % self.stride
        return Tokens(examples, kinds.expand(len(value), -1)), Tokens(values, ids)

    def _labels(self, batch: Batch) -> list[list[str]]:
        parts = self.declared.observed if self.token_per_variable else ("example ",)
        x = self.declared.intervene
        last = {"counterfactual": f"{x}_cf", "interventional": f"do({x})", "observational": x}
        labels = []
        for row, n in enumerate(batch.latents["n"].tolist()):
            texts = [f"{name}{j}" for j in range(n) for name in parts]
            texts += [f"index={int(batch.latents['index'][row])}"] if self.indexed else []
            texts.append(last[self.query])
            labels.append(texts + ["pad"] * (batch.length - len(texts)))
        return labels
