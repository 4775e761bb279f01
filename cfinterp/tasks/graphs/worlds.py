"""The half of a graph's task that draws worlds and asks about them. `GraphTask` adds the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.devices import seeded
from cfinterp.errors import require, require_choice
from cfinterp.options import at_least
from cfinterp.tasks import draws
from cfinterp.tasks.base import Task
from cfinterp.tasks.batch import Batch, take
from cfinterp.tasks.graphs.declaration import Declaration, Values
from cfinterp.tasks.graphs.prompts import Prompts
from cfinterp.tasks.pairs import Pairs
from cfinterp.tasks.spec import Spec


@dataclass(frozen=True)
class GraphWorlds(Task):
    """A prompt is a function of its *exogenous* latents: the roots, n, and what its query draws."""

    declared: ClassVar[Declaration]

    query: Literal["counterfactual", "interventional", "observational"] = "counterfactual"
    """Ask for example z under a new value, for a new example given it, or for one seen to have it."""
    tokens: Literal["example", "variable"] = "example"
    """One token for each example, with a channel for each variable, or one for each variable."""
    n_max: int = 16
    """The most examples in a prompt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "n_max")

    @property
    def graph(self) -> Graph:
        """The causal model that generates the prompts."""
        return self.declared.graph

    @property
    def observed(self) -> tuple[str, ...]:
        """The nodes that a prompt shows, in their order."""
        return self.declared.observed

    @property
    def intervene(self) -> str:
        """The node whose value a query gives."""
        return self.declared.intervene

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The nodes to predict, one for each output channel."""
        return self.declared.outcomes

    @property
    def spec(self) -> Spec:
        return self._prompts.spec(self.n_max)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(range(1, self.n_max + 1))

    @property
    def variables(self) -> tuple[str, ...]:  # type: ignore[override]
        """The variables that the answer depends on. `pairs` takes any other node as well."""
        causes = self.declared.causes
        if self.query == "observational":
            causes = (*self.graph.ancestors(*self.outcomes),)
        roots = [name for name in self.graph.roots if name in causes]
        shared = [name for name in roots if self.graph.roots[name].shared]
        value = ("value",) if self.declared.affected or self.query == "observational" else ()
        if self.query != "counterfactual":
            return (*value, *shared)
        return ("index", *value, *(name for name in roots if name not in shared), *shared)

    @property
    def holdable(self) -> tuple[str, ...]:  # type: ignore[override]
        """The roots, and whatever the query draws."""
        new = [f"{name}_new" for name in self.graph.roots if name in self.declared.per_example]
        own = {"counterfactual": ["index", "value"], "interventional": ["value", *new]}
        return (*self.graph.roots, *own.get(self.query, new))

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        shared = tuple(name for name, root in self.graph.roots.items() if root.shared)
        return {"independent": ()} | ({"same_parameters": shared} if shared else {})

    def generate(self, size: int, generator: torch.Generator, n: int | None = None) -> Batch:
        return self._ask(self._draw(size, generator, n))

    def prompt(self, *, examples: Mapping[str, Any], value: Any, z: Any = None) -> Batch:
        """Make prompts from your own data, in its own units.

        Args:
            examples: Each observed node's values, [batch, n].
            value: The new value of the intervened node, [batch].
            z: For a counterfactual query, the example that it is about, [batch], counted from 0.

        Returns:
            The prompts, for `run.predict`. They have no targets.
        """
        require(
            hasattr(examples, "keys"), f"examples must be a dict with the keys {self.observed}."
        )
        for name in examples:
            require_choice("observed node", name, self.observed)
        shape: dict[str, int | None] = {"batch": None, "n": None}
        columns = []
        for name in self.observed:
            require(name in examples, f"examples lacks {name!r}; it needs all of {self.observed}.")
            columns.append(draws.user_array(name, examples[name], shape, self.device))
            shape = dict(zip(shape, columns[0].shape, strict=True))
        size, n = columns[0].shape
        self.check_request(size, n)
        value = draws.user_array("value", value, {"batch": size}, self.device)
        if self._prompts.indexed:
            require(z is not None, "A counterfactual query needs z, the example that it is about.")
            z = draws.user_index(z, size, n, self.device)
        else:
            require(z is None, f"An {self.query} query is about a new example; leave z out.")
        counts = torch.full((size,), n, device=self.device)
        batch = self._prompts.ordinary(torch.stack(columns, 2), counts, z, value[:, None])
        return batch.replace(encoding=self.spec.encoding)

    def vary(self, batch: Batch, /, **latents: Any) -> Batch:
        """Set n, or any of `holdable`."""
        require(batch.targets is not None, "Only sampled prompts can be varied, not your own.")
        longest = batch.latents["examples"].shape[1]
        values = draws.with_changes(batch.latents, latents, (*self.holdable, "n"), longest)
        return self._ask(values).replace(encoding=batch.encoding, task=batch.task)

    def settings(self, batch: Batch) -> dict[str, Tensor]:
        if self.query == "observational":
            return {}
        levels = torch.linspace(0.02, 0.98, 9)
        values = self.declared.intervened[self.intervene]
        values = values.quantile(levels, interpolation="nearest").unique()[:, None]
        index = {"index": torch.arange(int(batch.latents["n"][0]))} if self._prompts.indexed else {}
        return {k: v.to(batch.inputs.device) for k, v in (index | {"value": values}).items()}

    def pairs(
        self, size: int, variable: str | None = None, seed: int = 0, n: int | None = None
    ) -> Pairs:
        if variable is None or variable not in (*self.graph.nodes, "value"):
            return super().pairs(size, variable, seed, n)
        self.check_request(size, n)
        return self.make_pairs(size, variable, seed, self.typical_n if n is None else n)

    def make_pairs(self, size: int, variable: str, seed: int, n: int) -> Pairs:
        """The source has another index or value, or a node redrawn.

        A node that differs between examples is redrawn only in example z. A node that is not a
        root is redrawn through its own noise. A value that is seen and not set is redrawn with all
        its causes, since keeping a confounder would give the effect of setting it.
        """
        base = self.sample(size, seed, n)
        if variable == "index":
            require(n > 1, "With one example there is no other index; raise n.")
            return Pairs.of(variable, base, self.vary(base, index=self._other_index(base, seed)))
        fresh = self._draw(size, seeded("pairs", seed, device=self.device), n)
        declared = self.declared
        if variable == "value" and self.query == "observational":
            causes = {self.intervene, *self.graph.ancestors(self.intervene)}
            roots = [v for v in declared.per_example if v in causes and v in self.graph.roots]
            changes = {f"{root}_new": fresh[f"{root}_new"] for root in roots}
        elif variable == "value":
            changes = {"value": fresh["value"]}
        elif variable in declared.per_example:
            require(
                self._prompts.indexed,
                f"An {self.query} query is about a new example, whose {variable!r} the prompt "
                "does not show. Make pairs for 'value' or for a shared node.",
            )
            indexed = F.one_hot(base.latents["index"], n).bool()
            roots = declared.noise_of(variable)
            changes = {root: fresh[root].where(indexed, base.latents[root]) for root in roots}
        else:
            changes = {root: fresh[root] for root in declared.noise_of(variable)}
        require(changes, f"{variable!r} is a constant, so no two prompts differ in it.")
        return Pairs.of(variable, base, self.vary(base, **changes))

    def draw_source(
        self, base: Batch, generator: torch.Generator, n: int, hold: tuple[str, ...]
    ) -> Batch:
        return self._ask(self._draw(len(base), generator, n) | {v: base.latents[v] for v in hold})

    def probe_targets(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        """Example z's noise, what the intervention changes, the parameters, then the rest."""
        declared, roots = self.declared, self.graph.roots
        shared = [name for name, root in roots.items() if root.shared]
        names = [name for name in shared if name in declared.causes] + shared
        if self._prompts.indexed:
            noise = [
                v for v in declared.causes if v in roots and v not in (*shared, *self.observed)
            ]
            names = [*(f"{v}_z" for v in noise), *(f"{v}_cf" for v in declared.affected), *names]
            names += [f"{name}_z" for name in self.observed]
        varying = {v: batch.latents[v] for v in names if batch.latents[v].std() > 0}
        for node in declared.discrete:
            for name in {node, f"{node}_z", f"{node}_cf"} & set(varying):
                if (varying[name] == varying[name].round()).all():  # a new value may be a fraction
                    varying[name] = varying[name][:, 0].long()
        return dict.fromkeys(batch.positions, varying)

    def roles(self, batch: Batch) -> tuple[list[str], Int[Tensor, "batch pos"]]:
        names, roles = super().roles(batch)
        parts = self.observed if self.tokens == "variable" else ("example",)
        part = torch.arange(batch.length, device=roles.device) % len(parts)
        others = [f"other {name}" for name in parts]
        return [*others, *names[1:]], torch.where(roles > 0, roles + len(parts) - 1, part)

    @property
    def _prompts(self) -> Prompts:
        return Prompts(self.declared, self.query, self.tokens == "variable")

    def _draw(self, size: int, generator: torch.Generator, n: int | None) -> Values:
        """The exogenous latents of `size` prompts."""
        drawn = self.declared.draw_roots(generator, size, n or self.n_max)
        drawn["n"] = draws.integers(generator, size, low=n or 1, high=n or self.n_max)
        drawn["value"] = self.declared.draw_values(generator, size, 1)
        if self._prompts.indexed:
            return drawn | {"index": draws.below(generator, drawn["n"])}
        new = self.declared.draw_roots(generator, size, 1)
        return drawn | {f"{name}_new": value for name, value in new.items()}

    def _answer(self, factual: Values, own: Values, value: Tensor) -> Values:
        """Every node of the example that a query is about, whose unshared roots are in `own`."""
        roots = {v: factual[v] if root.shared else own[v] for v, root in self.graph.roots.items()}
        return self.declared.run(roots, None if self.query == "observational" else value)

    def _ask(self, drawn: Values) -> Batch:
        """The ordinary prompts of these exogenous latents, with their answers and other latents."""
        declared, z = self.declared, drawn.get("index")
        declared.require_unchanged()
        factual = declared.run({name: drawn[name] for name in self.graph.roots})
        latents = dict(factual)
        if z is None:
            own = {v: drawn[f"{v}_new"] for v in declared.per_example if v in self.graph.roots}
        else:
            own = {name: take(factual[name], z[:, None]) for name in declared.per_example}
            latents |= {f"{name}_z": value for name, value in own.items()}
        asked = self._answer(factual, own, drawn["value"])
        latents |= {v + ("_new" if z is None else "_cf"): asked[v] for v in declared.per_example}
        examples = declared.stack(factual, self.observed)
        batch = self._prompts.ordinary(examples, drawn["n"], z, asked[declared.intervene])
        return batch.replace(
            targets=declared.stack(asked, declared.outcomes)[:, 0], latents=batch.latents | latents
        )

    def _other_index(self, batch: Batch, seed: int) -> Int[Tensor, " batch"]:
        return draws.other_index(batch.latents["index"], batch.latents["n"], seed)
