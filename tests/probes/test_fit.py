import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import linear_model, metrics
from sklearn.preprocessing import StandardScaler

from cfinterp import InputError, hooks, probes
from cfinterp.devices import seeded
from cfinterp.models import adapter
from cfinterp.probes.evaluation.description_length import transmission
from cfinterp.probes.evaluation.metrics import hypervolume
from cfinterp.probes.inputs import features as feature_module
from cfinterp.probes.inputs.controls import with_control
from cfinterp.probes.inputs.labels import read_target
from cfinterp.probes.inputs.splits import make_split

ROWS = 600
PART = np.array(["train"] * 360 + ["validation"] * 120 + ["test"] * 120)
TRAIN, VALIDATION, TEST = (name == PART for name in ("train", "validation", "test"))


@pytest.fixture(scope="module")
def data():
    """Correlated features of unequal scale, with a real target and classes that depend on them."""
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(ROWS, 12))
    x = (hidden @ rng.normal(size=(12, 12)) * np.geomspace(0.01, 100, 12) + 3).astype(np.float32)
    real = hidden[:, :2] + rng.normal(size=(ROWS, 2))
    classes = (2 * hidden[:, :4] + rng.gumbel(size=(ROWS, 4))).argmax(1)
    return x, StandardScaler().fit(x[TRAIN]).transform(x.astype(float)), real, classes


def score(table, metric=None):
    return (table if metric is None else table[table["metric"] == metric])["score"].item()


@pytest.mark.parametrize("alpha", [0.01, 300.0])
def test_ridge_agrees_with_scikit_learn(data, alpha, monkeypatch):
    monkeypatch.setattr(feature_module, "CHUNK_ROWS", 97)
    x, scaled, real, classes = data
    bank = probes.fit_bank(x, {"y": real, "c": classes}, probe=probes.Ridge(alpha), split=PART)
    oracle = linear_model.Ridge(alpha).fit(scaled[TRAIN], real[TRAIN])
    np.testing.assert_allclose(bank.get("y").predict(x), oracle.predict(scaled), atol=1e-3)
    assert score(bank.table, "r2") == pytest.approx(
        oracle.score(scaled[TEST], real[TEST]), abs=1e-5
    )
    np.testing.assert_allclose(bank.get("y").directions, oracle.coef_ / x[TRAIN].std(0), rtol=1e-3)
    oracle = linear_model.RidgeClassifier(alpha).fit(scaled[TRAIN], classes[TRAIN])
    assert score(bank.table, "accuracy") == pytest.approx(oracle.score(scaled[TEST], classes[TEST]))


@pytest.mark.parametrize("c", [0.01, 10.0])
@pytest.mark.parametrize("count", [2, 4])
def test_logistic_agrees_with_scikit_learn(data, c, count):
    x, scaled, _, classes = data
    names = np.array(["noun", "verb", "=adj", "<b>"])[classes % count]
    bank = probes.fit_bank(
        x,
        {"tag": list(names)},
        probe=probes.Logistic(c),
        split=PART,
        metrics=["accuracy", "cross_entropy"],
    )
    oracle = linear_model.LogisticRegression(C=c, tol=1e-9, max_iter=5000).fit(
        scaled[TRAIN], names[TRAIN]
    )
    expected = oracle.predict_proba(scaled)
    np.testing.assert_allclose(bank.get().outputs(x).softmax(-1), expected, atol=0.01)
    assert (bank.get().predict(x) == oracle.predict(scaled)).mean() > 0.99
    bits = metrics.log_loss(names[TEST], expected[TEST]) / math.log(2)
    assert score(bank.table, "cross_entropy") == pytest.approx(bits, abs=2e-3)


