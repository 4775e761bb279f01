import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cfinterp
from cfinterp.training import resolve_config
from cfinterp.training.run import bundled_names

ROOT = Path(__file__).parents[1]


def test_the_main_job_works_from_the_wheel_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT],
        check=True,
    )
    script = "from analyses import induction_heads as s, ablations as a; print(s.__file__); s.main(['--n=6', '--prompts=32']); a.main([])"
    environment = os.environ | {"PYTHONPATH": str(site)}
    said = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert said.returncode == 0 and said.stdout.startswith(str(site)), said.stderr
    assert (
        json.loads((tmp_path / "reports/induction_heads/results.json").read_text())["share"]["low"]
        > 0.8
    )
    assert (site / "cfinterp/py.typed").exists()


def test_help_and_the_table_tools_do_not_import_transformer_lens():
    script = "import sys, cfinterp.cli, analyses.capabilities, analyses.ablations; sys.exit('transformer_lens' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_run_is_its_preset_and_small(name):
    run = cfinterp.load(name)
    if name == "regression-planted":  # scripts/plant.py fine-tunes it, with a loss of its own
        assert (run.path / "model.safetensors").stat().st_size < 1e6
    else:
        assert run.config == resolve_config(name)
    assert run.step == run.config.steps
    assert sum(file.stat().st_size for file in run.path.rglob("*")) < 3e6
    assert run.curves("emergence")["step"].max() == run.step


@pytest.mark.parametrize(
    ("name", "figure", "least"),
    [
        ("regression", "share", 0.9),
        ("regression", "slope", 0.9),
        ("regression-planted", "share", 0.85),
        ("regression-5d", "share", 0.8),
        ("confounder", "share", 0.93),
        ("confounder", "slope", 0.9),
        ("mediator", "share", 0.93),
        ("mediator", "slope", 0.9),
        ("repeat", "accuracy", 0.95),
        ("gridworld", "accuracy", 0.9),
        ("gridworld-cycle", "accuracy", 0.9),
        ("gridworld-synthesis", "correct", 0.5),
    ],
)
def test_a_bundled_run_does_its_task(name, figure, least):
    trained, untrained = (cfinterp.load(name, step=step) for step in (None, 0))
    assert trained.evaluate(1024)[figure].value >= least > untrained.evaluate(64)[figure].value
