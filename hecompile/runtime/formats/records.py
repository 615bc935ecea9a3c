"""Dataclasses to JSON and named arrays, and back, as `schema/` declares them.

Only the classes that the schema names are ever built, so stored data cannot run code.
"""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from importlib import import_module
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays
from hecompile.errors import FileError
from hecompile.runtime.formats.container import VERSION
from hecompile.runtime.formats.migrations import migrate
from hecompile.runtime.formats.schema import CLASS_OF, RECORD_OF, Record

T = TypeVar("T")

_FAMILIES = ("header", "contract", "interface", "report", "ckks", "tfhe", "hybrid")
"""The schema's modules that hold whole records, from the quickest to import to the slowest."""


@dataclass(frozen=True)
class Stored:
    """An object as a file holds it: `meta` is JSON, and refers to `arrays` by name."""

    meta: Any
    arrays: Arrays


def store(value: object) -> Stored:
    arrays: dict[str, NDArray[Any]] = {}
    names: dict[int, str] = {}

    def name_array(array: Any) -> Any:
        if isinstance(array, np.generic):
            return array.item()
        name = names.setdefault(id(array), str(len(names)))
        arrays[name] = array
        return name

    meta = msgspec.to_builtins(_to_records(value), enc_hook=name_array)
    return Stored({**meta, "version": VERSION}, arrays)


def restore(kind: type[T], stored: Stored) -> T:
    record, arrays = _record_of(kind), dict(stored.arrays)
    try:
        meta = migrate(record.__module__.rpartition(".")[2], stored.meta, arrays)
        checked = msgspec.convert(meta, record, dec_hook=lambda _, name: arrays[name])
        return cast(T, _from_records(checked))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FileError(f"the file does not hold a valid {record.__name__}: {error!r}") from error


def _record_of(kind: type) -> type[Record]:
    for family in sorted(_FAMILIES, key=lambda family: family not in kind.__module__.split(".")):
        if kind not in RECORD_OF:
            import_module(f"hecompile.runtime.formats.schema.{family}")
    return RECORD_OF[kind]


def _to_records(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_records(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _to_records(item) for key, item in value.items()}
    if is_dataclass(value):
        record = _record_of(type(value))
        return record(**{f: _to_records(getattr(value, f)) for f in record.__struct_fields__})
    return value


def _from_records(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_from_records, value))
    if isinstance(value, dict):
        return {key: _from_records(item) for key, item in value.items()}
    if isinstance(value, Record):
        fields = {f: _from_records(getattr(value, f)) for f in value.__struct_fields__}
        return CLASS_OF[type(value)](**fields)
    return value
