"""What was stored under the first recipe goes on under it, whichever way it is asked for."""

import json

import pytest

import cfinterp
from analyses._reports.comparison import base_config
from cfinterp import InputError, causal, tasks
from cfinterp.cli import main
from cfinterp.training import PRESETS, plan_sweep, resolve_config, run_name

SMALL = {"n_layers": 1, "n_heads": 1, "d_model": 4, "n_max": 2, "checkpoints": 1}
FIRST = {"batch_size": 16, "lr": 0.003, "muon_lr": 0.007}
FIRST_QUICK = FIRST | {"warmup": 50, "curriculum_pace": 1.0}


@pytest.fixture(params=["regression-quick", "line"])
def name(request, own_registry):
    normal = causal.Normal()
    world = causal.Graph(
        b=causal.Normal(shared=True), x=normal, u=normal, y=lambda b, x, u: b * x + u
    )
    tasks.from_graph("line", world, observed=["x", "y"], intervene="x", outcome="y")
    return request.param


def backdate(root):
    """Make the runs under `root` look as they did when the first recipes were the defaults."""
    for file in root.rglob("provenance.json"):
        stored = json.loads(file.read_text())
        del stored["recipes"]
        file.write_text(json.dumps(stored))


def test_the_first_recipe_is_the_released_one(name):
    first = resolve_config(name, recipe="first")
    released = FIRST | {"steps": 4000} if name == "line" else FIRST_QUICK | {"steps": 3000}
    assert first == resolve_config(name).override(**released)
    assert first != resolve_config(name)
    others = [each for key, each in PRESETS.items() if key != "regression-quick"]
    assert [resolve_config(each, recipe="first") for each in others] == others
    assert base_config("quick", name.removesuffix("-quick")) == first.override(checkpoints=1)


def test_a_run_resumes_under_its_own_recipe(name, tmp_path):
    def stop(row, run):
        if row["step"]:
            raise KeyboardInterrupt

    def stopped(config, **how):
        with pytest.raises(KeyboardInterrupt):
            cfinterp.train(
                config, tmp_path, callback=stop, progress=False, log_every=1, **SMALL, **how
            )
        with pytest.warns(UserWarning, match="unfinished"):
            return cfinterp.load(tmp_path)

    first = stopped(resolve_config(name, recipe="first"))
    with pytest.raises(InputError, match="batch_size is 16"):  # the user chose that recipe
        cfinterp.train(name, tmp_path, resume=True, **SMALL)
    backdate(tmp_path)
    resumed, again = stopped(name, resume=True), stopped(name, resume=True)
    assert (first.step, resumed.step, again.step) == (1, 2, 3) and again.config == first.config
    present = resolve_config(name).batch_size
    with pytest.raises(InputError, match=f"batch_size is 16, not {present}"):
        cfinterp.train(name, tmp_path, resume=True, batch_size=present, **SMALL)


def test_the_command_extends_a_run_of_the_first_recipe(tmp_path, capsys):
    cfinterp.train("regression-quick", tmp_path, steps=1, progress=False, **FIRST_QUICK, **SMALL)
    backdate(tmp_path)
    flags = "--model.n-layers 1 --model.n-heads 1 --model.d-model 4 --task.n-max 2 --checkpoints 1"
    words = ["train", "regression-quick", "--out", str(tmp_path), "--resume", *flags.split()]
    main([*words, "--steps", "2"])
    assert (run := cfinterp.load(tmp_path)).step == 2 and run.config.lr == FIRST["lr"]
    for flag in (f"--lr={PRESETS['regression-quick'].lr}", "--task.curriculum-pace=2"):
        with pytest.raises(SystemExit):
            main([*words, "--steps", "3", flag])


def test_a_sweep_keeps_the_recipe_that_it_began_with(name, tmp_path):
    present = resolve_config(name).override(steps=1, **SMALL)
    first, how = (
        resolve_config(name, "first").override(steps=1, **SMALL),
        {"workers": 1, "progress": False},
    )
    cfinterp.sweep(first, tmp_path / "old", seeds=[0], **how)
    assert not plan_sweep(present, tmp_path / "old", seeds=[0])["finished"].any()
    backdate(tmp_path)
    assert plan_sweep(present, tmp_path / "old", seeds=[0])["finished"].all()
    with pytest.warns(UserWarning, match="first recipe and keeps it: .*batch_size is 16"):
        cfinterp.sweep(present, tmp_path / "old", seeds=[1], **how)
    assert plan_sweep(present, tmp_path / "old", seeds=[0, 1])["finished"].all()
    table = cfinterp.sweep(present, tmp_path / "old", seeds=[0, 1], **how)
    assert table["run"].tolist() == [run_name(first.override(seed=seed)) for seed in (0, 1)]
    assert cfinterp.sweep(present, tmp_path / "new", **how)["run"].item() == run_name(present)
    both = cfinterp.sweep([present, first], tmp_path / "old", **how)
    assert both["run"].tolist() == [run_name(present), run_name(first)]


def test_a_rate_that_the_present_recipe_also_has_is_the_users_own(tmp_path):
    base, how = PRESETS["regression"].override(steps=1, **SMALL), {"workers": 1, "progress": False}
    faster = base.override(lr=PRESETS["regression-quick"].lr)
    cfinterp.sweep(base, tmp_path, **how)
    assert cfinterp.sweep(faster, tmp_path, **how)["run"].item() == run_name(faster)


@pytest.mark.parametrize("stored", [(0.005, 0.003, 0.001), (0.003, 0.001)])
def test_a_sweep_over_the_users_own_rates_keeps_each_of_them(tmp_path, stored):
    def configs(recipe, rates):
        base = resolve_config("regression-quick", recipe).override(steps=1, **SMALL)
        return [base.override(lr=rate) for rate in rates]

    cfinterp.sweep(configs("first", stored), tmp_path, workers=1, progress=False)
    backdate(tmp_path)
    rates = (0.005, 0.003, 0.001)
    with pytest.warns(UserWarning, match="first recipe"):
        plan = plan_sweep(configs("present", rates), tmp_path)
    assert plan["run"].tolist() == list(map(run_name, configs("first", rates)))


def test_a_run_with_rates_of_its_own_resumes(name, tmp_path):
    own = {"lr": 0.001, "muon_lr": 0.002, "steps": 1, **SMALL}
    first = cfinterp.train(resolve_config(name, "first").override(**own), tmp_path, progress=False)
    backdate(tmp_path)
    with pytest.warns(UserWarning, match="first recipe"):
        run = cfinterp.train(resolve_config(name).override(**own), tmp_path, resume=True)
    assert run.config == first.config


def test_a_study_keeps_the_steps_that_a_task_asks_for(own_registry):
    @tasks.register
    class Long(tasks.Confounder):
        name = "long"

        def training_options(self):
            return super().training_options() | {"steps": 20_000}

    config = base_config("quick", "long")
    assert (config.steps, config.batch_size) == (20_000, FIRST["batch_size"])
