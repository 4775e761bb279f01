import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

import cfinterp
from cfinterp import InputError, tasks
from cfinterp.cli import main
from cfinterp.training import PRESETS, plan_sweep
from cfinterp.training.sweeps import run_name

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = PRESETS["repeat"].override(steps=6, log_every=2, checkpoints=1, d_model=8, batch_size=2)
PLUGIN = '''
import os, signal
from dataclasses import dataclass
from pathlib import Path
from cfinterp import tasks

@tasks.register
@dataclass(frozen=True)
class Fragile(tasks.Repeat):
    """Halfway through training, kills its own process if it can take the file `fuse`."""
    name = "fragile"
    fuse: str = ""

    def loss(self, predictions, batch, progress):
        if self.fuse and progress >= 0.5 and Path(self.fuse).exists():
            Path(self.fuse).unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(predictions, batch, progress)
'''


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    (file := tmp_path_factory.mktemp("plugin") / "fragile.py").write_text(PLUGIN)
    tasks.load_plugin(file)
    return TINY.override(task=tasks.make("fragile"))


def weights(path):
    return torch.cat([weight.flatten() for weight in cfinterp.load(path).model.parameters()])


def test_a_run_is_named_by_its_config():
    assert run_name(TINY) == run_name(TINY.override(mlp_ratio=2)) != run_name(TINY.override(seed=1))
    assert (
        run_name(PRESETS["repeat"]) == "repeat-2fed5ff31c71"
    )  # a new name would orphan users' finished runs


def test_finished_runs_are_reused_and_a_failure_stops_nothing(tmp_path):
    first = cfinterp.sweep(TINY, tmp_path, grid={"lr": [1e30, 0.003]}, seeds=[0, 1], workers=1)
    assert first["status"].tolist() == ["failed", "failed", "finished", "finished"]
    assert "diverged" in first["message"][0] and first["error"].isna().tolist() == [
        True,
        True,
        False,
        False,
    ]
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / first["run"][2]).rglob("*")}
    second = cfinterp.sweep([TINY, TINY, TINY.override(n_layers=1)], tmp_path, workers=1)
    assert second["run"][0] == first["run"][2] and second["model.n_layers"].tolist() == [2, 1]
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert len(pd.read_csv(tmp_path / "sweep.csv")) == 2


def test_a_killed_process_costs_one_run_which_then_goes_on(fragile, tmp_path):
    (fuse := tmp_path / "fuse").touch()
    grid = {"fuse": [str(fuse), ""]}
    first = cfinterp.sweep(fragile, tmp_path, grid=grid, workers=2)
    assert first["status"].tolist() == ["failed", "finished"] and "status -9" in first["message"][0]
    second = cfinterp.sweep(fragile, tmp_path, grid=grid, workers=2)
    assert torch.equal(*map(weights, second["path"]))


NOTEBOOK = """
from __future__ import annotations
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from cfinterp import causal, tasks

tasks.register_mechanism("doubled", lambda bx, u: 2 * bx + u, lambda bx, y: y - 2 * bx)
world = causal.Graph(
    b=causal.Normal(shared=True), x=causal.Normal(), u=causal.Normal(), y=lambda b, x, u: b * x + u
)
graph = tasks.from_graph("in_a_cell", world, observed=["x", "y"], intervene="x", outcome="y")

@tasks.register
@dataclass(frozen=True)
class Signed(tasks.Regression):
    name = "signed"
    sign: Literal["pid"] = "pid"

    def loss(self, predictions, batch, progress):
        Path(FOLDER, f"{os.getpid()}.{self.sign}").touch()
        return super().loss(predictions, batch, progress)
"""


