"""What stored records hold, with one module for each family of records.

Each `Record` declares the tag and the fields that a file has, and `stores` pairs it with the class
that the code works with. That class may be renamed freely. To rename one of its attributes, keep
the file's name for it with `msgspec.field(name=...)`. Any other change needs a migration.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct
from numpy.typing import NDArray

Array = NDArray[Any]
"""A file gives the name of one of the record's arrays."""


class Record(Struct, tag=True, tag_field="is", forbid_unknown_fields=True, kw_only=True):
    """A JSON object, whose field `is` holds the name of its subclass here."""


R = TypeVar("R", bound=type[Record])

RECORD_OF: dict[type, type[Record]] = {}
CLASS_OF: dict[type[Record], type] = {}


def stores(kind: type) -> Callable[[R], R]:
    """Declare that the decorated record is how a file holds the dataclass `kind`."""

    def register(record: R) -> R:
        RECORD_OF[kind], CLASS_OF[record] = record, kind
        return record

    return register
