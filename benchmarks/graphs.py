"""Train graphs that the recipe was not tuned on, with no tuning, and say what each reaches."""

import tempfile
import time
from dataclasses import dataclass
from typing import Literal

import tyro

import cfinterp
from cfinterp import causal, tasks
from cfinterp.causal import Normal
from cfinterp.commands import command

COEFFICIENT = Normal(shared=True)
GRAPHS = {
    "both": causal.Graph(  # a confounder and a mediator
        **dict.fromkeys(("a", "b", "g", "h"), COEFFICIENT),
        **dict.fromkeys(("c", "u_x", "u_m", "u_y"), Normal()),
        x=lambda a, c, u_x: a * c + u_x,
        m=lambda g, x, u_m: g * x + u_m,
        y=lambda b, h, c, m, u_y: b * m + h * c + u_y,
    ),
    "clinic": causal.Graph(  # natural units and a discrete root
        b=Normal(3, 2, shared=True),
        g=Normal(0, 0.3, shared=True),
        k=Normal(0, 5, shared=True),
        age=Normal(50, 10),
        smoker=causal.Bernoulli(0.3),
        v=Normal(0, 1.8),
        u=Normal(0, 3),
        dose=lambda age, v: 5 + 0.08 * (age - 50) + v,
        pulse=lambda b, g, k, age, smoker, dose, u: 60 + b * dose + g * age + k * smoker + u,
    ),
    "saturating": causal.Graph(  # a non-linear mechanism
        b=Normal(0, 2, shared=True),
        h=COEFFICIENT,
        c=causal.Uniform(-2, 2),
        v=Normal(),
        u=Normal(),
        x=lambda c, v: 0.5 * c + v,
        y=lambda b, h, c, x, u: b * x.tanh() + h * c + u,
    ),
}
ROLES = {
    "both": (("c", "x", "m", "y"), "x", "y"),
    "clinic": (("age", "smoker", "dose", "pulse"), "dose", "pulse"),
    "saturating": (("c", "x", "y"), "x", "y"),
}


@dataclass(frozen=True)
class Options:
    """Which graphs to train."""

    graphs: tuple[Literal["both", "clinic", "saturating"], ...] = ("both", "clinic", "saturating")
    tokens: Literal["example", "variable"] = "example"
    """One token for each example, or one for each variable."""


def main(options: Options) -> None:
    """Print each graph's training time, and its figures on 4,096 prompts of 16 examples."""
    for name in options.graphs:
        observed, x, y = ROLES[name]
        tasks.from_graph(
            name, GRAPHS[name], observed=observed, intervene=x, outcome=y, tokens=options.tokens
        )
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            run = cfinterp.train(name, folder, progress=False)
            print(f"{name}: {time.perf_counter() - started:.0f} s", flush=True)
            for figure, value in run.evaluate(4096).items():
                print(f"  {figure} {value:.3f}")


if __name__ == "__main__":
    with command():
        main(tyro.cli(Options))
