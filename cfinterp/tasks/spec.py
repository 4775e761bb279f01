"""What a model must know of a task's inputs and outputs."""

import warnings
from dataclasses import dataclass

Units = tuple[tuple[float, float], ...]
"""The location and the scale of each channel."""


@dataclass(frozen=True)
class Spec:
    """The shape of a task's prompts and outputs, from which a model's two ends are built.

    A task has either token ids alone, or real-valued tokens. A real-valued token also has an id,
    which says what it is: the first `len(scales)` ids carry a value, and the rest are learned
    vectors that carry none.

    Attributes:
        n_ctx: The number of tokens in the longest prompt.
        n_tokens: The number of token ids.
        d_output: The number of output channels or classes.
        d_input: The channels of a real-valued token; 0 for a task of token ids.
        scales: For each token id that carries a value, what the model divides that value by.
        output_scale: What the model multiplies its output by.
        n_segments: The number of segment ids, which select further learned vectors.
        stride: The tokens in one step of the sequence, such as 2 for pairs (x, y).
        counting_from: The token id from which ids stand for the numbers 0, 1, 2, ...
        plain_positions: Whether an ordinary prompt's positions are 0, 1, 2, ..., as rotary models
            need.
        input_units: For each token id that carries a value, each channel's (location, scale). The
            model standardises its inputs by them before it applies `scales`.
        output_units: Each output channel's (location, scale), applied after `output_scale`.
        meaning: What the channels and tokens stand for, in words, where tasks of one shape differ.
    """

    n_ctx: int
    n_tokens: int
    d_output: int
    d_input: int = 0
    scales: tuple[float, ...] = ()
    output_scale: float = 1.0
    n_segments: int = 0
    stride: int = 1
    counting_from: int | None = None
    plain_positions: bool = True
    input_units: tuple[Units, ...] = ()
    output_units: Units = ()
    meaning: str = ""

    @property
    def encoding(self) -> tuple[int | str | None, ...]:
        """What two tasks must share for a model of one to read the prompts of the other."""
        layout = self.d_output, len(self.scales), self.n_segments, self.stride, self.counting_from
        return *layout, self.meaning

    def check_meaning(self, encoding: tuple[int | str | None, ...]) -> None:
        """Warn if prompts of the same layout as this model's stand for something else.

        Args:
            encoding: The `encoding` of the task that made the prompts.
        """
        if encoding[-1] != self.meaning:
            warnings.warn(
                f"The model was trained on {self.meaning or 'another kind of task'}, and these "
                f"prompts hold {encoding[-1] or 'another kind of task'}. It will misread them "
                "unless only the names differ.",
                stacklevel=2,
            )
