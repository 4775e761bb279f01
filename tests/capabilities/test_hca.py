import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles
from sklearn.linear_model import LinearRegression

from benchmarks.hierarchy import KINDS, draw
from cfinterp import InputError, capabilities
from cfinterp.capabilities.search import search

BASES = ["llama-3-8b", "llama-3.1-8b", "qwen2.5-7b", "qwen2.5-14b"]


@pytest.fixture(scope="module")
def truth():
    return capabilities.synthetic(5000)


@pytest.fixture(scope="module")
def fitted(truth):
    return capabilities.fit(truth.table)


@pytest.mark.parametrize(("bases", "method"), [(4, "exhaustive"), (12, "heuristic")])
def test_exact_inputs_give_mic_zero_and_the_true_orders(bases, method):
    random = np.random.default_rng(0)
    exact = np.tril(random.normal(size=(bases, 3, 3)) + 2 * np.eye(3)) @ random.normal(size=(3, 6))
    shuffles = np.array([random.permutation(3) for _ in range(bases)])
    found = search(np.take_along_axis(exact, shuffles[..., None], 1))
    assert found.method == method and found.inexactness.max() < 1e-12 < found.runner_up
    assert np.array_equal(found.orders, shuffles.argsort(1))
    assert search(random.normal(size=(bases, 3, 6))).inexactness.max() > 0.01


@pytest.mark.parametrize("sources", ["laplace", "uniform"])
@pytest.mark.parametrize("seed", range(5))
def test_a_known_hierarchy_is_recovered(sources, seed):
    truth = capabilities.synthetic(5000, sources=sources, seed=seed)
    fitted = capabilities.fit(truth.table)
    assert truth.cosines(fitted).min() >= 0.999
    for graph, found, x in zip(
        truth.weights, fitted.sources, fitted.groups.scores.values(), strict=True
    ):
        likeness = np.corrcoef((np.eye(3) - graph) @ truth.unmixing @ x.T, found @ x.T)[:3, 3:]
        assert np.abs(likeness).argmax(1).tolist() == [0, 1, 2]
    assert np.abs(truth.true_weights(fitted) - fitted.weights).mean() < 0.03


