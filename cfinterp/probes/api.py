"""The two ways to fit probes: for their table of scores, or to keep them."""

from collections.abc import Mapping, Sequence
from typing import Any, Never

import pandas as pd

from cfinterp.devices import Device
from cfinterp.options import build
from cfinterp.probes.bank import Bank, FittedProbe
from cfinterp.probes.evaluation.experiment import Experiment, Options
from cfinterp.probes.evaluation.metrics import ProbeMetric
from cfinterp.probes.evaluation.table import probe_table
from cfinterp.probes.fitters.base import Probe
from cfinterp.probes.inputs.controls import Control


def fit(
    features: Any,
    targets: Mapping[str, Any],
    *,
    probe: str | Probe | Sequence[str | Probe] | None = None,
    metrics: str | ProbeMetric | Sequence[str | ProbeMetric] | None = None,
    groups: Any = None,
    types: Any = None,
    control: Control = "auto",
    split: Any = (0.6, 0.2, 0.2),
    select: bool = True,
    validation: bool = False,
    complexity_bound: float | None = None,
    model: str = "model",
    seed: int = 0,
    device: Device | None = None,
    **misspelt: Never,
) -> pd.DataFrame:
    """Probe every site for every target, and score each probe on held-out rows beside a control.

    Args:
        features: Collected or streamed activations, a dict of [rows, dim] arrays, or one array.
        targets: Labels by name, one for each row or prompt, matched by position. Floats are
            regressed on; integers and texts are classes. Rows with the label -100 are left out.
        probe: Names or settings. By default ridge for real values and logistic for classes.
        metrics: Names or instances. By default R² for real values and accuracy for classes.
        groups: Each row's sequence or sentence, which stays within one part of the split. By
            default its prompt, or for arrays the row itself.
        types: Each row's word type, which turns the automatic control into a control task.
        control: The kind of control, None, or your own labels for each target.
        split: The shares of the groups, or each row's part: "train", "validation" or "test".
        select: Keep each kind of probe's best setting on the validation rows. False keeps them all.
        validation: Add a column `validation`, with the score on the validation rows. Choose the best
            site by it, since the highest of many test scores is too high.
        complexity_bound: The hypervolume's bound. By default the largest complexity of the probes.
        model: The table's `model` column.
        seed: Seeds the split, the controls, the training and the intervals.
        device: Where to fit. By default where the features are.
        **misspelt: Any other keyword is refused, with the nearest one suggested.

    Returns:
        One row for each target, site, probe and metric, with the `score`, its 95% interval over
        test groups in `low` and `high`, and the `control`'s score.

    Example:
        >>> import numpy as np
        >>> from cfinterp import probes
        >>> x = np.random.default_rng(0).normal(size=(500, 8))
        >>> table = probes.fit(x, {"sum": x[:, 0] + x[:, 1]})
        >>> bool(table["score"][0] > 0.99 and table["control"][0] < 0.1)
        True
    """
    given = {k: v for k, v in locals().items() if k in Options.__annotations__}
    experiment = Experiment(features, targets, build(Options, given | misspelt, "option"))
    return probe_table(experiment, validation=validation)


def fit_bank(features: Any, targets: Mapping[str, Any], **options: Any) -> Bank:
    """Fit probes as `fit` does, and keep them to use again.

    Args:
        features: As for `fit`.
        targets: As for `fit`.
        **options: Any keyword of `fit` but `validation`.

    Returns:
        The probes, with their table.

    Example:
        >>> import numpy as np
        >>> from cfinterp import probes
        >>> x = np.random.default_rng(0).normal(size=(500, 2))
        >>> bank = probes.fit_bank(x, {"side": np.where(x[:, 0] > 0, "right", "left")})
        >>> bank.get("side").predict([[-2.0, 0.0], [2.0, 0.0]]).tolist()
        ['left', 'right']
    """
    experiment = Experiment(features, targets, build(Options, options, "option"))
    kept = [fitted.one(i, j) for fitted, i, j in experiment.members]
    for each in kept:
        if (origin := experiment.features.origins.get(each.sites[0])) is not None:
            each.frame["origin"] = origin.clone()
    return Bank(probe_table(experiment), tuple(map(FittedProbe, kept)))
