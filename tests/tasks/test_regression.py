import math

import numpy as np
import pytest
import torch
from scipy import stats

from cfinterp import InputError
from cfinterp.devices import seeded
from cfinterp.tasks import Regression, register_mechanism
from cfinterp.tasks.regression.mechanisms import MECHANISMS


def mse(prediction, batch):
    return (prediction - batch.targets).square().mean().item()


def test_prompt_layout():
    batch = Regression(dim=3).sample(50, seed=0, n=4)
    beta, x, u, z, x_cf = (batch.latents[name] for name in ("beta", "x", "u", "z", "x_cf"))
    assert batch.inputs.shape == (50, 10, 3)
    assert torch.equal(batch.inputs[:, 0:8:2], x)
    torch.testing.assert_close(batch.inputs[:, 1:8:2], beta[:, None] * x + u)
    assert torch.equal(batch.inputs[:, 8], z[:, None].expand(-1, 3).float())
    assert torch.equal(batch.inputs[:, 9], x_cf)
    torch.testing.assert_close(batch.targets, beta * x_cf + u[torch.arange(50), z])
    assert batch.labels[0] == ["x0", "y0", "x1", "y1", "x2", "y2", "x3", "y3", f"z={z[0]}", "x_cf"]


def test_mixed_sizes_are_padded_ordinary_prompts():
    task = Regression(n_max=5)
    batch = task.sample(200, seed=0)
    assert set(batch.latents["n"].tolist()) == {1, 2, 3, 4, 5}
    for row in range(10):
        one, n = batch[row].latents, int(batch.latents["n"][row])
        alone = task.prompt(x=one["x"][:, :n], y=one["y"][:, :n], z=one["z"], x_cf=one["x_cf"])
        assert torch.equal(alone.inputs[0], batch.inputs[row][batch.mask[row]])
        torch.testing.assert_close(task.references(alone), task.references(batch[row]))


@pytest.mark.parametrize(
    ("mechanism", "variance"),
    [("linear", 169), ("tanh", 0.349), ("sigmoid", 0.0405), ("multiplicative", 1)],
)
def test_target_variance(mechanism, variance):
    targets = Regression(mechanism=mechanism).sample(200_000, n=1).targets
    assert targets.var().item() == pytest.approx(variance, rel=0.02)


@pytest.mark.parametrize(
    ("options", "n", "bayes", "blind"),
    [
        ({}, 1, 6.13, 6.13),
        ({}, 5, 1.15, 1.91),
        ({}, 35, 0.157, 1.12),
        ({"shared_theta": False}, 35, 0.51, 1.46),
    ],
)
def test_reference_errors(options, n, bayes, blind):
    task = Regression(n_max=35, **options)
    batch = task.sample(40_000, n=n)
    errors = [mse(prediction, batch) for prediction in task.references(batch).values()]
    assert errors == pytest.approx([bayes, blind], rel=0.05)


@pytest.mark.parametrize("mechanism", ["linear", "tanh", "sigmoid", "exponential"])
@pytest.mark.parametrize("options", [{}, {"prior": "normal"}, {"shared_theta": False}])
def test_references_equal_brute_force_integration(mechanism, options):
    task = Regression(mechanism=mechanism, **options)
    batch = task.sample(4, seed=1, n=3)
    found = task.references(batch)
    edge = 16 if task.prior == "normal" else 6
    theta = ((np.arange(1200) + 0.5) / 600 - 1)[:, None] * edge
    beta = np.linspace(-16, 16, 2400)[None]
    for row in range(4):
        x, u, b, x_cf = (
            batch.latents[k][row].double().numpy().ravel() for k in ("x", "u", "beta", "x_cf")
        )
        noise = [b * x[j] + u[j] - beta * x[j] for j in range(3)]
        log_p = -((beta - theta) ** 2 + sum((each - theta) ** 2 for each in noise)) / 2
        log_p += task.shared_theta * stats.norm.logpdf(x, theta).sum(1, keepdims=True)
        log_p += (task.prior == "normal") * stats.norm.logpdf(theta, 0, math.sqrt(12))
        weight = np.exp(log_p - log_p.max()).sum(0)
        outcomes = MECHANISMS[mechanism].forward(
            torch.tensor(beta * x_cf), torch.tensor(np.vstack(noise))
        )
        answers = outcomes.numpy() @ weight / weight.sum()
        z = batch.latents["z"][row]
        assert found["bayes"][row].item() == pytest.approx(answers[z], rel=2e-3, abs=2e-3)
        assert found["index_blind"][row].item() == pytest.approx(answers.mean(), rel=2e-3, abs=2e-3)