def test_settings_are_chosen_on_validation_rows_alone(data):
    x, scaled, real, _ = data
    alphas = probes.Ridge().alpha
    fits = [linear_model.Ridge(alpha).fit(scaled[TRAIN], real[TRAIN, 0]) for alpha in alphas]
    best = alphas[np.argmax([each.score(scaled[VALIDATION], real[VALIDATION, 0]) for each in fits])]
    spoiled = np.where(TEST, -real[:, 0], real[:, 0])
    table = probes.fit(x, {"y": real[:, 0], "spoiled": spoiled}, split=PART)
    assert table["setting"].tolist() == [f"alpha={best:.3g}"] * 2
    assert table["score"][0] > 0.2 > 0 > table["score"][1]
    listed = probes.fit(x, {"y": real[:, 0]}, split=PART, probe=[probes.Ridge(a) for a in alphas])
    assert listed["setting"].item() == table["setting"][0]


def test_nuclear_probe_equals_a_plain_pytorch_loop(data):
    _, scaled, _, classes = data
    x, y = torch.tensor(scaled).float(), torch.tensor(classes)
    settings = [
        probes.Nuclear(penalty, epochs=40, batch_size=360, lr=0.02) for penalty in (0.0, 0.05)
    ]
    bank = probes.fit_bank(x, {"c": y}, probe=settings, split=PART, select=False)
    inputs = torch.nn.functional.pad(torch.nn.functional.normalize(x), (0, 1), value=1)
    for setting, found, size in zip(settings, bank.probes, bank.table["complexity"], strict=True):
        weight = (
            (2 * torch.rand(4, 13, generator=seeded("nuclear", 0)) - 1) / 12**0.5
        ).requires_grad_()
        optimizer, epochs = torch.optim.Adam([weight], 0.02), []
        for _ in range(40):
            bits = torch.nn.functional.cross_entropy(inputs[TRAIN] @ weight.T, y[TRAIN]) / math.log(
                2
            )
            optimizer.zero_grad()
            (bits + setting.penalty * torch.linalg.matrix_norm(weight, "nuc")).backward()
            optimizer.step()
            epochs.append(weight.detach().clone())
        best = min(
            epochs,
            key=lambda w: torch.nn.functional.cross_entropy(
                inputs[VALIDATION] @ w.T, y[VALIDATION]
            ),
        )
        torch.testing.assert_close(found.outputs(x), inputs @ best.T, atol=0.02, rtol=0)
        assert size == pytest.approx(torch.linalg.matrix_norm(best, "nuc").item(), rel=0.01)


@pytest.mark.parametrize(
    "options", [{"hidden": (24,)}, {"hidden": (24, 16), "batch_norm": True, "dropout": 0.1}]
)
def test_an_mlp_reads_what_a_linear_probe_cannot(options):
    x = torch.randn(1500, 3, generator=seeded(0))
    targets = {"xor": x[:, 0] * x[:, 1] > 0, "product": 100 + x[:, 0] * x[:, 1]}
    assert (
        probes.fit(x, targets, probe=probes.MLP(lr=0.02, epochs=40, **options))["score"] > 0.9
    ).all()
    assert (probes.fit(x, targets)["score"] < [0.65, 0.05]).all()


def test_training_together_equals_training_alone(data):
    x, _, _, classes = data
    settings = [probes.MLP((width,), epochs=5) for width in (3, 9)]
    together = probes.fit_bank(
        {"a": x[:, ::-1], "b": x}, {"c": classes}, probe=settings, select=False
    )
    alone = probes.fit_bank(x, {"c": classes}, probe=settings[0], control=None)
    torch.testing.assert_close(
        together.probes[2].outputs(x), alone.get().outputs(x), atol=1e-4, rtol=0
    )
    assert together.table["complexity"].tolist() == [3 * 13 + 4 * 4, 9 * 13 + 4 * 10] * 2


def test_the_best_epoch_is_restored():
    x = torch.randn(200, 60, generator=seeded(0))
    noise = {"c": torch.randint(2, (200,), generator=seeded(1))}
    overfit = probes.MLP(epochs=150, lr=0.003)
    table = probes.fit(
        x,
        noise,
        probe=overfit,
        metrics=["accuracy", "cross_entropy", "selectivity"],
        control="memorisation",
    )
    assert score(table, "cross_entropy") < 1.15
    assert table["control"][0] == 1 and table["control_kind"][0] == "memorisation"
    assert score(table, "selectivity") == pytest.approx(score(table, "accuracy") - 1)


