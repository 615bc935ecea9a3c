"""What programs, keys and ciphertexts have in common: a header, blocks, and safe saving."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Self

from hecompile.common import disk
from hecompile.common.arrays import Arrays
from hecompile.common.disk import Bytes, PathLike
from hecompile.errors import FileError, OptionError
from hecompile.runtime.formats import container, records

SECRET_KIND, EVALUATION_KIND = "secret key", "evaluation key"


@dataclass(frozen=True)
class Header:
    """The first frame of every file. docs/formats.md says which kinds use which fields."""

    kind: str
    program: str
    key: str = ""
    rows: int = 0
    rows_per_chunk: int = 1
    inputs: tuple[str, ...] = ()
    """The circuit inputs of a request. Each chunk has one block for each, in this order."""
    notes: int = 0
    """How many sealed notes each chunk of a request or a response carries."""
    parameters: str = ""
    """In a key: the digest of the parameters that it was made for."""
    circuit: str = ""
    """In a program: the digest of its circuit, with which a client can check the program's id."""

    def __post_init__(self) -> None:
        if not (0 <= self.rows < 2**53 and 0 < self.rows_per_chunk < 2**53):
            raise ValueError("a count of rows is out of range")
        if not 0 <= self.notes < 2**16:
            raise ValueError("the count of notes is out of range")
        # These fields find their way into messages, addresses and the names of folders.
        ids = (self.program, self.key, self.parameters, self.circuit)
        if not all(re.fullmatch("[0-9a-f]{0,64}", text) for text in ids):
            raise ValueError("an id is not hexadecimal")
        if not re.fullmatch("[a-z ]{1,40}", self.kind):
            raise ValueError("the kind is not a plain name")

    @property
    def chunks(self) -> int:
        return -(-self.rows // self.rows_per_chunk)

    def chunk_rows(self, chunks: int = 1) -> Iterator[int]:
        """How many rows each run of that many chunks has."""
        step = chunks * self.rows_per_chunk
        return (min(step, self.rows - start) for start in range(0, self.rows, step))


def read_header(reader: container.Reader) -> Header:
    try:
        return records.restore(Header, records.Stored(reader.header, {}))
    except FileError as error:
        raise reader.damaged("its header is not valid") from error


def destination(path: PathLike, kind: str = "") -> AbstractContextManager[IO[bytes]]:
    """Where to write a file of `kind`. A slip of the hand must not cost a key or a program."""
    found = StoredFile.kind_at(path)
    if found == SECRET_KIND or (kind == SECRET_KIND and os.path.lexists(path)):
        raise FileError(
            f"{path} exists, and a secret key is never overwritten; choose another path"
        )
    if found not in (None, kind):
        raise FileError(f"{path} holds {_a(found)}; write to another path, or delete it first")
    return disk.creating_private(path) if kind == SECRET_KIND else disk.replacing(path)


def _a(kind: str) -> str:
    return f"{'an' if kind.startswith('e') else 'a'} {kind}"


def read_only(arrays: Arrays) -> Arrays:
    """Views that look like arrays read from a file, so that kernels are compiled for one type."""
    views = {name: array.ravel().reshape(array.shape) for name, array in arrays.items()}
    for view in views.values():
        view.flags.writeable = False
    return views


class StoredFile:
    """The contents of one file. It never changes, so saving it twice gives the same bytes."""

    kind: ClassVar[str]

    def __init__(self, header: Header, blocks: Iterable[Arrays], name: str = "") -> None:
        """`blocks` may be an iterator, which makes a lazy file that can be used only once."""
        self.header, self.name = header, name or f"the {self.kind}"
        self._blocks: Iterable[Arrays] | None = blocks
        self._source: container.Reader | None = None
        """What it was read from. That is saved and sent as it is, in its own format version."""

    @property
    def blocks(self) -> Iterable[Arrays]:
        blocks = self._blocks
        if blocks is None:
            raise OptionError(f"{self.name} was made lazily and is used up; save it and load it")
        if isinstance(blocks, Iterator):
            self._blocks = None
        return blocks

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Check the whole file and map it. It takes memory only while it is being read."""
        return cls.from_bytes(disk.mapped(path), str(path))

    @classmethod
    def from_bytes(cls, data: Bytes, name: str = "") -> Self:
        reader = container.Reader(memoryview(data).toreadonly(), name or f"the {cls.kind}")
        file = cls(cls.accept_header(reader), reader, name)
        if not file._has_all(reader.verify()):
            raise reader.damaged("it does not hold the blocks that its header declares")
        file._source = reader
        return file

    @staticmethod
    def kind_at(path: PathLike) -> str | None:
        """What the file at `path` says it is, if it is one of ours."""
        with suppress(FileError):
            return read_header(container.Reader(disk.mapped(path), str(path))).kind
        return None

    @classmethod
    def accept_header(cls, reader: container.Reader) -> Header:
        header = read_header(reader)
        if header.kind == cls.kind:
            return header
        problem = f"{reader.name} is {_a(header.kind)}, where {_a(cls.kind)} is needed"
        if header.kind == SECRET_KIND and cls.kind == EVALUATION_KIND:
            raise FileError(
                f"{problem}. A secret key must stay with the client: give the server "
                "evaluation.key, and make new keys if this one has left the client's hands"
            )
        raise FileError(f"{problem}; check the order of the arguments")

    @classmethod
    def of(cls, source: "Self | PathLike") -> Self:
        """`source` itself, or what the file at that path holds."""
        if isinstance(source, cls):
            return source
        if isinstance(source, str | os.PathLike):
            return cls.load(source)
        found = _a(source.kind) if isinstance(source, StoredFile) else type(source).__name__
        raise FileError(f"expected {_a(cls.kind)} or its path, not {found}")

    def save(self, path: PathLike) -> None:
        self.save_together({path: self})

    @staticmethod
    def save_together(files: "Mapping[Any, StoredFile]") -> None:
        """Write each file to its path. None appears until all are written."""
        with ExitStack() as drafts:
            for path, file in files.items():
                draft = drafts.enter_context(destination(path, file.kind))
                draft.writelines(file.pieces())
                draft.flush()

    def to_bytes(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> Iterator[Bytes]:
        """The file's bytes, without ever holding them all."""
        if self._source:
            return self._source.pieces()
        return container.encode(records.store(self.header).meta, self.blocks)

    def packets(self, size: int = 1 << 20) -> Iterator[bytes]:
        """The file's bytes in packets of one size, for sending."""
        packet = bytearray()
        for piece in self.pieces():
            while piece:
                room = size - len(packet)
                packet += piece[:room]
                piece = piece[room:]
                if len(packet) == size:
                    yield bytes(packet)
                    packet.clear()
        if packet:
            yield bytes(packet)

    def spooled(self) -> Self:
        """A copy whose bytes lie in a scratch file, if they are many."""
        return type(self)(self.header, container.Reader(disk.spooled(self.pieces()), self.name))

    @property
    def nbytes(self) -> int:
        """The size in bytes, as saved."""
        if self._source:
            return len(self._source.data)
        return container.encoded_size(records.store(self.header).meta, self.blocks)

    def _has_all(self, blocks: int) -> bool:
        """Whether the header declares this many blocks. Only ciphertexts declare any rows."""
        return not (self.header.rows or self.header.inputs or self.header.notes)

    def __reduce__(self) -> tuple[object, ...]:
        return self.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for program {self.header.program[:8]}>"
