import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import cfinterp
from cfinterp import InputError, hooks, probes
from cfinterp.probes import paper_probes

ROWS = 6000
BOUND = np.arange(ROWS) % 2 == 0
LOGISTIC = {"logistic": probes.Logistic(1.0)}


@pytest.fixture(scope="module")
def world():
    random = np.random.default_rng(0)
    true, other = random.integers(4, size=(2, ROWS))

    def features(labels, strength=4.0):
        return strength * np.eye(4)[labels] + random.normal(size=(ROWS, 4))

    return true, other, features


def mediate(world, features, **options):
    table = probes.mediate(
        features, {"t": world[0]}, {"b": {"t": world[1]}}, BOUND, **{"probes": LOGISTIC} | options
    )
    return table.set_index("measurement")


def test_each_measurement_calibrates_and_measures_on_its_own_rows(world):
    true, _, features = world
    x = features(np.where(BOUND, true, (true + 1) % 4), 2.0)  # free rows use another code
    table = mediate(world, x)
    expected = (
        LogisticRegression()
        .fit(x[BOUND][:2000], true[BOUND][:2000])
        .score(x[BOUND][2000:], true[BOUND][2000:])
    )
    assert table["accuracy"]["deductive_knowledge"] == pytest.approx(expected, abs=0.04)
    assert table["verdict"].to_dict() == {
        "deductive_knowledge": "positive",
        "inductive_bias": "negative",
        "deductive_bias": "negative",
        "inductive_knowledge": "positive",
    }
    assert np.allclose(table["mediated"], table["accuracy"] - table["baseline_accuracy"], atol=1e-6)
    assert np.allclose(table["majority"], 0.25, atol=0.05)


def test_what_a_probe_reads_under_both_dynamics_is_not_credited(world):
    true, other, features = world
    sites = {f"site {i}": np.hstack([features(true, 1.0), features(other, 1.0)]) for i in range(25)}
    table = mediate(world, sites)
    assert table["accuracy"].min() > 0.45 and set(table["verdict"]) == {"none"}
    assert ((table["low"] > 0) | (table["high"] < 0)).any()  # unadjusted intervals would mislead


@pytest.mark.parametrize(("strength", "validity"), [(9.0, "valid"), (1.0, "invalid")])
def test_a_twin_gives_the_effect_and_the_validity(world, strength, validity):
    true, other, features = world
    table = mediate(world, features(true, 9.0), twins={"b": features(other, strength)}, margin=0.12)
    assert set(table["validity"]) == {validity}
    assert np.allclose(table["effect"], table["accuracy"] - table["twin_accuracy"], atol=1e-6)
    assert np.allclose(table["effect"], 0.75, atol=0.06)


def test_the_papers_probes(world):
    settings = paper_probes(10_000)
    assert [probe.hidden for probe in settings.values()] == [(), (256,), (256, 1024)]
    assert (settings["mlp1"].epochs, paper_probes(10_000, "no_dropout")["mlp1"].dropout) == (200, 0)
    table = mediate(
        world,
        world[2](world[0]),
        probes=None,
        examples=10_000,
        ranges={"late": np.arange(ROWS) > 3000},
    )
    assert (
        set(table.loc[table["probe"] != "linear", "verdict"]) == {"positive"} and len(table) == 18
    )


def test_bad_input(world):
    x, labels = world[2](world[0]), {"t": world[0]}
    for arguments, message in (
        ((labels, {"b": {}}, BOUND), "no labels for 't'"),
        ((labels, {"b": labels}, BOUND | True), "Too few rows are free"),
        (({"t": x[:, 0]}, {"b": {"t": x[:, 1]}}, BOUND), "real-valued"),
    ):
        with pytest.raises(InputError, match=message):
            probes.mediate(x, *arguments)


@pytest.mark.parametrize(("step", "verdict"), [(None, "positive"), (0, "none")])
def test_the_bundled_grid_world_model_mediates_its_heading_only_once_trained(step, verdict):
    run = cfinterp.load("gridworld", step=step)
    programs, steps = run.task.probe_programs(200), np.tile(np.arange(1, 16), (200, 1))
    table = probes.mediate(
        hooks.collect(run.model, programs, "resid_post", "actions", layers=[3]),
        {"heading": programs.latents["heading"]},
        {"cycle": run.task.relabel(programs, "cycle")},
        (steps >= 6) & (steps <= 10),
        probes=LOGISTIC,
    )
    assert table["verdict"].tolist() == [verdict] * 4
    assert (table["mediated"] > 0.3).all() == (verdict == "positive")
