"""The one place where users' NumPy and pandas values become plain values or tensors.

Each package's `__init__` calls `convert_arguments`, so a public function or method gets what its
annotations name. Only one that takes `Any` calls `plain` or `tensor` itself.
"""

import functools
import inspect
import itertools
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jaxtyping
import numpy as np
import pandas as pd
import torch
from jaxtyping import Shaped
from torch import Tensor

from cfinterp.errors import InputError, require

T = TypeVar("T")
ARRAYS = (np.ndarray, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)
_CONTAINERS = (list, tuple, set, frozenset, dict)
_CONVERTIBLE = (np.generic, *ARRAYS, *_CONTAINERS, zip, map, types.GeneratorType)


def plain(value: Any, hint: Any = object) -> Any:
    """`value` with Python's numbers, texts and lists in place of NumPy's and pandas', at any depth.

    Args:
        value: Anything. A Series is read in the order of its rows, whatever its index.
        hint: The type that is wanted. An array becomes a tensor, a tuple or a dict if the hint
            names one, and stays as it is for `Any`. A whole `np.float64`, as in a row of a table,
            becomes an `int` if the hint has no `float`.

    Returns:
        The converted value, or the same object if it holds nothing to convert.
    """
    if not isinstance(value, _CONVERTIBLE):
        return value
    kinds = _kinds(hint)
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        item = float(value) if value.dtype.kind == "f" else value.item()
        whole = isinstance(item, float) and item.is_integer()
        return int(item) if whole and int in kinds and float not in kinds else item
    if Any in kinds:
        return value
    if isinstance(value, ARRAYS):
        return _from_array(value, hint)
    if isinstance(value, Iterator):
        return (plain(item, kinds.get(Iterable, object)) for item in value)
    if type(value) not in _CONTAINERS:  # such as a named tuple
        return value
    if isinstance(value, dict):
        old = [*value, *value.values()]
        new = {plain(key): plain(item, kinds.get(Mapping, object)) for key, item in value.items()}
        return value if _same(old, [*new, *new.values()]) else new
    given: Any = value
    items = [plain(item, kinds.get(Iterable, object)) for item in given]
    return value if _same(given, items) else type(value)(items)


def tensor(
    name: str, value: Any, dtype: torch.dtype | None = None, device: Any = None
) -> Shaped[Tensor, "..."]:
    """A tensor, a number, an array, a Series, a table or nested lists of these, as a tensor.

    An array is copied, so it may be read-only or reversed, and its integers become int64. A tensor
    keeps its gradient. `name` is what an error calls the value.
    """
    if isinstance(value, Tensor):
        return value.to(device=device, dtype=dtype)
    require(not np.ma.is_masked(value), f"{name} has masked entries. Drop or fill them.")
    try:
        if isinstance(value, (*ARRAYS, pd.DataFrame)):
            array = np.asarray(value)
            array = np.array(array.tolist()) if array.dtype == object else array
            kind = array.dtype.kind
            wanted = np.int64 if kind in "iu" else array.dtype.newbyteorder("=")
            return torch.from_numpy(array.astype(wanted, order="C")).to(device=device, dtype=dtype)
        return torch.as_tensor(plain(value), dtype=dtype, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None


def count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """`value` as an `int`, if it is a whole number from `least` to `most`.

    Call it before any work, and give `most` wherever time or memory grows with the count.
    """
    number = value.item() if isinstance(value, Tensor) and value.ndim == 0 else plain(value, int)
    if not isinstance(number, int):
        raise InputError(f"{name} must be a whole number, not {reprlib.repr(number)}.")
    require(number >= least, f"{name} must be at least {least:,}, not {number:,}.")
    if most is not None:
        require(number <= most, f"{name} must be at most {most:,}, not {number:,}.")
    return int(number)


def bounded(name: str, values: Iterable[T], most: int = 10**6) -> list[T]:
    """`values` as a list, refused as soon as there are more than `most`."""
    listed = list(itertools.islice(values, most + 1))
    require(len(listed) <= most, f"{name} may have at most {most:,} entries. Give fewer.")
    return listed


def names(given: str | Iterable[str]) -> list[str]:
    """One name or several, as a list without repeats."""
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def convert_arguments(package: dict[str, Any]) -> None:
    """Make what a package exports apply `plain` to its arguments. Pass the package's `globals()`."""
    for name in package["__all__"]:
        member = package[name]
        if inspect.isfunction(member):
            package[name] = _converting(member)
            if package[name] is not member:  # pickle finds a function by its module and name
                package[name].__module__ = package["__name__"]
        elif inspect.isclass(member) and member.__module__.startswith("cfinterp."):
            for key, method in list(vars(member).items()):
                if key.startswith("_") and key not in ("__init__", "__getitem__"):
                    continue
                if inspect.isfunction(method):
                    setattr(member, key, _converting(method))
                elif isinstance(method, classmethod | staticmethod):
                    setattr(member, key, type(method)(_converting(method.__func__)))


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters.values()
    hints = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
    if not hints or hasattr(function, "converts_arguments"):
        return function
    ordered = [each.annotation for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.annotation for each in parameters if each.kind == each.VAR_POSITIONAL), Any)

    @functools.wraps(function)
    def converting(*args: Any, **kwargs: Any) -> Any:
        for name, value in kwargs.items():
            # A float for `**options` stays NumPy's, since its field may yet ask for an integer.
            if name in hints or not isinstance(value, np.float64):
                kwargs[name] = plain(value, hints.get(name, Any))
        return function(
            *map(plain, args, itertools.chain(ordered, itertools.repeat(rest))), **kwargs
        )

    converting.converts_arguments = True  # type: ignore[attr-defined]
    return converting


def _from_array(array: Any, hint: Any) -> Any:
    kinds = _kinds(hint)
    if np.ndarray in kinds or pd.Series in kinds:
        return array
    row_hint = kinds.get(Iterable, object)
    # Where either is allowed, as for positions, an array is a list unless only a tensor can hold it.
    listed = Iterable in kinds and (array.ndim == 1 or Iterable in _kinds(row_hint))
    if Tensor in kinds and not listed and np.asarray(array).dtype.kind in "biuf":
        return tensor("An argument", array)
    if isinstance(array, pd.Series) and Mapping in kinds and Iterable not in kinds:
        require(array.index.is_unique, "A Series that stands for a mapping needs a unique index.")
        return plain(array.to_dict(), hint)
    rows = [plain(row, object if row_hint is Any else row_hint) for row in array]
    return tuple(rows) if tuple in kinds else rows


@functools.cache
def _kinds(hint: Any) -> dict[Any, Any]:
    """The types that a hint allows. Under `Iterable` and `Mapping` is the hint of their values."""
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds: dict[Any, Any] = {}
    for option in typing.get_args(hint) if union else [hint]:
        kind, inner = typing.get_origin(option) or option, typing.get_args(option)
        if inspect.isclass(kind) and issubclass(kind, jaxtyping.AbstractArray):
            kind = kind.array_type
        elif inspect.isclass(kind) and inner and issubclass(kind, Iterable):
            family = Mapping if issubclass(kind, Mapping) else Iterable
            held = inner[-1:] if family is Mapping else [each for each in inner if each is not ...]
            kinds[family] = typing.Union[*held, kinds.get(family, held[0])]
        kinds.setdefault(kind, object)
    return kinds


def _same(old: Iterable[Any], new: Iterable[Any]) -> bool:
    return all(first is second for first, second in zip(old, new, strict=False))