def test_near_copies_cannot_leak_a_random_label():
    rng = np.random.default_rng(0)
    group = np.arange(300).repeat(6)
    x = rng.normal(size=(300, 320))[group] + 0.01 * rng.normal(size=(1800, 320))
    targets = {"class": rng.integers(2, size=300)[group], "value": rng.normal(size=300)[group]}
    by_group = probes.fit(x, targets, groups=group)
    assert by_group["low"][0] < 0.5 < by_group["high"][0] and by_group["score"][1] < 0.05
    assert by_group["high"][0] - by_group["low"][0] > 0.2  # 60 groups, not 360 rows
    assert by_group["control"][0] < 0.65
    assert (probes.fit(x, targets)["score"] > 0.9).all()


def test_a_control_task_gives_each_type_one_label_from_the_true_distribution():
    types, everything = torch.arange(4000).repeat(2), torch.ones(8000, dtype=torch.bool)
    target = read_target("t", torch.arange(8000) % 10 == 0, everything)
    split = make_split((0.6, 0.2, 0.2), None, everything, 0)
    control = with_control(target, "auto", types, split, 0).values[1]
    assert torch.equal(control[:4000], control[4000:])
    assert control.float().mean().item() == pytest.approx(0.1, abs=0.02)
    words = np.arange(ROWS) % 20
    table = probes.fit(
        np.eye(20)[words], {"c": words % 3}, types=words, metrics=["accuracy", "selectivity"]
    )
    assert table["control_kind"][0] == "control_task" and table["score"].tolist() == [1, 0]


def test_description_length_equals_a_scikit_learn_loop(data):
    x, _, _, classes = data
    table = probes.fit(
        x, {"c": classes}, probe=probes.Logistic(0.1), split=PART, metrics="description_length"
    )
    rows, ends = transmission(make_split(PART, None, torch.ones(ROWS, dtype=torch.bool), 0), 0)
    assert ends == [1, 2, 5, 11, 22, 45, 90, 180, 360]
    bits = 2.0
    for start, stop in itertools.pairwise(ends):
        sent, block = rows[:start].numpy(), rows[start:stop].numpy()
        seen, odds = np.unique(classes[sent]), np.full((len(block), 4), 1 / (start + 4))
        scaler, c = StandardScaler().fit(x[sent]), 0.1 * (2 if len(seen) == 2 else 1)
        known = 1.0
        if len(seen) > 1:
            oracle = linear_model.LogisticRegression(C=c).fit(
                scaler.transform(x[sent]), classes[sent]
            )
            known = oracle.predict_proba(scaler.transform(x[block]))
        odds[:, seen] = known * (1 - (4 - len(seen)) / (start + 4))
        bits -= np.log2(odds[np.arange(len(block)), classes[block]]).sum()
    assert score(table, "description_length") == pytest.approx(bits, rel=2e-3)
    assert score(table, "compression") == pytest.approx(720 / bits, rel=2e-3)
    assert table["control"][1] < 1


def test_hypervolume(data):
    area = hypervolume(torch.tensor([3.0, 1, 2, 9]), torch.tensor([0.7, 0.5, 0.8, 1]), 4.0)
    assert area.item() == pytest.approx(0.525)
    settings = [probes.MLP((width,), epochs=5) for width in (2, 8)]
    table = probes.fit(
        data[0],
        {"c": data[3]},
        probe=settings,
        select=False,
        metrics=["accuracy", "hypervolume"],
        complexity_bound=200,
    )
    small, large, area = table["score"]
    assert area == pytest.approx(((140 - 38) * small + (200 - 140) * max(small, large)) / 200)


