"""How files hold the contract, which says what a client must know of a program."""

from hecompile.runtime.formats import program_files
from hecompile.runtime.formats.schema import Array, Record, stores
from hecompile.runtime.formats.schema.interface import Interface
from hecompile.runtime.interface import decoding


@stores(decoding.ColumnCoding)
class ColumnCoding(Record):
    offset: Array
    unit: Array
    step: Array


@stores(decoding.Decoding)
class Decoding(Record):
    codings: dict[str, ColumnCoding]
    alarms: tuple[str, ...]
    values_per_key: int | None


@stores(program_files.Contract)
class Contract(Record):
    backend: str
    interface: Interface
    ranges: dict[str, tuple[Array, Array]]
    decoding: Decoding
