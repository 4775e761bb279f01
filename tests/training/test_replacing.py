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
