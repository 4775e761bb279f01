"""The studies work on a graph's task, whatever it asks, through --plugin."""

import importlib

import pytest

import cfinterp
from cfinterp import tasks
from cfinterp.tasks import registry

PLUGIN = """
from cfinterp import causal, tasks

world = causal.Graph(
    b=causal.Normal(2, 1, shared=True),
    frailty=causal.Normal(),
    smoker=causal.Bernoulli(0.25),
    u=causal.Normal(),
    dose=lambda frailty, u: 5 + frailty + u,
    pulse=lambda b, dose, frailty, smoker: 70 + b * dose + 3 * frailty + 4 * smoker,
    cost=lambda dose, smoker: 1000 * (dose - 5).tanh() + 100 * smoker,
)
tasks.from_graph(
    "ward", world, observed=["smoker", "dose", "pulse", "cost"], intervene="dose",
    outcome=["pulse", "cost"], n_max=3,
)
"""
TINY = {"steps": 2, "checkpoints": 1, "n_layers": 2, "n_heads": 2, "d_model": 8, "batch_size": 4}
STUDIES = {
    "induction_heads": {"prompts": 8},
    "attention_patterns": {},
    "circuit": {"prompts": 8},
    "latent_probes": {"prompts": 60},
    "emergence": {},
    "algorithms": {"prompts": 128, "steps": 2, "quick": True},
}


@pytest.fixture
def plugin(tmp_path, monkeypatch, own_registry):
    monkeypatch.setattr(registry, "_PLUGINS", [])
    monkeypatch.setattr(tasks.GraphTask, "training_options", lambda task: TINY)
    (file := tmp_path / "ward.py").write_text(PLUGIN)
    return file


@pytest.mark.parametrize(
    ("query", "tokens"),
    [("counterfactual", "variable"), ("interventional", "example"), ("observational", "variable")],
)
def test_the_studies_of_one_run(plugin, tmp_path, query, tokens):
    tasks.load_plugin(plugin)
    run = cfinterp.train("ward", tmp_path / "run", query=query, tokens=tokens, progress=False)
    for name, options in STUDIES.items():
        report = importlib.import_module(f"analyses.{name}").analyse(run, **options)
        words = " ".join(report.findings)
        assert words and all(len(table.columns) for table in report.tables.values())
        assert query == "counterfactual" or not ("abduct" in words or "index" in words)


def test_a_study_trains_the_plugins_task(plugin, study):
    result = study("induction_heads", "--plugin", plugin, "--model=ward", "--train", "--prompts=8")
    assert set(result["errors"]["predictor"]) == {
        "model",
        "interventional",
        "ignores_graph",
        "factual",
    }
    assert "index slope" in result.words and "share" not in result.words  # it has no Bayes


@pytest.mark.parametrize("name", ["ablations", "depth_vs_heads", "architectures"])
def test_the_training_studies(plugin, study, name, capsys):
    errors = study(name, "--plugin", plugin, "--task", "ward", "--scale", "smoke")["errors"]
    assert set(errors["task"]) == {"ward"} and "interventional" in set(errors["variant"])
    assert errors.dropna(subset="seed").query("n == 3")["slope"].notna().all()
    with pytest.raises(SystemExit):
        study(name, "--task", "confounder")
    assert "add --scale" in capsys.readouterr().err


def test_a_run_notices_that_its_graph_has_changed(plugin, tmp_path):
    tasks.load_plugin(plugin)
    run = cfinterp.train("ward", tmp_path / "run", progress=False)
    (edited := tmp_path / "edited.py").write_text(PLUGIN.replace("3 * frailty", "2 * frailty"))
    tasks.load_plugin(edited)
    with pytest.warns(UserWarning, match="redefined"):
        cfinterp.load(run.path)
    with pytest.raises(cfinterp.InputError, match="redefined"):
        cfinterp.train("ward", run.path, resume=True)
