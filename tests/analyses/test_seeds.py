"""Seeds as the unit of the training studies, and what the studies say of mechanisms."""

import math
import runpy
import shutil
from dataclasses import astuple
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import cfinterp
from analyses import ablations, depth_vs_heads
from analyses._reports import comparison as _comparison
from analyses._reports import learning_rates as _learning_rates
from analyses._reports import mechanisms as _mechanisms
from analyses._reports.variants import Sweep, Variant
from cfinterp import experiments, tasks
from cfinterp.experiments import compare_errors
from cfinterp.training import run_name


def errors(*values):
    table = pd.DataFrame({"task": "t", "variant": "v", "seed": range(len(values)), "mse": values})
    return table.assign(low=0.9 * table["mse"], high=1.1 * table["mse"])


def test_variants_are_compared_in_pairs_over_seeds():
    spread = [1, 2, 4, 8, 16, 32]
    worse, better = errors(*spread), errors(*(0.95 * each for each in spread))[::-1]
    assert astuple(compare_errors(better, worse))[-2:] == (pytest.approx(2 / 2**6), "held")
    assert compare_errors(worse, better).verdict == "failed"
    assert compare_errors(worse, better, 1.25).verdict == "held"
    one_against = errors(1.01, *(0.5 * each for each in spread[1:]))
    assert astuple(compare_errors(one_against, worse))[-2:] == (
        pytest.approx(4 / 2**6),
        "inconclusive",
    )
    assert compare_errors(worse, worse).verdict == "inconclusive"
    assert math.isnan(compare_errors(better[1:], worse).p)  # five pairs cannot be tested
    assert compare_errors(worse[:0], worse).verdict == "inconclusive"


def test_a_run_is_measured_once_until_its_weights_change(tmp_path, monkeypatch):
    run, calls, evaluate = cfinterp.load("regression"), [], tasks.Regression.evaluate
    monkeypatch.setattr(tasks.Regression, "evaluate", lambda *a: calls.append(a) or evaluate(*a))
    sweep = Sweep(tmp_path, "cpu", 1, None, smoke=True)
    first = sweep.errors(run, run.task, 3, 0)
    assert sweep.errors(run, run.task, 3, 0) == first and len(calls) == 1
    assert first[0]["mse"] == pytest.approx(
        evaluate(run.task, run.predict, 64, 0, 3)["error"].value
    )
    assert sweep.errors(run.untrained(), run.task, 3, 0) != first
    assert sweep.errors(run, run.task, 3, 1) != first


@pytest.mark.parametrize(("ideal", "tried"), [(1, 3), (10, 4), (0.1, 4)])
def test_the_search_finds_the_best_rate_on_a_seed_of_its_own(ideal, tried):
    base, seeds = _comparison.base_config("quick").override(steps=12_000), set()

    def measure(run, task, n, seed):
        assert run.config.steps == 4000
        seeds.update([seed, run.config.seed])
        return [{"mse": abs(math.log(run.config.muon_lr / base.muon_lr / ideal))}]

    sweep = SimpleNamespace(
        smoke=False,
        train=lambda configs: (
            {
                run_name(c): ""
                for c in configs
                if c.lr > 2 * ideal * base.lr and c.lr > 0.5 * base.lr
            },
            0,
        ),
        load=lambda config: SimpleNamespace(config=config, task=config.task),
        errors=measure,
    )
    variants = [Variant("kept", base), Variant("tuned", base, search=True)]
    (kept, tuned), table = _learning_rates.search_learning_rates(sweep, variants, [999, 1000])
    assert kept.config == base and tuned.config.lr == pytest.approx(ideal * base.lr)
    assert tuned.config.steps == 12_000
    assert seeds == {1001} and len(table) == tried and table["chosen"].sum() == 1