def test_a_task_from_a_notebook_trains_in_other_processes(tmp_path, monkeypatch):
    cell = types.ModuleType("__main__")
    cell.FOLDER = str(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", cell)
    exec(NOTEBOOK, vars(cell))
    config = TINY.override(task=cell.Signed(n_max=3, mechanism="doubled"))
    configs = [config, TINY.override(task=cell.graph)]
    table = cfinterp.sweep(configs, tmp_path / "sweep", seeds=[0, 1], workers=2)
    assert table["status"].tolist() == ["finished"] * 4, table["message"].tolist()
    assert (
        cfinterp.load(table["path"][3]).provenance["task_fingerprint"] == cell.graph.fingerprint()
    )
    assert len({int(file.stem) for file in tmp_path.glob("*.pid")} - {os.getpid()}) == 2
    alone = cfinterp.train(config, tmp_path / "alone")
    assert torch.allclose(weights(alone.path), weights(table["path"][0]), atol=1e-3)


def test_a_sweep_of_version_0_1_is_reused_unchanged(tmp_path):
    folder = shutil.copytree(FIXTURES / "sweep-1", tmp_path / "sweep")
    stored = pd.read_csv(folder / "sweep.csv")
    before = {path: path.read_bytes() for path in folder.glob("*/**/*") if path.is_file()}
    small = {"steps": 1, "checkpoints": 1, "n_layers": 1, "n_heads": 1, "d_model": 2}
    config = PRESETS["repeat"].override(**small, vocab=5, length=5, n_min=2, n_max=2)
    table = cfinterp.sweep(config, folder, seeds=[0, 1])
    assert before == {path: path.read_bytes() for path in folder.glob("*/**/*") if path.is_file()}
    shared = stored.columns.drop(["path", "message"])
    pd.testing.assert_frame_equal(table[shared], stored[shared], check_dtype=False)
    assert plan_sweep(config, folder, seeds=[1, 2])["finished"].tolist() == [True, False]
    for path in table["path"]:
        assert cfinterp.load(path, step=0).checkpoints == [0, 1]
        assert cfinterp.train(path, path, resume=True, steps=2).log["step"].tolist() == [0, 1, 2]


def test_runs_too_large_for_memory_are_refused_before_any_starts(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"model.n_layers = 100,000,000"):
        cfinterp.sweep(TINY, tmp_path, grid={"n_layers": np.array([1, 10**8])})
    with pytest.raises(InputError, match="1 to 10,000 runs"):
        cfinterp.sweep(TINY, tmp_path, seeds=range(10**12))
    monkeypatch.setattr("cfinterp.training.sweeps.total_memory", lambda _: 250_000)
    with pytest.raises(InputError, match=r"2 runs at once.*Lower workers"):
        cfinterp.sweep(TINY, tmp_path, seeds=[0, 1], workers=2)
    assert not list(tmp_path.iterdir())


def test_workers_end_with_their_parent(tmp_path):
    def at_work(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    arguments = ["sweep", "repeat", "--out", str(tmp_path), "--seeds", "0", "1", "--workers", "2"]
    parent = psutil.Popen(
        [sys.executable, "-m", "cfinterp", *arguments, "--grid", "steps=999999"],
        stderr=subprocess.DEVNULL,
    )
    while len(list(tmp_path.glob("*/state.safetensors"))) < 2 and parent.poll() is None:
        time.sleep(0.05)
    children = parent.children()  # the workers, and the trackers of their semaphores
    parent.send_signal(signal.SIGKILL)
    parent.wait()
    alive = children
    for _ in range(120):
        alive = [child for child in psutil.wait_procs(alive, timeout=1)[1] if at_work(child)]
    assert len(children) >= 2 and not alive


def test_ray_retries_a_killed_worker_and_returns_the_files(fragile, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps Ray on loopback
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    node = {
        "num_cpus": 2,
        "include_dashboard": False,
        "node_ip_address": "127.0.0.1",
        "object_store_memory": 10**8,
    }
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node)
    (fuse := tmp_path / "fuse").touch()
    configs = [fragile.override(fuse=str(fuse)), fragile, fragile.override(lr=1e30)]
    try:
        address = cluster.address
        assert address.startswith("127.0.0.1:")
        table = cfinterp.sweep(configs, tmp_path / "sweep", ray=address, device="cpu")
    finally:
        cluster.shutdown()
    assert table["status"].tolist() == ["finished", "finished", "failed"] and not fuse.exists()
    assert torch.equal(*map(weights, table["path"][:2]))
    with pytest.raises(InputError, match="No Ray cluster answers"):
        cfinterp.sweep(TINY, tmp_path / "sweep", ray=address)


def test_the_command(tmp_path, capsys):
    flags = ["--out", str(tmp_path), "--workers", "1", "--grid", "steps=2", "d_model=8"]
    main(["sweep", "repeat", *flags, "--grid", "kind=full,attn_only", "clip=None"])
    assert pd.read_csv(tmp_path / "sweep.csv")["model.kind"].tolist() == ["full", "attn_only"]
    for axis, words in (
        ("n_layer=1", "Did you mean"),
        ("n_layers=2,x", "type int"),
        ("lr", "FIELD=VALUE"),
    ):
        with pytest.raises(SystemExit):
            main(["sweep", "repeat", *flags, axis])
        assert words in capsys.readouterr().err
    assert len(list(tmp_path.glob("repeat-*"))) == 2
