"""Frozen dataclasses to JSON and named arrays, and back, guided by their annotations.

Only the classes that an annotation names are ever built, so stored data cannot run code.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays
from hecompile.errors import FileError

T = TypeVar("T")


@dataclass(frozen=True)
class Stored:
    """An object as a file holds it: `meta` is JSON, and refers to `arrays` by name."""

    meta: Any
    arrays: Arrays


def store(record: object) -> Stored:
    arrays: dict[str, NDArray[Any]] = {}
    names: dict[int, str] = {}

    def flatten(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            name = names.setdefault(id(value), str(len(names)))
            arrays[name] = value
            return name
        if is_dataclass(value):
            content = {field.name: flatten(getattr(value, field.name)) for field in fields(value)}
            return {"is": type(value).__name__, **content}
        if isinstance(value, Mapping):
            return {key: flatten(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return [flatten(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    return Stored(flatten(record), arrays)


def restore(kind: type[T], stored: Stored) -> T:
    try:
        return cast(T, _build(kind, stored.meta, stored.arrays))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise FileError(f"the file does not hold a valid {kind.__name__}: {error!r}") from error


_annotations = cache(get_type_hints)


def _build(kind: Any, value: Any, arrays: Arrays) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, UnionType):
        if value is None and type(None) in arguments:
            return None
        choices = {choice.__name__: choice for choice in arguments if choice is not type(None)}
        chosen = choices[value["is"]] if len(choices) > 1 else choices.popitem()[1]
        return _build(chosen, value, arrays)
    if origin in (np.ndarray, NDArray):
        return arrays[value]
    if origin is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(_build(*pair, arrays) for pair in zip(kinds, value, strict=True))
    if origin in (dict, Mapping):
        return {key: _build(arguments[1], item, arrays) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        hints = _annotations(kind)
        return kind(**{f.name: _build(hints[f.name], value[f.name], arrays) for f in fields(kind)})
    if not isinstance(value, int | float if kind is float else kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