def invented(folder, patterns=0.9, odd_seed=False, variable="noise"):
    """Six seeds in which only the deeper models abduct, and they alone have heads and a variable."""
    rows, parts = [], []
    for variant in depth_vs_heads.variants("quick"):
        layers = variant.columns["layers"]
        for seed in range(6):
            who = {"task": "regression", "variant": variant.name, "seed": seed, "n": 16}
            mse, share = 2 / layers + seed / 100, 0.9 * (layers > 1)
            figures = {"mse": mse, "low": 0.9 * mse, "high": 1.1 * mse, "parameters": 1}
            figures |= {f"{a}{b}": share for a in ("share", "slope") for b in ("", "_low", "_high")}
            rows.append(who | variant.columns | figures)
            who |= {"layers": layers, "model": variant.config.model.kind, "found": layers > 1}
            who |= {a + b: 1.0 for a in ("", "ablated_", "control_") for b in ("slope", "error")}
            at = "query" if odd_seed and seed == 5 else "index"
            parts += [
                who
                | {"kind": "role", "part": "bind", "layer": 0, "heads": "0.1", "position": "y_z"},
                who
                | {
                    "kind": "role",
                    "part": "fetch_y",
                    "layer": 1,
                    "heads": f"1.{seed}0",
                    "position": at,
                },
                who | {"kind": "variable", "part": variable, "layer": 1, "position": "query"},
                who
                | {"kind": "route", "part": "patterns"}
                | dict.fromkeys(("score", "low", "high"), patterns),
            ]
    shutil.copytree(_comparison.STORED / "depth_vs_heads", folder / "depth_vs_heads")
    pd.DataFrame(rows).to_csv(folder / "depth_vs_heads/errors.csv", index=False)
    pd.DataFrame(parts).to_csv(folder / "depth_vs_heads/mechanisms.csv", index=False)
    return folder


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, ["through the softmax", "same tokens in 6 of 6 variants", "centred, in 18."]),
        ({"patterns": 0.6, "variable": "example"}, ["neither the softmax", "centred, in 0."]),
        ({"patterns": 0.0, "odd_seed": True}, ["copied as a value", "same tokens in 0 of 6"]),
    ],
)
def test_the_answers_follow_the_numbers(tmp_path, monkeypatch, options, words):
    monkeypatch.setattr(_comparison, "STORED", invented(tmp_path, **options))
    report = depth_vs_heads.analyse()
    said = " ".join(report.findings)
    assert all(each in said for each in words) and "6 of 6 seeds for full 2x4" in said
    assert ("18 with MLPs. That fits the shift algorithm but" in said) == ("variable" in options)
    assert "they lack the binding head (0 of 12, against 36 of 36)" in said
    assert {claim["verdict"] for claim in report.results["claims"]} == {"held"}
    assert (report.tables["comparisons"]["p"] == 2 / 2**6).all()
    assert "1.10 at index" in report._page()  # a head's name is not read as a number


def test_runs_that_differ_are_not_described_by_their_median():
    rows = [
        {"run": str(seed), "variant": "v", "model": "attn_only", "abducts": True, "found": True}
        | part
        for seed, score in enumerate([0.0, 0.1, 0.9, 1.0])
        for part in (
            {"kind": "route", "part": "patterns", "score": score},
            {"kind": "variable", "part": "example"},
            {"kind": "variable", "part": "noise", "found": seed == 0},
        )
    ]
    answer = _mechanisms.without_mlps(pd.DataFrame(rows))[0]
    assert "without the noise in 3 of" in answer and "usually" not in answer
    assert "softmax in 2, mostly as a copied value in 2, and both ways in 0" in answer


def test_only_the_strongest_fetching_head_is_given_the_token():
    table = pd.DataFrame({"part": ["fetch_y", "carry"], "heads": "2.1 0.0 1.3", "layer": 2})
    table = table.assign(run="a", kind="role", position="query", found=True)
    cells = experiments.RunComparison(table).layout.loc["a"].tolist()
    assert cells == ["2.1 at query, also 0.0 1.3", "2.1 0.0 1.3 at query"]


def test_only_a_studys_own_quick_report_is_stored(tmp_path):
    store = runpy.run_path(Path(__file__).parents[2] / "scripts/store.py")["store"]
    store.__globals__["STORED"] = stored = shutil.copytree(_comparison.STORED, tmp_path / "stored")
    report = ablations.analyse()
    report.tables["mechanisms"] = pd.DataFrame({"heads": ["1.0"]})
    report.save(tmp_path / "report")
    store("ablations", tmp_path / "report")
    assert (stored / "ablations/mechanisms.csv").read_text().split() == ["heads", "1.0"]
    for name, folder in (("depth_vs_heads", "report"), ("ablations", "missing")):
        with pytest.raises(cfinterp.InputError, match="is not a report"):
            store(name, tmp_path / folder)
