"""A causal graph that can be run, sampled and intervened on."""

import contextlib
import graphlib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cfinterp.arguments import plain, tensor
from cfinterp.causal.distributions import Distribution
from cfinterp.devices import Device, resolve_device, seeded
from cfinterp.errors import InputError, require, require_choice, unknown

if TYPE_CHECKING:
    import plotly.graph_objects as go

Node = Distribution | Callable[..., Any] | float
Values = dict[str, Tensor]

MAX_VALUES = 500_000_000
"""The most values, over all nodes, that one call of `Graph.sample` makes."""


class Graph:
    """A structural causal model: roots are distributions, and other nodes are functions.

    A function's argument names are its parents. It gets tensors and returns one. A graph with a
    distribution is a *world*: a node's values are [batch, n], one for each example, or [batch, 1]
    if the examples of a prompt share it. A graph with none is an *algorithm*: parents that it does
    not define are its inputs, its nodes are [batch, ...], and its last node is its answer.

    Args:
        **nodes: A distribution, a function or a number for each name, in any order.

    Attributes:
        nodes: Each node's definition, in the order given.
        parents: Each node's parents.
        roots: The nodes that are distributions.
        inputs: The parents that an algorithm does not define.
        order: The nodes, each after its parents.

    Example:
        >>> import torch
        >>> from cfinterp.causal import Graph, Normal
        >>> world = Graph(x=Normal(), u=Normal(), y=lambda x, u: 2 * x + u)
        >>> seen = world.sample(4, n=8)
        >>> torch.equal(world.counterfactual(seen, x=0.0)["y"], seen["u"])
        True
    """

    _drawing: ClassVar[Callable[..., "go.Figure"]]
    """Set by the top of the package, since nothing in this folder knows how plots are made."""

    def __init__(self, /, **nodes: Node) -> None:
        require(nodes, "A graph needs a node, such as Graph(x=Normal(), y=lambda x: 2 * x).")
        self.nodes = nodes
        self.parents = {name: _parents(name, node, nodes) for name, node in nodes.items()}
        self.roots = {name: node for name, node in nodes.items() if isinstance(node, Distribution)}
        self.inputs = tuple(dict.fromkeys(p for p, _ in self.edges if p not in nodes))
        if self.roots:
            self._require_inputs(())
        try:
            order = graphlib.TopologicalSorter(self.parents).static_order()
            self.order = tuple(name for name in order if name in nodes)
        except graphlib.CycleError as error:
            raise InputError(
                f"The graph has a cycle: {' → '.join(error.args[1])}. Remove one of these arrows."
            ) from None

    def __repr__(self) -> str:
        parts = (
            f"{name} ← {', '.join(parents)}" if parents else f"{name} ~ {self.nodes[name]}"
            for name, parents in self.parents.items()
        )
        return f"Graph({'; '.join(parts)})"

    @property
    def edges(self) -> list[tuple[str, str]]:
        """Every arrow, as (parent, child)."""
        return [(parent, name) for name, parents in self.parents.items() for parent in parents]

    @property
    def answer(self) -> str:
        """The last node given, which is an algorithm's answer."""
        return list(self.nodes)[-1]

    @property
    def variables(self) -> tuple[str, ...]:
        """An algorithm's intermediate variables: the nodes that lead to the answer, but no number."""
        used = self.ancestors(self.answer)
        return tuple(name for name in self.nodes if name in used and not self._is_number(name))

    def ancestors(self, *names: str, stop_at: Collection[str] = ()) -> set[str]:
        """Find the nodes and inputs from which a path leads to any of `names`.

        Args:
            *names: Nodes of the graph.
            stop_at: Ancestors whose own parents are not followed.

        Returns:
            The ancestors' names.
        """
        self._require_known(names)
        found: set[str] = set()
        for name in reversed(self.order):
            if name in names or (name in found and name not in stop_at):
                found.update(self.parents[name])
        return found

    def sample(self, size: int, n: int = 1, seed: int = 0, device: Device = "cpu") -> Values:
        """Draw from a world.

        Each root has a random stream of its own, so under one seed a graph and an intervened copy
        have the same noise.

        Args:
            size: The number of prompts, each with its own shared nodes.
            n: The number of examples in each.
            seed: Seeds the roots.
            device: Where to draw.

        Returns:
            Every node's values: [size, n], or [size, 1] for one that the examples share.
        """
        self._require_inputs(())
        require(
            min(size, n) >= 1 and size * n * len(self.nodes) <= MAX_VALUES,
            f"size and n must be at least 1, with at most {MAX_VALUES:,} values over all nodes; "
            f"{size:,} × {n:,} × {len(self.nodes)} nodes is not.",
        )
        target = resolve_device(device)
        roots = {
            name: root.sample(
                seeded("graph", seed, name, device=target), size, 1 if root.shared else n
            )
            for name, root in self.roots.items()
        }
        require(roots, "This graph has no distribution to sample from. Use `run` to compute it.")
        return self.run(roots)

    def run(
        self, given: Mapping[str, Tensor], do: Mapping[str, Any] | None = None, check: bool = True
    ) -> Values:
        """Compute every node from a world's roots or from an algorithm's inputs.

        Args:
            given: The values of the roots or inputs, such as `batch.latents`. Others are ignored.
            do: Nodes or inputs to set, in place of their equations. In a world a value is a
                number, or a tensor that is [batch], [batch, 1] or [batch, n]. In an algorithm a
                number fills the shape that the node would have had.
            check: Refuse NaN and infinity. This waits for a GPU.

        Returns:
            Every node's values, by name.
        """
        given, do = _as_tensors(given), _as_tensors(do or {})
        self._require_known(do)
        self._require_inputs({**given, **do})
        values = {name: given[name] for name in (*self.roots, *self.inputs) if name in given}
        lacking = [name for name in self.roots if name not in values and name not in do]
        require(not lacking, f"Give the values of the roots {lacking}, as `sample` returns them.")
        known = [v for v in (values or do).values() if isinstance(v, Tensor) and v.ndim]
        require(known, "Give at least one tensor whose first axis is the batch.")
        like = max(known, key=lambda v: v.shape[1] if v.ndim == 2 else 0)
        for name in (*self.inputs, *self.order):
            if name in do:
                value = do[name]
                if self.roots and isinstance(value, Tensor) and value.ndim == 1:
                    value = value[:, None]
                elif not self.roots and _is_scalar(value):
                    value = self._filled(name, value, values)
            else:
                value = values[name] if name in values else self._compute(name, values)
            values[name] = self._conform(name, value, like)
            if check and not values[name].isfinite().all():
                raise InputError(
                    f"Node {name!r} gave NaN or infinity. Keep its equation defined wherever its "
                    "parents can be, for example with `.clamp`."
                )
        return {
            name: values[name] if values[name].ndim else values[name].expand(len(like), 1)
            for name in self.nodes
        }

    def intervene(self, /, **nodes: Node) -> "Graph":
        """Replace the equations of some nodes: Pearl's do-operator.

        Args:
            **nodes: For each node, a number, a distribution or a new function.

        Returns:
            A new graph. This one is unchanged.
        """
        self._require_known(nodes)
        inputs = {name: nodes[name] for name in self.inputs if name in nodes}
        return Graph(**inputs | self.nodes | nodes)  # the answer stays last

    def counterfactual(self, factual: Mapping[str, Tensor], /, **do: Any) -> Values:
        """Compute what a sample would have been with some nodes set, keeping its noise.

        Args:
            factual: What `sample` returned.
            **do: The value of each node to set, as in `run`.

        Returns:
            Every node's counterfactual values.
        """
        factual = _as_tensors(factual)
        for name, value in self.run(factual).items():
            require(
                name not in factual or agree(value, factual[name]),
                f"The factual {name!r} is not what this graph computes from the factual roots. "
                "Pass an unchanged sample of this graph, or use `run`, which reads only the roots.",
            )
        return self.run(factual, do)

    def draw(self, observed: Collection[str] = ()) -> "go.Figure":
        """Draw the nodes and arrows.

        Args:
            observed: The nodes to mark as observed.

        Returns:
            A plotly figure.
        """
        return Graph._drawing(self.parents, observed)

    def _compute(self, name: str, values: Values) -> Any:
        node = self.nodes[name]
        if not callable(node):
            return node
        parents = [values[parent] for parent in self.parents[name]]
        if self.roots:  # so that an equation can stack a shared parent with the others
            parents = list(torch.broadcast_tensors(*parents))
        named = dict(zip(self.parents[name], parents, strict=True))
        away = [parent.device for parent in parents if not parent.is_cpu]
        try:  # on copies, or `x += 1` in one equation would change its parent
            with _TablesFollow(away[0]) if away else contextlib.nullcontext():
                value = node(**{p: v.clone() for p, v in named.items()})
                crossed = not self.roots and _crosses_prompts(node, named, value)
        except Exception as error:  # the user's equation may raise anything
            raise InputError(
                f"Node {name!r} failed on the tensors {self._shapes(name, values)}: "
                f"{type(error).__name__}: {error}. "
                "Use torch's functions, such as `torch.where` in place of `if`."
            ) from error
        if crossed:
            raise InputError(
                f"Node {name!r} made {list(value.shape)} of {self._shapes(name, values)}, which "
                "combines each prompt with every other. Give these tensors the same number of axes."
            )
        return value

    def _filled(self, name: str, number: Any, values: Values) -> Any:
        """A number in the shape that an algorithm's node or input would have had, if that is known."""
        own = self._compute(name, values) if name in self.nodes else values.get(name)
        if not isinstance(own, Tensor):
            return number
        dtype = torch.result_type(own, number)
        return torch.as_tensor(number, dtype=dtype, device=own.device).expand(own.shape)

    def _is_number(self, name: str) -> bool:
        return isinstance(self.nodes[name], int | float)

    def _shapes(self, name: str, values: Values) -> str:
        return ", ".join(f"{p} {list(values[p].shape)}" for p in self.parents[name])

    def _conform(self, name: str, value: Any, like: Tensor) -> Tensor:
        """`value` as a tensor of the shape that this kind of graph has; `like` is a root or input."""
        if isinstance(value, int | float):
            value = torch.full((), value, device=like.device)
        if not isinstance(value, Tensor):
            raise InputError(
                f"Node {name!r} gave a {type(value).__name__}, not a tensor. Use torch's functions."
            )
        if value.ndim == 0:
            if not self.roots:  # as [batch, 1] it would spread a [batch] node over the batch again
                return value
            value = value.expand(len(like), 1)
        fits = len(value) == len(like)
        if self.roots:
            fits = fits and value.ndim == like.ndim == 2 and value.shape[1] in (1, like.shape[1])
        if not fits:
            wanted = (
                f"{list(like.shape)} or [{len(like)}, 1]" if self.roots else f"[{len(like)}, ...]"
            )
            raise InputError(f"Node {name!r} has shape {list(value.shape)}; it must be {wanted}.")
        return (
            value.to(like.device, torch.promote_types(like.dtype, torch.float32))
            if self.roots
            else value
        )

    def _require_known(self, names: Iterable[str]) -> None:
        for name in names:
            require_choice("node", name, (*self.nodes, *self.inputs))

    def _require_inputs(self, available: Collection[str]) -> None:
        for parent in self.inputs:
            if parent not in available:
                child = next(name for p, name in self.edges if p == parent)
                hint = f"It is an argument of node {child!r}: define it, or correct its name."
                raise unknown("parent", parent, [*self.nodes, *available], hint)


