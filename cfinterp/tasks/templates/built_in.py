"""Hierarchical equality (Geiger et al. 2024): is (a = b) the same as (c = d)?"""

from cfinterp.causal import Bernoulli, Categorical, Graph
from cfinterp.tasks.registry import register
from cfinterp.tasks.templates.declare import template_kind
from cfinterp.tasks.templates.template import Template

_SYMBOL, _OTHER = Categorical([1] * 10), Categorical([1] * 9)
_WORLD = Graph(
    a=_SYMBOL,
    c=_SYMBOL,
    # Each equality is true half of the time.
    change_b=Bernoulli(0.5),
    change_d=Bernoulli(0.5),
    step_b=_OTHER,
    step_d=_OTHER,
    b=lambda a, change_b, step_b: (a + change_b * (1 + step_b)) % 10,
    d=lambda c, change_d, step_d: (c + change_d * (1 + step_d)) % 10,
    left=lambda a, b: a == b,
    right=lambda c, d: c == d,
    same=lambda left, right: left == right,
)

HierarchicalEquality = register(
    template_kind("hierarchical_equality", Template(_WORLD, "{a} {b} {c} {d} =", "same", {}))
)
HierarchicalEquality.__module__, HierarchicalEquality.__qualname__ = (
    __name__,
    "HierarchicalEquality",
)
