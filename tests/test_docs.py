import dataclasses
import doctest
import importlib
import inspect
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import nbclient
import nbformat
import pytest
import tyro

from cfinterp import Config, cli

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": ROOT / "README.md"} | {
    page.relative_to(ROOT / "docs").as_posix(): page for page in sorted(ROOT.glob("docs/**/*.md"))
}
TINY = {"steps": 4, "checkpoints": 1, "n_layers": 3, "n_heads": 1, "d_model": 8, "batch_size": 4}
BRIEFLY = {
    "analyses.induction_heads": ["--prompts", "8", "--n", "3"],
    "analyses.circuit": ["--prompts", "8", "--n", "3"],
    "analyses.algorithms": ["--prompts", "128", "--n", "3", "--steps", "2"],
}
FETCHED = set()


def modules_with(text):
    sources = sorted([*ROOT.glob("cfinterp/**/*.py"), *ROOT.glob("analyses/**/*.py")])
    return [
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for file in sources
        if text in file.read_text("utf-8")
    ]


def fetch_models(source, download):
    """Skips the test if an example's pretrained model cannot be had."""
    for model in set(re.findall(r'load_pretrained\("(.*?)"', source)) - FETCHED:
        download(model)
        FETCHED.add(model)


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
    for example in ROOT.glob("examples/*.py"):
        shutil.copy(example, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(autouse=True)
def tiny_graph_runs(monkeypatch):
    """A graph's task trains a tiny model for four steps, whatever the page asks for."""
    override = Config.override

    def shrunk(config, **changes):
        config = override(config, **changes)
        return override(config, **TINY) if config.task.name == "trial" else config

    monkeypatch.setattr(Config, "override", shrunk)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_python_examples_run(name, download):
    source = "\n".join(blocks(name, "python"))
    fetch_models(source, download)
    names = {"__name__": "__main__"}
    exec(compile(source, name, "exec"), names)
    assert len(names) > 2


def test_the_tutorials_commands_run(tmp_path):
    for main, words in commands("tutorial.md"):
        main(words + BRIEFLY.get(main.__module__, ["--workers", "1"] * ("sweep" in words)))
    assert len(list(tmp_path.glob("reports/*/report.html"))) == 3
    assert len(list(tmp_path.glob("runs/seeds/*/model.safetensors"))) == 2


def test_the_tutorial_shows_the_example_file_which_has_ten_lines():
    shown = blocks("tutorial.md", "python")[0]
    assert (ROOT / "examples/trial.py").read_text().endswith(shown)
    assert len([line for line in shown.splitlines() if line]) <= 10


@pytest.mark.parametrize("name", PAGES)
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
    assert sum("application/vnd.plotly.v1+json" in data for data in shown) == 2
    assert sum('title="Attention explorer"' in data.get("text/html", "") for data in shown) == 1


def own_docstring(value):
    """Not one that is inherited, nor the signature that a dataclass or named tuple is given."""
    text = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    return "" if not text or text.startswith(f"{value.__name__}(") else inspect.cleandoc(text)


@pytest.mark.parametrize("name", modules_with("\n__all__ ="))
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(name)
    public = [getattr(module, each) for each in module.__all__]
    defined = [each for each in public if inspect.isclass(each) or inspect.isroutine(each)]
    assert [each.__name__ for each in defined if not own_docstring(each)] == []


def test_a_generated_or_inherited_docstring_does_not_count():
    class Child(dict):
        pass

    class Pair(NamedTuple):
        first: int

    bare = dataclasses.make_dataclass("Bare", ["field"])
    assert all(inspect.getdoc(each) and not own_docstring(each) for each in (Child, Pair, bare))


@pytest.mark.parametrize("name", modules_with(">>> "))
def test_docstring_examples_run(name, download):
    flags, said = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, []
    runner = doctest.DocTestRunner(optionflags=flags, verbose=False)
    for test in doctest.DocTestFinder().find(importlib.import_module(name)):
        fetch_models("".join(example.source for example in test.examples), download)
        runner.run(test, out=said.append)
    assert runner.tries and not runner.failures, "".join(said)
