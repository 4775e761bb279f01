"""What a reader sees in a browser is what the CSV files say."""

import re

import pytest

PLOTS = """() => [...document.querySelectorAll('.figure[data-name]:not([data-name=""])')].map(plot =>
    plot.calcdata.map((points, i) => ({
        ...plot._fullData[i], _module: null, _input: null, _fullInput: null, _template: null,
        cells: points[0].z?.map(row => [...row]), ys: points.map(point => point.y),
    })).map(({type, text, name, cells, ys}) => ({type, text, name, cells, ys})))"""


def numbers_of(result):
    tables = [result[name].select_dtypes("number") for name in result.figures["csv"]]
    return [value for table in tables for value in table.to_numpy(float).flat if value == value]


def is_among(value, known):
    return any(abs(value - each) <= 1e-4 * abs(each) + 1e-6 for each in known)


@pytest.mark.parametrize(
    "command",
    [
        ("induction_heads", "--model", "repeat", "--prompts", 16),
        ("algorithms", "--n", 4, "--quick", "--prompts", 256),
        ("circuit", "--n", 3, "--prompts", 16, "--head-search", "off"),
    ],
    ids=lambda command: command[0],
)
def test_the_figures_show_the_tables_numbers(study, open_report, command):
    result = study(*command)
    page, known = open_report(result.folder), numbers_of(result)
    page.set_viewport_size({"width": 1280, "height": 800})
    traces = [trace for plot in page.evaluate(PLOTS) for trace in plot]
    cells = [
        z for trace in traces for row in trace.get("cells") or () for z in row if z is not None
    ]
    cells = [z for z in cells if z == z]
    assert cells and all(is_among(z, known) for z in cells)
    assert not is_among(max(cells) * 1.0123, known)
    for trace in traces:
        if edge := re.fullmatch(r"(\S+) → (\S+) (\w*): (\S+)", str(trace.get("text"))):
            scores = (
                result["edge_circuit"]
                .fillna({"input": ""})
                .set_index(["source", "target", "input"])
            )
            assert float(edge[4]) == pytest.approx(scores["score"][edge.groups()[:3]], rel=0.01)

    opening = page.locator(".answer")
    assert opening.locator("li").all_text_contents() == result.figures["findings"][:3]
    for part in (opening.locator(".findings"), opening.locator(".figure")):
        box = part.bounding_box()
        assert box["y"] + box["height"] <= 800
    links = page.locator(".caption a[href$='.csv']").all_text_contents()
    assert set(links) == {f"{name}.csv" for name in result.figures["csv"]}
