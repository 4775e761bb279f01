"""Whenever a replacement is cut short, the folder holds the old thing or the new, whole."""

import json
import os
import shutil

import pandas as pd
import pytest
import torch

import cfinterp
from cfinterp import plots


def kills(monkeypatch, folder, work):
    """A copy of the folder as it stands before each rename, link and deletion of `work`."""
    copies, busy = [], []

    def watching(real):
        def call(*arguments, **options):
            if not busy:
                busy.append(True)
                copies.append(folder.with_name(f"killed-{len(copies)}"))
                shutil.copytree(folder, copies[-1], symlinks=True)
                busy.clear()
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir", "symlink"):
            patch.setattr(os, name, watching(getattr(os, name)))
        work()
    assert len(copies) > 5
    return [*copies, folder]


def test_a_run_is_the_old_one_or_the_new(tmp_path, monkeypatch):
    folder, how = tmp_path / "run", {"steps": 2, "n_layers": 1, "checkpoints": 1, "progress": False}
    old = cfinterp.train("repeat", folder, **how)
    new = cfinterp.train("repeat", tmp_path / "other", d_model=32, **how)
    found = []
    for left in kills(monkeypatch, folder, lambda: new.save(folder, overwrite=True)):
        run = cfinterp.load(left)
        whole = old if run.config.model.d_model == old.config.model.d_model else new
        assert all(map(torch.equal, run.model.parameters(), whole.model.parameters()))
        found.append(whole is new)
    assert found == sorted(found) and not found[0] and found[-1]


def test_a_report_is_the_old_one_or_the_new(tmp_path, monkeypatch):
    def report(number):
        made = plots.Report(f"Report {number}")
        made.results["number"], made.tables["table"] = number, pd.DataFrame({"number": [number]})
        return made

    folder, found = tmp_path / "report", []
    report(1).save(folder)
    for left in kills(monkeypatch, folder, lambda: report(2).save(folder)):
        number = json.loads((left / "results.json").read_text())["number"]
        assert pd.read_csv(left / "table.csv")["number"].item() == number
        assert f"Report {number}" in (left / "report.html").read_text("utf-8")
        found.append(number)
    assert found == sorted(found) and set(found) == {1, 2}


@pytest.mark.filterwarnings("ignore:.* is unfinished")
@pytest.mark.parametrize("init", [None, "repeat"])
def test_training_over_a_run_leaves_one_that_resumes(tmp_path, monkeypatch, init):
    folder, how = tmp_path / "run", {"steps": 2, "checkpoints": 1, "log_every": 1, "batch_size": 2}
    how["progress"] = False
    ends = {
        1: cfinterp.train("repeat", folder, seed=1, **how),
        2: cfinterp.train("repeat", tmp_path / "unbroken", seed=2, init=init, **how),
    }

    def replace():
        cfinterp.train("repeat", folder, seed=2, init=init, overwrite=True, **how)

    seeds = []
    for left in kills(monkeypatch, folder, replace):
        seeds.append(cfinterp.load(left).config.seed)
        run = cfinterp.train(left, left, resume=True, progress=False)
        assert all(map(torch.equal, run.model.parameters(), ends[seeds[-1]].model.parameters()))
    assert seeds == sorted(seeds) and set(seeds) == {1, 2}


@pytest.mark.filterwarnings("ignore:.* is unfinished")
def test_fine_tuning_into_a_new_folder_never_resumes_from_random_weights(tmp_path, monkeypatch):
    folder, how = tmp_path / "run", {"steps": 1, "checkpoints": 1, "batch_size": 2}
    how |= {"progress": False, "init": "repeat"}
    folder.mkdir()
    lefts = kills(monkeypatch, folder, lambda: cfinterp.train("repeat", folder, **how))
    unbroken = cfinterp.load(folder)
    for left in lefts:
        if (left / "config.json").exists():
            run = cfinterp.train(left, left, resume=True, progress=False)
        else:
            run = cfinterp.train("repeat", left, resume=True, **how)
        assert all(map(torch.equal, run.model.parameters(), unbroken.model.parameters()))


def test_a_loaded_run_does_not_describe_the_one_that_replaced_it(tmp_path):
    how = {"n_layers": 1, "checkpoints": 1, "progress": False}
    old = cfinterp.train("repeat", tmp_path, steps=1, **how)
    cfinterp.train("repeat", tmp_path, steps=2, resume=True, **how)
    assert old.log["step"].max() == 2
    del how["n_layers"]
    cfinterp.train("repeat", tmp_path, steps=1, init="repeat", overwrite=True, **how)
    assert "started_from" not in old.provenance
    with pytest.raises(cfinterp.InputError, match="has been overwritten"):
        _ = old.log


def test_a_file_that_is_open_elsewhere_leaves_the_old_report(tmp_path, monkeypatch):
    report, replace = plots.Report("Report"), os.replace
    report.tables |= dict.fromkeys("abc", pd.DataFrame({"number": [1]}))
    report.save(tmp_path)

    def as_on_windows(source, target):
        if str(target) == str(tmp_path / "c.csv"):
            raise PermissionError
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    report.tables |= dict.fromkeys("abc", pd.DataFrame({"number": [2]}))
    with pytest.raises(cfinterp.InputError, match=r"c\.csv cannot be replaced"):
        report.save(tmp_path)
    assert [pd.read_csv(tmp_path / f"{name}.csv")["number"].item() for name in "abc"] == [1] * 3


@pytest.mark.parametrize("name", ["L0/H1/q", ".5 threshold"])
def test_a_table_that_no_file_can_be_named_after_is_refused(tmp_path, name):
    report = plots.Report("Report")
    report.tables[name] = pd.DataFrame({"number": [1]})
    with pytest.raises(cfinterp.InputError, match="cannot be a file's name"):
        report.save(tmp_path)
