"""Checked construction of the frozen dataclasses that hold options."""

import dataclasses
import math
import reprlib
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import typeguard

from cfinterp.arguments import plain
from cfinterp.errors import InputError, require, require_choice

__all__ = ["check_types"]

T = TypeVar("T")


def field_names(cls: Any) -> list[str]:
    """The options that a dataclass takes."""
    return [field.name for field in dataclasses.fields(cls) if field.init]


def build(cls: type[T], values: Mapping[str, Any], what: str) -> T:
    """`cls(**values)`, with an unknown key reported as an unknown `what`."""
    for key in values:
        require_choice(what, key, field_names(cls))
    return cls(**values)


def checked(value: Any, hint: Any) -> Any:
    """`value`, if it is of the type `hint` and finite. The error's text starts with "must"."""
    try:
        typeguard.check_type(value, hint)
        fits = not (isinstance(value, bool) and hint in (int, float))
    except typeguard.TypeCheckError:
        fits = False
    wanted = hint.__name__ if type(hint) is type else hint
    require(fits, f"must be of type {wanted}, not {reprlib.repr(value)}.")
    if isinstance(value, float):
        require(math.isfinite(value), f"must be a finite number, not {value}.")
    return value


def check_types(options: Any) -> None:
    """Hold each field against its annotation. Lists and arrays become tuples of plain values.

    Args:
        options: An instance of a dataclass, which may be frozen.
    """
    kind = type(options)
    if "_hints" not in vars(kind):  # kept on the class, which a sweep may send without its module
        kind._hints = typing.get_type_hints(kind)
    for name in field_names(options):
        hint = kind._hints[name]
        value = plain(getattr(options, name), hint)
        if isinstance(value, list):
            value = tuple(value)
        if isinstance(value, bool) and hint in (int, float):
            value = int(value)
        object.__setattr__(options, name, value)
        if typing.get_origin(hint) is Literal:
            require_choice(name, value, typing.get_args(hint))
        try:
            checked(value, hint)
        except InputError as error:
            raise InputError(f"{name} {error}") from None


def at_least(options: Any, minimum: float, *names: str) -> None:
    """Refuse any of the named fields that is below `minimum`. None passes."""
    for name in names:
        value = getattr(options, name)
        if value is not None:
            require(value >= minimum, f"{name} must be at least {minimum}, not {value}.")
