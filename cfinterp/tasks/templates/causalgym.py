"""Reading the templates of CausalGym (Arora, Jurafsky and Potts 2024)."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from cfinterp.causal import Categorical, Graph
from cfinterp.causal.graph import Wired
from cfinterp.errors import InputError, require
from cfinterp.tasks.templates.declare import template_kind
from cfinterp.tasks.templates.task import TemplateTask
from cfinterp.tasks.templates.template import SLOT, Template, Words

MOST_BYTES = 2**24
TYPE = "label"
"""The node that says which type a prompt has, and so what follows it."""


def read_templates(path: str | Path) -> dict[str, TemplateTask]:
    """Read tasks in CausalGym's format, for a pretrained model.

    The node `label` is the prompt's type. `task.pairs(size, "label")` gives the benchmark's pairs,
    which differ in type and agree in all other slots. Each slot and each run of fixed words names a
    position. An answer is scored by its first token. The tasks are not registered.

    Args:
        path: A JSON file of up to 16 MiB, such as CausalGym's `syntaxgym.json`.

    Returns:
        The tasks by name.
    """
    file = Path(path).expanduser()
    require(file.is_file(), f"There is no file {file}. Give the path of CausalGym's JSON file.")
    require(file.stat().st_size <= MOST_BYTES, f"{file} is larger than 16 MiB. Split it.")
    try:
        entries = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{file} is not JSON: {error}. Give a file in CausalGym's format."
        ) from None
    require(isinstance(entries, dict) and entries, f"{file} must hold a template for each name.")
    tasks = {}
    for name, entry in entries.items():
        try:
            tasks[name] = template_kind(name, _template(entry), first_token=True)()
        except InputError as error:
            raise InputError(f"The template {name!r} in {file}: {error}") from None
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise InputError(
                f"The template {name!r} in {file} lacks a part or has it in another form ({error!r}). "
                "It needs templates, label, labels and variables, as in CausalGym."
            ) from None
    return tasks


def _template(entry: dict[str, Any]) -> Template:
    texts, types = entry["templates"], list(entry["labels"])
    require(isinstance(texts, list) and len(texts) == 1, "`templates` must list exactly one text.")
    typed = [entry["label"]] if isinstance(entry["label"], str) else entry["label"]
    roots: dict[str, Any] = {TYPE: Categorical([1] * len(types))}
    words: dict[str, Words] = {}

    def choose(node: str, options: list[str]) -> str:
        require(isinstance(options, list) and options, f"{node} needs a list of words.")
        root = roots.setdefault(node, Categorical([1] * len(options)))
        require(len(root.weights) == len(options), f"The slots of {node} need equally many words.")
        return node

    def by_type(name: str, options: list[list[str]]) -> Wired:
        nodes = [choose(f"{name} of {kind}", own) for kind, own in zip(types, options, strict=True)]
        return Wired([TYPE, *nodes], lambda kind, *choices: options[kind][choices[kind]])

    text, slots = "", SLOT.findall(texts[0])
    require(
        set(typed) & set(re.findall(r"\{([^{}]*)\}", texts[0])),
        f"`label` must name the slot whose word decides the answer, and the text has no {typed}.",
    )
    for number, piece in enumerate(re.split(r"\{([^{}]*)\}", texts[0])):
        if number % 2:
            options, group = entry["variables"][piece], piece.partition(".")[0]
            if piece in typed:
                words[piece] = by_type(group, [options[kind] for kind in types])
            else:
                words[piece] = Wired([choose(f"{group} word", options)], options.__getitem__)
            text += f"{{{piece}}}"
        elif piece.strip():
            name = piece.strip().replace(" ", "_")
            while name in (*slots, *words, TYPE, "query"):
                name += "_"
            words[name] = Wired([], partial(str, piece.rstrip()))
            text += f"{{{name}}}{piece[len(piece.rstrip()) :]}"
        else:
            text += piece
    space = " " if entry.get("result_prepend_space") else ""
    answers = [entry["labels"][kind] for kind in types]
    require(all(isinstance(own, list) for own in answers), "`labels` needs a list for each type.")
    words[TYPE] = by_type("answer", [[space + word for word in own] for own in answers])
    return Template(Graph(**roots), text, TYPE, words)
