"""Interchange interventions on an algorithm: pairs of prompts, and its answer after a swap."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

from cfinterp.causal.graph import Graph
from cfinterp.errors import InputError, require, require_choice

Joint = TypeVar("Joint", covariant=True)


class Swapping(Protocol[Joint]):
    """What these functions need of a `tasks.Task`, which alone knows what a prompt is."""

    @property
    def algorithms(self) -> dict[str, Graph]:
        """The task's rival algorithms, by name."""

    def make_swaps(
        self,
        algorithm: Graph,
        variables: tuple[str, ...],
        size: int,
        seed: int,
        n: int | None,
        hold: tuple[str, ...],
    ) -> Joint:
        """Draw the prompts and run the algorithm on them."""


def swaps(
    task: Swapping[Any],
    algorithm: Graph | str,
    variable: str,
    size: int,
    *,
    n: int | None = None,
    hold: str | Iterable[str] = (),
    seed: int = 0,
) -> Any:
    """Make pairs of prompts on which to test whether a model computes a variable of an algorithm.

    The source differs from the base in everything that is not held. The answer is what the
    algorithm gives on the base once `variable` takes its value from the source, so it is neither
    prompt's own. The prompts depend on `size`, `n`, `hold` and `seed` alone: rival algorithms get
    the same ones, and can be compared pair by pair.

    Args:
        task: The task that draws the prompts.
        algorithm: A graph whose inputs are in `batch.latents`, or a name in `task.algorithms`.
        variable: The node or input to swap.
        size: The number of pairs.
        n: The size of each prompt; by default `task.typical_n`.
        hold: What the source keeps from the base. `task.sources` lists useful choices.
        seed: Seeds the prompts.

    Returns:
        `tasks.Pairs`. Each prompt's `targets` is the algorithm's own answer on it. Where a task's
        variables exist at every step, each prompt is about one step, at its position "step".

    Example:
        >>> from cfinterp import causal, tasks
        >>> task = tasks.Regression()
        >>> pairs = causal.swaps(task, task.algorithms["abduct"], "noise", 8, hold=["theta"])
        >>> pairs.answer.shape
        torch.Size([8, 1])
    """
    return joint_swaps(task, algorithm, [variable], size, n=n, hold=hold, seed=seed).pairs(variable)


def joint_swaps(
    task: Swapping[Joint],
    algorithm: Graph | str,
    variables: Iterable[str],
    size: int,
    *,
    n: int | None = None,
    hold: str | Iterable[str] = (),
    seed: int = 0,
) -> Joint:
    """Swap several variables of an algorithm at once, each from a source of its own.

    A source gives the value that its variable has in its own, unchanged run. So a swapped
    variable does not respond to another that is swapped upstream of it.

    Args:
        task: The task that draws the prompts.
        algorithm: A graph whose inputs are in `batch.latents`, or a name in `task.algorithms`.
        variables: The nodes or inputs to swap.
        size: The number of base prompts.
        n: The size of each prompt; by default `task.typical_n`.
        hold: What every source keeps from the base.
        seed: Seeds the prompts. The base and the first source are those of `swaps`.

    Returns:
        `tasks.JointSwaps`: the base, a source for each variable, and the answer after all swaps.

    Example:
        >>> from cfinterp import causal, tasks
        >>> list(causal.joint_swaps(tasks.Regression(), "abduct", ["slope", "noise"], 8).sources)
        ['slope', 'noise']
    """
    if isinstance(algorithm, str):
        require_choice("algorithm", algorithm, task.algorithms)
        algorithm = task.algorithms[algorithm]
    if not isinstance(algorithm, Graph) or algorithm.roots:
        raise InputError(
            "An algorithm is a causal.Graph of functions, with no distribution, such as those in "
            "`task.algorithms`. For a variable of the task's own world, use `task.pairs`."
        )
    names = _listed(variables)
    require(names and len(set(names)) == len(names), f"Name each variable once, not {names}.")
    for name in names:
        require_choice("variable", name, (*algorithm.nodes, *algorithm.inputs))
    return task.make_swaps(algorithm, names, size, seed, n, _listed(hold))


def _listed(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
