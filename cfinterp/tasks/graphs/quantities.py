"""The numbers in a graph's prompt from which `experiments.explain` builds its equations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from cfinterp.causal import Graph
from cfinterp.causal.graph import Wired
from cfinterp.tasks.batch import mean_of_first, take
from cfinterp.tasks.graphs.declaration import Declaration
from cfinterp.tasks.graphs.linear import Equation

Function = Callable[..., Tensor]

_SIGNS = {"add": "+", "sub": "-", "mul": "·", "div": "/", "truediv": "/", "pow": "^"}
_SIGNS |= {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "eq": "=", "ne": "≠"}
_LINEAR = {"add", "sub", "mul", "neg"}
_CASTS = {"float", "double", "long", "int", "bool", "to", "type_as", "clone"}


def quantities(
    declared: Declaration, linear: list[Equation] | None, rival: Graph, indexed: bool
) -> Graph:
    """The observed nodes at z, the query's value, the means, and what the effect is made of.

    For a linear graph that is the best estimate of each arrow's slope, as `b_<parent>_<child>`. No
    estimate is known for other graphs, so the true parameters stand in for it, together with the
    parts of the equations that are not linear. `rival` gives the slope that ignores the graph.

    Each node is measured from its mean over all prompts, as the model sees it. Far from zero, a node
    would be nearly constant, and could stand in for a coefficient.
    """
    observed = declared.observed
    index = "index" if "z" in declared.graph.nodes else "z"
    nodes: dict[str, Any] = {}
    for equation in linear or []:
        for place, parent in enumerate(equation.parents):
            if observed[parent] in (declared.intervene, *declared.affected) or not indexed:
                name = f"b_{observed[parent]}_{observed[equation.node]}"
                nodes[name] = partial(_slope, equation, place)
    for place, outcome in enumerate(declared.outcomes):
        name = "b_naive" if len(declared.outcomes) == 1 else f"b_naive_{outcome}"
        nodes[name] = Wired(["examples", "n"], partial(_naive, rival.nodes["naive_slope"], place))
    for place, name in enumerate(observed):
        centre = declared.units[name][0]
        if indexed:
            nodes[f"{name}_z"] = Wired(["examples", index], partial(_column, take, place, centre))
        if name in (declared.intervene, *declared.outcomes) or not indexed:
            nodes[f"{name}_mean"] = Wired(
                ["examples", "n"], partial(_column, mean_of_first, place, centre)
            )
    nodes["value_"] = lambda value: value - declared.units[declared.intervene][0]
    return Graph(**nodes | ({} if linear is not None else _true_parts(declared, index, indexed)))


def _slope(equation: Equation, place: int, examples: Tensor, n: Tensor) -> Tensor:
    return equation.weights(examples, n)[:, place + 1, None] / equation.units[place][1]


def _naive(slopes: Any, place: int, examples: Tensor, n: Tensor) -> Tensor:
    return slopes(examples, n)[:, place, None]


def _column(reduce: Function, place: int, centre: float, examples: Tensor, by: Tensor) -> Tensor:
    return reduce(examples, by)[:, place, None] - centre


def _true_parts(declared: Declaration, index: str, indexed: bool) -> dict[str, Any]:
    """The shared parameters, and each equation's non-linear parts before and after the query."""
    graph, changed = declared.graph, (declared.intervene, *declared.affected)
    roots = [name for name in graph.roots if name in declared.per_example] if indexed else []
    shared = [name for name in graph.roots if name not in declared.per_example]
    own = [name for name in graph.roots if name not in shared]
    inputs = [*shared, *(roots or [f"{name}_new" for name in own]), "value"]
    if indexed:
        inputs.append(index)

    def part(name: str, number: int, asked: bool, *given: Tensor) -> Tensor:
        values = dict(zip(shared + own, given, strict=False))
        values |= {root: take(values[root], given[-1][:, None]) for root in roots}
        do = {declared.intervene: given[len(values)]} if asked else {}
        return _parts(graph, name, graph.run(values, do), graph.parents[name], changed)[number][1]

    nodes: dict[str, Any] = {
        f"{name}_": Wired([name], lambda value: value) for name in shared if name in declared.causes
    }
    survey = {name: value[:2, :1] for name, value in declared.survey.items()}
    for name in declared.affected:
        for asked in (False, True) if indexed else (True,):
            labels = [
                parent
                if parent not in declared.per_example
                else {declared.intervene: "value"}.get(parent, f"{parent}_cf")
                if asked and parent in changed
                else f"{parent}_{'z' if indexed else 'new'}"
                for parent in graph.parents[name]
            ]
            for number, (text, _) in enumerate(_parts(graph, name, survey, labels, changed)):
                nodes[text] = Wired(inputs, partial(part, name, number, asked))
    return nodes


def _parts(
    graph: Graph, name: str, values: dict[str, Tensor], labels: Sequence[str], moved: Sequence[str]
) -> list[tuple[str, Tensor]]:
    """The results of an equation's non-linear steps on what the query moves, with their formulas."""
    equation, parents = graph.nodes[name], {p: values[p].clone() for p in graph.parents[name]}
    assert callable(equation)
    with _Steps() as steps:
        for (parent, value), label in zip(parents.items(), labels, strict=True):
            steps.known[id(value)] = value, label, parent in moved
        equation(**parents)
    return steps.parts


class _Steps(TorchFunctionMode):
    """Writes down each of torch's functions that an equation calls."""

    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, tuple[Tensor, str, bool]] = {}
        """Each tensor, its formula, and whether the query moves it."""
        self.parts: list[tuple[str, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = tree_leaves((args, kwargs or {}))
        known = [self.known[id(each)] for each in given if id(each) in self.known]
        if not isinstance(result, Tensor) or not known:
            return result
        name = func.__name__.strip("_")
        texts = [
            self.known[id(each)][1] if id(each) in self.known else f"{each:g}"
            for each in given
            if id(each) in self.known or isinstance(each, int | float)
        ]
        if name.startswith("r") and name[1:] in _SIGNS:
            name, texts = name[1:], texts[::-1]
        if name in _CASTS:
            text = texts[0]
        elif name in _SIGNS and len(texts) == 2:
            text = f"({texts[0]}{_SIGNS[name]}{texts[1]})"
        else:
            text = f"{'_'.join([name, *(kwargs or {})])}({', '.join(texts)})"
        moved = any(each[2] for each in known)
        scaled = name in ("div", "truediv") and len(known) == 1 and texts[0] == known[0][1]
        whole = result.shape == known[0][0].shape and result.ndim == 2
        if moved and whole and name not in _LINEAR | _CASTS and not scaled:
            self.parts.append((text, result.to(torch.float32, copy=True)))
        self.known[id(result)] = result, text, moved
        return result
