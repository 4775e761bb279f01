import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch

import cfinterp
from cfinterp import Config, DivergenceError, InputError
from cfinterp.cli import main
from cfinterp.commands import command
from cfinterp.devices import seeded
from cfinterp.training import PRESETS
from cfinterp.training.folder import RunFolder
from cfinterp.training.muon import Muon
from cfinterp.training.trainer import Trainer

TINY = {"steps": 12, "log_every": 4, "checkpoints": 3, "n_layers": 1, "d_model": 16, "n_max": 8}
FLAGS = ["--steps", "400", "--log-every", "10", "--model.n-layers", "1", "--model.d-model", "16"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def train(out, **options):
    return cfinterp.train("regression-quick", out, progress=False, device="cpu", **TINY | options)


def same_weights(first, second):
    ours, theirs = first.model.state_dict(), second.model.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    main(["train", "regression-quick", "--out", str(out), *FLAGS])
    return cfinterp.load(out)


def test_a_seed_decides_the_weights(run, tmp_path):
    assert same_weights(run, train(tmp_path / "same"))
    assert not same_weights(run, train(tmp_path / "other", seed=1))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_change_training(tmp_path, mode):
    plain = train(tmp_path / "plain", precision="float32")
    with mode():
        inside = train(tmp_path / "inside", precision="float32")
        by_hand = Trainer(plain.config, "cpu")
        for _ in range(plain.step):
            by_hand.step()
    assert same_weights(plain, inside) and same_weights(plain, by_hand)
    assert plain.log["error"].equals(inside.log["error"])


def test_checkpoints_and_log(run):
    assert run.checkpoints == [0, 1, 3, 12] and not run.model.training
    assert run.log["step"].tolist() == [0, 1, 3, 4, 8, 12]
    assert {"loss", "share", "slope"} <= set(run.log)
    assert same_weights(run, cfinterp.load(run.path, step=12))
    assert not same_weights(run, cfinterp.load(run.path, step=3))
    with pytest.raises(InputError, match="Choices: 0, 1, 3, 12"):
        cfinterp.load(run.path, step=5)


def test_training_learns(unbroken):
    assert (
        unbroken.evaluate(256)["error"].high
        < cfinterp.load(unbroken.path, step=0).evaluate(256)["error"].low / 5
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_resuming_ends_with_the_weights_of_an_unbroken_run(unbroken, tmp_path, stop):
    arguments = ["train", "regression-quick", "--out", str(tmp_path), *FLAGS]
    process = subprocess.Popen(
        [sys.executable, "-m", "cfinterp", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    while len(RunFolder(tmp_path).checkpoints) < 8 and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)  # or it could finish while this process is kept waiting
    try:
        with pytest.raises(InputError, match="Another process is training"):
            cfinterp.train(tmp_path, tmp_path, resume=True)
    finally:
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
    message = process.communicate()[1]
    assert "Traceback" not in message and ("--resume" in message) == (stop == signal.SIGINT)
    with pytest.warns(UserWarning, match="unfinished"):
        assert 0 < cfinterp.load(tmp_path).step < 400
    main([*arguments, "--resume"])
    resumed = cfinterp.load(tmp_path)
    assert same_weights(resumed, unbroken) and resumed.checkpoints == unbroken.checkpoints
    pd.testing.assert_frame_equal(
        *(each.log.drop(columns="seconds") for each in (resumed, unbroken))
    )


@pytest.mark.parametrize("lr", [1e3, 1e30])
def test_divergence_keeps_the_last_good_weights(tmp_path, lr):
    with pytest.raises(DivergenceError, match="lower lr"):
        train(tmp_path, lr=lr, muon_lr=lr)
    with pytest.warns(UserWarning, match="unfinished"):
        kept = cfinterp.load(tmp_path)
    assert kept.evaluate(64)["error"].value < 1e5


def test_nothing_is_overwritten_unasked(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "run")
    (tmp_path / "run" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out, options, message in (
        ("run", {}, "--resume.*--overwrite"),
        ("run", {"resume": True, "steps": 11}, "steps is 12, not 11"),
        ("run", {"overwrite": True, "device": "tpu"}, "device 'tpu'.*cpu"),
        (".", {"overwrite": True}, "not a cfinterp run"),
    ):
        with pytest.raises(InputError, match=message):
            cfinterp.train("regression-quick", tmp_path / out, **TINY | options)
    assert contents(tmp_path) == before
    assert train(tmp_path / "run", overwrite=True, steps=2).checkpoints == [0, 1, 2]
    assert (tmp_path / "run" / "notes.txt").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda old: old[:-100], "truncated"),
        ("config.json", lambda old: old[:40], "not a cfinterp run"),
        ("config.json", lambda old: b'{"model_type": "gpt2"}', "not a cfinterp run"),
        ("config.json", lambda old: old.replace(b'"version": 1', b'"version": 9'), "Upgrade"),
        ("config.json", lambda old: old.replace(b'"d_model": 16', b'"d_model": 8'), "do not fit"),
        ("config.json", lambda old: old.replace(b'"regression"', b'"os.system"'), "--plugin"),
    ],
)
def test_damaged_folders(run, tmp_path, name, damage, message):
    shutil.copytree(run.path, tmp_path / "run")
    (tmp_path / "run" / name).write_bytes(damage((run.path / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        cfinterp.load(tmp_path / "run")


def test_format_1_opens_and_resumes(tmp_path):
    expected = json.loads((FIXTURES / "format-1-expected.json").read_text())
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    stored = cfinterp.load(folder, step=2)
    prompt = stored.task.prompt(**expected["prompt"])
    assert stored.predict(prompt).item() == pytest.approx(expected["at_step_2"], abs=1e-4)
    resumed = cfinterp.train(folder, folder, resume=True, progress=False, device="cpu")
    assert resumed.predict(prompt).item() == pytest.approx(expected["at_the_end"], abs=1e-2)
    longer = cfinterp.train(folder, folder, resume=True, steps=6)
    assert longer.log["step"].tolist() == [0, 1, 2, 4, 5, 6]
    assert same_weights(cfinterp.load(folder, step=4), resumed)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_survives_json_and_takes_a_step(name):
    assert Config.from_dict(json.loads(json.dumps(PRESETS[name].to_dict()))) == PRESETS[name]
    small = PRESETS[name].override(batch_size=2, n_layers=1, d_model=16, n_heads=2)
    assert Trainer(small, "cpu").step().isfinite()


def test_mlp_only_attention_stays_zero(tmp_path):
    run = train(tmp_path, kind="mlp_only")
    _, cache = run.model.run_with_cache(run.task.sample(2))
    assert not cache["attn_out", 0].any() and cache["mlp_out", 0].any()


def test_overrides():
    config = PRESETS["regression-quick"]
    changed = config.override(steps=5, n_layers=1, task={"dim": 2}, **{"model.n_heads": 2})
    assert len(config.differences(changed)) == 4
    with pytest.raises(InputError, match="Did you mean 'steps'"):
        config.override(step=5)


def test_muon_agrees_with_pytorchs():
    start, *grads = torch.randn(4, 24, 8, generator=seeded(0))
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    for param, optimizer in (
        (ours, Muon([ours], 0.1, 0.2)),
        (theirs, torch.optim.Muon([theirs], 0.1, 0.2)),
    ):
        for grad in grads:
            param.grad = grad.clone()
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (ours - start).norm()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "regression-quik", "--out", "x"], "Did you mean 'regression-quick'"),
        (["train", "repeat", "--out", "x", "--device", "cuda:99"], "Choices: auto"),
        (["train", "repeat", "--out", "x", "--steps", "0"], "at least 1"),
        (["trian", "repeat"], "Did you mean 'train'"),
    ],
)
def test_the_command_explains_bad_input(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    assert stopped.value.code == 2 and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_refused_allocation_is_a_message():
    with pytest.raises(SystemExit, match="Out of memory"), command():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="a bug"), command():
        raise RuntimeError("a bug")
