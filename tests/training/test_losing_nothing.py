"""Failures, interruptions and damaged files: each keeps what can be kept, and says what to do."""

import errno
import os
import shutil
from dataclasses import dataclass

import pytest
import torch

import cfinterp
from cfinterp import DivergenceError, InputError, tasks
from cfinterp.cli import main
from cfinterp.commands import command
from cfinterp.training import PRESETS
from cfinterp.training.folder import STATE, WEIGHTS, RunFolder

TINY = PRESETS["repeat"].override(steps=6, log_every=3, checkpoints=1, d_model=8, batch_size=2)


def weights(run):
    return torch.cat([weight.flatten() for weight in run.model.parameters()])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failing_at(step, error=KeyboardInterrupt):
    def callback(row, run):
        if row["step"] == step:
            raise error

    return callback


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    cfinterp.train(TINY, root / "finished")
    with pytest.raises(KeyboardInterrupt):
        cfinterp.train(TINY, root / "stopped", callback=failing_at(3))
    return root


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "finished")


@pytest.fixture
def stopped(originals, tmp_path):
    return shutil.copytree(originals / "stopped", tmp_path / "stopped")


def test_overwriting_keeps_the_old_run_until_the_new_one_has_trained(finished):
    before = contents(finished)
    for error, options in (
        (MemoryError, {"callback": failing_at(0, MemoryError)}),
        (DivergenceError, {"lr": 1e30}),
        (ZeroDivisionError, {"extra_loss": lambda *_: 1 / 0}),
    ):
        with pytest.raises(error):
            cfinterp.train(TINY, finished, overwrite=True, seed=1, **options)
        assert contents(finished) == before


@pytest.mark.parametrize(
    ("step", "advice"), [(0, "still holds the earlier run"), (3, "in place of any")]
)
def test_the_advice_after_ctrl_c_is_true(finished, tmp_path, capsys, step, advice):
    with pytest.raises(SystemExit), command():
        cfinterp.train(TINY, finished, overwrite=True, seed=1, callback=failing_at(step))
    said = capsys.readouterr().err
    assert advice in said and ("--resume" in said) == bool(step)
    seed = int(bool(step))
    resumed = cfinterp.train(TINY, finished, resume=True, seed=seed)
    assert torch.equal(weights(resumed), weights(cfinterp.train(TINY, tmp_path / "new", seed=seed)))


@pytest.mark.parametrize("damage", [os.remove, lambda file: file.write_bytes(b"x")])
def test_resuming_restores_the_weights_from_the_state(finished, damage):
    expected = weights(cfinterp.load(finished))
    damage(finished / WEIGHTS)
    with pytest.raises(InputError, match="--resume"):
        cfinterp.load(finished)
    assert torch.equal(weights(cfinterp.train(TINY, finished, resume=True)), expected)


@pytest.mark.parametrize(
    "lost", ["0/0/momentum", "1/0/exp_avg_sq", "1/2/", "1/", "weights/read_out"]
)
def test_a_state_with_a_gap_is_refused(stopped, lost):
    state, step = RunFolder(stopped).read(STATE)
    kept = {name: tensor for name, tensor in state.items() if not name.startswith(lost)}
    assert len(kept) < len(state)
    RunFolder(stopped).write(STATE, kept, step)
    before = contents(stopped)
    with pytest.raises(InputError, match=f"lacks the tensor {lost}.*--init"):
        cfinterp.train(TINY, stopped, resume=True)
    assert contents(stopped) == before


def test_a_state_of_another_run_is_refused(finished, tmp_path):
    other = cfinterp.train(TINY, tmp_path / "other", seed=1)
    shutil.copy(other.path / STATE, finished)
    with pytest.raises(InputError, match="different weights for step 6"):
        cfinterp.train(TINY, finished, resume=True, steps=7)


