"""Alignment, encodings and planting give on the emulated device what they give on the CPU."""

import copy

import pytest
import torch

from cfinterp import causal, experiments, hooks
from cfinterp.hooks import Site
from cfinterp.tasks import Regression, Repeat

CASES = {
    "real": (Regression(n_max=3), "abduct", "noise", Site("mlp_post", 0, "index")),
    "classes": (Repeat(12, 10, 3, 4), "induction", "token", Site("resid_post", 0, "step")),
}


@pytest.mark.parametrize("case", CASES)
def test_an_alignment_agrees_with_the_cpu(emulated, random_model, case, tmp_path):
    task, algorithm, variable, site = CASES[case]
    model, pairs = random_model(task), causal.swaps(task, algorithm, variable, 48)
    results = []
    for each in (copy.deepcopy(model).to(emulated), model):
        found = hooks.align(each, pairs, site, 2, steps=2)
        found.save(tmp_path / "found", overwrite=True)
        again = hooks.Alignment.load(tmp_path / "found")
        score = hooks.swap_score(each, pairs, again, refit=1)
        encoded = hooks.encoding(each, pairs.base, pairs.answer, site)
        with hooks.erase(each, found), hooks.steer(each, encoded, encoded.directions[:, 0]):
            outputs = hooks.predict(each, pairs.base).cpu()
        controls = [estimate.value for estimate in found.controls.values()]
        results.append([again.basis, outputs, torch.tensor([score.value, *controls])])
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


def test_planting_reaches_the_weights(emulated, random_model):
    task, *chosen = CASES["real"]
    model = random_model(task).to(emulated)
    experiments.planting_loss(task, *chosen, pairs=4)(model, task.sample(1), 0).backward()
    assert model.fused.blocks[0].qkv.weight.grad.cpu().abs().sum() > 0
