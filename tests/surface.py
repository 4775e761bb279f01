"""A checkout's public names, members, arguments and flags.

To add a release to the fixture, run this file with the release's checkout as the working folder:

    PYTHONPATH=. python PATH/TO/tests/surface.py PATH/TO/tests/fixtures/released-names.json
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import os
import pkgutil
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import analyses
import cfinterp
import cfinterp.cli
from cfinterp.training import PRESETS

STUDIES = [each.name for each in pkgutil.iter_modules(analyses.__path__) if each.name[0] != "_"]
OPERATORS = {"__call__", "__contains__", "__format__", "__getitem__", "__iter__", "__len__"}


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("cfinterp", "analyses"))


def is_function(value):
    return callable(value) and inspect.isroutine(value)


def is_plain(value):
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def signature(function):
    """The arguments as Python writes them, with `...` for a default that is not a plain value."""
    arguments = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty or is_plain(each.default) else ...,
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(arguments)).replace("=Ellipsis", "=...")


def attributes(cls):
    """The fields that a class declares, and the attributes that its methods set."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    stored = [node for node in nodes if isinstance(node.ctx, ast.Store)]
    own = [node.attr for node in stored if ast.unparse(node.value) == "self"]
    return [*own, *inspect.get_annotations(cls)]


def members(cls):
    """The public members that a class has from this project, its own or inherited."""
    bases = [base for base in cls.__mro__ if is_ours(base)]
    found = {name for base in bases for name in (*vars(base), *attributes(base))}
    return sorted(name for name in found if name[0] != "_" or name in OPERATORS)


def described(value):
    """{"": its signature, member or key: its signature}. Data has the signature ""."""
    if inspect.isclass(value) and is_ours(value):
        found = {f".{name}": getattr(value, name, None) for name in members(value)}
        own = "" if issubclass(value, Exception) else signature(value)
        return {"": own} | {k: signature(v) if is_function(v) else "" for k, v in found.items()}
    keys = [f"[{key!r}]" for key in value] if isinstance(value, dict) else []
    return {"": signature(value) if is_function(value) else ""} | dict.fromkeys(keys, "")


def names():
    """Everything in an `__all__`, and each study's options and entrances."""
    found = {}
    root = Path(cfinterp.__file__).parent
    for file in sorted(root.rglob("*.py")):
        if re.search("^__all__", file.read_text(encoding="utf-8"), re.MULTILINE):
            name = ".".join(file.relative_to(root.parent).with_suffix("").parts)
            module = importlib.import_module(name.removesuffix(".__init__"))
            for name in module.__all__:
                found[f"{module.__name__}:{name}"] = described(getattr(module, name))
    for study in STUDIES:
        module = importlib.import_module(f"analyses.{study}")
        for name in {"Options", "analyse", "main"} & set(vars(module)):
            found[f"analyses.{study}:{name}"] = {"": signature(getattr(module, name))}
    return found


def flags(command):
    """What a command's help lists: `--flag`, `--flag=choice`, and `--flag!` if it is required."""
    program, *words = command.split()
    main = importlib.import_module("cfinterp.cli" if program == "cfinterp" else program).main
    with (
        mock.patch.dict(os.environ, COLUMNS="100", NO_COLOR="1"),  # wider help has two columns
        contextlib.redirect_stdout(io.StringIO()) as shown,
        contextlib.suppress(SystemExit),
    ):
        main([*words, "--help"])
    found = []
    for entry in re.split(r"\n. (?=--\w)", shown.getvalue())[1:]:
        usage = re.split("  |\n", entry)[0]
        own = re.findall(r"--[\w.-]+", usage)
        choices = [c for group in re.findall(r"\{(.*?)\}", usage) for c in group.split(",")]
        found += [*own, *(f"{own[0]}={choice}" for choice in choices if choice.isidentifier())]
        if "(required)" in entry:
            found.append(f"{own[0]}!")
    return found


def commands():
    """Each command that has flags of its own. Those of `train` depend on the task."""
    one_for_each_task = {type(config.task): name for name, config in reversed(PRESETS.items())}
    own = ["sweep", "probe", *(f"train {name}" for name in one_for_each_task.values())]
    return [*(f"cfinterp {each}" for each in own), *(f"analyses.{each}" for each in STUDIES)]


if __name__ == "__main__":
    fixture = Path(sys.argv[1])
    promises = json.loads(fixture.read_text())
    new = {path: [m + s for m, s in found.items()] for path, found in names().items()}
    for key, values in (new | {command: flags(command) for command in commands()}).items():
        promises[key] = sorted({*promises.get(key, []), *values})
    rows = (f"{json.dumps(key)}: {json.dumps(promises[key])}" for key in sorted(promises))
    fixture.write_text("{\n" + ",\n".join(rows) + "\n}\n")
