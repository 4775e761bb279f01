import itertools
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
    cells = "document.getElementById('figure-1').calcdata.map(c => c[0].z).find(Boolean)"
    drawn = f"JSON.stringify({cells}.map(row => [...row]))"

    def shown():
        return torch.tensor(json.loads(page.evaluate(drawn)))

    assert torch.allclose(shown(), pattern[0, 0], atol=1e-4)
    for old, new, expected in (
        ("head 0", "head 2", pattern[0, 2]),
        ("layer 0", "layer 1", pattern[1, 2]),
    ):
        before = page.evaluate(drawn)
        page.locator(".updatemenu-header", has_text=old).click()
        page.locator(".updatemenu-dropdown-button", has_text=new).click()
        page.locator(".updatemenu-header", has_text=new).wait_for()
        page.wait_for_function(f"before => {drawn} !== before", arg=before)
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


def choose(page, figure, old, new):
    page.locator(f"{figure} .updatemenu-header", has_text=old).click()
    page.locator(f"{figure} .updatemenu-dropdown-button", has_text=new).first.click()
    page.locator(f"{figure} .updatemenu-header", has_text=new).wait_for()


def test_step_0_keeps_its_name_on_a_log_axis_and_the_rising_line_its_own_colour():
    rows = [
        (step, "score", f"head {head}", step / 1000 if head == 11 else 0.01 * head)
        for head in range(16)
        for step in (0, 120, 1000)
    ]
    rows += [(step, "error", "model", 1.0) for step in (0, 120, 1000)]
    table = pd.DataFrame(rows, columns=["step", "measure", "line", "value"])
    figure = plots.curves(
        table, "step", "value", line="line", panel="measure", log_x=True, log_y=["error"]
    )
    (rising,) = figure.select_traces({"name": "head 11"})
    assert [trace.line.color for trace in figure.data].count(rising.line.color) == 1
    assert rising.hovertext[0] == "head 11<br>step 0: 0" and 0 < rising.x[0] < 120
    assert (figure.layout.xaxis.tickvals[0], figure.layout.xaxis.ticktext[0]) == (rising.x[0], "0")
    axes = [(axis.title.text, axis.type) for axis in figure.select_yaxes()]
    assert axes == [("score", None), ("error", "log")]
    every = plots.curves(table, "step", "value", line="line", highlight=table["line"].unique())
    assert len({(trace.line.color, trace.marker.symbol) for trace in every.data}) == 17


def test_numbers_contrast_with_their_cells_and_no_titles_overlap(tmp_path, open_report):
    roles = ["first", "punctuation", "a rather long role"]
    cells = pd.MultiIndex.from_product([range(7), roles, roles], names=["panel", "query", "key"])
    table = cells.to_frame(index=False).assign(score=torch.linspace(-1, 1, len(cells)).tolist())
    report = plots.Report("Maps")
    report.section("", "", plots.heatmap(table, x="key", y="query", panel="panel", title="Title"))
    report.save(tmp_path)
    page = open_report(tmp_path)
    texts = page.locator(
        ".annotation-text, .gtitle, [class^=g-x] text, [class^=x][class$=tick] text"
    )
    boxes = texts.evaluate_all(
        "all => all.map(t => [t.parentNode.matches('[class$=tick]'), t.getBoundingClientRect().toJSON()])"
    )
    assert len(boxes) >= 7 + 1 + 3 + 21
    for (tick, a), (other_tick, b) in itertools.combinations(boxes, 2):
        apart = any(
            p[end] <= q[start]
            for p, q in ((a, b), (b, a))
            for start, end in (("left", "right"), ("top", "bottom"))
        )
        assert apart or (tick and other_tick)
    labels = page.locator(".heatmap-label text").evaluate_all(
        "all => all.filter(t => t.textContent).map(t => [Number(t.textContent), t.style.fill])"
    )
    assert len(labels) == len(table)
    sizes = page.locator(".heatmap-label text").evaluate_all(
        "all => all.map(t => t.style.fontSize)"
    )
    assert len(set(sizes)) == 1
    for value, colour in labels:
        if not 0.5 < abs(value) < 0.7:
            assert colour == ("rgb(255, 255, 255)" if abs(value) > 0.6 else "rgb(0, 0, 0)")


