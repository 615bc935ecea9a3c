"""How files hold a model's inputs and outputs, and the client's steps before encrypting."""

from hecompile.runtime.formats.schema import Array, Record, stores
from hecompile.runtime.formats.schema.grid import Compare
from hecompile.runtime.formats.schema.tail import Apply, Blockwise, Lookup, Select
from hecompile.runtime.interface import head, rows, steps


@stores(steps.ModelInput)
class ModelInput(Record):
    name: str
    shape: tuple[int, ...]
    dtype: str
    tokens: tuple[int, int] | None
    missing: bool
    columns: tuple[str, ...]


@stores(head.Copy)
class Copy(Record):
    name: str
    source: str
    optional: tuple[int, ...]


@stores(head.OneHot)
class OneHot(Record):
    name: str
    source: str
    columns: Array
    values: Array
    strict: bool
    cast: str


@stores(head.Missing)
class Missing(Record):
    name: str
    source: str
    columns: Array


@stores(steps.ModelOutput)
class ModelOutput(Record):
    name: str
    source: str
    shape: tuple[int, ...]
    dtype: str
    columns: tuple[str, ...]


@stores(steps.Interface)
class Interface(Record):
    inputs: tuple[ModelInput, ...]
    head: tuple[Copy | OneHot | Missing | Compare, ...]
    tail: tuple[Select | Apply | Blockwise | Lookup, ...]
    outputs: tuple[ModelOutput, ...]
    texts: tuple[str, ...]


@stores(rows.Range)
class Range(Record):
    low: Array
    high: Array
