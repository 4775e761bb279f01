import json

import pandas as pd
import pytest
import torch

from cfinterp import InputError, plots
from cfinterp.devices import seeded

HOSTILE = "</script><img src=x onerror=window.hacked=1>"


def test_menus_change_the_map_and_repeated_labels_keep_their_rows(tmp_path, open_report):
    pattern = torch.rand(2, 3, 4, 4, generator=seeded(0))
    report = plots.Report(HOSTILE)
    report.section(HOSTILE, HOSTILE, plots.attention_map(pattern, ["a", "a", HOSTILE, "a"]))
    report.tables["t"], report.results["gap"] = (
        pd.DataFrame({"=x": ["=1+1"], "v": [-1.0]}),
        float("nan"),
    )
    report.save(tmp_path, {})
    page = open_report(tmp_path)

    def shown():
        drawn = "id => document.getElementById(id).calcdata.map(c => c[0].z).find(Boolean).map(row => [...row])"
        return torch.tensor(page.evaluate(drawn, "figure-1"))

    assert torch.allclose(shown(), pattern[0, 0], atol=1e-4)
    for old, new, expected in (
        ("head 0", "head 2", pattern[0, 2]),
        ("layer 0", "layer 1", pattern[1, 2]),
    ):
        page.locator(".updatemenu-header", has_text=old).click()
        page.locator(".updatemenu-dropdown-button", has_text=new).click()
        page.locator(".updatemenu-header", has_text=new).wait_for()
        page.wait_for_timeout(300)
        assert torch.allclose(shown(), expected, atol=1e-4)
    assert page.locator("g.ytick").count() == 4 and page.evaluate("window.hacked") is None
    assert (tmp_path / "t.csv").read_text() == "'=x,v\n'=1+1,-1.0\n"
    assert json.loads((tmp_path / "results.json").read_text())["gap"] is None


def test_a_heatmap_puts_each_row_in_its_cell():
    table = pd.DataFrame({"layer": [1, 0, 0], "head": [0, 1, 0], "score": [0.3, 0.2, 0.1]})
    cells = plots.heatmap(table).data[0].z
    assert cells[0].tolist() == [0.1, 0.2] and cells[1][0] == 0.3 and pd.isna(cells[1][1])
    with pytest.raises(InputError, match="Several rows share"):
        plots.heatmap(pd.concat([table, table]))


@pytest.mark.parametrize(
    ("pattern", "labels", "message"),
    [
        (torch.ones(1, 1).expand(12, 900, 900), None, "a browser copes with"),
        (torch.ones(2, 3, 4), None, "one prompt's"),
        (torch.ones(3, 3), ["a"], "one label a token"),
        (torch.full((3, 3), torch.nan), None, "NaN"),
    ],
)
def test_bad_attention_maps(pattern, labels, message):
    with pytest.raises(InputError, match=message):
        plots.attention_map(pattern, labels)


def test_a_report_replaces_the_earlier_ones_tables_and_no_other_file(tmp_path):
    (tmp_path / "mine.csv").write_text("kept")
    for name in ("first", "second"):
        report = plots.Report(name)
        report.tables[name] = pd.DataFrame({"v": [1]})
        report.save(tmp_path, {})
    assert {file.name for file in tmp_path.glob("*.csv")} == {"mine.csv", "second.csv"}