def test_edges_and_interventions_equal_regressions(fitted):
    z, x = fitted.scores.loc["base 2"].to_numpy(), fitted.groups.scores["base 2"]
    z, x = z - z.mean(0), x - x.mean(0)
    assert fitted.weights[1, 2, :2] == pytest.approx(
        np.linalg.lstsq(z[:, :2], z[:, 2])[0], abs=0.08
    )
    # The root has no confounder, so intervening on it is the same as observing it.
    assert fitted.intervene(0, 2.0).loc["base 2"].tolist() == pytest.approx(
        2 * z[:, 0] @ x / (z[:, 0] @ z[:, 0]), abs=0.15
    )
    assert fitted.intervene(2).loc["base 2"] @ fitted.unmixing.T == pytest.approx(
        [0, 0, 1], abs=1e-9
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        fitted.factors = ()


def test_a_true_order_is_stable_and_a_gaussian_one_is_not(fitted):
    found = capabilities.stability(fitted, 10)
    assert (
        found.survival >= 0.9
        and found.gap > 0
        and (found.edges["high"] - found.edges["low"]).max() < 0.5
    )
    assert capabilities.sensitivity(fitted)["base"].tolist() == fitted.bases
    with pytest.warns(UserWarning) as caught:
        blurred = capabilities.fit(capabilities.synthetic(200, 2, sources="gaussian").table)
    assert any("look Gaussian" in str(each.message) for each in caught)
    assert capabilities.stability(blurred, 10).survival < 0.9


def test_subspace_distances_agree_with_scipy():
    random = np.random.default_rng(0)
    data = {name: random.laplace(size=(500, 6)) @ random.normal(size=(6, 6)) for name in "ab"}
    tops = [np.linalg.eigh(np.cov(x.T))[1][:, -3:] for x in data.values()]
    expected = 1 - np.cos(subspace_angles(*tops)).mean()
    table = capabilities.subspace_distances(capabilities.fit(data))
    assert table["distance"].tolist() == pytest.approx([0, expected, expected, 0], abs=1e-9)


def test_a_scaling_law_is_recovered_and_a_line_is_flagged():
    random = np.random.default_rng(0)
    x, tuned, noise = (
        random.uniform(0, 4, 200),
        random.random(200) < 0.5,
        random.normal(0, 0.5, 200),
    )
    table = pd.DataFrame(
        {
            "compute": x,
            "tuned": tuned,
            "s": 50 / (1 + np.exp(-2 * (x - 2.5))) + 5 + 3 * tuned + noise,
            "e": np.exp(x) + noise,
        }
    )
    laws = capabilities.scaling_laws(table, ["s", "e"])
    assert laws.loc[0, ["L", "k", "x0", "b", "c"]].tolist() == pytest.approx(
        [50, 2, 2.5, 5, 3], rel=0.05
    )
    assert laws["identified"].tolist() == [True, False]
    midpoint = capabilities.scaling_curve(laws.iloc[0], [2.5], tuned=True)
    assert midpoint == pytest.approx([25 + 5 + 3], abs=0.3)
    table.loc[0, "compute"] = -np.inf  # the logarithm of an unknown size, entered as 0
    assert capabilities.scaling_laws(table, ["s"])["rows"].item() == 199
    assert capabilities.scaling_laws(table[tuned], ["s"])["c"].isna().all()


def test_the_leaderboard_gives_the_known_figures(test_data):
    table = capabilities.read_table(
        test_data / "leaderboard/open_llm_leaderboard_v2.csv", "Identified base model"
    )
    fitted = capabilities.fit(table.scores, bases=BASES)
    assert 0.036 < fitted.mic < 0.040 and fitted.factors == ("MMLU-PRO", "IFEval", "MATH Lvl 5")
    known = [1.72, 0.48, 0.14, 0.44, 0.46, 0.18, 0.93, 0.58, 0.47, 0.62, 0.50, 0.42]
    assert fitted.edges["weight"].tolist() == pytest.approx(known, abs=0.01)
    assert capabilities.fit(table.scores, bases=BASES, limit=0).mic == pytest.approx(fitted.mic)
    assert capabilities.stability(fitted, 20).survival < 0.5 and not fitted.cautions
    laws = capabilities.scaling_laws(table.scaling, ["BBH", "GPQA", "MUSR"])
    assert laws["r2"][0] == pytest.approx(0.572, abs=0.001) and laws["identified"].tolist() == [
        True,
        False,
        False,
    ]


def test_refusals(truth):
    table = truth.table
    for data, options, message in (
        (table, {"bases": ["base 1"]}, "two or more"),
        (table[:5010], {}, "base 2 has 10 complete rows"),
        (table, {"factors": 7}, "7 factors need at least as many benchmarks"),
        (table, {"factors": 4}, "fewer than 4 directions"),
        (table, {"bases": ["base 1", "bass 2"]}, "Did you mean 'base 2'"),
    ):
        with pytest.raises(InputError, match=message):
            capabilities.fit(data, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_the_verdict_is_positive_only_on_a_hierarchy(kind):
    found = [capabilities.stability(capabilities.fit(draw(kind, 500, s)), 10) for s in (0, 1)]
    assert [each.supported for each in found] == [kind == "hierarchy"] * 2


def test_independent_factors_of_different_sizes_show_no_hierarchy():
    random = np.random.default_rng(0)
    loadings = np.eye(3, 6) + random.uniform(0, 0.3, (3, 6))
    data = {
        base: random.laplace(size=(300, 3)) * random.uniform(0.4, 2.5, 3) @ loadings
        for base in range(4)
    }
    assert capabilities.stability(capabilities.fit(data), 10).evidence.differ_p > 0.1


@pytest.mark.filterwarnings("ignore")
def test_copies_of_one_base_and_a_single_factor_show_no_hierarchy():
    data = draw("hierarchy", 200, 0)
    for fitted in (capabilities.fit({"a": data[0], "b": data[0]}), capabilities.fit(data, 1)):
        assert capabilities.stability(fitted, 10).p_value == 1


def test_r2_is_that_of_the_reported_factor():
    random = np.random.default_rng(0)
    data = {k: random.laplace(size=(300, 6)) @ random.normal(size=(6, 6)) for k in "abcd"}
    with pytest.warns(UserWarning) as caught:
        fitted = capabilities.fit(data)
    assert any("The fit is poor" in str(each.message) for each in caught)
    x, z = np.concatenate(list(data.values())), fitted.scores.to_numpy()
    for i, name in enumerate(fitted.factors):
        design = np.column_stack([x[:, int(name)], z[:, :i]])
        expected = LinearRegression().fit(design, z[:, i]).score(design, z[:, i])
        assert fitted.r2[i] == pytest.approx(expected) and expected < 0.999


def test_factors_that_are_one_are_named(fitted):
    assert fitted.cautions == []
    close = np.array([[1, 0, 0], [0, 1, 0], [0, 1, 0.01]]) @ fitted.unmixing
    for change in ({"unmixing": close}, {"factors": ("test 1", "test 2", "test 2")}):
        [caution] = dataclasses.replace(fitted, **change).cautions
        assert "nearly the same" in caution


def test_metadata_in_a_data_frame_is_no_benchmark(truth, fitted):
    table = truth.table.assign(train_flops=np.nan, NumParams=7.0)
    with pytest.warns(UserWarning, match="train_flops.*NumParams"):
        assert np.array_equal(capabilities.fit(table).weights, fitted.weights)


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (1, 1e6)])
def test_units_change_no_edge(truth, fitted, scale, shift):
    data = {base: x * scale + shift for base, x in fitted.groups.scores.items()}
    np.testing.assert_allclose(capabilities.fit(data).weights, fitted.weights, atol=0.01)


def test_what_a_fit_leaves_out_or_cannot_see_is_named(truth):
    table = truth.table[::10]
    for change, words in (
        ({"base": table["base"].where(table.index >= 50)}, "5 rows have no base"),
        ({"test 6": table["test 6"].astype(str)}, r"test 6 \(numbers stored as text"),
        ({"test 6": table["test 6"] / 100}, "The spread of test 6"),
    ):
        with pytest.warns(UserWarning, match=words):
            capabilities.fit(table.assign(**change))


def test_compute_that_is_no_logarithm_is_refused():
    table = pd.DataFrame(
        {"compute": np.geomspace(1e20, 1e24, 20), "tuned": False, "BBH": range(20)}
    )
    with pytest.raises(InputError, match="logarithm"):
        capabilities.scaling_laws(table, "BBH")
