"""How files hold the header of every file."""

from hecompile.runtime.formats import key_and_ciphertext_files
from hecompile.runtime.formats.schema import Record, stores


@stores(key_and_ciphertext_files.Header)
class Header(Record):
    kind: str
    program: str
    key: str
    rows: int
    rows_per_chunk: int
    inputs: tuple[str, ...]
