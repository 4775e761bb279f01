import importlib

import pandas as pd
import pytest

import cfinterp
from analyses._reports.learning_rates import scaled
from cfinterp import capabilities
from cfinterp.experiments.claims import lower

NAMES = ["ablations", "depth_vs_heads", "architectures", "data_diversity", "function_classes"]


@pytest.mark.parametrize("name", NAMES)
def test_smoke_scale_trains_and_claims_nothing(study, name, capsys):
    result = study(name, "--scale", "smoke")
    errors = result["errors"]
    assert list(errors)[:7] == ["task", "variant", "seed", "n", "mse", "low", "high"]
    assert {"bayes", "index_blind"} <= set(
        errors["variant"]
    ) and "Estimated time" in capsys.readouterr().out
    assert {claim["verdict"] for claim in result.figures["claims"]} == {"inconclusive"}
    assert errors.loc[errors["n"] == 1, "share"].isna().all()
    if name in NAMES[:2]:
        assert set(result["mechanisms"]["variant"]) == set(errors.dropna(subset="seed")["variant"])
    if name == "architectures":
        searched = result["learning_rates"]
        assert searched["chosen"].sum() == 6 and not searched["seed"].isin(errors["seed"]).any()


@pytest.mark.parametrize("name", NAMES)
def test_stored_results_are_drawn_and_belong_to_todays_configs(study, open_report, name):
    result = study(name)
    assert f"analyses.{name} --scale quick" in open_report(result.folder).inner_text(".findings")
    variants = importlib.import_module(f"analyses.{name}").variants
    stored = [
        cfinterp.Config.from_dict(each) for each in result.figures["provenance"]["configs"].values()
    ]
    expected = {(each.task, each.name): each.config for each in variants("quick")}
    if "learning_rates" in result.figures["csv"]:
        for row in result["learning_rates"].query("chosen").itertuples():
            expected[row.task, row.variant] = scaled(expected[row.task, row.variant], row.factor)
    elif name == "architectures":
        assert not any(claim["judged"] for claim in result.figures["claims"])
    assert stored == list(expected.values()) and variants("paper")
    if name in NAMES[:2]:
        assert ("errors only" in result.words) == ("mechanisms" not in result.figures["csv"])


def test_a_claim_needs_every_seed():
    def seeds(*middles):
        return pd.DataFrame({"low": [m - 0.1 for m in middles], "high": [m + 0.1 for m in middles]})

    assert [lower(seeds(1, m), seeds(2)) for m in (1.5, 1.9, 3)] == [
        "held",
        "inconclusive",
        "inconclusive",
    ]
    assert lower(seeds(3), seeds(2)) == "failed"


def test_capabilities_recovers_its_synthetic_graph(study, open_report):
    result = study("capabilities", "--resamples", 10)
    assert result.figures["recovery"]["least_cosine"] > 0.99 and "is stable" in result.words
    assert list(result["edges"])[:6] == ["base", "source", "target", "weight", "low", "high"]
    assert "synthetic" in open_report(result.folder).inner_text(".subtitle")


def test_capabilities_names_what_it_left_out(study, tmp_path, capsys):
    table = capabilities.synthetic(120).table[:370]
    table.loc[3, "test 1"] = None
    table.to_csv(file := tmp_path / "t.csv", sep=";", decimal=",", index=False)
    result = study("capabilities", file, "--resamples", 10)
    assert "1 were dropped" in result.words and "Left out: base 4 (10)" in result.words
    with pytest.raises(SystemExit):
        study("capabilities", file, "--bases", "BASE 1", "base 4")
    assert "base 4 has 10 complete rows" in capsys.readouterr().err


def test_the_leaderboard_without_its_group_column(study, test_data, tmp_path, open_report):
    table = pd.read_csv(test_data / "leaderboard/open_llm_leaderboard_v2.csv")
    table.drop(columns="Identified base model").to_parquet(file := tmp_path / "t.parquet")
    result = study("capabilities", file, "--resamples", 10)
    assert "by name and lineage" in result.words and "llama-3.1-8b" in result.figures["bases"]
    assert "not identified" in open_report(result.folder).inner_text("body")
