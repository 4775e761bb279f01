"""Inferring a model's base from its name and its declared parents. A doubtful row is left out."""

import math
import re
from collections.abc import Sequence

FAMILY = re.compile(
    r"(?<![a-z])(?<!tiny-)(?<!code-)(?<!open[-_])(llama|qwen|gemma|mistral|phi|yi|falcon|smollm|olmo|granite)"
    r"(?:[-_ ]?v?(\d(?:[._]\d)?)(?![\d.]*[bmx](?![a-z]))(?!\d))?"
)
SIZE = re.compile(r"(?<![\d.x])(\d+(?:\.\d+)?)([bm])(?![a-z])")
TOLERANCE = 0.35
"""How far the parameter count may be from the size in the name, which often leaves out embeddings."""


def base_in(name: str) -> tuple[str, float] | None:
    """The base that a name spells, such as llama-3.1-8b, and its billions of parameters."""
    text = name.casefold().rpartition("/")[2]
    text = re.sub(r"(llama|qwen)([-_]?\d)-(\d)(?=-)", r"\1\2.\3", text)  # llama-3-1-8b
    families, size = set(FAMILY.findall(text)), SIZE.search(text)
    if len(families) != 1 or size is None:
        return None
    [(family, version)] = families
    if not version and family in (
        "llama",
        "qwen",
        "phi",
    ):  # these reuse their sizes across versions
        return None
    if not version and family == "gemma":
        version = {"2b": "1", "7b": "1", "9b": "2", "27b": "2"}.get(size[0], "")
    version = "" if family == "mistral" else version.replace("_", ".")
    stem = family + version if family == "qwen" else "-".join(filter(None, (family, version)))
    if family == "qwen" and (trade := re.search(r"qwen[\d.]+-(coder|math|vl)\b", text)):
        stem += f"-{trade[1]}"  # pretrained further, so a base of its own
    return f"{stem}-{size[0]}", float(size[1]) / (1000 if size[2] == "m" else 1)


def infer_bases(
    names: Sequence[str], parents: Sequence[str], billions: Sequence[float]
) -> list[str | None]:
    """Each model's base: that of its oldest declared ancestor whose name spells one, else its own.

    A base whose size does not fit the model's parameter count is passed over.
    """
    declared = {
        name.casefold(): parent.casefold().removesuffix("(merge)").strip()
        for name, parent in zip(names, parents, strict=True)
    }
    bases = []
    for name, count in zip(names, billions, strict=True):
        line = [name.casefold()]
        while (parent := declared.get(line[-1])) and parent not in line:
            line.append(parent)
        spelt = filter(None, map(base_in, reversed(line)))
        known = count > 0 and math.isfinite(count)
        bases.append(
            next(
                (
                    base
                    for base, size in spelt
                    if not known or abs(count - size) <= TOLERANCE * size
                ),
                None,
            )
        )
    return bases
