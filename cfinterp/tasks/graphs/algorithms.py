"""Rival algorithms for a graph's task, derived from its equations."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from cfinterp.causal import Graph
from cfinterp.causal.graph import Wired
from cfinterp.tasks.batch import mean_of_first, take
from cfinterp.tasks.graphs.declaration import Declaration
from cfinterp.tasks.graphs.linear import Equation
from cfinterp.tasks.graphs.references import typical_covariance

Function = Callable[..., Tensor]


def counterfactual_rivals(declared: Declaration, linear: list[Equation] | None) -> dict[str, Graph]:
    """On a linear Gaussian graph, the first three of the four give the Bayes prediction."""
    (x, y), centre = _readers(declared), _centre(declared)
    ignores_graph = Graph(
        naive_slope=partial(_naive_slope, declared),
        naive_residual=lambda naive_slope, examples, index: (
            y(take(examples, index)) - naive_slope * (x(take(examples, index)) - centre)
        ),
        answer=lambda naive_slope, naive_residual, value: (
            naive_slope * (value - centre) + naive_residual
        ),
    )
    if linear is None:
        return {"abduct": _true_abduction(declared), "ignores_graph": ignores_graph}
    effect = partial(_effect, declared, linear)
    return {
        "shift": Graph(
            effect=effect,
            example=lambda examples, index: take(examples, index),
            answer=lambda effect, example, value: y(example) + effect * (value - x(example)),
        ),
        "total_effect": Graph(
            effect=effect,
            residual=lambda effect, examples, index: (
                y(take(examples, index)) - effect * (x(take(examples, index)) - centre)
            ),
            answer=lambda effect, residual, value: effect * (value - centre) + residual,
        ),
        "abduct": _estimated_abduction(declared, linear),
        "ignores_graph": ignores_graph,
    }


def new_example_rivals(declared: Declaration, linear: list[Equation] | None) -> dict[str, Graph]:
    """For a query without an index. Given `linear`, `adjust` gives the Bayes prediction."""
    (x, y), centre = _readers(declared), _centre(declared)
    ignores_graph = Graph(
        naive_slope=partial(_naive_slope, declared),
        naive_intercept=lambda naive_slope, examples, n: (
            y(mean_of_first(examples, n)) - naive_slope * (x(mean_of_first(examples, n)) - centre)
        ),
        answer=lambda naive_slope, naive_intercept, value: (
            naive_slope * (value - centre) + naive_intercept
        ),
    )
    if linear is None:
        return {"ignores_graph": ignores_graph}
    adjust = Graph(
        effect=partial(_effect, declared, linear),
        intercept=lambda examples, n: y(_propagate(declared, linear, examples, n, slope=False)),
        answer=lambda effect, intercept, value: effect * (value - centre) + intercept,
    )
    return {"adjust": adjust, "ignores_graph": ignores_graph}


def _estimated_abduction(declared: Declaration, linear: list[Equation]) -> Graph:
    """Pearl's three steps, one equation at a time, with the posterior mean of each one's weights."""
    observed, nodes = declared.observed, dict[str, Function]()

    def after(name: str) -> str:
        """The node that holds a variable's counterfactual value."""
        if name == declared.intervene:
            return "value"
        if name in declared.affected:
            return f"{name}_cf"
        place = observed.index(name)
        nodes[f"{name}_z"] = lambda examples, index: take(examples, index)[:, place, None]
        return f"{name}_z"

    def noise(equation: Equation, weights: Tensor, examples: Tensor, index: Tensor) -> Tensor:
        example = take(examples, index)
        return (example[:, equation.node] - (weights * equation.features(example)).sum(1))[:, None]

    def predict(equation: Equation, weights: Tensor, noise: Tensor, *parents: Tensor) -> Tensor:
        features = torch.cat(equation.rescaled(parents), 1)
        return weights[:, :1] + (weights[:, 1:] * features).sum(1, True) + noise

    for equation in linear:
        name = observed[equation.node]
        own = [f"{name}_weights", f"{name}_noise"]
        nodes[own[0]] = equation.weights
        nodes[own[1]] = Wired([own[0], "examples", "index"], partial(noise, equation))
        parents = [after(observed[place]) for place in equation.parents]
        nodes[f"{name}_cf"] = Wired([*own, *parents], partial(predict, equation))
    return _answering(nodes, [after(name) for name in declared.outcomes])


