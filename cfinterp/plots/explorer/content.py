"""What an explorer shows: prompts with their attention, sliders, and scores of heads."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from cfinterp.errors import InputError, require
from cfinterp.plots.panels import as_table, check_table

MAX_WEIGHTS = 25_000_000
"""The most attention weights in one explorer: about 20 MB of page for a causal model."""

Scores: TypeAlias = pd.DataFrame | Tensor | Mapping[str, pd.DataFrame | Tensor]
"""A table of `hooks.head_scores`; or by name, tables with a row for each head or [layer, head] tensors."""

MEANINGS = {
    "previous token": "The mean attention from a token to the one before it.",
    "duplicate token": "The mean attention from a repeated token to its earlier copies.",
    "induction": "The mean attention from a repeated token to whatever followed its earlier copies.",
    "copying": "From the weights: 1 if the head promotes the token that it attends to, -1 if it "
    "suppresses it.",
    "ablation effect": "The rise in the model's error when the head's output is replaced.",
    "ablation effect, partly estimated": "The rise in the model's error when the head's output is "
    "replaced. It is measured for the leading heads, and estimated from the gradient for the rest.",
    "entropy": "The mean entropy of a token's attention, in bits. A sharp head scores near 0.",
    "first token": "The mean attention on the first token, where many heads rest when idle.",
}


@dataclass(frozen=True, eq=False)
class Prompt:
    """One prompt and every head's attention on it."""

    patterns: Float[Tensor, "layer head query key"]
    tokens: list[str]
    values: list[str] | None = None
    """The number that each token carries, in a real-valued prompt."""
    marks: dict[str, int] = field(default_factory=dict)
    """The keys of the task's relations, by name."""
    queries: list[int] = field(default_factory=list)
    """The queries of the task's relations."""

    def content(self) -> dict[str, Any]:
        """The prompt as the page reads it."""
        fields = {name: getattr(self, name) for name in ("tokens", "values", "marks", "queries")}
        return fields | {"weights": _packed(self.patterns)}


@dataclass(frozen=True, eq=False)
class Slider:
    """One prompt at each setting of a causal variable, with the answers to it."""

    name: str
    settings: list[str]
    start: int
    """The setting nearest to the prompt's own."""
    prompts: list[Prompt]
    outputs: list[str]
    """A name for each number in an answer."""
    intact: Float[Tensor, "setting output"]
    ablated: Float[Tensor, "head setting output"]
    references: dict[str, Float[Tensor, "setting output"]]
    note: str


def check_size(weights: int) -> None:
    """Refuse more attention weights than a page can hold."""
    require(
        weights <= MAX_WEIGHTS,
        f"These prompts have {weights:,} attention weights, and an explorer holds {MAX_WEIGHTS:,}. "
        "Show fewer or shorter prompts, or give a slider fewer settings.",
    )


def score_columns(
    scores: Scores, layers: int, heads: int, meanings: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Each score's name, meaning, and value and interval for every head, NaN where it has none."""
    tables = scores if isinstance(scores, Mapping) else {"": scores}
    every_head = pd.MultiIndex.from_product([range(layers), range(heads)])
    columns = []
    for title, given in tables.items():
        check_table(table := as_table(given))
        value = next((name for name in ("score", "effect", "value") if name in table), None)
        if value is None or not {"layer", "head"} <= set(table):
            raise InputError(
                "A table of scores needs the columns layer, head and one of score, effect or value, "
                f"and this one has {', '.join(map(str, table))}."
            )
        check_table(table, numbers=[value])
        kind = next((name for name in ("kind", "measure") if name in table), None)
        parts = list(table.groupby(kind, sort=False)) if kind else [(title or value, table)]
        for part, rows in parts:
            name = str(title if title and len(parts) == 1 else part).replace("_", " ")
            about = (MEANINGS | dict(meanings)).get(name, "")
            if title and len(parts) > 1 and len(tables) > 1:  # two tables may have the same kinds
                name = f"{title}: {name}"
            indexed = rows.set_index(["layer", "head"])
            require(
                indexed.index.is_unique and indexed.index.isin(every_head).all(),
                f"The scores {name!r} must have at most one row for each of the model's {layers} × "
                f"{heads} heads. Filter the table.",
            )
            numbers = indexed.reindex(every_head, columns=[value, "low", "high"]).astype(float)
            values, low, high = numbers.to_numpy().T.tolist()
            meaning = f"{about} {_chance(rows)}".strip()
            columns.append(
                {"name": name, "meaning": meaning, "values": values, "low": low, "high": high}
            )
    return columns


def _chance(rows: pd.DataFrame) -> str:
    """A sentence on the scores' chance level, if the table has one."""
    levels = rows["chance"].dropna() if "chance" in rows else ()
    if not any(levels):
        return ""
    ends = dict.fromkeys(f"{level:.2g}" for level in (min(levels), max(levels)))
    return (
        f"On the scored prompts, which may be longer, uniform attention scores {' to '.join(ends)}."
    )


def pattern_scores(prompts: list[Prompt]) -> dict[str, pd.DataFrame]:
    """Entropy and attention on the first token, over every query but each prompt's first."""
    rows = [prompt.patterns[:, :, min(1, len(prompt.tokens) - 1) :] for prompt in prompts]
    measures = {
        "entropy": [torch.special.entr(row).sum(-1) / np.log(2) for row in rows],
        "first token": [row[..., 0] for row in rows],
    }
    return {name: as_table(torch.cat(parts, -1).mean(-1)) for name, parts in measures.items()}


def _packed(patterns: Float[Tensor, "layer head query key"]) -> str:
    """Weights in ten-thousandths. All the high bytes come first, since they compress far better."""
    counts = (patterns.flatten().numpy() * 1e4).round().astype(">u2")
    return base64.b64encode(
        zlib.compress(counts.view(np.uint8).reshape(-1, 2).T.tobytes())
    ).decode()
