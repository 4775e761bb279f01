"""The main job and every other study, at smoke size, from its command to its report."""

import importlib
import json
import pkgutil

import pytest

import analyses
import cfinterp
from analyses._reports.subject import Subject
from cfinterp.training import PRESETS

TINY = {"steps": 2, "checkpoints": 1, "n_layers": 2, "n_heads": 2, "d_model": 16, "batch_size": 2}
SMOKE = ["--scale", "smoke", "--workers", "1"]
ARGUMENTS = {
    "induction_heads": ["--train", "--prompts", "16"],
    "ablations": SMOKE,
    "algorithms": ["--train", "--prompts", "128", "--steps", "1", "--ranks", "2"],
    "architectures": [*SMOKE, "--task", "regression"],
    "attention_patterns": ["--n", "4"],
    "capabilities": ["--resamples", "10"],
    "circuit": ["--train", "--prompts", "16"],
    "data_diversity": SMOKE,
    "depth_vs_heads": SMOKE,
    "emergence": [],
    "function_classes": SMOKE,
    "latent_causal_probing": ["--scale", "smoke"],
    "latent_probes": ["--train", "--prompts", "150"],
    "pos_probing": ["--model", "{bert}"],
    "sde": ["--train", "--prompts", "16"],
}


@pytest.fixture
def run_study(tmp_path, monkeypatch, hugging_face_folder):
    """Runs a study with the presets that --train takes cut down to two steps."""

    def run(name, *more):
        for preset, task in (("regression", {"n_max": 3}), ("sde", {"max_step": 0.05})):
            small = PRESETS[f"{preset}-quick"].override(**TINY, **task)
            monkeypatch.setitem(PRESETS, f"{preset}-quick", small)
        monkeypatch.setattr(Subject, "size", lambda _, ours, pretrained: min(ours, 128))
        monkeypatch.setattr("analyses.depth_vs_heads.DEPTHS", (1, 2))
        monkeypatch.setattr("analyses.ablations.DEPTHS", (1, 2))
        words = [str(hugging_face_folder("bert")) if w == "{bert}" else w for w in ARGUMENTS[name]]
        importlib.import_module(f"analyses.{name}").main([*words, *more, "--out", str(tmp_path)])
        assert (tmp_path / "report.html").exists()
        return json.loads((tmp_path / "results.json").read_text())

    return run


def test_the_main_job(emulated, run_study, tmp_path):
    results = run_study("induction_heads", "--device", emulated.type)
    assert results["device"] == emulated.type and results["findings"]
    assert cfinterp.load(tmp_path / "regression-quick-seed0", device="cpu").step == 2


@pytest.mark.parametrize("name", list(ARGUMENTS)[1:])
def test_a_study_runs_on_the_device_that_auto_takes(emulated_cuda, run_study, name):
    assert run_study(name)["device"] == "cuda"


def test_no_study_is_left_out():
    modules = {module.name for module in pkgutil.iter_modules(analyses.__path__)}
    missing = {name for name in modules if not name.startswith("_")} - set(ARGUMENTS)
    assert not missing, "add each to ARGUMENTS, at its smallest size"