def _true_abduction(declared: Declaration) -> Graph:
    """Pearl's three steps with the true parameters and noise, which a model can only estimate."""
    graph = declared.graph
    names = {declared.intervene: "value"} | {name: name for name in declared.causes}
    nodes: dict[str, Function] = {}

    def call(name: str, *parents: Tensor) -> Tensor:
        equation = graph.nodes[name]
        assert callable(equation)
        return equation(**dict(zip(graph.parents[name], parents, strict=True))).float()

    for name in declared.causes:
        if name in declared.affected:
            parents = [names[parent] for parent in graph.parents[name]]
            names[name] = f"{name}_cf"
            nodes[names[name]] = Wired(parents, partial(call, name))
        elif name in declared.per_example:
            names[name] = f"{name}_z"
            nodes[names[name]] = Wired([name, "index"], lambda v, index: take(v, index)[:, None])
    return _answering(nodes, [names[name] for name in declared.outcomes])


def _answering(nodes: dict[str, Function], outcomes: list[str]) -> Graph:
    """The graph of `nodes` whose answer is the outcomes. A single outcome is itself the answer."""
    if len(outcomes) == 1:
        answer = nodes.pop(outcomes[0])
        return Graph(**nodes, answer=answer)
    return Graph(**nodes, answer=Wired(outcomes, lambda *values: torch.cat(values, 1)))


def _readers(declared: Declaration) -> tuple[Function, Function]:
    """Functions that pick the intervened node, and the outcomes, from a last axis of observed ones."""

    def pick(names: tuple[str, ...], values: Tensor) -> Tensor:
        return torch.stack([values[..., declared.observed.index(name)] for name in names], -1)

    return partial(pick, (declared.intervene,)), partial(pick, declared.outcomes)


def _centre(declared: Declaration) -> float:
    """The intervened node's mean, at which residuals and intercepts are taken.

    The model never sees where that node's zero is, so no variable may depend on it.
    """
    return declared.units[declared.intervene][0]


def _propagate(
    declared: Declaration,
    linear: list[Equation],
    examples: Float[Tensor, "batch n node"],
    n: Int[Tensor, " batch"],
    slope: bool,
) -> Float[Tensor, "batch node"]:
    """Each node's expected value when the intervened one is at its mean, or its slope in that one.

    The equations' posteriors are independent, so the mean of a product of weights along a path is
    the product of their means.
    """
    values = torch.zeros_like(examples[:, 0])
    values[:, declared.observed.index(declared.intervene)] = 1.0 if slope else _centre(declared)
    for equation in linear:
        features = equation.changes(values) if slope else equation.features(values)
        values[:, equation.node] = (equation.weights(examples, n) * features).sum(1)
    return values


def _effect(
    declared: Declaration,
    linear: list[Equation],
    examples: Float[Tensor, "batch n node"],
    n: Int[Tensor, " batch"],
) -> Float[Tensor, "batch outcome"]:
    return _readers(declared)[1](_propagate(declared, linear, examples, n, slope=True))


def _naive_slope(
    declared: Declaration, examples: Float[Tensor, "batch n node"], n: Int[Tensor, " batch"]
) -> Float[Tensor, "batch outcome"]:
    """The least-squares slope of each outcome on the intervened node alone.

    One more example of average spread and slope keeps it finite when there are few.
    """
    x, y = _readers(declared)
    centred = examples - mean_of_first(examples, n)[:, None]
    if centred.device.type != "mps":  # which has no float64
        centred = centred.double()
    typical = typical_covariance(declared).to(centred.dtype).to(centred.device)
    moments = n[:, None] * mean_of_first(x(centred) * centred, n) + typical
    return (y(moments) / x(moments).clamp_min(torch.finfo(moments.dtype).tiny)).to(examples)
