"""From each test unit's right answers to the mediated measurements and their verdicts."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import special
from torch import Tensor

from cfinterp.stats import ratio_interval

KEYS = ["site", "layer", "head", "measurement", "steps", "probe", "target"]

Hits = dict[tuple[Any, ...], tuple[Float[Tensor, "unit _version"], Float[Tensor, " unit"]]]
"""By `KEYS`: each test unit's right answers under each version of the labels, and its rows."""


def compare(hits: Hits, version: int, other_model: Hits | None, seed: int) -> pd.DataFrame:
    """The true labels against one baseline's; and against a model trained on that baseline."""
    own, count = (torch.stack(part, 1) for part in zip(*hits.values(), strict=True))
    true, other = own[..., 0], own[..., version]
    accuracies = {"accuracy": true, "baseline_accuracy": other}
    differences = {"mediated": true - other}
    if other_model is not None:
        crossed, matched = torch.stack([other_model[key][0] for key in hits], 1).unbind(-1)
        accuracies |= {"twin_accuracy": crossed, "twin_baseline_accuracy": matched}
        differences |= {
            "effect": true - crossed,
            "as_learnable": matched - true,
            "as_readable": other - crossed,
        }
    columns = {name: sums.sum(0) / count.sum(0) for name, sums in accuracies.items()}
    for name, sums in differences.items():
        prefix = "" if name == "mediated" else f"{name}_"
        value, low, high = ratio_interval(sums, count, seed).clamp(-1, 1)
        spread = (sums - value * count).square().sum(0).sqrt() / count.sum(0)
        columns |= {name: value, f"{prefix}low": low, f"{prefix}high": high, f"_{name}": spread}
    columns["_units"] = (count > 0).sum(0)
    figures = {name: column.double().numpy() for name, column in columns.items()}
    return pd.DataFrame(list(hits), columns=KEYS).assign(**figures)


def judge(table: pd.DataFrame, margin: float) -> pd.DataFrame:
    """Bonferroni's bounds, from standard errors over groups: a bootstrap has no tails that far out."""

    def bounds(name: str) -> tuple[pd.Series, pd.Series]:
        level = 1 - 0.025 / max(table[name].count(), 1)
        reach = special.stdtrit(table["_units"] - 1, level) * table[f"_{name}"]
        return table[name] - reach, table[name] + reach

    low, high = bounds("mediated")
    table["verdict"] = np.select([low > margin, high < -margin], ["positive", "negative"], "none")
    if "effect" in table:
        (low, high), (low_too, high_too) = bounds("as_learnable"), bounds("as_readable")
        cases = [np.minimum(high, high_too) < -margin, np.minimum(low, low_too) > -margin]
        verdicts = pd.Series(np.select(cases, ["invalid", "valid"], "undecided"))
        table["validity"] = verdicts.where(table["effect"].notna(), math.nan)
    table.insert(len(KEYS), "baseline", table.pop("baseline"))
    return table.drop(columns=[name for name in table if name.startswith("_")])
