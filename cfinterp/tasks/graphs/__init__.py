"""Tasks made from a causal graph."""

from cfinterp.tasks.graphs.built_in import Confounder, Mediator
from cfinterp.tasks.graphs.declare import from_graph
from cfinterp.tasks.graphs.task import GraphTask

__all__ = ["Confounder", "GraphTask", "Mediator", "from_graph"]
