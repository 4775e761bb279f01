"""Probing a language model for each word's part of speech."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cfinterp import hooks, probes
from cfinterp.probes.fitters.base import Probe

Tagged = tuple[Sequence[str], Sequence[str]]


def probe_tags(
    model: Any,
    train: Sequence[Tagged],
    test: Sequence[Tagged],
    *,
    probe: Probe | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Probe the embedding and every layer for each word's tag, beside a control task.

    Args:
        model: A model that reads text.
        train: Sentences as (words, tags), such as `read_conllu` gives. A tenth of them is kept back
            to choose the probe's penalty and the best layer.
        test: The sentences that score the probes.
        probe: By default a logistic probe.
        seed: Seeds the split, the control and the intervals.

    Returns:
        The table of `probes.fit`, with accuracy and selectivity. `layer` counts the layers that a
        vector has passed through, and `after` names the last of them.
    """
    parts = ["train"] * len(train) + ["test"] * len(test)
    for index in np.random.default_rng(seed).permutation(len(train))[::10]:
        parts[index] = "validation"
    sentences = [*train, *test]
    lengths = [len(words) for words, _ in sentences]
    vectors = hooks.word_vectors(model, [words for words, _ in sentences])
    table = probes.fit(
        {("resid", depth): each for depth, each in enumerate(vectors.values())},
        {"upos": [tag for _, tags in sentences for tag in tags]},
        probe=probe or probes.Logistic(),
        metrics=["accuracy", "selectivity"],
        groups=np.repeat(np.arange(len(sentences)), lengths),
        types=[word.lower() for words, _ in sentences for word in words],
        split=np.repeat(parts, lengths),
        validation=True,
        seed=seed,
    )
    return table.assign(
        after=[f"layer {depth - 1}" if depth else "embedding" for depth in table["layer"]]
    )
