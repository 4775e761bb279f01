"""Probe-Ably's parameter files: from a list of ranges to the settings of a grid of probes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cfinterp.errors import InputError, unknown
from cfinterp.options import build, field_names
from cfinterp.probes.fitters.base import Probe
from cfinterp.probes.fitters.mlp import MLP
from cfinterp.probes.fitters.nuclear import Nuclear
from cfinterp.probes.probe_ably.fields import Field
from cfinterp.probes.registry import HINT

ALIASES = {
    "LinearModel": "nuclear",
    "MLPModel": "mlp",
    "AccuracyMetric": "accuracy",
    "SelectivityMetric": "selectivity",
}
PENALTIES, WIDTHS = "nuclear_norm_alpha_generation", "hidden_size_generation"
DEFAULTS: dict[type[Probe], list[dict[str, Any]]] = {
    Nuclear: [
        {"name": "dropout", "type": "float_range", "options": [0, 0.51]},
        {"name": "alpha", "type": "function", "function_location": PENALTIES, "options": [-10, 3]},
    ],
    MLP: [
        {"name": "hidden_size", "type": "function", "function_location": WIDTHS, "options": [2, 5]},
        {"name": "dropout", "type": "float_range", "options": [0, 0.5]},
    ],
}


def registered(text: str, known: Mapping[str, Any]) -> str | None:
    """The registered name that a name or a dotted class path stands for. Nothing is imported."""
    last = text.rpartition(".")[2]
    classes = {getattr(cls, "__name__", name): name for name, cls in known.items()}
    name = text if text in known else ALIASES.get(last, classes.get(last))
    return name if name in known else None


def look_up(field: Field, what: str, known: Mapping[str, Any]) -> str:
    """As `registered`, for a field that must name something."""
    name = registered(field.as_a(str), known)
    if name is None:
        choices = [*(alias for alias, own in ALIASES.items() if own in known), *known]
        raise field.error(unknown(what, field.value.rpartition(".")[2], choices, HINT))
    return name


def read_parameter_file(file: Path) -> dict[str, Field]:
    """Each class path in the file, with its `params`. Both of Probe-Ably's layouts are read."""
    root = Field.read(file)
    if (name := root.find("model_class")) is not None:
        return {name.as_a(str): root.need("params")}
    return {key: root.need(key).need("params") for key in root.value}


def draw_settings(
    cls: type[Probe], params: Field, count: int, schedule: dict[str, Any], seed: int
) -> list[Probe]:
    """`count` settings. They depend on the seed alone, so every representation gets the same."""
    random = np.random.default_rng(seed)
    entries = params.entries() if params.value else []
    columns = {entry.need("name").as_a(str): _values(entry, count, random) for entry in entries}
    settings = []
    for index in range(count):
        options = {name: values[index] for name, values in columns.items()}
        if cls is Nuclear and "alpha" in options:
            options["penalty"] = options.pop("alpha")
        if cls is MLP and "hidden" not in options:
            # n_layers counts hidden layers, each half as wide as the last.
            layers = Field(options.pop("n_layers", 1), params.file, "n_layers").between(0, 32)
            width = Field(options.pop("hidden_size", 128), params.file, "hidden_size").as_a(int)
            options["hidden"] = tuple(width >> layer for layer in range(layers))
            options.setdefault("input_dropout", options.get("dropout", 0.0))
        own = {name: value for name, value in schedule.items() if name in field_names(cls)}
        try:
            settings.append(build(cls, own | options, f"parameter of the {cls.name} probe"))
        except InputError as error:
            raise params.error(error) from None
    return settings


def _values(entry: Field, count: int, random: np.random.Generator) -> list[Any]:
    kind, options = entry.need("type").as_a(str), entry.need("options")
    kinds = ("float_range", "int_range", "categorical", "function")
    if kind not in kinds:
        raise entry.need("type").error(unknown("type", kind, kinds))
    if kind == "categorical":
        return [options.value[i] for i in random.integers(len(options.entries()), size=count)]
    ends = [end.as_a(int if kind == "int_range" else float) for end in options.entries()]
    limit = 60 if kind == "function" else 1e15
    if len(ends) != 2 or not -limit <= ends[0] <= ends[1] <= limit:
        raise options.error(f"give the lower and the upper end, each within ±{limit:g}.")
    low, high = ends
    if kind == "float_range":
        return list(random.uniform(low, high, count).tolist())
    if kind == "int_range":
        return list(random.integers(low, max(high, low + 1), count).tolist())
    function = entry.need("function_location")
    name = function.as_a(str).rpartition(".")[2]
    if name == PENALTIES:
        return [0.0, *np.exp2(np.linspace(low, high, count - 1)).tolist()]
    if name == WIDTHS:
        return [int(width) for width in np.exp2(np.linspace(low, max(low, high - 0.01), count))]
    hint = "No code is imported; list other values under the type categorical."
    raise function.error(unknown("function", name, (PENALTIES, WIDTHS), hint))
