"""The docs' TensorBoard and Weights & Biases examples, run offline and read back from disk."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cfinterp

PAGE = (Path(__file__).parents[2] / "docs/training.md").read_text()


def example(word):
    [source] = [
        each for each in re.findall(r"^```py\n(.*?)^```", PAGE, re.S | re.M) if word in each
    ]
    return source.replace('train("repeat",', 'train("repeat", steps=3, d_model=8,')


def test_tensorboard(tmp_path, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.chdir(tmp_path)
    exec(example("SummaryWriter"), {"cfinterp": cfinterp})
    logged = events.EventAccumulator("boards/repeat").Reload().Scalars("loss")
    log = cfinterp.load("runs/watched").log
    assert [event.step for event in logged] == log["step"].tolist()
    assert [event.value for event in logged] == pytest.approx(log["loss"].tolist())


def test_weights_and_biases(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    offline |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    offline["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", f"import cfinterp\n{example('wandb')}"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | offline, check=True)
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    last = cfinterp.load(tmp_path / "runs/tracked").log["loss"].iloc[-1]
    assert str(last)[:8].encode() in record.read_bytes()
