import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import cfinterp
from analyses import ablations, attention_patterns, emergence, induction_heads, pos_probing, sde


def test_a_loaded_run_gives_what_the_command_writes(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = attention_patterns.analyse(cfinterp.load("repeat", device="cpu"), n=5, seed=1)
    assert not list(tmp_path.iterdir())
    written = study(
        "attention_patterns", "--model", "repeat", "--n", 5, "--seed", 1, "--device", "cpu"
    )
    assert report.findings == written.figures["findings"] and written.figures["device"] == "cpu"
    assert report.tables["heads"]["value"].tolist() == pytest.approx(written["heads"]["value"])


def test_the_weights_in_memory_are_the_ones_studied():
    run = cfinterp.load("repeat", device="cpu")
    with torch.no_grad():
        for parameter in run.model.parameters():
            parameter.zero_()
    heads = attention_patterns.analyse(run, n=5).tables["heads"].query("measure == 'entropy'")
    assert heads["value"].tolist() == pytest.approx(heads["chance"].tolist(), abs=1e-4)


def test_a_loaded_text_model_and_a_path_as_text(pretrained, tmp_path):
    (tmp_path / "lines.txt").write_text("a cat, a hat.\nso it goes\n")
    report = attention_patterns.analyse(pretrained("gpt2"), text=str(tmp_path / "lines.txt"))
    assert "2 lines" in report.subtitle and json.dumps(report.options["model"])
    assert "fewer than 32 lines" in repr(report)


def test_a_pretrained_models_named_heads_get_more_prompts(pretrained):
    lens = pretrained("llama")
    report = induction_heads.analyse(lens, n=3)
    table, whole = (
        each.tables["ablations"]
        for each in (report, induction_heads.analyse(lens, n=3, prompts=32))
    )
    again = table["prompts"] == 32
    assert set(table["prompts"]) == {8, 32} and "fewer than 32" not in repr(report)
    assert table["effect"][again].tolist() == pytest.approx(whole["effect"][again], abs=1e-5)
    assert table["exact"][again].all() and whole["exact"].all()
    named = {(row["layer"], row["head"]) for row in report.results["top_heads"]}
    assert named <= set(zip(table["layer"][again], table["head"][again], strict=True))


def test_a_report_warns_of_unused_weights_and_unfinished_training(hugging_face_folder, tmp_path):
    folder = shutil.copytree(hugging_face_folder("llama"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file(
        weights | {"model.layers.9.extra.weight": torch.ones(2)},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    with pytest.warns(UserWarning, match="extra.weight"):
        assert "extra.weight" in repr(pos_probing.analyse(folder))
    untrained = cfinterp.load("repeat").untrained()
    assert "at step 0 of 2,000" in repr(attention_patterns.analyse(untrained, n=3))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: induction_heads.analyse(run, promts=8), "Did you mean 'prompts'"),
        (lambda run: induction_heads.analyse(run, ablation="means"), "mean"),
        (lambda run: induction_heads.analyse(run, prompts="8"), "prompts"),
        (lambda run: induction_heads.analyse(run.model), "not `run.model`"),
        (lambda run: induction_heads.analyse(run, train=True), "already trained"),
        (lambda run: induction_heads.analyse(run, device="cuda"), "never moves it"),
        (lambda run: induction_heads.analyse(3), "TransformerLens model"),
        (lambda run: sde.analyse(run), "for runs of the sde task"),
        (lambda run: emergence.analyse(run, seed=-1), "0 or more"),
        (lambda run: ablations.analyse(seeds=3), "scale"),
    ],
)
def test_bad_options_are_refused(call, words):
    with pytest.raises(cfinterp.InputError, match=words):
        call(cfinterp.load("repeat", device="cpu"))
