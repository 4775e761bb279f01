"""Checked construction of the frozen dataclasses that hold options."""

import dataclasses
import math
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import numpy as np
import typeguard

from cfinterp.errors import InputError, require, require_choice

T = TypeVar("T")


def field_names(cls: Any) -> list[str]:
    """The options that a dataclass takes."""
    return [field.name for field in dataclasses.fields(cls) if field.init]


def build(cls: type[T], values: Mapping[str, Any], what: str) -> T:
    """`cls(**values)`, with an unknown key reported as an unknown `what`."""
    for key in values:
        require_choice(what, key, field_names(cls))
    return cls(**values)


def check_types(options: Any) -> None:
    """Hold each field against its annotation. Lists become tuples and NumPy scalars plain."""
    hints = typing.get_type_hints(type(options))
    for name in field_names(options):
        value, hint = getattr(options, name), hints[name]
        if isinstance(value, list):
            value = tuple(value)
        elif isinstance(value, np.generic):
            value = value.item()
        object.__setattr__(options, name, value)
        if typing.get_origin(hint) is Literal:
            require_choice(name, value, typing.get_args(hint))
        try:
            typeguard.check_type(value, hint)
        except typeguard.TypeCheckError:
            wanted = hint.__name__ if type(hint) is type else hint
            raise InputError(f"{name} must be of type {wanted}, not {value!r}.") from None
        if isinstance(value, float):
            require(math.isfinite(value), f"{name} must be a finite number, not {value}.")


def at_least(options: Any, minimum: float, *names: str) -> None:
    """Refuse any of the named fields that is below `minimum`. None passes."""
    for name in names:
        value = getattr(options, name)
        if value is not None:
            require(value >= minimum, f"{name} must be at least {minimum}, not {value}.")
