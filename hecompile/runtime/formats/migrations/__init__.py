"""How the records of each earlier format version become today's.

There is one module for each module of `schema/`. Its `UPGRADES[version][tag]` changes, in place,
a JSON object with that tag from the version before into that version. It may read and add arrays.
Objects are upgraded from the innermost out.
"""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from hecompile.common.arrays import Arrays
from hecompile.runtime.formats.container import VERSION

Upgrade = Callable[[dict[str, Any], Arrays], None]
Upgrades = Mapping[int, Mapping[str, Upgrade]]

_NESTED = {"contract": ("interface", "grid", "tail"), "interface": ("grid", "tail")}
"""The other families whose objects a family's records hold."""


def migrate(family: str, meta: Any, arrays: Arrays) -> Any:
    """A record's JSON in today's version. Records of version 1 do not name their version."""
    meta = dict(meta)
    written = meta.pop("version", 1)
    if written not in range(1, VERSION + 1):
        raise ValueError(f"unknown version {written!r}")
    for version in range(written + 1, VERSION + 1):
        upgrades: dict[str, Upgrade] = {}
        for name in (family, *_NESTED.get(family, ())):
            upgrades |= import_module(f"{__name__}.{name}").UPGRADES.get(version, {})
        meta = _upgraded(meta, upgrades, arrays)
    return meta


def adding(**fields: Any) -> Upgrade:
    """The upgrade for an object that gained these fields, with their values for older files."""
    return lambda record, arrays: record.update(fields)


def _upgraded(value: Any, upgrades: Mapping[str, Upgrade], arrays: Arrays) -> Any:
    if isinstance(value, list):
        return [_upgraded(item, upgrades, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    record = {key: _upgraded(item, upgrades, arrays) for key, item in value.items()}
    if isinstance(tag := record.get("is"), str) and tag in upgrades:
        upgrades[tag](record, arrays)
    return record
