"""`from_graph`: a whole task from a causal graph."""

import dataclasses
import inspect
import traceback
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from cfinterp.causal import Distribution, Graph
from cfinterp.errors import require, require_choice
from cfinterp.options import field_names
from cfinterp.tasks.base import Task
from cfinterp.tasks.graphs.declaration import Declaration
from cfinterp.tasks.graphs.task import GraphTask
from cfinterp.tasks.registry import register

T = typing.TypeVar("T", bound=Task)


def from_graph(
    name: str,
    graph: Graph,
    *,
    observed: Iterable[str],
    intervene: str,
    outcome: str | Iterable[str],
    values: Distribution | None = None,
    algorithms: Mapping[str, Graph] | None = None,
    **options: Any,
) -> GraphTask:
    """Make a task from a causal graph, and register it so that `cfinterp.train(name)` trains it.

    A prompt is n examples of the observed nodes, an index z and a new value of `intervene`. The
    target is the outcome that example z would have had under that value, with its noise kept.
    Latents, positions, pairs, reference predictors, rival algorithms and the training recipe are
    all derived from the equations, and so is each variable's location and scale.

    Args:
        name: What the task is called in `cfinterp.train`, on the command line and in run folders.
        graph: The world. Each equation must treat every example on its own.
        observed: The nodes that a prompt shows, in order. The others are hidden.
        intervene: The observed node that the query sets.
        outcome: The observed node or nodes to predict.
        values: The distribution of the new value. By default it is that of `intervene` itself.
        algorithms: Algorithms of your own, to score beside the derived ones.
        **options: New defaults for the fields of `GraphTask`. `query` is "counterfactual",
            "interventional" or "observational"; `tokens` is "example" or "variable"; `n_max` is
            the most examples in a prompt.

    Returns:
        The task.

    Example:
        >>> from cfinterp import causal, tasks
        >>> world = causal.Graph(
        ...     b=causal.Normal(shared=True),
        ...     dose=causal.Normal(5, 2),
        ...     u=causal.Normal(),
        ...     y=lambda b, dose, u: b * dose + u,
        ... )
        >>> task = tasks.from_graph("drug", world, observed=["dose", "y"], intervene="dose", outcome="y")
        >>> list(task.references(task.sample(4)))
        ['bayes', 'interventional', 'ignores_graph', 'factual']
    """
    check_declaration(name, graph, algorithms)
    require(
        values is None or isinstance(values, Distribution),
        f"values must be a distribution, such as causal.Uniform(0, 10), not {values!r}.",
    )
    for option in options:
        require_choice("option", option, field_names(GraphTask))
    require(
        not any(isinstance(names, set | frozenset) for names in (observed, outcome)),
        "Give observed and outcome as lists, not sets: their order is part of the task.",
    )
    shown, outcomes = ((v,) if isinstance(v, str) else tuple(v) for v in (observed, outcome))
    declared = Declaration(graph, shown, intervene, outcomes, values)
    declared.check()
    facts = {"declared": declared, "own_algorithms": dict(algorithms or {})}
    return register(declared_kind("FromGraph", GraphTask, name, facts, options))()


def check_declaration(name: str, graph: Graph, algorithms: Mapping[str, Graph] | None) -> None:
    """Refuse a name, a world or algorithms of the wrong kind."""
    require(isinstance(name, str) and name, 'The first argument is a name, such as "mine".')
    require(
        isinstance(graph, Graph) and graph.roots,
        "graph must be a causal.Graph whose roots are distributions, such as causal.Normal().",
    )
    require(
        algorithms is None
        or (
            isinstance(algorithms, Mapping)
            and all(isinstance(a, Graph) for a in algorithms.values())
        ),
        "algorithms must be a dict of a causal.Graph for each name.",
    )


def declared_kind(
    label: str,
    base: type[T],
    name: str,
    facts: dict[str, Any],
    options: Mapping[str, Any] | None = None,
) -> type[T]:
    """A subclass with these class attributes, and with `options` as new defaults of its fields."""
    checked, hints = base(**options or {}), typing.get_type_hints(base)
    fields = [(option, hints[option], getattr(checked, option)) for option in options or {}]
    namespace = {"name": name, **facts}
    kind = dataclasses.make_dataclass(
        label, fields, bases=(base,), namespace=namespace, frozen=True
    )
    kind.__module__, kind.__doc__ = _declaring_module(), f"The task of the graph {name}."
    return kind


def _declaring_module() -> str:
    """The module whose top level led to this call, which a sweep's workers must run to repeat it.

    It need not hold the equations: a script may import a graph and give its nodes other roles.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    scopes = (frame.f_globals for frame in frames if frame.f_code.co_name == "<module>")
    return next(scopes, {}).get("__name__", "__main__")
