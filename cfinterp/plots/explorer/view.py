"""The explorer as a value that shows itself in a notebook, a report or a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.io.json import to_json_plotly

from cfinterp.errors import InputError, require
from cfinterp.files import write_atomic
from cfinterp.plots.attention import as_patterns, attention_map, check_start, token_labels
from cfinterp.plots.explorer.content import (
    Prompt,
    Scores,
    Slider,
    check_size,
    pattern_scores,
    score_columns,
)
from cfinterp.plots.page import asset, document, framed, json_script

ASSETS = (
    "explorer.css",
    *(f"explorer{part}.js" for part in ("-parts", "-overview", "-head", "-slider", "")),
)
TITLE = "Attention explorer"


class Explorer:
    """An interactive view of every head's attention, which needs no network and no running kernel.

    Make one with `attention_explorer`, or with `from_patterns` if you already have the weights. It
    shows itself in a notebook, goes into a `Report` section like a figure, and `save` writes it as
    a page of its own.
    """

    def __init__(
        self,
        prompts: Mapping[str, tuple[Prompt, list[Slider]]],
        scores: Sequence[Scores] = (),
        *,
        meanings: Mapping[str, str] | None = None,
        start: tuple[int, int] | None = None,
        text: bool = False,
    ) -> None:
        self._prompts, self._text = prompts, text
        own = [prompt for prompt, _ in prompts.values()]
        self._layers, self._heads = layers, heads = own[0].patterns.shape[:2]
        measured = pattern_scores(own)
        self._sink = bool(text and measured["first token"]["score"].mean() > 0.25)
        columns: dict[str, dict[str, Any]] = {}
        for tables in (*scores, measured):
            for column in score_columns(tables, layers, heads, meanings or {}):
                columns.setdefault(column["name"], column)
        self._scores = list(columns.values())
        if start is None:
            best = int(np.nan_to_num(self._scores[0]["values"], nan=-np.inf).argmax())
            start = divmod(best, heads)
        self.start = check_start(start, layers, heads)
        """The layer and head that are open at first."""

    @classmethod
    def from_patterns(
        cls,
        patterns: Any,
        labels: Sequence[str] | None = None,
        *,
        scores: Scores | None = None,
        start: tuple[int, int] | None = None,
    ) -> "Explorer":
        """Explore attention weights from anywhere, such as one prompt's or a mean over prompts.

        Args:
            patterns: Weights of shape [layer, head, query, key], [head, query, key] or [query, key],
                or a sequence with one tensor for each layer, like Hugging Face's `attentions`.
            labels: A text for each token. By default, its position.
            scores: Scores to sort the heads by, as for `attention_explorer`.
            start: The (layer, head) that is open at first. By default, the best by the first score.

        Returns:
            The explorer.

        Example:
            >>> import torch
            >>> from cfinterp import plots
            >>> patterns = torch.eye(3).expand(2, 4, 3, 3)
            >>> plots.Explorer.from_patterns(patterns, ["a", "b", "c"], start=(1, 0))
            Explorer(2 layers of 4 heads, 1 prompt, open at head 1.0)
        """
        weights = as_patterns(patterns, check_size)
        require(
            weights.min() >= 0 and weights.max() < 1.01,
            "Attention weights lie from 0 to 1. Pass the pattern, not the scores before the softmax.",
        )
        prompt = Prompt(weights.clamp_max(1), token_labels(labels, weights.shape[-1]))
        return cls({"prompt 0": (prompt, [])}, [] if scores is None else [scores], start=start)

    def __repr__(self) -> str:
        count = f"{len(self._prompts)} prompt{'s' if len(self._prompts) > 1 else ''}"
        return (
            f"Explorer({self._layers} layers of {self._heads} heads, {count}, "
            f"open at head {self.start[0]}.{self.start[1]})"
        )

    def _repr_html_(self) -> str:
        return framed(self._page(), TITLE)

    def save(self, path: str | Path) -> None:
        """Write the explorer as one HTML file that opens offline.

        Args:
            path: The file, which is replaced if it exists.
        """
        require(not Path(path).is_dir(), f"{path} is a folder. Name a file, like explorer.html.")
        try:
            write_atomic(Path(path), self._page())
        except OSError as error:
            raise InputError(f"Cannot write {path} ({error}). Choose another place.") from None

    def figure(self) -> go.Figure:
        """Draw the first prompt at the starting head, as a report does for its PDF or PNG files.

        Returns:
            An `attention_map` of that one head.
        """
        (prompt, _), *_ = self._prompts.values()
        title = f"Head {self.start[0]}.{self.start[1]}"
        pattern = prompt.patterns[self.start]
        return attention_map(pattern, prompt.tokens, marks=prompt.marks, title=title)

    def _page(self) -> str:
        return document(TITLE, [self._element("explorer", "attention")], ASSETS)

    def _element(self, identifier: str, download: str) -> str:
        content = json_script(to_json_plotly(self._content()))
        return (
            f'<div id="{identifier}" class="explorer" data-name="{download}">'
            f"{content}{asset('explorer.html')}</div>"
        )

    def _content(self) -> dict[str, Any]:
        """What explorer.js reads. Choices and sliders refer to prompts by their place in one list."""
        prompts: list[dict[str, Any]] = []

        def listed(prompt: Prompt) -> int:
            prompts.append(prompt.content())
            return len(prompts) - 1

        def slider_content(slider: Slider) -> dict[str, Any]:
            references = slider.references.items()
            return vars(slider) | {
                "prompts": [listed(prompt) for prompt in slider.prompts],
                "intact": _rounded(slider.intact),
                "ablated": _rounded(slider.ablated),
                "references": {name: _rounded(answers) for name, answers in references},
            }

        choices = [
            {"name": name, "prompt": listed(prompt), "sliders": list(map(slider_content, sliders))}
            for name, (prompt, sliders) in self._prompts.items()
        ]
        return {
            "layers": self._layers,
            "heads": self._heads,
            "start": self.start[0] * self._heads + self.start[1],
            "text": self._text,
            "sink": self._sink,
            "scores": self._scores,
            "choices": choices,
            "prompts": prompts,
        }


def _rounded(answers: Any) -> list[Any]:
    return np.vectorize(lambda value: float(f"{value:.7g}"))(answers.numpy()).tolist()
