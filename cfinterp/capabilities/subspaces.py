"""Whether bases vary along the same few directions, as HCA assumes."""

import numpy as np
import pandas as pd

from cfinterp.capabilities.hca import Hierarchy


def subspace_distances(hierarchy: Hierarchy) -> pd.DataFrame:
    """Measure how far apart the bases' top principal subspaces are.

    Args:
        hierarchy: What `fit` returned. Each subspace has as many dimensions as it has factors.

    Returns:
        One row for each `base` and `other`. The `distance` is 1 minus the mean cosine of the
        principal angles, and `explained` is the share of `base`'s variance in its own subspace.
    """
    count, tops, explained = len(hierarchy.factors), {}, {}
    for base, x in hierarchy.groups.scores.items():
        _, sizes, directions = np.linalg.svd(x - x.mean(0), full_matrices=False)
        tops[base], explained[base] = (
            directions[:count],
            (sizes[:count] ** 2).sum() / (sizes**2).sum(),
        )
    rows = [
        (
            base,
            other,
            max(0, 1 - np.linalg.svd(ours @ theirs.T, compute_uv=False).mean()),
            explained[base],
        )
        for base, ours in tops.items()
        for other, theirs in tops.items()
    ]
    return pd.DataFrame(rows, columns=["base", "other", "distance", "explained"])
