import math

import numpy as np
import pytest
import scipy.stats
import torch

from cfinterp.devices import seeded
from cfinterp.stats import estimate, mean_interval, ratio_interval


def test_intervals_agree_with_scipys_percentile_bootstrap():
    top, bottom = torch.rand(2, 400, generator=seeded(0)) ** 3
    theirs = scipy.stats.bootstrap(
        (top, bottom),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    assert ratio_interval(top, bottom)[1:].tolist() == pytest.approx(
        theirs.confidence_interval, abs=0.02
    )


def test_the_interval_of_a_mean_covers_it_95_times_in_100():
    _, low, high = mean_interval(torch.randn(200, 1000, generator=seeded(0)))
    assert ((low < 0) & (high > 0)).float().mean() == pytest.approx(0.95, abs=0.025)


def test_what_is_undefined_is_not_zero():
    assert math.isnan(estimate(mean_interval(torch.ones(1))).low)
    assert format(estimate(ratio_interval(torch.ones(5), torch.zeros(5)))) == "undefined"