def test_another_example_drops_the_zoom_and_another_program_has_its_own_steps(
    tmp_path, open_report
):
    times, paths = torch.arange(3.0).expand(2, 3), torch.arange(12.0).view(2, 3, 2)
    grids = [["→...", ".→.."], ["↑..#", "↑..#", "↑..#"]]
    markers = [[[0] * 4] * 2, [[0] * 4, [1, 0, 0, 0], [2, 0, 0, 0]]]
    programs = [[list(grid) for grid in each] for each in grids], [["move"], ["put_marker"] * 2]
    report = plots.Report("Menus")
    report.section(
        "",
        "",
        plots.trajectories(times, {"path": paths}),
        plots.program_view(*programs, markers=markers),
    )
    report.save(tmp_path)
    page = open_report(tmp_path)
    page.evaluate("Plotly.relayout('figure-1', {'yaxis.range': [0, 1]}).then(() => 0)")
    choose(page, "#figure-1", "example 0", "example 1")
    page.wait_for_function("document.getElementById('figure-1').layout.yaxis.range[1] > 10")

    choose(page, "#figure-2", "program 0", "program 1")
    page.locator("#figure-2 .heatmap-label", has_text="↑1").wait_for()
    rail = page.locator("#figure-2 .slider-rail-touch-rect")
    rail.click(position={"x": rail.bounding_box()["width"] - 5, "y": 5}, force=True)
    page.locator("#figure-2 .heatmap-label", has_text="↑2").wait_for()


def test_tensors_arrays_and_lists_are_drawn_alike():
    cells = torch.tensor([[0.5, -1.0, torch.inf], [2.0, torch.nan, 0.0]], requires_grad=True)
    for given in (cells, cells.detach().numpy()):
        figure = plots.heatmap(given)
        assert torch.tensor(figure.data[0].z).float().allclose(cells, equal_nan=True)
        assert (figure.layout.coloraxis.cmin, figure.layout.coloraxis.cmax) == (-2, 2)
    attentions = tuple(torch.eye(3).expand(1, 4, 3, 3) / layer for layer in (1, 2))
    second = plots.attention_map(attentions, torch.tensor([7, 8, 9])).data[1]
    assert second.z[0, 0] == 0.5 and second.x[0] == "7 (0)"
    scores = {"mine": torch.arange(8.0).view(2, 4).roll(-1)}
    assert plots.Explorer.from_patterns(attentions, scores=scores).start == (1, 2)
    assert plots.trajectories([[0, 1]], {"a": [[[2, 3], [4, 5]]]}).data[1].y == (3, 5)


TEXTS = pd.DataFrame({"layer": [0], "head": [0], "score": ["high"]})


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.heatmap({"score": [1]}), "Expected a pandas DataFrame"),
        (lambda: plots.heatmap(torch.ones(2, 2, 2)), r"shape \[layer, head\]"),
        (lambda: plots.heatmap(TEXTS), "must hold numbers"),
        (lambda: plots.curves(TEXTS, "head", "score"), "must hold numbers"),
        (lambda: plots.attention_map((None, None)), "eager"),
        (lambda: plots.attention_map(torch.eye(2), 2), "list of texts"),
        (lambda: plots.attention_map(torch.eye(2), marks=[1]), "as a dict"),
        (lambda: plots.trajectories([[0]], torch.ones(1, 1, 2)), "as a dict"),
        (lambda: plots.trajectories([[0]], {"a": [[[1], [1, 2]]]}), "array of numbers"),
        (lambda: plots.prompt_diagram("regression"), "Expected a task"),
        (lambda: plots.Report("").section("", "", TEXTS), "a table to `show`"),
        (lambda: plots.Report("").section("", plots.heatmap(torch.eye(2))), "text comes before"),
        (lambda: plots.Explorer.from_patterns(torch.eye(2)).save(f"{__file__}/a"), "Cannot write"),
    ],
)
def test_the_wrong_kind_of_argument_is_named(draw, message):
    with pytest.raises(InputError, match=message):
        draw()


def test_an_estimated_head_has_no_name_and_no_interval():
    table = pd.DataFrame(
        {"layer": 0, "head": [0, 1], "score": [0.5, 0.9], "effect": [1.0, 2.0], "low": 0, "high": 3}
    )
    measured, mixed = (plots.head_scatter(table.assign(exact=[True, e])) for e in (True, False))
    assert list(measured.data[0].text) == ["0.0", "0.1"] and not measured.layout.annotations
    points = mixed.data[0]
    assert list(points.text) == ["0.0", ""]
    assert list(points.marker.symbol) == ["circle", "circle-open"]
    assert pd.isna(points.error_y.array).tolist() == [False, True]
    assert "estimated" in mixed.layout.annotations[0].text
