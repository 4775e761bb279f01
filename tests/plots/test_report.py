import json
import re

import pandas as pd
import pytest
import torch

from cfinterp import InputError, plots, tasks

SCORES = pd.DataFrame({"layer": [0, 0], "head": [0, 1], "score": [0.1, 0.9]})


def test_a_definition_stands_once_where_it_is_first_needed(tmp_path):
    report = plots.Report("Title")
    report.introduce("The task needs abduction.")
    report.findings.append("The index slope is 1, so abduction works. Its score is high.")
    report.section("Later", "Induction heads too, and abduction.", plots.heatmap(SCORES))
    report.show(SCORES.assign(low=0, high=1), columns={"score": "<own>"})
    report.show(SCORES.assign(low=0))
    terms = ("abduction", "index slope", "index", "induction head", "layer", "duct", "unused")
    report.define(
        {term: f"[{term}]" for term in terms}, columns={"low": "[ends]", "high": "[ends]"}
    )
    report.save(tmp_path)
    body = (tmp_path / "report.html").read_text().split("<body>")[-1]
    assert re.findall(r"<dd>(.*?)</dd>|<(ul|h2|table)", body) == [
        (text, "") if text[0] in "[&" else ("", text)
        for text in [
            "ul",
            "[index slope]",
            "[abduction]",
            "h2",
            "[induction head]",
            "[layer]",
            "table",
            "&lt;own&gt;",
            "[ends]",
            "table",
        ]
    ]
    assert "<dt>low, high</dt>" in body


def test_a_report_draws_itself_in_a_notebooks_frame_offline(tmp_path, open_report):
    report = plots.Report('"Quoted" & <b>bold</b>')
    pictures = [plots.prompt_diagram(task()) for task in (tasks.Repeat, tasks.Regression)]
    report.introduce("A task.", plots.causal_graph({"y": ["x", "u"]}), *pictures)
    report.section("Scores", "Text.", plots.heatmap(SCORES), plots.heatmap(SCORES))
    (tmp_path / "report.html").write_text(f"<!doctype html>{report._repr_html_()}", "utf-8")
    page = open_report(tmp_path)
    frame = page.frame_locator("iframe")
    frame.locator("#figure-2 .main-svg").first.wait_for()
    assert frame.locator("h1").inner_text() == report.title
    assert frame.locator("#picture-0-2 .bartext").count() == 10
    page.wait_for_function(
        "(f => f.offsetHeight >= f.contentDocument.body.offsetHeight)(document.querySelector('iframe'))"
    )


def test_downloads_are_named_and_have_no_menus_and_nothing_uploads(tmp_path, open_report):
    report = plots.Report("My study")
    report.section("Where to?", "", plots.attention_map(torch.arange(18).view(2, 3, 3) / 18))
    report.save(tmp_path)
    page = open_report(tmp_path)
    buttons = [b.get_attribute("data-title") for b in page.locator(".modebar-btn").all()]
    assert buttons == ["Download as SVG", "Download as PNG", "Zoom", "Pan", "Reset axes"]
    with page.expect_download() as download:
        page.locator("[data-title='Download as SVG']").click()
    assert download.value.suggested_filename == "my-study-1-where-to.svg"
    image = download.value.path().read_text()
    assert "query" in image and ">head 0</text>" in image and "updatemenu" not in image
    page.locator(".twin").focus()
    page.keyboard.press("ArrowDown")
    page.wait_for_function("document.querySelector('#figure-1').layout.updatemenus[0].active === 1")


def test_figures_are_saved_as_files_and_replaced_with_their_report(tmp_path, browser):
    report = plots.Report("Study")
    report.section("Scores", "", plots.heatmap(SCORES))
    with pytest.raises(InputError, match="figure format"):
        report.save(tmp_path, figures="jpg")
    assert not list(tmp_path.iterdir())
    report.save(tmp_path, figures="png")
    assert (tmp_path / "figures/study-1-scores.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "figures/mine.png").write_text("kept")
    report.options["seed"] = 3
    report.save(str(tmp_path))
    assert [file.name for file in (tmp_path / "figures").iterdir()] == ["mine.png"]
    assert json.loads((tmp_path / "results.json").read_text())["options"] == {"seed": 3}


def test_a_causal_graph_points_right_and_refuses_a_cycle():
    figure = plots.causal_graph({"y": ["x", "c", "u"], "x": ["c"]})
    arrows = [note for note in figure.layout.annotations if note.ax is not None]
    assert len(arrows) == 4 and all(arrow.ax < arrow.x for arrow in arrows)
    with pytest.raises(InputError, match="cycle"):
        plots.causal_graph({"a": ["b"], "b": ["a"]})
