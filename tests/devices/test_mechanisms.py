"""Comparing runs on an emulated device, with a trained model so that every step has heads to test."""

import cfinterp
from cfinterp import experiments


def test_compare_runs(emulated):
    run = cfinterp.load("regression", device=emulated)
    found = experiments.compare_runs([run], 24, n=4, variables=False)
    assert found.layout["fetch_y"].tolist() == ["1.0 at index"]
    assert found.table.query("found and kind == 'role'")["control_slope"].notna().all()
