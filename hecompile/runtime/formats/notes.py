"""Sealed notes, which tell the key's holder which rows of a request were set aside.

A bad row travels as a copy of a good one, and its answer must be dropped by whoever decrypts, who
may be another process or another party. So each chunk carries a note, which the server copies into
the response. Notes have one size whether or not a row was bad, and only the secret key opens them.

They are sealed by ECIES (ISO/IEC 18033-2), with X448, HKDF-SHA256 and AES-256-GCM. The X448 key
derives from the secret key, and its public half is part of public.key.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x448 import X448PrivateKey, X448PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from hecompile.common.arrays import Arrays
from hecompile.errors import FileError

NOTE = "note"
"""The array that holds a request's note. A response numbers its notes: "note 0", "note 1"."""
NOTE_KEY = "note key"
"""The array of public.key under which notes are sealed."""
REASON_BYTES = 1024
_POINT_BYTES, _NONCE_BYTES, _TAG_BYTES = 56, 12, 16


@dataclass(frozen=True, eq=False)
class Note:
    rejected: NDArray[np.bool_]
    """For each row of the chunk, whether it was set aside."""
    reason: str | None
    """Why, for the whole request. Only its first chunk has room for this."""


def _derived(material: bytes, purpose: bytes, size: int) -> bytes:
    return HKDF(SHA256(), size, salt=None, info=b"hecompile " + purpose).derive(material)


def _cipher(sender: bytes, shared: bytes) -> AESGCM:
    return AESGCM(_derived(sender + shared, b"note", 32))


class Sealer:
    """Seals notes for the holder of one secret key."""

    def __init__(self, note_key: NDArray[Any]) -> None:
        own = X448PrivateKey.from_private_bytes(secrets.token_bytes(_POINT_BYTES))
        self._sender = own.public_key().public_bytes_raw()
        try:
            shared = own.exchange(X448PublicKey.from_public_bytes(note_key.tobytes()))
        except ValueError as error:
            raise FileError("the public key is malformed; make it again") from error
        self._cipher = _cipher(self._sender, shared)

    def seal(self, note: Note) -> NDArray[np.uint8]:
        content = np.packbits(note.rejected).tobytes()
        if note.reason is not None:
            content += note.reason.encode()[:REASON_BYTES].ljust(REASON_BYTES, b"\0")
        nonce = secrets.token_bytes(_NONCE_BYTES)
        sealed = self._sender + nonce + self._cipher.encrypt(nonce, content, None)
        return np.frombuffer(sealed, np.uint8)


class Opener:
    """Opens the notes of responses, with the secret key."""

    def __init__(self, secret: Arrays) -> None:
        material = b"".join(secret[name].tobytes() for name in sorted(secret))
        own = X448PrivateKey.from_private_bytes(_derived(material, b"note key", _POINT_BYTES))
        self.note_key = np.frombuffer(own.public_key().public_bytes_raw(), np.uint8)

        @lru_cache
        def cipher_of(sender: bytes) -> AESGCM:
            return _cipher(sender, own.exchange(X448PublicKey.from_public_bytes(sender)))

        self._cipher_of = cipher_of

    def open(self, response: Arrays, number: int, rows: int) -> Note:
        """The note of that number, in the response to a chunk of `rows` rows."""
        try:
            sealed, start = response[f"{NOTE} {number}"].tobytes(), _POINT_BYTES + _NONCE_BYTES
            cipher = self._cipher_of(sealed[:_POINT_BYTES])
            content = cipher.decrypt(sealed[_POINT_BYTES:start], sealed[start:], None)
        except (InvalidTag, KeyError, ValueError) as error:
            raise FileError(
                "the response is damaged, or for another secret key: its notes do not open"
            ) from error
        rejected = np.unpackbits(np.frombuffer(content, np.uint8), count=rows).astype(bool)
        reason = content[-(-rows // 8) :].rstrip(b"\0").decode(errors="ignore")
        return Note(rejected, reason or None)


def forwarded(blocks: Iterable[Arrays], count: int, rows: int) -> Arrays:
    """The notes among a chunk's blocks, under the names that they have in its response."""
    notes = [block[NOTE] for block in blocks if NOTE in block]
    least = _POINT_BYTES + _NONCE_BYTES + -(-rows // 8) + _TAG_BYTES
    if len(notes) != count or {note.nbytes for note in notes} - {least, least + REASON_BYTES}:
        raise FileError("the request lacks the notes that it declares; encrypt it again")
    return {f"{NOTE} {number}": note for number, note in enumerate(notes)}
