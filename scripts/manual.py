"""Build the manual as a site: the README, the pages in docs/, and an API reference.

A new page in docs/ and a new name in an `__all__` join the site by themselves. A broken link fails
the build.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import griffe
import yaml

ROOT = Path(__file__).resolve().parents[1]
STAGE = ROOT / "build" / "manual"


class Examples(griffe.Extension):
    """Has an `Example:` section rendered as code, which griffe does only for `Examples:`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def main() -> None:
    """Gather the pages under build/manual, and build them into site/."""
    pages = STAGE / "docs"
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", pages, ignore=shutil.ignore_patterns("site.yml"))
    shutil.copytree(ROOT / "examples", pages / "examples", ignore=shutil.ignore_patterns("__*"))
    shutil.copy(ROOT / "LICENSE", pages)
    readme, reference = (ROOT / "README.md").read_text("utf-8"), _reference()
    manual = sorted(page.name for page in pages.glob("*.md"))
    # In the order of the README's table, and then any page that it leaves out.
    rows = "".join(line for line in readme.splitlines() if line.startswith("|"))
    listed = [*re.findall(r"\(docs/([^)#]+)", rows), *manual]
    manual.sort(key=listed.index)
    texts = {name: (pages / name).read_text("utf-8") for name in manual} | {"index.md": readme}
    texts |= {f"api-{name}.md": text for name, text in reference.items()}
    for name, text in texts.items():
        moved = re.sub(r"\]\((\.\.|docs)/", "](", text).replace("](README.md", "](index.md")
        (pages / name).write_text(moved, "utf-8")

    settings = yaml.safe_load((ROOT / "docs" / "site.yml").read_bytes())
    settings["nav"] = [
        {"Overview": "index.md"},
        {"Manual": manual},
        {"API reference": [{name: f"api-{name}.md"} for name in reference]},
    ]
    handler = settings["plugins"][-1]["mkdocstrings"]["handlers"]["python"]
    handler["paths"], handler["options"]["extensions"] = [str(ROOT)], [f"{__file__}:Examples"]
    (STAGE / "mkdocs.yml").write_text(yaml.safe_dump(settings), "utf-8")
    if subprocess.run(
        [sys.executable, "-m", "zensical", "build", "--strict"], cwd=STAGE
    ).returncode:
        sys.exit(
            "The manual was not built. Mend the warnings above, in docs/ or in the docstrings."
        )
    shutil.rmtree(ROOT / "site", ignore_errors=True)
    shutil.move(STAGE / "site", ROOT / "site")
    print(f"Manual: {ROOT / 'site' / 'index.html'}")


def _reference() -> dict[str, str]:
    """A page for each module that has an `__all__`, and one for the studies' `analyse`."""
    package, studies = (
        griffe.load(name, search_paths=[ROOT], allow_inspection=False)
        for name in ("cfinterp", "analyses")
    )
    pages = {
        module.path: _page(module, [module.members[str(name)] for name in module.exports])
        for module in (package, *(package.modules[name] for name in sorted(package.modules)))
        if module.exports
    }
    entries = [
        f"::: {module.path}.analyse\n    options: {{heading: {name}.analyse, toc_label: {name}}}\n\n"
        f"::: {module.path}.Options\n    options: {{heading_level: 3, inherited_members: true}}"
        for name, module in sorted(studies.modules.items())
        if "analyse" in module.members and not name.startswith("_")
    ]
    return pages | {"analyses": "\n\n".join([_page(studies, []), *entries])}


def _page(module: Any, members: list[Any]) -> str:
    """The module's docstring, a table of its names, and then each name's own entry."""
    members = [member for member in members if not member.is_module]
    rows = [f"| [`{each.name}`][{each.path}] | {_first_line(each)} |" for each in members]
    table = "\n".join(["| Name | What it is for |", "|---|---|", *rows]) if rows else ""
    about = module.docstring.value if module.docstring else ""
    return "\n\n".join([f"# {module.path}", about, table, *(f"::: {m.path}" for m in members)])


def _first_line(member: Any) -> str:
    text = member.docstring.value.split("\n\n")[0] if member.docstring else ""
    return re.sub(r"\s+", " ", text)


if __name__ == "__main__":
    main()
