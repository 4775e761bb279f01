import json

import numpy as np
import pandas as pd
import pytest

from cfinterp.cli import main

HOSTILE = "=1+1 <img src=x onerror=window.hacked=1>"
PLUGIN = """
from dataclasses import dataclass
from torch import nn
from cfinterp import probes

@probes.register
@dataclass(frozen=True)
class Narrow(probes.ModuleProbe):
    name = "narrow"
    rank: int = 1

    def build(self, dim, outputs):
        return nn.Sequential(nn.Linear(dim, self.rank), nn.Linear(self.rank, outputs))
"""


def test_a_config_with_a_plugin_gives_a_report(tmp_path, open_report):
    random = np.random.default_rng(0)
    labels = random.integers(2, size=400)
    for name, strength, dim in (("good", 3, 8), ("noise", 0, 12)):
        np.save(
            tmp_path / name,
            np.column_stack([random.normal(size=(400, dim)) + strength * labels[:, None], labels]),
        )
    entries = [
        {"model_name": n, "file_location": f}
        for n, f in ((HOSTILE, "good.npy"), ("noise", "noise.npy"))
    ]
    schedule = {"batch_size": 16, "epochs": 20, "number_of_models": 3}
    ranks = [{"name": "rank", "type": "categorical", "options": [4, 8]}]
    models = [
        {"probing_model_name": "mlp", **schedule},
        {"probing_model_name": "lab.Narrow", **schedule, "params": ranks},
    ]
    setup = {"intra_metric": "accuracy", "inter_metric": "selectivity", "probing_models": models}
    (tmp_path / "c.json").write_text(
        json.dumps({"tasks": [{"task_name": "t", "models": entries}], "probing_setup": setup})
    )
    (tmp_path / "lab.py").write_text(PLUGIN)
    out = tmp_path / "out"
    main(
        [
            "probe",
            str(tmp_path / "c.json"),
            "--out",
            str(out),
            "--plugin",
            str(tmp_path / "lab.py"),
            "--pdf",
        ]
    )

    table = pd.read_csv(out / "probes.csv")
    accuracy = table[table["metric"] == "accuracy"].groupby("model")["score"].median()
    assert accuracy[f"'{HOSTILE}"] > 0.95 and accuracy["noise"] < 0.65
    assert table[table["metric"] == "hypervolume"].groupby("probe")[
        "complexity"
    ].nunique().tolist() == [1, 1]
    assert (out / "figure-1.pdf").read_bytes().startswith(b"%PDF")
    page = open_report(out)
    text = page.inner_text("body")
    assert HOSTILE in text and page.evaluate("window.hacked") is None
    assert "different dimensions" in text and "noise with mlp probes" in text
    page.hover("#figure-1")
    with page.expect_download() as download:
        page.click("#figure-1 .modebar-btn[data-title^='Download']")
    assert download.value.suggested_filename.endswith(".svg")


@pytest.mark.parametrize(
    "name",
    [
        "bp_test_input",
        "fastapi_branch_multi_task",
        "multi_task_multi_model_with_control",
        "multi_task_multi_model_with_control_no_setup",
    ],
)
def test_probe_ablys_valid_samples_run(test_data, tmp_path, name):
    main(
        [
            "probe",
            str(test_data / f"probe_ably/tests/sample_files/test_input/{name}.json"),
            "--out",
            str(tmp_path),
        ]
    )
    table = pd.read_csv(tmp_path / "probes.csv")
    assert table["model"].nunique() == 5 and set(table["probe"]) == {"nuclear", "mlp"}
    assert set(table["control_kind"]) == {"supplied", "memorisation"}
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["parameter_files"] and results["device"] == "cpu"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing_tasks_key", "missing_tasks_key.json: add the field tasks"),
        ("problematic_json_file", "problematic_json_file.json, line 16"),
        ("wrong_control_size", "model3_test_control.tsv has 7 labels"),
        ("wrong_inter", "wrong_inter.json, probing_setup.inter_metric"),
        ("wrong_intra", "wrong_intra.json, probing_setup.intra_metric"),
        ("wrong_probing_model", "probing_models[0].probing_model_name"),
        ("wrong_setup", "wrong_setup.json, probing_setup: add the field inter_metric"),
        ("wrong_split_size", "wrong_split_size.json, probing_setup: train_size"),
        ("wrong_template_format", "tasks[0]: add the field task_name"),
    ],
)
def test_probe_ablys_invalid_samples_are_explained(test_data, tmp_path, capsys, name, words):
    with pytest.raises(SystemExit):
        main(
            [
                "probe",
                str(test_data / f"probe_ably/tests/sample_files/test_input/{name}.json"),
                "--out",
                str(tmp_path),
            ]
        )
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())
