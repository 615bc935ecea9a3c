"""How files hold the contract, which says what a client must know of a program."""

from hecompile.runtime.formats import program_files
from hecompile.runtime.formats.schema import Record, stores
from hecompile.runtime.formats.schema.interface import Interface, Range


@stores(program_files.Contract)
class Contract(Record):
    backend: str
    interface: Interface
    ranges: dict[str, Range]
