"""How files hold the header of every file."""

from hecompile.runtime.formats import stored_file
from hecompile.runtime.formats.schema import Record, stores


@stores(stored_file.Header)
class Header(Record):
    kind: str
    program: str
    key: str
    rows: int
    rows_per_chunk: int
    inputs: tuple[str, ...]
    notes: int
    parameters: str
    circuit: str
