"""Base and source prompts for interchange interventions, with the answer that a swap should give."""

from typing import NamedTuple

from jaxtyping import Shaped
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.tasks.batch import Batch


class Pairs(NamedTuple):
    """Base and source prompts, row for row, and the answer once one variable is swapped.

    `task.pairs` makes prompts that differ in that variable alone, for patching. `causal.swaps`
    makes prompts that differ in everything, for finding the subspace that holds the variable.

    Attributes:
        variable: The variable's name.
        base: The prompts to run.
        source: The prompts that the variable is taken from.
        answer: The target of `base` once the variable takes its value from `source`.
    """

    variable: str
    base: Batch
    source: Batch
    answer: Shaped[Tensor, "batch ..."]

    @classmethod
    def of(cls, variable: str, base: Batch, source: Batch) -> "Pairs":
        """Pair prompts that differ in nothing else, so that the answer is the source's own target.

        Args:
            variable: The variable in which they differ.
            base: The prompts to run.
            source: The same prompts with that variable changed.

        Returns:
            The pairs.
        """
        if source.targets is None:
            raise InputError("The source prompts need targets, to serve as the answer.")
        return cls(variable, base, source, source.targets)


class JointSwaps(NamedTuple):
    """What `causal.joint_swaps` returns: several variables swapped at once.

    Attributes:
        base: The prompts to run.
        sources: For each variable, the prompts that it is taken from.
        answer: The target of `base` once every variable takes its value from its source.
    """

    base: Batch
    sources: dict[str, Batch]
    answer: Shaped[Tensor, "batch ..."]

    def pairs(self, variable: str) -> Pairs:
        """Return the swaps of a single variable as `Pairs`."""
        require(
            list(self.sources) == [variable],
            f"This answer is that of swapping {', '.join(self.sources)}, not {variable} alone. "
            "Use causal.swaps for one variable.",
        )
        return Pairs(variable, self.base, self.sources[variable], self.answer)