def test_multiplicative_noise_is_answered_exactly():
    task = Regression(mechanism="multiplicative")
    batch = task.sample(100, n=5)
    torch.testing.assert_close(task.references(batch)["bayes"], batch.targets)


def test_share_and_slope_tell_abduction_from_line_fitting():
    task = Regression()
    for name, expected in (("bayes", 1), ("index_blind", 0)):
        figures = task.evaluate(lambda batch, name=name: task.references(batch)[name])
        assert figures["share"].value == pytest.approx(expected, abs=1e-5)
        assert figures["slope"].value == pytest.approx(expected, abs=1e-5)
    halfway = task.evaluate(lambda batch: sum(task.references(batch).values()) / 2, 4000)
    assert halfway["slope"].value == pytest.approx(0.5, abs=1e-5)
    assert halfway["share"].low < 0.75 < halfway["share"].high
    single = task.evaluate(lambda batch: batch.targets, n=1)
    assert math.isnan(single["share"].value) and math.isnan(single["slope"].value)


def test_paired_loss_sees_only_the_noise():
    task, plain = Regression(), Regression(paired_weight=0)
    batch = task.training_batch(64, seeded(0), 1.0)
    x_cf = batch.inputs[:, 33::2]
    wrong_slope = batch.targets + 0.5 * x_cf
    torch.testing.assert_close(
        task.loss(wrong_slope, batch, 0.0), plain.loss(wrong_slope, batch, 0.0)
    )
    blind = batch.targets.unflatten(1, (4, 4)).mean(2).repeat_interleave(4, 1)
    for progress, factor in ((0.0, 31), (0.5, 31), (1.0, 4)):
        torch.testing.assert_close(
            task.loss(blind, batch, progress), factor * plain.loss(blind, batch, 0.0)
        )


def test_curriculum_grows_the_context():
    task = Regression(n_max=20, groups=1)
    lengths = [
        task.training_batch(2, seeded(0), p).length - 8 for p in (0.0, 0.2, 0.375, 0.55, 1.0)
    ]
    assert lengths == [12, 12, 26, 40, 40]


def test_pool_limits_training_but_not_evaluation():
    task = Regression(pool=1, n_max=50, curriculum=False)
    means = task.training_batch(500, seeded(0), 0.0).inputs[:, 0:100:2].mean(1)
    assert means.std() < 0.2
    assert task.sample(500).latents["theta"].std() > 3
    assert Regression(pool=30).effective_support == pytest.approx(30)
    weighted = Regression(
        pool=20_000, prior="normal", pool_weights="density", n_max=50, curriculum=False
    )
    means = weighted.training_batch(8000, seeded(0), 0.0).inputs[:, 0:100:2].mean(1)
    assert means.var().item() == pytest.approx(6, rel=0.08)
    assert weighted.effective_support < 20_000


def test_own_mechanism():
    name = register_mechanism(
        "cubic noise", lambda f, u: f + u**3, lambda f, y: (y - f).sign() * (y - f).abs() ** (1 / 3)
    )
    task = Regression(mechanism=name)
    batch = task.sample(8, n=3)
    torch.testing.assert_close(
        batch.targets, batch.latents["beta"] * batch.latents["x_cf"] + batch.latents["u_z"] ** 3
    )
    assert task.references(batch) == {}
    with pytest.raises(InputError, match="must give back u"):
        register_mechanism("broken", lambda f, u: f + u, lambda f, y: y + f)
    with pytest.raises(InputError, match="f \\+ u alone"):
        register_mechanism("broken", lambda f, u: f * u, lambda f, y: y / f, additive=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"z": [3]}, "z = 3 is out of range.*0 to 2"),
        ({"z": [-1]}, "z = -1 is out of range"),
        ({"z": [0.5]}, "whole number"),
        ({"y": [[[1.0], [math.nan], [2.0]]]}, r"y\[0, 1, 0\] is NaN"),
        ({"x_cf": [1.0]}, r"x_cf must have shape \[batch=1, E=1\]"),
        ({"x": torch.ones(1, 17, 1)}, "context of 34 tokens.*1 to 16"),
        ({"x": "three"}, "array of numbers"),
    ],
)
def test_bad_prompts(change, message):
    good = {"x": np.ones((1, 3, 1)), "y": torch.ones(1, 3, 1), "z": [0], "x_cf": [[1.0]]}
    with pytest.raises(InputError, match=message):
        Regression().prompt(**good | change)
