"""The numbers in a regression prompt from which `experiments.explain` builds its equations."""

from typing import Any

from cfinterp.causal import Graph
from cfinterp.tasks.batch import mean_of_first, take


def quantities(algorithm: Graph | None, linear: bool) -> Graph:
    """The example, the query, the means, and `b`, the best estimate of the slope.

    The answer of a mechanism that is not linear is no sum of products of these, so the answer of
    `algorithm` and its variables are quantities too.
    """
    nodes: dict[str, Any] = {}
    if algorithm is not None and not linear:
        nodes |= algorithm.nodes
    elif algorithm is not None:
        nodes["b"] = algorithm.nodes["slope"]
    return Graph(
        **nodes,
        x_z=lambda x, z: take(x, z),
        y_z=lambda y, z: take(y, z),
        x_cf_=lambda x_cf: x_cf,
        x_mean=lambda x, n: mean_of_first(x, n),
        y_mean=lambda y, n: mean_of_first(y, n),
    )
