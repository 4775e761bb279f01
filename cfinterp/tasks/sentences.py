"""English prompts with a known circuit, for pretrained models."""

import pandas as pd
import torch

from cfinterp.arguments import count
from cfinterp.devices import seeded

NAMES = (
    "Adam Alice Anna Ben Daniel David Emma Frank Grace Helen Henry Jack James Julia Kate Laura "
    "Lucy Mark Martin Paul Peter Rachel Ruth Sam Sarah Simon Susan Tom"
)
"""After a space, each of these is one token for GPT-2."""
FRAMES = (
    "When {0} and {1} reached the {place}, {subject} handed the {thing} to",
    "After {0} and {1} left the {place}, {subject} passed a {thing} to",
    "While {0} and {1} were waiting outside the {place}, {subject} offered a {thing} to",
    "Yesterday {0} and {1} met at the {place}, and {subject} gave the {thing} to",
    "Once {0} and {1} had found the old {place}, {subject} decided to lend a {thing} to",
    "As {0} and {1} walked past the {place}, {subject} threw the {thing} to",
)
PLACES = ("library", "station", "harbour", "museum", "market", "theatre", "bakery", "stadium")
THINGS = ("map", "ticket", "key", "pencil", "letter", "sandwich", "coin", "camera")


def indirect_objects(size: int, seed: int = 0) -> pd.DataFrame:
    """Make prompts for indirect object identification (Wang et al. 2022), of mixed lengths.

    Two people are named, one of them gives something, and the next word is the other's name. In the
    corrupt prompt the other one gives, so the right and wrong answers change places. Either name
    comes first equally often.

    Args:
        size: The number of prompts.
        seed: Seeds them.

    Returns:
        A table with the columns clean, corrupt, answer and wrong, for `hooks.text_pairs`. Saved
        as CSV, it is a file for `python -m analyses.circuit --pairs`.

    Example:
        >>> from cfinterp import tasks
        >>> row = tasks.indirect_objects(4).iloc[0]
        >>> row["clean"].count(row["answer"]), row["clean"].count(row["wrong"])
        (1, 2)
    """
    count("size", size, most=1_000_000)
    generator, rows = seeded("indirect objects", seed), []

    def shuffled(words: list[str] | tuple[str, ...]) -> list[str]:
        return [words[i] for i in torch.randperm(len(words), generator=generator)]

    for index in range(size):
        names = shuffled(NAMES.split())[:2]
        giver, receiver = names[:: 1 if index % 2 else -1]
        words = {"place": shuffled(PLACES)[0], "thing": shuffled(THINGS)[0]}
        frame = FRAMES[index // 2 % len(FRAMES)]
        texts = [frame.format(*names, subject=name, **words) for name in (giver, receiver)]
        rows.append([*texts, f" {receiver}", f" {giver}"])
    return pd.DataFrame(rows, columns=["clean", "corrupt", "answer", "wrong"])
