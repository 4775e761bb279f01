"""The API reference is made from docstrings, so they are read here as it reads them."""

from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = griffe.load("cfinterp", search_paths=[ROOT], allow_inspection=False)


def public_functions(module):
    """The functions in the module's `__all__`, and for `plots` the methods of its classes too."""
    for member in (module.members[str(name)] for name in module.exports):
        own = member.members.values() if member.is_class and module.name == "plots" else [member]
        yield from (each for each in own if each.is_function and not each.name.startswith("_"))


def faults(function):
    """The arguments that the docstring leaves out or makes up, and "Returns" if that is missing."""
    sections = function.docstring.parse("google", warnings=False) if function.docstring else []
    kinds = {section.kind.value: section.value for section in sections}
    described = {each.name.lstrip("*") for each in kinds.get("parameters", ())}
    bound = function.parent.is_class and "staticmethod" not in function.labels
    taken = {each.name for each in list(function.parameters)[bound:]}
    silent = str(function.returns) in ("None", "Iterator[None]")  # the second is a plain `with`
    returns = not silent and not {"returns", "yields"} & set(kinds)
    return sorted(described ^ taken) + ["Returns"] * returns


@pytest.mark.parametrize(
    "module",
    [each for each in (PACKAGE, *PACKAGE.modules.values()) if each.exports],
    ids=lambda module: module.path,
)
def test_public_functions_describe_their_arguments_and_results(module):
    assert {f.path: faults(f) for f in public_functions(module) if faults(f)} == {}


def test_a_missing_or_made_up_part_is_found():
    source = (
        'def f(a, *b) -> int:\n    """Add.\n\n    Args:\n        a: One.\n        c: None.\n    """'
    )
    with griffe.temporary_visited_module(source) as module:
        assert faults(module["f"]) == ["b", "c", "Returns"]
