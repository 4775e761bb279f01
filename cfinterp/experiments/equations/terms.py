"""The terms from which an equation is built: products of quantities from the base and the source."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.errors import require
from cfinterp.tasks import Batch

MOST_FACTORS, MOST_TERMS, MOST_NUMBERS = 3, 5000, 2**27
"""Products get fewer factors if there would be more terms, or more numbers over all the pairs."""

Column = Float[Tensor, "pair channel"]


class Factor(NamedTuple):
    """One version of a quantity."""

    quantity: str
    origin: str
    """`base`, `source`, `pointer` (the base's, with one input from the source) or `same`."""
    pointer: str = ""

    def __str__(self) -> str:
        return {
            "base": self.quantity,
            "source": f"source.{self.quantity}",
            "pointer": f"{self.quantity}(source.{self.pointer})",
            "same": f"same({self.quantity})",
        }[self.origin]


Term = tuple[Factor, ...]


def spelled(term: Term) -> str:
    """A term as the tables give it. The term with no factor is the constant."""
    return " * ".join(map(str, term)) or "1"


def parsed(spelling: str) -> Term:
    """The term that `spelled` wrote."""

    def factor(text: str) -> Factor:
        if match := re.fullmatch(r"same\((.+)\)", text):
            return Factor(match[1], "same")
        if match := re.fullmatch(r"(.+)\(source\.([^()]+)\)", text):
            return Factor(match[1], "pointer", match[2])
        name = text.removeprefix("source.")
        return Factor(name, "base" if name == text else "source")

    return () if spelling == "1" else tuple(map(factor, spelling.split(" * ")))


class Terms(NamedTuple):
    """Every candidate term, and its value on every pair."""

    terms: list[Term]
    columns: Float[Tensor, "pair channel term"]
    most_factors: int


def candidate_terms(
    graphs: Mapping[str, Graph], base: Batch, source: Batch, channels: int, classes: bool
) -> Terms:
    """Every product of different quantities that takes something from the source.

    Args:
        graphs: The quantities, or algorithms whose variables serve as quantities.
        base: The base prompts.
        source: One source for each.
        channels: The number of outputs. A quantity as wide is matched to them one by one.
        classes: Take quantities that are integers for classes, which enter as `same`.
    """
    factors = _factors(graphs, base, source, channels, classes)
    width = max((len(value[0]) for value, _ in factors.values()), default=1)
    room = min(MOST_TERMS, MOST_NUMBERS // (len(base) * width))
    require(
        len(factors) <= room,
        f"The quantities have {len(factors):,} versions, and {len(base):,} pairs leave room for "
        f"{room:,} terms. Give fewer quantities, each with one number a prompt, or fewer pairs.",
    )
    terms, most = list[Term](), 0
    while most < MOST_FACTORS and math.comb(len(factors), most + 1) <= 20 * room:
        longer = [term for term in itertools.combinations(factors, most + 1) if _allowed(term)]
        if len(terms) + len(longer) > room:
            break
        terms, most = terms + longer, most + 1
    columns = torch.empty(len(terms), len(base), width, dtype=torch.float64)
    for column, term in zip(columns, terms, strict=True):
        swapped, own = zip(*(factors[factor] for factor in term), strict=True)
        column[:] = math.prod(swapped) - math.prod(own)
    return Terms(terms, columns.permute(1, 2, 0).contiguous(), most)


def _allowed(term: Term) -> bool:
    origins = [factor.origin for factor in term]
    return (
        len({factor.quantity for factor in term}) == len(term)
        and origins.count("pointer") <= 1
        and set(origins) != {"base"}
    )


def _factors(
    graphs: Mapping[str, Graph], base: Batch, source: Batch, channels: int, classes: bool
) -> dict[Factor, tuple[Column, Column]]:
    """Each version's value, and the value that is subtracted from it."""
    found: dict[Factor, tuple[Column, Column]] = {}
    seen: dict[str, Tensor] = {}
    for label, graph in graphs.items():
        own, theirs = graph.run(base.latents), graph.run(source.latents)
        pointers = {
            name: graph.run(base.latents | {name: source.latents[name]})
            for name in graph.inputs
            if not classes and base.latents[name][0].numel() in (1, channels)
        }
        for node in graph.variables if label else graph.nodes:
            if node in seen and torch.equal(seen[node], own[node]):
                continue
            name = node[:-1] if node.endswith("_") and node[:-1] in graph.inputs else node
            name, seen[node] = f"{label}_{name}" if node in seen else name, own[node]
            if classes and not own[node].is_floating_point():
                same = (own[node] == theirs[node]).reshape(len(base), -1).all(1, True).cpu()
                if same.any() and not same.all():
                    signs = 2 * same.double() - 1
                    found[Factor(name, "same")] = signs, torch.zeros_like(signs)
                continue
            versions = {("base", ""): own, ("source", ""): theirs}
            versions |= {("pointer", key): values for key, values in pointers.items()}
            kept: list[Tensor] = []
            for (origin, pointer), values in versions.items():
                if not any(torch.equal(values[node], other) for other in kept):
                    kept.append(values[node])
                    parts = [_split(name, each[node], channels) for each in (values, own)]
                    found |= {
                        Factor(part, origin, pointer): (value, parts[1][part])
                        for part, value in parts[0].items()
                    }
    return found


def _split(name: str, value: Tensor, channels: int) -> dict[str, Column]:
    """A quantity with several numbers in a prompt becomes several quantities."""
    width = channels if value.ndim > 1 and value.shape[-1] == channels else 1
    parts = value.cpu().double().reshape(len(value), -1, width).unbind(1)
    return {name if len(parts) == 1 else f"{name}[{i}]": part for i, part in enumerate(parts)}