def test_checkpoints_alone_are_not_overwritten_by_a_resume(finished):
    for name in (STATE, WEIGHTS):
        (finished / name).unlink()
    with pytest.raises(InputError, match="cannot resume"):
        cfinterp.train(TINY, finished, resume=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda old: b"",
        lambda old: bytes(range(256)),
        lambda old: old.replace(b"step", b"stop"),
        lambda old: old.replace(b"\n3,", b"\nthree,"),
        lambda old: old + b"4",
        lambda old: old + b"1," * 40,
    ],
)
def test_a_damaged_log_is_set_aside_and_training_goes_on(stopped, finished, damage):
    (stopped / "log.csv").write_bytes(damaged := damage((stopped / "log.csv").read_bytes()))
    with pytest.warns(UserWarning, match=r"log.csv is damaged"):
        resumed = cfinterp.train(TINY, stopped, resume=True)
    assert torch.equal(weights(resumed), weights(cfinterp.load(finished)))
    assert (
        resumed.log["step"].iloc[-1] == 6 and (stopped / "log.damaged.csv").read_bytes() == damaged
    )


def test_a_resume_may_change_speed_options_and_no_others(stopped, finished):
    for options, message in (({"lr": 0.1}, "lr is 0.003, not 0.1"), ({"steps": 9}, "first resume")):
        with pytest.raises(InputError, match=message):
            cfinterp.train(TINY, stopped, resume=True, **options)
    speed = {"compile": "off", "cuda_graphs": False, "fused_optimizer": False}
    with pytest.warns(UserWarning, match="unfinished"):
        before, expected = (weights(cfinterp.load(path)) for path in (stopped, finished))
    resumed = cfinterp.train(TINY, stopped, resume=True, **speed)
    assert resumed.config == TINY.override(**speed)
    # Adam scales up the rounding in a gradient near zero, so single weights may differ.
    assert (weights(resumed) - expected).abs().mean() < (before - expected).abs().mean() / 50


def test_a_failed_write_names_its_file(stopped, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(stopped)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*stopped.config\.json"):
        cfinterp.train(TINY, stopped, resume=True)
    assert contents(stopped) == before


def test_a_redefined_task_is_warned_of_and_not_trained_on(tmp_path):
    definition = ["first"]

    @tasks.register
    @dataclass(frozen=True)
    class Changing(tasks.Repeat):
        name = "changing"

        def fingerprint(self):
            return definition[0]

        def training_options(self):
            return {"steps": 2, "n_layers": 1, "d_model": 8}

    path = cfinterp.sweep("changing", tmp_path, workers=1)["path"][0]
    assert cfinterp.load(path).step == 2
    definition[0] = "second"
    with pytest.warns(UserWarning, match="redefined"):
        cfinterp.load(path)
    assert "redefined" in cfinterp.sweep("changing", tmp_path, workers=1)["message"][0]


@pytest.mark.parametrize(
    ("preset", "option"),
    [
        ("regression", "model.n_layers"),
        ("regression", "model.d_model"),
        ("regression", "batch_size"),
        ("regression", "task.dim"),
        ("regression", "task.n_max"),
        ("regression", "task.groups"),
        ("repeat", "model.d_head"),
        ("gridworld", "task.side"),
        ("sde", "task.n_max"),
    ],
)
def test_what_is_too_large_is_refused_by_name(tmp_path, capsys, monkeypatch, preset, option):
    monkeypatch.setattr("cfinterp.training.trainer.Model", lambda *_: pytest.fail("not refused"))
    with pytest.raises(SystemExit) as stopped:
        main(
            ["train", preset, "--out", str(tmp_path), f"--{option.replace('_', '-')}", "100000000"]
        )
    assert stopped.value.code == 2 and f"{option} = 100,000,000" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_state_of_another_run_and_step_is_refused(stopped, finished, tmp_path):
    other = cfinterp.train(TINY, tmp_path / "other", seed=1)
    (finished / WEIGHTS).unlink()
    for folder, message in ((stopped, "neither the weights nor"), (finished, "different weights")):
        shutil.copy(other.path / STATE, folder)
        before = contents(folder)
        with pytest.raises(InputError, match=message):
            cfinterp.train(TINY, folder, resume=True)
        assert contents(folder) == before


def test_a_callback_that_takes_gradients_changes_no_weight(finished, tmp_path):
    def callback(row, run):
        run.model.fused(run.task.sample(2)).square().mean().backward()

    watched = cfinterp.train(TINY, tmp_path / "watched", callback=callback)
    assert torch.equal(weights(watched), weights(cfinterp.load(finished)))
