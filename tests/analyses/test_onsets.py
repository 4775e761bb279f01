"""The order of emergence, on curves whose order is known."""

import numpy as np
import pandas as pd
import pytest

import cfinterp
from analyses import emergence
from cfinterp import experiments

LINES = {"index slope": "model", "abduction score": "head 1.0", "probe for u_z": "layer 3"}


def ramps(middles, width=0.02, every=100):
    """Lines that rise from 0 to 1 over 400 steps, and pass 0.5 at `middles`."""
    steps, tables = np.arange(0, 2001, every), []
    for (measure, line), middle in zip(LINES.items(), middles, strict=True):
        value = np.clip((steps - middle) / 400 + 0.5, 0, 1)
        ends = {"low": value - width, "high": value + width}
        tables.append(
            pd.DataFrame({"step": steps, "measure": measure, "line": line, "value": value, **ends})
        )
    return pd.concat(tables, ignore_index=True)


def test_the_window_widens_with_the_interval_and_waits_for_a_relapse():
    def window(table):
        return experiments.emergence_onsets(table).iloc[0, -3:].tolist()

    assert window(ramps([850] * 3)) == [900, 800, 900]
    assert window(ramps([850] * 3, width=0.2)) == [900, 700, 1000]
    relapse = ramps([850] * 3)
    relapse.loc[relapse["step"] == 1500, ["value", "low", "high"]] = 0.1
    assert window(relapse) == [1600, 800, 1600]
    assert pd.isna(window(ramps([9000] * 3))).all()


def test_a_probes_control_is_never_taken_for_the_probe():
    table = ramps([9000] * 3)
    control = table[table["line"] == "layer 3"].assign(line="control", value=0.01)
    assert experiments.emergence_onsets(pd.concat([table, control]))["line"].iloc[-1] == "layer 3"


def test_an_error_counts_from_the_worst_reference():
    model = pd.DataFrame({"step": range(5), "line": "model", "value": [100, 5, 0.9, 0.3, 0.1]})
    table = pd.concat([model, model.assign(line="trivial", value=1.0)], ignore_index=True)
    table = table.assign(measure="error", low=table["value"] - 0.01, high=table["value"] + 0.01)
    assert experiments.emergence_onsets(table).iloc[0, -3:].tolist() == [3, 2, 3]


@pytest.mark.parametrize(
    ("curves", "words"),
    [
        (ramps([850, 650, 1250]), "The abduction head 1.0 comes first, before the behaviour"),
        (ramps([850, 850, 1250]), "head 1.0 come first, before the probe. No other pair"),
        (ramps([850, 650, 1250]), "The probe's lag may come from its scale"),
        (ramps([850, 650, 950], every=500), "cannot be told apart"),
        (ramps([850, 750, 850], width=0.2), "cannot be told apart"),
    ],
)
def test_the_report_says_what_comes_first(monkeypatch, curves, words):
    monkeypatch.setattr(cfinterp.Run, "curves", lambda self, name: curves)
    assert words in emergence.analyse("regression").findings[0]