def test_activations_by_head_and_a_stream_give_the_same_table(regression, monkeypatch):
    model, task = regression
    monkeypatch.setitem(adapter.CHUNK_BYTES, "cpu", 500_000)
    batch = task.sample(300)
    targets = {"theta": batch.latents["theta"], "value": batch.inputs}
    acts = hooks.collect(model, batch, ["resid_pre", "z"])
    table = probes.fit(acts, targets)
    assert len(table) == 2 * 3 * (1 + 2) and set(table["position"]) == {"all"}
    streamed = probes.fit(hooks.stream(model, batch, ["resid_pre", "z"]), targets)
    pd.testing.assert_frame_equal(streamed, table, atol=1e-4)
    prompt = torch.arange(300)[:, None].expand_as(batch.mask)[batch.mask]
    by_hand = probes.fit(
        acts["z", 2][batch.mask][:, 1], {"value": batch.inputs[batch.mask]}, groups=prompt
    )
    assert by_hand["score"].item() == pytest.approx(table["score"].iloc[-1], abs=1e-5)
    with pytest.raises(InputError, match=r"hooks\.collect"):
        probes.fit(hooks.stream(model, batch), {"z": batch.latents["z"]})


@probes.register
@dataclass(frozen=True)
class Bottleneck(probes.ModuleProbe):
    name = "bottleneck"
    rank: int = 3

    def build(self, dim, outputs):
        layers = (
            torch.nn.Linear(dim, self.rank),
            torch.nn.Dropout(0.05),
            torch.nn.Linear(self.rank, outputs),
        )
        return torch.nn.Sequential(*layers)


@probes.register
class TopTwo(probes.Metric):
    name = "top_two"

    def per_row(self, outputs, labels):
        return (outputs.topk(2).indices == labels[..., None]).any(-1)


def test_own_probe_and_metric_and_saving(data, tmp_path):
    x, _, real, classes = data
    kinds = [
        Bottleneck(lr=0.05),
        "nuclear",
        "logistic",
        probes.MLP((4,), batch_norm=True, epochs=2),
    ]
    options = {"probe": kinds, "split": PART, "metrics": ["accuracy", "top_two"]}
    bank = probes.fit_bank(x, {"c": classes}, **options)
    own = bank.get(probe="bottleneck").outputs(x[TEST])
    assert bank.table["score"][1] == pytest.approx(
        metrics.top_k_accuracy_score(classes[TEST], own, k=2)
    )
    assert bank.table["score"][0] > 0.5
    pd.testing.assert_frame_equal(probes.fit(x, {"c": classes}, **options), bank.table)
    for index, kept in enumerate((bank, probes.fit_bank(x, {"y": real}))):
        kept.save(tmp_path / f"{index}.safetensors")
        loaded = probes.load(tmp_path / f"{index}.safetensors")
        pd.testing.assert_frame_equal(loaded.table, kept.table)
        for before, after in zip(kept.probes, loaded.probes, strict=True):
            torch.testing.assert_close(after.outputs(x), before.outputs(x))
    with pytest.raises(InputError, match="overwrite"):
        bank.save(tmp_path / "0.safetensors")
    with pytest.raises(InputError, match="no directions"):
        _ = bank.get(probe="mlp").directions


@pytest.mark.parametrize("value", [0.0, 1e6 + 0.1])
def test_constant_features_change_nothing(data, value):
    x, _, real, classes = data
    targets, flat = {"y": real, "c": classes}, np.full((ROWS, 2), value)
    table = probes.fit(
        {"plain": x, "padded": np.hstack([x, flat]), "flat": flat}, targets, split=PART
    )
    scores = table.set_index(["target", "site"])["score"]
    assert scores["y", "padded"] == pytest.approx(scores["y", "plain"], abs=1e-6)
    assert scores["c", "padded"] == scores["c", "plain"]
    assert -0.05 < scores["y", "flat"] <= 0
    assert scores["c", "flat"] == (classes[TEST] == np.bincount(classes[TRAIN]).argmax()).mean()


def test_a_class_seen_once_is_named_and_costs_finite_bits(data):
    x, _, _, classes = data
    labels = [*map(str, classes[:-1]), "rare"]
    with pytest.warns(UserWarning, match="'rare'.*no training row"):
        table = probes.fit(x, {"c": labels}, split=PART, metrics="cross_entropy")
    others = probes.fit(x[:-1], {"c": classes[:-1]}, split=PART[:-1], metrics="cross_entropy")
    expected = 119 * (score(others) - math.log2(364 / 365)) + math.log2(365)
    assert 120 * score(table) == pytest.approx(expected, rel=0.005)


