"""Telling a table's benchmarks from its other columns of numbers."""

import math
import re
import statistics
from collections.abc import Mapping

METADATA = re.compile(
    r"\b(id|idx|index|rank|year|date(?! understanding)|size|params?|parameters?|tokens|unnamed"
    r"|metadata|[a-z]?flops?|compute|co2|cost|price|latency|throughput|epochs?|stderr"
    r"|seed(?! bench)|(?<!multi )steps?"
    r"|likes|hearts|downloads|votes|(context|seq|sequence|max) (len|length|window))\b"
)
SUMMARY = re.compile(r"\b(model_|overall_)?(avg|average|mean|total)(_score)?\b")
RAW, SCALED = {"raw", "value"}, {"normalized", "normalised", "score"}
OUTSIZED = "beyond 100 and far above the other scores"


def not_benchmarks(largest: Mapping[str, float]) -> dict[str, str]:
    """The columns to leave out by default, each with the reason, from each one's largest value."""
    spaced = {name: re.sub("(?<=[a-z])(?=[A-Z])", " ", name).replace("₂", "2") for name in largest}
    words = {name: re.findall(r"[^\W_]+\+?", text.casefold()) for name, text in spaced.items()}
    reasons = {name: "metadata" for name in largest if METADATA.search(" ".join(words[name]))}
    reasons |= {name: "a summary" for name in largest if SUMMARY.search(name.casefold())}
    scaled = [set(own) - SCALED for own in words.values() if RAW.isdisjoint(own)]
    for name, own in words.items():
        if not RAW.isdisjoint(own) and set(own) - RAW - SCALED in scaled:
            reasons[name] = "the raw form of another column"
    rest = {name: value for name, value in largest.items() if name not in reasons}
    usual = max(100, 3 * statistics.median_low(rest.values() or [0]))
    return reasons | {name: OUTSIZED for name, value in rest.items() if usual < value < math.inf}
