import importlib
import inspect
import re
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest
import tyro

from cfinterp import cli

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.S | re.M)


def commands(name):
    """Each of the page's cfinterp and analyses commands, as a function and its arguments."""
    for line in "".join(blocks(name, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["cfinterp"]:
            yield cli.main, words[1:]
        elif words[:2] == ["python", "-m"] and words[2].startswith("analyses."):
            yield importlib.import_module(words[2]).main, words[3:]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples" / "switch.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run(name, download):
    source = "\n".join(blocks(name, "python"))
    for model in re.findall(r'load_pretrained\("(.*?)"', source):
        download(model)
    names = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), names)
    assert len(names) > 2


def test_the_tutorials_commands_run(tmp_path):
    for main, words in commands("tutorial.md"):
        main(words)
    assert len(list(tmp_path.glob("reports/*/report.html"))) == 3
    assert len(list(tmp_path.glob("runs/depth/*/model.safetensors"))) == 2


@pytest.mark.parametrize("name", [name for name in PAGES if name != "tutorial.md"])
def test_commands_parse_and_links_lead_somewhere(name, monkeypatch):
    parse = tyro.cli

    def stop_after_parsing(*arguments, **options):
        raise StopIteration(parse(*arguments, **options))

    monkeypatch.setattr(tyro, "cli", stop_after_parsing)
    for main, words in commands(name):
        with pytest.raises(StopIteration):
            main(words)
    for link in re.findall(r"\]\((?!http)([^)#]+)", PAGES[name].read_text()):
        assert (PAGES[name].parent / link).exists()


def test_the_notebook_shows_its_figures_inline():
    notebook = nbclient.execute(nbformat.read(ROOT / "examples" / "tour.ipynb", 4))
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert sum("application/vnd.plotly.v1+json" in data for data in shown) == 3


@pytest.mark.parametrize(
    "package",
    ["", ".tasks", ".models", ".training", ".hooks", ".probes", ".plots", ".capabilities"],
)
def test_every_public_name_has_a_docstring(package):
    module = importlib.import_module(f"cfinterp{package}")
    public = [getattr(module, name) for name in module.__all__]
    assert all(inspect.getdoc(each) for each in public)
