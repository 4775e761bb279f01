"""A graph with the roles of its nodes, and what a fixed sample from it says about their sizes."""

import hashlib
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.causal import Distribution, Graph, Normal
from cfinterp.causal.graph import agree
from cfinterp.devices import may_check
from cfinterp.errors import InputError, require, require_choice

Values = dict[str, Tensor]

RESERVED = ("n", "index", "value", "examples", "answer")
SUFFIXES = ("_z", "_cf", "_new")
"""With `RESERVED`, the names that a task gives to latents of its own."""
SURVEY = (4096, 8)
"""The prompts and examples in the sample that locations and scales are measured on."""
MOST_CLASSES = 10
LARGEST_OFFSET = 1e5
"""In standard deviations from 0. There, float32 values are about 0.01 of one apart."""


@dataclass(frozen=True, eq=False)
class Declaration:
    """What `from_graph` was told: see there for the fields."""

    graph: Graph
    observed: tuple[str, ...]
    intervene: str
    outcomes: tuple[str, ...]
    values: Distribution | None = None

    def check(self) -> None:
        """Refuse a graph that cannot be a task, by the name of the node at fault."""
        nodes = self.graph.nodes
        for name in nodes:
            clash = any(name == other + suffix for other in nodes for suffix in SUFFIXES)
            require(
                name not in RESERVED and not clash,
                f"The task needs the name {name!r} for a latent of its own. Rename that node.",
            )
        for role, names in (("observed", self.observed), ("outcome", self.outcomes)):
            require(names and len(set(names)) == len(names), f"{role} must name nodes, each once.")
        for name in (*self.observed, self.intervene, *self.outcomes):
            require_choice("node", name, nodes)
            require(name in self.observed, f"The prompt must show {name!r}: add it to `observed`.")
        require(
            self.intervene not in self.outcomes,
            f"{self.intervene!r} is both intervened on and an outcome. Choose another outcome.",
        )
        for name in (self.intervene, *self.outcomes):
            require(
                name in self.per_example,
                f"{name!r} is the same in every example. Give it a parent that is not shared.",
            )
        again = self.run(self.survey)
        drifting = [v for v in self.graph.order if not torch.equal(again[v], self.survey[v])]
        for name in (*drifting, *self._differing(np.s_[1:, 1:2]), *self._differing(np.s_[5:9, 3:])):
            raise InputError(
                f"Node {name!r} is not a function of its parents' values in the same example: it "
                "draws random numbers or mixes examples. Make each source of noise a root."
            )
        for name in self.per_example:
            location, scale = _units(self.survey[name])
            require(
                abs(location) <= LARGEST_OFFSET * scale,
                f"Node {name!r} varies too little around {location:g} for float32, which would "
                "round its noise away. Subtract a constant from it.",
            )

    def require_unchanged(self) -> None:
        """Refuse to go on if an equation no longer does what everything was derived from."""
        for name in self._differing(np.s_[:256, :]):
            raise InputError(
                f"Node {name!r} has changed since from_graph was called, because a variable that "
                "its equation reads has a new value. Call from_graph again. In a loop, bind the "
                "variable as a default, as in `lambda x, k=k: k * x`."
            )

    def _differing(self, part: tuple[slice, slice]) -> list[str]:
        """The nodes that come out otherwise when a part of the survey is run on its own."""
        expected = {name: value.expand(SURVEY)[part] for name, value in self.survey.items()}
        found = self.run(expected)
        return [name for name in self.graph.order if not agree(found[name], expected[name])]

    @cached_property
    def per_example(self) -> tuple[str, ...]:
        """The nodes that differ between the examples of a prompt."""
        own = {name for name, root in self.graph.roots.items() if not root.shared}
        return tuple(v for v in self.graph.nodes if own & {v, *self.graph.ancestors(v)})

    @cached_property
    def causes(self) -> tuple[str, ...]:
        """The outcomes and their ancestors once the intervention cuts its arrows, parents first."""
        found = self.graph.ancestors(*self.outcomes, stop_at=[self.intervene])
        return tuple(
            v for v in self.graph.order if v in {*found, *self.outcomes} - {self.intervene}
        )

    @cached_property
    def affected(self) -> tuple[str, ...]:
        """Those of `causes` that the intervention changes."""
        return tuple(v for v in self.causes if self.intervene in self.graph.ancestors(v))

    def own_roots(self, name: str) -> list[str]:
        """The unobserved roots that reach a node without passing through an observed one."""
        found = self.graph.ancestors(name, stop_at=self.observed)
        return [root for root in self.graph.roots if root in found and root not in self.observed]

    def noise_of(self, name: str) -> list[str]:
        """The roots to redraw so that a node changes, and as little else as can be."""
        if name in self.graph.roots:
            return [name]
        varies, ancestors = self.per_example, self.graph.ancestors(name)
        alike = [
            r for r in self.graph.roots if r in ancestors and (r in varies) == (name in varies)
        ]
        own = [root for root in alike if root in self.own_roots(name)]
        others = self.graph.ancestors(*set(self.observed) - {name}, stop_at=[name])
        return [root for root in own if root not in others] or own or alike

    def louder(self, roots: Values, gain: float) -> Values:
        """`roots`, with the outcomes' hidden Gaussian noise multiplied by `gain`."""
        return roots | {
            name: root.mean + gain * (roots[name] - root.mean)
            for name, root in self.graph.roots.items()
            if isinstance(root, Normal) and not root.shared
            if name in self.causes and name not in self.observed
        }

    def draw_roots(self, generator: torch.Generator, size: int, n: int) -> Values:
        """Every root, for `size` prompts of `n` examples."""
        roots = self.graph.roots.items()
        return {v: root.sample(generator, size, 1 if root.shared else n) for v, root in roots}

    def draw_values(
        self, generator: torch.Generator, size: int, count: int
    ) -> Float[Tensor, "batch count"]:
        """New values of the intervened node: by default its own, in unrelated worlds."""
        if self.values is not None:
            return self.values.sample(generator, size, count)
        others = self.run(self.draw_roots(generator, size * count, 1))
        return others[self.intervene].view(size, count)

    @torch.no_grad()
    def run(self, roots: Mapping[str, Tensor], value: Tensor | None = None) -> Values:
        """Every node, with the intervened one set to `value` if that is given."""
        do = {} if value is None else {self.intervene: value}
        return self.graph.run(roots, do, check=may_check(next(iter(roots.values()))))

    def stack(self, values: Mapping[str, Tensor], names: tuple[str, ...]) -> Tensor:
        """Some nodes along a new last axis."""
        return torch.stack(torch.broadcast_tensors(*(values[name] for name in names)), -1)

    @cached_property
    def survey(self) -> Values:
        """A sample that is the same on every machine and version of PyTorch."""
        roots = self.graph.roots.items()
        return self.run({name: fixed_draws(root, name, root.shared) for name, root in roots})

    @cached_property
    def intervened(self) -> Values:
        """The survey's counterfactual, with one new value for each prompt."""
        if self.values is None:
            return self.run(self.survey, self.survey[self.intervene][:, :1].roll(1, 0))
        return self.run(self.survey, fixed_draws(self.values, "value", shared=True))

    @cached_property
    def units(self) -> dict[str, tuple[float, float]]:
        """The location and scale of each observed node."""
        return {name: _units(self.survey[name]) for name in self.observed}

    @cached_property
    def discrete(self) -> tuple[str, ...]:
        """The nodes whose values are a few of 0, 1, 2, ..., which probes treat as classes."""
        survey = self.survey.items()
        return tuple(v for v, x in survey if (x == x.round().clamp(0, MOST_CLASSES - 1)).all())

    @cached_property
    def intervened_units(self) -> dict[str, tuple[float, float]]:
        """The location and scale of the new value, and of each outcome under it."""
        return {name: _units(self.intervened[name]) for name in (self.intervene, *self.outcomes)}

    @cached_property
    def variance_ratio(self) -> float:
        """The variance of the counterfactual over the part of it that depends on the example."""
        outcomes = self.stack(self.intervened, self.outcomes).double().expand(*SURVEY, -1)
        shares = outcomes.var(1).mean(0) / outcomes.var((0, 1))
        return float(f"{1 / shares.nan_to_num().mean().clamp_min(1e-6):.2g}")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of what the equations do, which comments and formatting leave alone."""
        shown = [_near_zero(self.survey[name]) for name in self.observed]
        asked = [_near_zero(self.intervened[name]) for name in (self.intervene, *self.outcomes)]
        weights = torch.linspace(1, 2, 256, dtype=torch.float64)[:, None]
        sums = [f"{(weights * value[:256]).sum():.4g}" for value in shown + asked]
        facts = (sums, [*self.units.values()], self.observed.index(self.intervene))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def fixed_draws(
    distribution: Distribution, name: str, shared: bool
) -> Float[Tensor, "prompt example"]:
    """Draws from PCG64's raw stream, which NumPy promises never to change."""
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(SURVEY)
    levels = torch.from_numpy(((bits >> np.uint64(12)) + 0.5) / 2**52)
    return distribution.quantile(levels[:, :1] if shared else levels).float()


def _near_zero(values: Float[Tensor, "prompt example"]) -> Float[Tensor, "prompt example"]:
    """Without a large mean, which would fill the few digits that a fingerprint keeps."""
    location, scale = _units(values)
    return values - location if abs(location) > scale / 10 else values


def _units(values: Float[Tensor, "prompt example"]) -> tuple[float, float]:
    """The mean and standard deviation, rounded so that every machine finds the same."""
    scale = values.double().std().item() or 1.0
    digits = 1 - math.floor(math.log10(scale))
    return round(values.double().mean().item(), digits) + 0.0, round(scale, digits)
