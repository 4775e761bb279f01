"""Recognising a linear Gaussian graph from what its equations do, and its exact posterior."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.causal import Normal
from cfinterp.errors import InputError
from cfinterp.tasks.graphs.declaration import SURVEY, Declaration


class Equation(NamedTuple):
    """An observed node as `weights · [1, *parents] + noise`, with a Gaussian prior on the weights.

    Nodes are given by their place among the observed ones. Each parent is measured from the lowest
    of its values in the survey, in units of their range, so that no offset or scale costs precision.
    """

    node: int
    parents: list[int]
    units: list[tuple[float, float]]
    mean: Float[Tensor, " weight"]
    covariance: Float[Tensor, "weight weight"]
    noise_variance: float

    def rescaled(self, parents: Iterable[Tensor]) -> list[Tensor]:
        """The parents' values in this equation's units."""
        return [(v - low) / span for v, (low, span) in zip(parents, self.units, strict=True)]

    def features(self, values: Float[Tensor, "*batch node"]) -> Float[Tensor, "*batch weight"]:
        """A constant 1, then the parents."""
        parents = self.rescaled(values[..., place] for place in self.parents)
        return torch.stack([torch.ones_like(values[..., 0]), *parents], -1)

    def changes(self, changes: Float[Tensor, "*batch node"]) -> Float[Tensor, "*batch weight"]:
        """How the features move when the nodes move by this much."""
        spans = zip(self.parents, self.units, strict=True)
        moved = (changes[..., place] / span for place, (_, span) in spans)
        return torch.stack([torch.zeros_like(changes[..., 0]), *moved], -1)

    def weights(
        self, examples: Float[Tensor, "batch n node"], n: Int[Tensor, " batch"]
    ) -> Float[Tensor, "batch weight"]:
        """The posterior mean given each prompt's first `n` examples: a ridge regression."""
        device = "cpu" if examples.device.type == "mps" else examples.device  # has no float64
        seen = (torch.arange(examples.shape[1], device=n.device) < n[:, None]).to(device)
        data = examples.to(device).double()
        mean, covariance = self.mean.to(device), self.covariance.to(device)
        x = self.features(data) * seen[..., None]
        pull = x.mT @ (data[..., self.node] - x @ mean)[..., None]
        ridge = self.noise_variance * torch.eye(len(mean), dtype=x.dtype, device=device)
        shift = covariance @ torch.linalg.solve(x.mT @ x @ covariance + ridge, pull)
        return (mean + shift[..., 0]).to(examples.dtype).to(examples.device)


def linear_equations(declared: Declaration, nodes: tuple[str, ...]) -> list[Equation] | None:
    """The equations of the observed ones among `nodes`, or None if any has no ridge posterior.

    Each must be linear in its observed parents, with additive Gaussian noise and with weights that
    are linear in shared Gaussian roots. No other observed node may depend on those roots, since it
    would say something about them too.
    """
    try:
        found = [_equation(declared, name) for name in nodes if name in declared.observed]
    except InputError:  # an equation that is undefined at an extreme, or takes only float32
        return None
    return None if None in found else [equation for equation in found if equation is not None]


def _equation(declared: Declaration, name: str) -> Equation | None:
    graph, observed = declared.graph, declared.observed
    if name not in declared.per_example:
        return None
    if name in graph.roots:
        levels = (torch.arange(2**16, dtype=torch.float64) + 0.5) / 2**16
        mean = graph.roots[name].quantile(levels).mean()[None]
        return Equation(observed.index(name), [], [], mean, 0 * mean[None], 1.0)
    own = {r: root for r in declared.own_roots(name) if isinstance(root := graph.roots[r], Normal)}
    others = {r for other in observed if other != name for r in declared.own_roots(other)}
    if len(own) < len(declared.own_roots(name)) or others & set(own):
        return None
    reached = graph.ancestors(name, stop_at=observed)
    parents = [parent for parent in observed if parent in reached]
    # Both ends are values that the parent takes, so a binary one may be used as a condition.
    ends = [[end.item() for end in declared.survey[parent].aminmax()] for parent in parents]
    units = {v: (low, high - low or 1.0) for v, (low, high) in zip(parents, ends, strict=True)}
    equation = graph.intervene(**{v: 0.0 for v in graph.nodes if v not in {name, *reached}})

    def node_at(
        scores: Float[Tensor, "row root"], values: Float[Tensor, "row parent"]
    ) -> Float[Tensor, " row"]:
        """The node, with its roots at these standard scores and its parents at these rescaled values."""
        given = {
            r: root.mean + root.std * scores[:, i, None] for i, (r, root) in enumerate(own.items())
        }
        for i, (parent, (low, span)) in enumerate(units.items()):
            given[parent] = low + span * values[:, i, None]
        cut = equation.intervene(**dict.fromkeys(given, Normal()))
        return cut.run(given)[name][:, 0]

    # Row 0 of the table is the mean of the weights; row i is what one σ of root i adds to them.
    scores, values = (F.pad(torch.eye(len(each)).double(), (0, 0, 1, 0)) for each in (own, parents))
    table = node_at(scores.repeat_interleave(len(values), 0), values.repeat(len(scores), 1))
    table = table.view(len(scores), len(values)).clone()
    table[1:] -= table[:1]
    table[:, 1:] -= table[:, :1]
    shared = torch.tensor([root.shared for root in own.values()], dtype=torch.bool)
    table[1:, 1:] *= shared[:, None]  # noise may only add

    for sample in (declared.survey, declared.intervened):
        flat = {v: sample[v].double().expand(SURVEY).flatten() for v in (*own, *parents)}
        columns = [(flat[r] - root.mean) / (root.std or 1) for r, root in own.items()]
        columns += [(flat[parent] - low) / span for parent, (low, span) in units.items()]
        scores, values = torch.stack(columns, 1).split([len(own), len(parents)], 1)
        linear = (F.pad(scores, (1, 0), value=1) @ table * F.pad(values, (1, 0), value=1)).sum(1)
        if not torch.allclose(node_at(scores, values), linear, 0, 1e-7 * linear.abs().max().item()):
            return None
    prior, variance = table[1:][shared], table[1:][~shared].square().sum().item()
    if variance == 0 and prior.any():
        return None
    places = [observed.index(parent) for parent in parents]
    node, covariance = observed.index(name), prior.T @ prior
    return Equation(node, places, [*units.values()], table[0], covariance, variance or 1.0)
