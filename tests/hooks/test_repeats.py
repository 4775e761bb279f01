"""A copy of a row is no new evidence, and a prompt that a task draws twice is."""

import pandas as pd
import pytest
import torch

import cfinterp
from cfinterp import causal, hooks, metrics, tasks


@pytest.mark.parametrize("tool", [hooks.ablation_sweep, hooks.head_scores])
def test_copies_of_prompts_leave_the_intervals_as_they_are(regression, tool):
    model, task = regression
    few = task.sample(4, n=4)
    once, often = tool(model, few), tool(model, few[torch.arange(64) % 4])
    pd.testing.assert_frame_equal(
        once[["low", "high"]], often[["low", "high"]], rtol=0.02, atol=1e-4
    )


def test_one_prompt_resampled_from_many_has_an_interval(regression):
    model, task = regression
    many = task.sample(32, n=4)
    table = hooks.ablation_sweep(model, many[[0] * 32], mode="resample", reference=many)
    assert (table["low"] < table["high"]).all()


def test_a_skewed_task_keeps_its_distribution(own_registry, tmp_path):
    world = causal.Graph(
        a=causal.Categorical([30, 1, 1]), b=causal.Categorical([1, 1, 1]), copy=lambda a: a
    )
    task = tasks.from_template("skewed", world, "{a} {b} =", answer="copy")
    run = cfinterp.train("skewed", tmp_path, steps=5, n_layers=1, checkpoints=1, progress=False)
    pairs = task.pairs(256, "a")
    scored = pairs.base.replace(wrong_targets=pairs.source.targets)
    by_hand = metrics.logit_diff(run.predict(pairs.base), scored).mean().item()
    table = hooks.patch(run.model, pairs, metrics.logit_diff)
    assert table["clean"].iloc[0] == pytest.approx(by_hand, abs=1e-4)
    other = tasks.from_template("other", world, "{a} {b} =", answer="b")
    with pytest.warns(UserWarning, match="answer copy.*answer b"):
        hooks.predict(run.model, other.pairs(4, "b"))
