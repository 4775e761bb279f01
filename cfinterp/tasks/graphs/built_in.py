"""The two smallest graphs that go beyond x → y. Coefficients and noise are standard normal."""

from dataclasses import dataclass

from cfinterp.causal import Graph, Normal
from cfinterp.tasks.graphs.declaration import Declaration
from cfinterp.tasks.graphs.task import GraphTask
from cfinterp.tasks.registry import register

COEFFICIENT, NEW_VALUE = Normal(shared=True), Normal(0.0, 2.0)


@register
@dataclass(frozen=True)
class Confounder(GraphTask):
    """c causes both x and y, so regressing y on x alone gives the wrong slope."""

    name = "confounder"
    declared = Declaration(
        Graph(
            **dict.fromkeys(("a", "b", "h"), COEFFICIENT),
            **dict.fromkeys(("c", "u_x", "u_y"), Normal()),
            x=lambda a, c, u_x: a * c + u_x,
            y=lambda b, h, c, x, u_y: b * x + h * c + u_y,
        ),
        observed=("c", "x", "y"),
        intervene="x",
        outcomes=("y",),
        values=NEW_VALUE,
    )


@register
@dataclass(frozen=True)
class Mediator(GraphTask):
    """x causes y only through m, so the effect of x is a product of two coefficients."""

    name = "mediator"
    declared = Declaration(
        Graph(
            **dict.fromkeys(("a", "b"), COEFFICIENT),
            **dict.fromkeys(("x", "u_m", "u_y"), Normal()),
            m=lambda a, x, u_m: a * x + u_m,
            y=lambda b, m, u_y: b * m + u_y,
        ),
        observed=("x", "m", "y"),
        intervene="x",
        outcomes=("y",),
        values=NEW_VALUE,
    )
