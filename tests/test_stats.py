import math
import pickle

import numpy as np
import pytest
import scipy.stats
import torch

import cfinterp
from cfinterp import stats, tasks
from cfinterp.devices import seeded
from cfinterp.stats import estimate, mean_interval, ratio_interval


def covers(interval, truth):
    return ((interval[1] <= truth) & (truth <= interval[2])).double().mean().item()


def test_the_bootstrap_agrees_with_scipys():
    top, bottom = torch.rand(2, 400, generator=seeded(0)) ** 3
    theirs = scipy.stats.bootstrap(
        (top, bottom),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    ours = stats.bootstrap(torch.div, top, bottom)
    assert ours[1:].tolist() == pytest.approx(theirs.confidence_interval, abs=0.02)


@pytest.mark.parametrize("scale", [1e-12, -1.0, 1e12])
def test_a_ratios_interval_equals_a_plain_loop(scale):
    top, bottom = torch.randn(2, 40, generator=seeded(0)).double().exp().numpy()

    def ratio(rows):
        value = top[rows].sum() / bottom[rows].sum()
        return value, np.linalg.norm(top[rows] - value * bottom[rows]) / bottom[rows].sum()

    value, error = ratio(np.arange(40))
    picks = torch.randint(40, (1000, 40), generator=seeded("bootstrap", 0, 0)).numpy()
    values, errors = np.transpose([ratio(rows) for rows in picks])
    ends = np.sort([values, value - error * (values - value) / errors])
    expected = np.sort(np.array([value, ends[:, 24].min(), ends[:, -25].max()]) / scale)
    found = ratio_interval(torch.tensor(top), torch.tensor(bottom * scale))
    assert found[[1, 0, 2]].tolist() == pytest.approx(expected, rel=1e-4)


def test_many_figures_at_once_equal_each_alone():
    top, bottom = torch.rand(2, 30, 3, 200, generator=seeded(0))
    for shared in (bottom, bottom[..., 0], bottom[:, 0, 0]):
        own = shared[(slice(None), 2, 199)[: shared.ndim]]
        alone = ratio_interval(top[:, 2, 199], own)
        torch.testing.assert_close(ratio_interval(top, shared)[:, 2, 199], alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("size", "least"), [(32, 0.89), (512, 0.93)])
def test_means_and_ratios_of_regression_errors_are_covered(size, least):
    task = tasks.Regression()
    batch = task.sample(20_000, n=12)
    bayes, blind = ((p - batch.targets)[:, 0] ** 2 for p in task.references(batch).values())
    picks = torch.randint(len(batch), (size, 2000), generator=seeded(0))
    assert least < covers(mean_interval(bayes[picks]), bayes.mean()) < 0.98
    assert least < covers(ratio_interval(bayes[picks], blind[picks]), bayes.sum() / blind.sum())
    if size == 32:  # which the percentile interval fails
        plain = stats.bootstrap(torch.div, bayes[picks], torch.ones(size, 1))
        assert covers(plain, bayes.mean()) < 0.86


@pytest.mark.parametrize("hits", [0, 1, 17, 20])
def test_a_proportion_has_the_exact_binomial_interval(hits):
    right, exact = torch.arange(20) < hits, scipy.stats.binomtest(hits, 20).proportion_ci()
    assert mean_interval(right).tolist() == pytest.approx([hits / 20, *exact])
    # Ten copies of each trial hold no more evidence, and zeros that are no proportion stay exact.
    copied = stats.proportion_interval(10 * right, torch.full((20,), 10))
    assert copied[1:].tolist() == pytest.approx(exact)
    assert mean_interval(right.float())[2] == pytest.approx(exact.high if hits else 0)


def test_a_proportion_of_correlated_trials_is_covered():
    random = np.random.default_rng(0)
    hits = torch.tensor(random.binomial(15, random.beta(4.5, 0.5, (32, 2000))))
    assert 0.91 < covers(stats.proportion_interval(hits, torch.full((32,), 15)), 0.9) < 0.98


def test_the_median_is_covered_where_there_is_no_mean():
    values = torch.empty(32, 2000).cauchy_(generator=seeded(0))
    found = stats.median_interval(values)
    assert found[0].tolist() == pytest.approx(np.median(values, 0), abs=1e-6)
    assert 0.95 < covers(found, 0) < 0.99 and stats.median_interval(values[:5, 0])[1].isnan()


def test_a_fragile_mean_says_so():
    even = torch.rand(200, generator=seeded(0))
    assert stats.caveat(even) == "" and "fewer than 32" in stats.caveat(even[:8])
    spiked = torch.cat([even[1:], torch.tensor([100.0])])
    figure = pickle.loads(pickle.dumps(estimate(mean_interval(spiked), stats.caveat(spiked))))
    assert "largest 2 of 200" in repr(figure) and f"{np.median(spiked):.3g}" in figure.caveat
    assert len(figure) == 3 and figure.low > 0


def test_trajectory_errors_come_with_robust_figures():
    run = cfinterp.load("sde")
    with pytest.warns(UserWarning, match="The median is"):
        figures = run.evaluate(24, n=10)
    batch = run.task.sample(24, n=10)
    ours, theirs = (
        (((p - batch.targets).square().mean(-1) * batch.weights).sum((1, 2)) / batch.total_weights)
        for p in (run.model.read_unhooked(batch), run.task.references(batch)["factual_increment"])
    )
    assert figures["error_median"].value == pytest.approx(ours.quantile(0.5).item(), rel=1e-3)
    assert figures["beats_factual_increment"].value == pytest.approx((ours < theirs).sum() / 24)


def test_what_is_undefined_is_not_zero():
    assert math.isnan(estimate(mean_interval(torch.ones(1))).low)
    assert format(estimate(ratio_interval(torch.ones(5), torch.zeros(5)))) == "undefined"
    assert mean_interval(torch.tensor([1, math.nan, 2])).isnan().all()
    assert mean_interval(torch.full((9,), 0.25)).tolist() == [0.25] * 3


def test_an_offset_moves_an_interval_and_nothing_else():
    values = torch.randn(50, generator=seeded(0)).double()
    torch.testing.assert_close(
        mean_interval(values + 1e9) - 1e9, mean_interval(values), atol=1e-4, rtol=0
    )


def test_units_stay_on_the_first_axis_and_impossible_input_is_refused():
    top, bottom = torch.rand(5, generator=seeded(0)), torch.rand(5, 5, generator=seeded(1))
    torch.testing.assert_close(ratio_interval(top, bottom)[:, 1], ratio_interval(top, bottom[:, 1]))
    with pytest.raises(cfinterp.InputError, match="hits ≤ trials"):
        stats.proportion_interval(top + 1, top)


def test_each_figure_gets_the_interval_that_it_would_have_alone():
    x = torch.randn(64, generator=seeded(0))
    columns = [x, (x > 0).float(), 3 * (x > 0).float()]
    alone = torch.stack([mean_interval(each) for each in columns], 1)
    assert torch.allclose(mean_interval(torch.stack(columns, 1)), alone, atol=1e-5)
    no_hits = mean_interval(torch.zeros(20, dtype=torch.long))
    assert no_hits.tolist() == pytest.approx([0, 0, 1 - 0.025 ** (1 / 20)])


def test_hits_that_round_above_their_trials_keep_an_interval():
    trials = torch.full((40,), 10.0)
    exact = stats.proportion_interval(trials, trials)
    torch.testing.assert_close(stats.proportion_interval(trials + 1e-6, trials), exact)
