"""Messages between parties: typed records in MessagePack, and the signatures on them."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from hecompile.common.disk import Bytes
from hecompile.crypto.ring.packed import Words
from hecompile.errors import FileError
from hecompile.federated.members import Identity, is_signed

R = TypeVar("R", bound="Record")

_PROTOCOL = b"hecompile committee 1"


class Record(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """A message, or a part of one. Its class's name travels with it. Views are not copied."""


class Declined(Record, frozen=True):
    """A member's answer when it cannot or will not go on."""

    reason: str


class Signed(Record, frozen=True):
    """A record that its sender stands by, within one `transcript` and no other."""

    sender: str
    record: bytes
    signature: bytes

    @classmethod
    def by(cls, identity: Identity, sender: str, transcript: bytes, record: Record) -> "Signed":
        content = encode(record)
        return cls(sender, content, identity.sign(digest(transcript, sender.encode(), content)))

    def opened(self, kind: type[R], keys: Mapping[str, bytes], transcript: bytes) -> R:
        signed = digest(transcript, self.sender.encode(), self.record)
        if not (self.sender in keys and is_signed(keys[self.sender], signed, self.signature)):
            raise FileError(f"a message is not signed by {self.sender[:40]} for this round")
        record: R = decode(self.record, kind)
        return record


def encode(record: Record) -> bytes:
    return msgspec.msgpack.encode(record)


def decode(message: Bytes, kind: Any) -> Any:
    """The record of `kind`, which may be a union of classes."""
    try:
        return msgspec.msgpack.decode(message, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FileError(f"a message is malformed: {error}") from error


def digest(*pieces: Bytes) -> bytes:
    state = hashlib.sha256(_PROTOCOL)
    for piece in pieces:
        state.update(memoryview(piece).nbytes.to_bytes(8, "little"))
        state.update(piece)
    return state.digest()


def as_bytes(words: Words) -> memoryview:
    return words.view(np.uint8).data


def as_words(content: Bytes) -> Words:
    if len(content) % 8:
        raise FileError("the polynomials have the wrong size")
    return np.frombuffer(content, np.uint64)
