"""The byte layout that every kind of file shares. docs/formats.md specifies it.

A file is a preamble and a chain of frames: a header, any number of blocks of named arrays, and
an empty frame. Each frame's checksum is seeded with the one before, so that frames cannot be
dropped or reordered unnoticed.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from hecompile.common.arrays import Arrays
from hecompile.common.disk import Bytes, release
from hecompile.errors import FileError

MAGIC = b"\x89HEC"
VERSION = 2
ALIGNMENT = 64
MAX_DESCRIPTION_BYTES = 16 << 20
MAX_PAYLOAD_BYTES = 1 << 40
DTYPES = frozenset(
    ["|b1", "|i1", "<i2", "<i4", "<i8", "|u1", "<u2", "<u4", "<u8", "<f2", "<f4", "<f8", "<c16"]
)

_PREAMBLE = struct.Struct("<4sI")
_LENGTHS = struct.Struct("<QQ")
_CHECKSUM = struct.Struct("<Q")
_CHECKED_AT_ONCE = 8 << 20

_Frame = tuple[bytes, Sequence[NDArray[Any]]]


def encode(header: Any, blocks: Iterable[Arrays]) -> Iterator[Bytes]:
    """A file's bytes, piece by piece. Arrays are not copied, and `blocks` is read only once."""
    yield _PREAMBLE.pack(MAGIC, VERSION)
    checksum = 0
    for frame in _frames(header, blocks):
        digest = xxh3_64(seed=checksum)
        for piece in _pieces(*frame):
            digest.update(piece)
            yield piece
        checksum = digest.intdigest()
        yield _CHECKSUM.pack(checksum)
        del frame  # The next block may be as large, and is made while this name still holds.


def encoded_size(header: Any, blocks: Iterable[Arrays]) -> int:
    frames = _frames(header, blocks)
    return _PREAMBLE.size + sum(sum(map(len, _pieces(*f))) + _CHECKSUM.size for f in frames)


def _frames(header: Any, blocks: Iterable[Arrays]) -> Iterator[_Frame]:
    return chain([(_json(header), ())], map(_describe, blocks), [(b"", ())])


def _describe(block: Arrays) -> _Frame:
    table = [[name, array.dtype.str, array.shape] for name, array in block.items()]
    if unknown := {array.dtype.str for array in block.values()} - DTYPES:
        raise TypeError(f"files hold only plain little-endian numbers, not {sorted(unknown)}")
    return _json(table), list(block.values())


def _pieces(description: bytes, arrays: Sequence[NDArray[Any]]) -> Iterator[Bytes]:
    lengths = _LENGTHS.pack(len(description), sum(_aligned(array.nbytes) for array in arrays))
    # Every frame starts just after a preamble or a checksum, eight bytes past an aligned offset.
    used = _CHECKSUM.size + _LENGTHS.size + len(description)
    yield lengths + description + bytes(-used % ALIGNMENT)
    for array in arrays:
        yield array.ravel().view(np.uint8).data
        yield bytes(-array.nbytes % ALIGNMENT)


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Reader:
    """The frames of a file that is in memory or mapped. Iterating gives its blocks, uncopied."""

    def __init__(self, data: memoryview, name: str) -> None:
        self.data, self.name = data, name
        if data[: len(MAGIC)] != MAGIC[: len(data)]:
            raise FileError(
                f"{name} is not a hecompile file; check the path and the argument order"
            )
        self._require(_PREAMBLE.size)
        self.version = version = _PREAMBLE.unpack_from(data)[1]
        if version > VERSION:
            raise FileError(
                f"{name} has format version {version}, and this hecompile reads version "
                f"{VERSION}; upgrade hecompile"
            )
        if version < 1:
            raise self.damaged("it has no format version")
        self.header = self._parse(next(self._walk(verify=True))[0])

    def verify(self) -> int:
        """Check every byte of the file, and count its blocks."""
        return sum(1 for _ in self._blocks(verify=True))

    def __iter__(self) -> Iterator[Arrays]:
        return self._blocks(verify=False)

    def pieces(self) -> Iterator[Bytes]:
        """The file's bytes as they are, without holding a mapped file in memory."""
        for start in range(0, len(self.data), _CHECKED_AT_ONCE):
            stop = min(start + _CHECKED_AT_ONCE, len(self.data))
            yield self.data[start:stop]
            release(self.data, start, stop)

    def damaged(self, sign: str) -> FileError:
        return FileError(f"{self.name} is damaged: {sign}; copy it or make it again")

    def _blocks(self, verify: bool) -> Iterator[Arrays]:
        frames = self._walk(verify)
        next(frames)
        for description, payload in frames:
            if description:
                yield self._arrays(self._parse(description), payload)

    def _walk(self, verify: bool) -> Iterator[tuple[memoryview, memoryview]]:
        start, checksum = _PREAMBLE.size, 0
        while True:
            text = start + _LENGTHS.size
            self._require(text)
            text_size, payload_size = _LENGTHS.unpack_from(self.data, start)
            if text_size > MAX_DESCRIPTION_BYTES or payload_size > MAX_PAYLOAD_BYTES:
                raise self.damaged("it declares a size past the format's limit")
            payload = _aligned(text + text_size)
            stop = payload + payload_size
            self._require(stop + _CHECKSUM.size)
            if verify:
                checksum = self._checksum(start, stop, checksum)
                if (checksum,) != _CHECKSUM.unpack_from(self.data, stop):
                    raise self.damaged("a checksum does not match")
            yield self.data[text : text + text_size], self.data[payload:stop]
            release(self.data, max(start - _CHECKED_AT_ONCE, 0), stop)
            start = stop + _CHECKSUM.size
            if not text_size:
                break
        if start != len(self.data):
            raise self.damaged("other bytes follow its end")

    def _checksum(self, start: int, stop: int, seed: int) -> int:
        digest = xxh3_64(seed=seed)
        for offset in range(start, stop, _CHECKED_AT_ONCE):
            digest.update(self.data[offset : min(offset + _CHECKED_AT_ONCE, stop)])
            release(self.data, start, offset + 1)
        return digest.intdigest()

    def _require(self, size: int) -> None:
        if len(self.data) < size:
            raise FileError(
                f"{self.name} is cut short: it has {len(self.data):,} bytes and declares at least "
                f"{size:,}; copy it or make it again"
            )

    def _parse(self, description: memoryview) -> Any:
        try:
            return json.loads(bytes(description))
        except (ValueError, RecursionError) as error:
            raise self.damaged("a description is not valid JSON") from error

    def _arrays(self, table: Any, payload: memoryview) -> Arrays:
        arrays, offset = {}, 0
        try:
            for name, dtype, shape in table:
                sizes_fit = len(shape) <= 32 and all(type(n) is int and n >= 0 for n in shape)
                if not (isinstance(name, str) and dtype in DTYPES and sizes_fit):
                    raise ValueError(name)
                array = np.frombuffer(payload, dtype, math.prod(shape), offset)
                arrays[name] = array.reshape(shape)
                offset += _aligned(array.nbytes)
        except (TypeError, ValueError, OverflowError) as error:
            raise self.damaged("its arrays do not match their description") from error
        if offset != len(payload):
            raise self.damaged("its arrays do not fill their frame")
        return arrays
