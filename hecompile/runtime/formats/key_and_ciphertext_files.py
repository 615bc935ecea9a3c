"""Keys, requests and responses: what the parties keep, and what they hand each other."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any, ClassVar, Self

from hecompile.common import disk
from hecompile.common.arrays import Arrays
from hecompile.common.disk import Bytes, PathLike
from hecompile.errors import FileError, InputError, OptionError
from hecompile.runtime.formats import container, records


@dataclass(frozen=True)
class Header:
    kind: str
    program: str
    key: str = ""
    rows: int = 0
    rows_per_chunk: int = 1
    inputs: tuple[str, ...] = ()
    """The circuit inputs of a request. Each chunk has one block for each, in this order."""

    def __post_init__(self) -> None:
        if not (0 <= self.rows < 2**53 and 0 < self.rows_per_chunk < 2**53):
            raise ValueError("a count of rows is out of range")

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
    found = Parcel.kind_at(path)
    if found == SecretKey.kind or (kind == SecretKey.kind and os.path.lexists(path)):
        raise FileError(
            f"{path} exists, and a secret key is never overwritten; choose another path"
        )
    if found not in (None, kind):
        raise FileError(f"{path} holds {_a(found)}; write to another path, or delete it first")
    return disk.creating_private(path) if kind == SecretKey.kind else disk.replacing(path)


def _a(kind: str) -> str:
    return f"{'an' if kind.startswith('e') else 'a'} {kind[:40]}"


def read_only(arrays: Arrays) -> Arrays:
    """Views that look like arrays read from a file, so that kernels are compiled for one type."""
    views = {name: array.ravel().reshape(array.shape) for name, array in arrays.items()}
    for view in views.values():
        view.flags.writeable = False
    return views


class Parcel:
    """The contents of one file. It never changes, so saving it twice gives the same bytes."""

    kind: ClassVar[str]

    def __init__(self, header: Header, blocks: Iterable[Arrays], name: str = "") -> None:
        """`blocks` may be an iterator, which makes a lazy parcel that can be used only once."""
        self.header, self.name = header, name or f"the {self.kind}"
        self._blocks: Iterable[Arrays] | None = blocks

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
        parcel = cls(cls.accept_header(reader), reader, name)
        if not parcel._has_all(reader.verify()):
            raise reader.damaged("it does not hold the blocks that its header declares")
        return parcel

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
        if header.kind == SecretKey.kind and cls.kind == EvaluationKey.kind:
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
        found = _a(source.kind) if isinstance(source, Parcel) else type(source).__name__
        raise FileError(f"expected {_a(cls.kind)} or its path, not {found}")

    def save(self, path: PathLike) -> None:
        self.save_together({path: self})

    @staticmethod
    def save_together(parcels: "Mapping[Any, Parcel]") -> None:
        """Write each parcel to its path. None appears until all are written."""
        with ExitStack() as drafts:
            for path, parcel in parcels.items():
                file = drafts.enter_context(destination(path, parcel.kind))
                file.writelines(parcel.pieces())
                file.flush()

    def to_bytes(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> Iterator[Bytes]:
        """The file's bytes, without ever holding them all."""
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
        """The same parcel, moved to a scratch file."""
        return type(self)(self.header, container.Reader(disk.spooled(self.pieces()), self.name))

    @property
    def nbytes(self) -> int:
        """Its size as a file."""
        if isinstance(self._blocks, container.Reader):
            return len(self._blocks.data)
        return container.encoded_size(records.store(self.header).meta, self.blocks)

    def require_program(self, program: "Parcel") -> None:
        if self.header.program != program.header.program:
            raise FileError(
                f"{self.name} was made for another program ({self.header.program[:8]}) than "
                f"{program.name} ({program.header.program[:8]}); use the client.hec and server.hec "
                "of one compilation, and keys made from them"
            )

    def require_key(self, key: "Header", name: str) -> None:
        if self.header.key != key.key:
            raise FileError(
                f"{self.name} was made with another key ({self.header.key[:8]}) than {name} "
                f"({key.key[:8]}); use the keys of one keygen throughout"
            )

    def _has_all(self, blocks: int) -> bool:
        return True

    def __reduce__(self) -> tuple[object, ...]:
        return self.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for program {self.header.program[:8]}>"


class Key(Parcel):
    @property
    def arrays(self) -> Arrays:
        return {name: array for block in self.blocks for name, array in block.items()}


class SecretKey(Key):
    """Encrypts and decrypts. It never leaves the client."""

    kind = "secret key"


class PublicKey(Key):
    """Encrypts, and cannot decrypt. Other owners of data may hold it."""

    kind = "public key"


class EvaluationKey(Key):
    """Lets the server compute, and cannot decrypt."""

    kind = "evaluation key"


class Message(Parcel):
    @property
    def rows(self) -> int:
        return self.header.rows

    def split(self, chunks: int = 1) -> Iterator[Self]:
        """Messages of that many chunks each."""
        blocks, count = iter(self.blocks), chunks * self._blocks_per_chunk
        for rows in self.header.chunk_rows(chunks):
            yield type(self)(
                replace(self.header, rows=rows), list(islice(blocks, count)), self.name
            )

    @property
    def _blocks_per_chunk(self) -> int:
        return len(self.header.inputs) or 1

    def _has_all(self, blocks: int) -> bool:
        return blocks == self.header.chunks * self._blocks_per_chunk > 0


class Request(Message):
    """Encrypted rows."""

    kind = "request"

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One request, to be read once, from several that hold other inputs of the same rows."""
        if len(parts) == 1:
            return parts[0]
        if len({(part.rows, part.header.rows_per_chunk) for part in parts}) > 1:
            counts = [part.rows for part in parts]
            raise InputError(f"requests that run together need the same rows, but have {counts}")
        inputs = tuple(name for part in parts for name in part.header.inputs)
        chunks = zip(*(part.split() for part in parts), strict=True)
        blocks = (block for chunk in chunks for part in chunk for block in part.blocks)
        return cls(replace(parts[0].header, inputs=inputs), blocks)


class Response(Message):
    """Encrypted outputs, for as many rows as the request had."""

    kind = "response"

    @classmethod
    def to(cls, request: Request, blocks: Iterable[Arrays]) -> Self:
        return cls(replace(request.header, kind=cls.kind, inputs=()), blocks)
