import pytest
import torch

from cfinterp import InputError, tasks

NAMES = ["regression", "repeat", "gridworld", "sde", "confounder"]


@pytest.mark.parametrize("name", NAMES)
def test_a_seed_decides_the_sample(name):
    task = tasks.make(name)
    assert torch.equal(task.sample(4, seed=3).inputs, task.sample(4, seed=3).inputs)
    assert not torch.equal(task.sample(4, seed=3).inputs, task.sample(4, seed=4).inputs)


@pytest.mark.parametrize("name", NAMES)
def test_slices_keep_everything_in_step(name):
    task = tasks.make(name)
    batch = task.sample(5)
    part = batch[[3, 1]]
    assert part.labels == [batch.labels[3], batch.labels[1]]
    assert all(
        torch.equal(part.latents[key], value[[3, 1]]) for key, value in batch.latents.items()
    )
    names, roles = task.roles(batch)
    assert roles.shape == batch.real_tokens.shape and roles.max() < len(names)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("regresion", {}, "Did you mean 'regression'.*repeat"),
        ("regression", {"nmax": 3}, "Did you mean 'n_max'"),
        ("regression", {"n_max": "3"}, "n_max must be of type int"),
        ("regression", {"n_max": 0}, "at least 1"),
        ("regression", {"prior": "flat"}, "uniform, normal"),
        ("regression", {"group_size": 1}, "paired_weight to 0"),
        ("repeat", {"n_max": 30}, "hold both copies"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(InputError, match=message):
        tasks.make(name, **options)


def test_a_huge_sample_is_refused_before_it_is_made():
    with pytest.raises(InputError, match="prompts at a time"):
        tasks.Regression().sample(10**12)


def test_a_task_arrives_by_entry_point(tmp_path, monkeypatch, own_registry):
    (tmp_path / "lab.py").write_text(
        "from cfinterp.tasks import Repeat\nclass Echo(Repeat):\n    name = 'echo'\n"
    )
    (info := tmp_path / "lab-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[cfinterp.tasks]\necho = lab:Echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(tasks.make("echo", n_max=5)).__name__ == "Echo"


def test_a_failing_plugin_is_named(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(InputError, match=r"broken\.py failed: ZeroDivisionError"):
        tasks.load_plugin(tmp_path / "broken.py")


@pytest.mark.parametrize(
    ("name", "variable", "changed", "kept"),
    [
        ("regression", "index", "z", ["x", "y", "x_cf"]),
        ("regression", "u_z", "u_z", ["x", "z", "beta", "x_cf"]),
        ("regression", "beta", "beta", ["x", "u", "z", "x_cf"]),
        ("regression", "x_cf", "x_cf", ["x", "y", "z"]),
        ("repeat", "tokens", "next_token", ["offset"]),
        ("gridworld", "program", "program", ["n"]),
        ("gridworld", "start", "cell", ["program"]),
        ("sde", "noise", "noise", ["start", "coefficients", "times"]),
        ("sde", "start", "start", ["factual"]),
        ("sde", "coefficients", "coefficients", ["start", "noise"]),
    ],
)
def test_pairs_differ_in_one_variable(name, variable, changed, kept):
    _, base, source, answer = tasks.make(name).pairs(16, variable)
    assert (base.latents[changed] != source.latents[changed]).reshape(16, -1).any(1).all()
    assert all(torch.equal(base.latents[key], source.latents[key]) for key in kept)
    if name == "regression":
        assert torch.allclose(
            answer, source.latents["beta"] * source.latents["x_cf"] + source.latents["u_z"]
        )


@pytest.mark.parametrize("name", ["regression", "confounder"])
def test_vary_recomputes_a_prompt_and_refuses_an_impossible_one(name):
    task = tasks.make(name)
    batch = task.sample(6, n=4)
    index, value = task.settings(batch)
    same = task.vary(batch, **{key: batch.latents[key] for key in (index, value)})
    assert torch.equal(same.inputs, batch.inputs) and torch.equal(same.targets, batch.targets)
    for change in ({index: [4] * 6}, {index: [0.5] * 6}, {"n": [5] * 6}, {value: [1.0]}, {"y": 0}):
        with pytest.raises(InputError, match=r"range|whole|from 1 to 4|shape|Unknown latent"):
            task.vary(batch, **change)
