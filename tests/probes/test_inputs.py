"""Ordinary inputs give the right score, or a warning or refusal that names the cause."""

import dataclasses
import importlib
import inspect

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from sklearn.metrics import r2_score

from cfinterp import InputError, probes
from cfinterp.activations import Activations
from cfinterp.probes.evaluation.metrics import R2
from cfinterp.probes.evaluation.scoring import interval
from cfinterp.stats import bootstrap

pytestmark = pytest.mark.filterwarnings("error")
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 5))
VALUES, CLASSES = X[:, 0] + 0.3 * RANDOM.normal(size=400), X[:, :3].argmax(1)
BOTH = {"y": VALUES, "c": CLASSES}
PART = np.array(["train"] * 240 + ["validation"] * 80 + ["test"] * 80)
FIGURES = ["score", "low", "high", "control"]


def test_the_signature_of_fit_is_its_options():
    own = inspect.signature(probes.fit).parameters.values()
    keywords = {each.name: each.default for each in own if each.kind is each.KEYWORD_ONLY}
    assert keywords == dataclasses.asdict(probes.Options()) | {"validation": False}
    assert importlib.import_module("cfinterp.probes.mlp").MLP is probes.MLP


@pytest.mark.parametrize("kind", [int, object])
def test_rows_labelled_minus_100_are_left_out(kind):
    kept = np.arange(400) % 3 > 0
    labels = np.where(kept, CLASSES, -100).astype(kind)
    with pytest.warns(UserWarning, match="134 rows of 'c' have the label -100"):
        table = probes.fit(np.where(kept[:, None], X, np.nan), {"c": labels})
    pd.testing.assert_frame_equal(table, probes.fit(X[kept], {"c": CLASSES[kept]}))


def test_minus_100_among_positions_and_in_mediation():
    tags, mask = torch.tensor(CLASSES).view(100, 4).clone(), torch.ones(100, 4, dtype=torch.bool)
    tensors = {("resid_post", 0): torch.tensor(X).float().view(100, 4, 5)}
    tags[:, 0], shorter = -100, mask.index_fill(1, torch.tensor(0), False)
    arguments = {"c": tags}, {"b": {"c": tags.roll(1, 0)}}, np.arange(100) < 50

    def both(mask):
        acts, linear = Activations(tensors, mask), {"linear": probes.Logistic(1.0)}
        return probes.fit(acts, {"c": tags}), probes.mediate(acts, *arguments, probes=linear)

    with pytest.warns(UserWarning, match="-100"):
        marked = both(mask)
    for found, expected in zip(marked, both(shorter), strict=True):
        pd.testing.assert_frame_equal(found, expected)


def test_duplicates_across_the_split_are_named():
    copies, origin = {"a": np.tile(X[:100], (4, 1))}, np.arange(400) % 100
    with pytest.warns(UserWarning, match="duplicates of training"):
        probes.fit(copies, {"c": CLASSES[origin]})
    assert len(probes.fit(copies, {"c": CLASSES[origin]}, groups=origin)) == 1
    assert len(probes.fit({"distinct": X} | copies, {"c": CLASSES})) == 2


@pytest.mark.parametrize(
    ("labels", "words", "metric"),
    [
        (CLASSES * 1.0, "whole numbers as floats", "r2"),
        (np.eye(3)[CLASSES], "whole numbers as floats", "r2"),
        (np.array(["a", "A ", "b"])[CLASSES], "'A ' and 'a'", "accuracy"),
        (np.array([1, "1", 2], object)[CLASSES], "differ only in spelling", "accuracy"),
    ],
)
def test_doubtful_labels_are_named(labels, words, metric):
    with pytest.warns(UserWarning, match=words):
        assert probes.fit(X, {"c": labels})["metric"].item() == metric


def test_numbers_in_an_object_column_are_real_values():
    assert probes.fit(X, {"y": pd.Series([1, *VALUES[1:]], dtype=object)})["metric"].item() == "r2"


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
@pytest.mark.parametrize("probe", [None, probes.MLP((8,), epochs=3)])
def test_offsets_change_no_score(wrap, probe, tmp_path):
    x, targets = wrap(X + np.array([1e9, 0, -1e7, 0, 0])), BOTH | {"y": wrap(VALUES + 1e9)}
    bank = probes.fit_bank(x, targets, probe=probe, split=PART)
    expected = probes.fit(X, BOTH, probe=probe, split=PART)
    np.testing.assert_allclose(bank.table[FIGURES], expected[FIGURES], atol=1e-4)
    bank.save(tmp_path / "bank")
    predicted = probes.load(tmp_path / "bank").get("y").predict(x[320:])
    assert r2_score(VALUES[320:], predicted - 1e9) == pytest.approx(expected["score"][0], abs=1e-4)


def test_what_float32_cannot_hold_is_refused():
    masked = np.ma.masked_equal(CLASSES, 0), np.ma.masked_less(X, -2)
    for x, labels, message in (
        (X * 1e-25, CLASSES, "Rescale"),
        (X * 1e25, CLASSES, "Rescale"),
        (X, masked[0], "masked"),
        (masked[1], CLASSES, "masked"),
    ):
        with pytest.raises(InputError, match=message):
            probes.fit(x, {"c": labels})


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_nothing(context):
    kinds = ["logistic", probes.MLP((4,), epochs=2)]
    with context():
        inside = probes.fit(torch.tensor(X), {"c": torch.tensor(CLASSES)}, probe=kinds)
    pd.testing.assert_frame_equal(inside, probes.fit(X, {"c": CLASSES}, probe=kinds))