@dataclass(frozen=True)
class Wired:
    """A node whose parents are listed, so that they need not be valid names of arguments."""

    parents: Sequence[str]
    function: Callable[..., Any]

    def __call__(self, /, **named: Tensor) -> Any:
        """The function of the parents' values, which it gets in order."""
        return self.function(*(named[parent] for parent in self.parents))


class _TablesFollow(TorchFunctionMode):
    """Moves an equation's own CPU tensors, such as a lookup table, to its parents' device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(isinstance(x, Tensor) and not x.is_cpu for x in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(self.device), (args, kwargs))
        return func(*args, **(kwargs or {}))


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two runs of a node differ only by rounding, however far its values are from 0."""
    first, second = first.float(), second.to(first.device, torch.float32)
    return torch.allclose(first, second, 1e-6, 1e-3 * second.std(correction=0).item())


def _as_tensors(values: Mapping[str, Any]) -> dict[str, Any]:
    """With NumPy's and pandas' arrays as tensors, and their scalars as Python's."""
    return {
        name: tensor(name, value) if isinstance(value, np.ndarray | pd.Series) else plain(value)
        for name, value in values.items()
    }


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)


def _crosses_prompts(node: Callable[..., Any], parents: Values, value: object) -> bool:
    """Whether the value's second axis is the batch again, as from [batch] + [batch, 1]."""
    if not isinstance(value, Tensor) or value.ndim < 2 or not 1 < len(value) == value.shape[1]:
        return False
    return node(**{p: (v[:1] if v.ndim else v).clone() for p, v in parents.items()}).shape[1] == 1


def _parents(name: str, node: object, names: Collection[str]) -> tuple[str, ...]:
    """A function's arguments, except those that have a default and name no node."""
    if isinstance(node, Distribution | int | float):
        return ()
    if isinstance(node, Wired):
        return tuple(dict.fromkeys(node.parents))
    problem = InputError(
        f"Node {name!r} must be a distribution such as causal.Normal(), a number, or a function "
        f"whose named arguments are its parents, such as `lambda x: x.tanh()`; {node!r} is not."
    )
    if isinstance(node, type) or not callable(node):
        raise problem
    try:
        arguments = inspect.signature(node).parameters.values()
    except ValueError:
        raise problem from None
    if any(a.kind not in (a.POSITIONAL_OR_KEYWORD, a.KEYWORD_ONLY) for a in arguments):
        raise problem
    return tuple(a.name for a in arguments if a.default is a.empty or a.name in names)