def test_bad_input(data):
    x, _, real, classes = data
    holed = x.copy()
    holed[-1, 3] = np.nan
    for features, targets, options, message in (
        (holed, {"y": real}, {}, "NaN"),
        (holed, {"c": classes}, {}, "NaN"),
        (x, {"y": np.where(TEST, np.nan, real[:, 0])}, {}, "NaN or infinite in row 480"),
        (x, {"c": ["a", "b", None] * 200}, {}, "missing.*row 2"),
        (x, {"c": ["a", "b", math.nan] * 200}, {}, "missing.*row 2"),
        (x, {"c": classes[1:]}, {}, "599 rows and the features have 600"),
        (x, {"c": classes}, {"groups": classes[1:]}, "groups has 599"),
        (x, {"c": 0 * classes}, {}, "single class"),
        (x, {"y": 0 * real}, {}, "constant"),
        (x[:5], {"c": classes[:5]}, {}, "Too few rows"),
        (x, {"y": real}, {"probe": "logistic"}, "real-valued"),
        (x, {"y": real}, {"probe": "os.system"}, "Unknown probe"),
        (x, {"y": real}, {"metrics": "accuracy"}, "r2 is for real values"),
        (x, {"y": real}, {"split": (0.6, 0.25, 0.25)}, "add up to 1"),
        (x, {"y": real}, {"split": PART, "groups": np.arange(ROWS) % 50}, "leak"),
        (x, {"y": real}, {"group": None}, "Did you mean 'groups'"),
    ):
        with pytest.raises(InputError, match=message):
            probes.fit(features, targets, **options)
    assert len(probes.fit(x, {"y": real}, split=(0.7, 0.1, 0.2))) == 1


def test_a_bank_of_format_1_opens():
    bank = probes.load(Path(__file__).parents[1] / "fixtures" / "probes-1.safetensors")
    assert bank.get("sum").predict(torch.tensor([0.25, 0.5])) == pytest.approx([0.75], abs=1e-3)


def test_every_kind_of_probe_in_a_bank_of_format_1_opens_whole():
    """Commit 6a207b5 wrote the bank, and what it read back from it."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    bank = probes.load(fixtures / "probes-1-kinds.safetensors")
    expected = json.loads((fixtures / "probes-1-kinds-expected.json").read_text())
    assert bank.table.to_csv(index=False, lineterminator="\n") == expected["table"]
    for probe, known in zip(bank.probes, expected["probes"], strict=True):
        assert (repr(probe), probe.classes and list(probe.classes)) == (
            known["name"],
            known["classes"],
        )
        assert probe.outputs([2.5, 4.0]).tolist() == pytest.approx(known["outputs"], abs=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_signal_of_low_variance_is_found_beyond_a_rise_in_validation_loss(seed):
    rng = np.random.default_rng(seed)
    y, loud = rng.integers(2, size=ROWS), rng.normal(size=(ROWS, 20))
    x = np.column_stack([loud, loud[:, 0] + 0.03 * y])
    scaled = StandardScaler().fit(x[TRAIN]).transform(x)
    theirs = linear_model.LogisticRegression(C=100, tol=1e-8, max_iter=5000)
    expected = theirs.fit(scaled[TRAIN], y[TRAIN]).score(scaled[TEST], y[TEST])
    assert expected > 0.9
    assert probes.fit(x, {"y": y}, split=PART)["score"].item() == pytest.approx(expected, abs=0.02)


def test_one_probe_has_no_hypervolume_and_controls_go_by_target(data):
    with pytest.raises(InputError, match="differing complexity"):
        probes.fit(data[0], {"c": data[3]}, metrics="hypervolume")
    with pytest.raises(InputError, match="labels by target"):
        probes.fit(data[0], {"c": data[3]}, control=data[3])


def test_a_probe_reads_the_data_frame_that_it_was_fitted_on(data):
    probe = probes.fit_bank(pd.DataFrame(data[0]), {"c": data[3]}).get("c")
    assert np.array_equal(probe.predict(pd.DataFrame(data[0])), probe.predict(data[0]))