def test_a_perfect_accuracy_has_the_binomial_interval():
    row = probes.fit(X + 20 * (CLASSES == 0)[:, None], {"c": CLASSES == 0}, split=PART).iloc[0]
    exact = scipy.stats.binomtest(80, 80).proportion_ci()
    assert row[FIGURES[:3]].tolist() == pytest.approx([1, *exact])


def test_a_bank_reads_what_it_was_fitted_on(tmp_path):
    features = {("resid", np.int64(2)): X[:, ::-1], "other": X.astype(">f4")}
    probes.fit_bank(features, BOTH).save(tmp_path / "bank")
    for probe, x in zip(
        probes.load(tmp_path / "bank").probes, [*features.values()] * 2, strict=True
    ):
        assert np.array_equal(probe.predict(features), probe.predict(x.tolist()))


def test_input_dropout_shrinks_a_linear_probe_as_theory_says():
    """For least squares on unit features, dropping a share p is a ridge penalty of p / (1 - p)."""
    settings = [probes.MLP((), input_dropout=p, epochs=150, lr=0.02) for p in (0.0, 0.5)]
    table = probes.fit(X, {"y": X[:, 0]}, probe=settings, split=PART, select=False)
    assert table["score"].tolist() == pytest.approx([1, 0.75], abs=0.08)
    assert ["input_dropout" in setting for setting in table["setting"]] == [False, True]


def test_other_spellings_of_the_options_give_the_same_table():
    plain = probes.fit(X, {"0": CLASSES}, control={"0": CLASSES[::-1]})
    other = probes.fit(X, {0: CLASSES}, control={0: CLASSES[::-1]}, split=np.array([0.6, 0.2, 0.2]))
    pd.testing.assert_frame_equal(plain, other)
    mixed = np.array([1, "a", 2.5], object)[CLASSES]
    assert {*probes.fit_bank(X, {"c": mixed}).get().predict(X)} == {1, "a", 2.5}


def test_inputs_that_gave_a_wrong_score_or_an_obscure_error_are_refused():
    for x, targets, options, message in (
        (X, {"y": VALUES * 1e-50}, {}, "Rescale"),
        (X, {"y": VALUES * 1e50}, {}, "Rescale"),
        (X, {"y": VALUES * 1j}, {}, "complex"),
        (X, {1: VALUES, "1": CLASSES}, {}, "one name"),
        (X, BOTH, {"split": (0.8, 0.2)}, "three shares"),
        (torch.tensor(X).to_sparse(), BOTH, {}, "sparse"),
    ):
        with pytest.raises(InputError, match=message):
            probes.fit(x, targets, **options)


def test_mediation_names_duplicates_and_keeps_the_name_all():
    labels, bound = {"c": np.tile(CLASSES[:100], 4)}, np.arange(400) < 200
    given = np.tile(X[:100], (4, 1)), labels, {"b": {"c": CLASSES}}, bound
    with pytest.warns(UserWarning, match="duplicates of training"):
        probes.mediate(*given, probes={"linear": probes.Logistic(1.0)})
    with pytest.raises(InputError, match="Rename that range"):
        probes.mediate(*given, ranges={"all": bound})


@pytest.mark.parametrize("channels", [1, 2])
def test_r2_is_covered_where_errors_have_heavy_tails(channels):
    random, noise = np.random.default_rng(0), np.array([0.3, 1.0])[:channels]
    signal, errors, sizes = torch.tensor(random.normal(size=(3, 32, 1, 1000, channels)))
    labels = signal + errors * sizes * torch.tensor(noise)
    terms, truth = R2().terms(signal, labels), np.mean(1 / (1 + noise**2))
    studentised, percentile = (
        ((low <= truth) & (truth <= high)).double().mean().item()
        for _, low, high in (interval(R2(), [*terms], 0), bootstrap(R2().value, *terms))
    )
    assert 0.9 < studentised < 0.98 and (channels > 1 or percentile < 0.9)


def test_minus_100_as_text_and_among_real_values():
    kept = np.arange(400) % 3 > 0
    with pytest.warns(UserWarning, match="134 rows of 'c' have the label -100"):
        bank = probes.fit_bank(X, {"c": np.where(kept, CLASSES, -100).astype(str)})
    assert bank.get().classes == ("0", "1", "2")
    with pytest.warns(UserWarning, match="-100, which is regressed on"):
        probes.fit(X, {"y": np.where(kept, VALUES, -100)})


def test_labels_for_other_positions_than_the_features_are_named():
    x = torch.tensor(X).float().view(100, 4, 5)
    acts = Activations({("resid_post", 0): x}, torch.ones(100, 4, dtype=torch.bool), "all")
    for labels in (x[:, 1:, 0], x[:, 1:, :2]):
        with pytest.warns(UserWarning, match="one vector for each prompt"):
            probes.fit(acts, {"y": labels})
    assert probes.fit(acts, {"y": x[..., 0]})["score"][0] > 0.99
    assert probes.fit(acts, {"y": x[:, :1, :3]})["score"][0] < 0.5


def test_a_quantity_that_reaches_minus_100_keeps_its_rows():
    def fitted(values):
        with pytest.warns(UserWarning) as said:
            return probes.fit(X, {"y": values})["score"][0], [str(each.message) for each in said]

    signs = np.sign(X[:, 0])
    score, said = fitted(100 * signs)
    assert score == pytest.approx(fitted(signs)[0], abs=1e-4)
    assert "-100, which is regressed on" in said[0]
    assert "have the label -100" in fitted(np.where(signs > 0, CLASSES, -100.0))[1][0]


def test_a_ratio_of_counts_may_pass_1():
    top, bottom = torch.tensor([2, 1, 3] * 20).view(-1, 1, 1), torch.ones(60, 1, 1)
    value, low, high = interval(probes.Metric(), [top, bottom], 0).flatten().tolist()
    assert 1 < low < value == pytest.approx(2) and high > 2
