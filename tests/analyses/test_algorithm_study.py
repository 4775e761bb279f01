from dataclasses import replace

import pandas as pd
import pytest

import cfinterp
from analyses import algorithms
from analyses._reports import algorithm_words as words
from cfinterp import causal, experiments, hooks
from cfinterp.stats import Estimate

COLUMNS = [
    "model",
    "algorithm",
    "variable",
    "source",
    "site",
    "layer",
    "position",
    "rank",
    "score",
    "low",
    "high",
]
SMALL = ["--prompts", 384, "--steps", 15, "--ranks", 4]


def test_the_report_on_the_planted_run(study, open_report):
    only = ["--positions", "index", "--sources", "same_theta", "--algorithms", "shift", "abduct"]
    result = study("algorithms", "--model", "regression-planted", "--n", 6, *SMALL, *only)
    table = result["alignments"]
    assert list(table.columns[: len(COLUMNS)]) == COLUMNS
    score = table.query("variable == 'example' and layer == 2").set_index("model")["score"]
    assert score["trained"] > 0.9 and abs(score["untrained"]) < 0.1
    assert result.figures["winners"] == ["shift"] and "The swaps support shift." in result.words
    assert result["joint"]["variables"].tolist() == ["slope, example"]
    assert "example" in open_report(result.folder).inner_text("#figure-2")


def test_the_report_on_an_untrained_model():
    run = cfinterp.load("repeat", device="cpu").untrained()
    report = algorithms.analyse(run, prompts=128, steps=2, quick=True)
    assert report.findings[0].startswith("The model cannot do the task")


def test_the_words_follow_the_scores():
    run = cfinterp.load("repeat", device="cpu").untrained()
    verdict = experiments.compare_algorithms(run, quick=True, pairs=128, steps=1)
    verdict = replace(verdict, outputs=verdict.outputs.assign(other_answers=False))
    key, row = ("induction", "token"), verdict.variables.query("variable == 'token'")
    figures = {"score": 0.9, "low": 0.88, "high": 0.92}

    # A search across sites that needs only one of them has still found its variable.
    sites = (hooks.Site("attn_out", 0, "step"),)
    found = replace(verdict.subspaces[key], sites=sites, score=Estimate(*figures.values()))
    spread = row.assign(**figures, untrained=0.0, found=True)
    narrow = replace(verdict, spread=spread, subspaces=verdict.subspaces | {key: found})
    assert words.is_located(narrow, *key) and not words.is_located(verdict, *key)
    assert any("Swapped at attn_out, token scores 0.90" in each for each in words.findings(narrow))

    # A high score beside a high control does not show that the answer ignores a variable.
    read = replace(verdict, probes=row.assign(**figures, metric="accuracy", control=0.1))
    unclear = pd.concat([verdict.alignments, row.assign(**figures, model="trained", random=0.8)])
    assert "the answer does not follow" in words.findings(read)[-1]
    said = words.findings(replace(read, alignments=unclear.reset_index()))[-1]
    assert "up to 0.90" in said and "does not settle" in said


def test_variables_that_share_only_a_name_are_kept_apart():
    run = cfinterp.load("repeat", device="cpu")
    pointer = run.task.algorithms["pointer"].nodes
    renamed = causal.Graph(
        token=pointer["place"], answer=lambda tokens, token: pointer["answer"](tokens, token)
    )
    rivals = run.task.algorithms | {"pointer": renamed}
    said = " ".join(words.findings(experiments.compare_algorithms(run, rivals, quick=True)))
    assert "after layer 0, token of induction" in said and "does not find token of pointer" in said
    assert "does hold" not in said


def test_a_mistyped_algorithm():
    with pytest.raises(cfinterp.InputError, match="Did you mean 'abduct'"):
        algorithms.analyse(algorithms=["abduc"])
