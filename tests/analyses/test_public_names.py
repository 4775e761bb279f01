"""Whatever a report shows, a notebook can compute: our own programs use public names only."""

import ast
import importlib
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("analyses", "scripts", "benchmarks")


def private_names(source, folder):
    """The names of cfinterp that `source` imports, or reaches through a module, outside an __all__."""
    tree, modules, found = ast.parse(source), {}, set()

    def member(module, name):
        value = getattr(module, name, None)
        if value is None and hasattr(module, "__path__"):
            value = importlib.import_module(f"{module.__name__}.{name}")
        is_public = isinstance(value, types.ModuleType) and hasattr(value, "__all__")
        if not (is_public or name in getattr(module, "__all__", ()) or name.startswith("__")):
            found.add(f"{module.__name__}.{name}")
        return value

    def resolve(node):
        if isinstance(node, ast.Name):
            return modules.get(node.id)
        owner = resolve(node.value) if isinstance(node, ast.Attribute) else None
        return member(owner, node.attr) if isinstance(owner, types.ModuleType) else None

    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            origin = getattr(node, "module", None) or alias.name
            package = origin.partition(".")[0]
            if package == "cfinterp" and isinstance(node, ast.ImportFrom):
                modules[alias.asname or alias.name] = member(
                    importlib.import_module(origin), alias.name
                )
            elif package == "cfinterp":
                modules[alias.asname or package] = importlib.import_module(
                    origin if alias.asname else package
                )
            elif package in FOLDERS and package != folder and "._" in f"{origin}.{alias.name}":
                found.add(origin)
    for node in ast.walk(tree):
        resolve(node)
    return found


@pytest.mark.parametrize("folder", FOLDERS)
def test_only_public_names_are_used(folder):
    files = list((ROOT / folder).rglob("*.py"))
    used = {file.name: private_names(file.read_text("utf-8"), folder) for file in files}
    assert files and not {name: each for name, each in used.items() if each}


@pytest.mark.parametrize(
    "source",
    [
        "from cfinterp.errors import unknown",
        "def f():\n from cfinterp.hooks.core.sites import check_heads",
        "from cfinterp import hooks as h\nh.core.sites.check_heads",
        "import cfinterp\ncfinterp.training.run.BUNDLED",
        "from analyses._reports.comparison import STORED",
    ],
)
def test_a_private_name_is_caught(source):
    assert private_names(source, "scripts")
