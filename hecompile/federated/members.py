"""Who takes part: each member's secret identity, and the file that lists their public keys."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from hecompile.common import disk
from hecompile.common.disk import Bytes, PathLike
from hecompile.common.extras import needing
from hecompile.crypto.rlwe import sampling
from hecompile.errors import FileError, OptionError
from hecompile.runtime.formats.stored_file import Header, StoredFile

with needing("parties"):
    from nacl.exceptions import CryptoError
    from nacl.public import SealedBox
    from nacl.signing import SigningKey, VerifyKey

KEY_BYTES = 32
MOST_MEMBERS = 1000
NAME = r"[A-Za-z0-9_-]{1,40}"
TABLES = ("members", "average", "train", "program")


class _IdentityFile(StoredFile):
    """Its kind makes it private, and keeps it from being overwritten. It names no program."""

    kind = "secret key"


class Identity:
    """An Ed25519 key, which signs, and which opens what is sealed to it."""

    def __init__(self, secret: bytes | None = None) -> None:
        self.secret = secret or sampling.seed()
        self._key = SigningKey(self.secret)
        self.public = bytes(self._key.verify_key)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        secrets = [block.get("identity") for block in _IdentityFile.load(path).blocks]
        if len(secrets) != 1 or secrets[0] is None or secrets[0].nbytes != KEY_BYTES:
            raise FileError(f"{path} is no identity; make one with `hecompile committee identity`")
        return cls(secrets[0].tobytes())

    def save(self, path: PathLike) -> None:
        block = {"identity": np.frombuffer(self.secret, np.uint8)}
        _IdentityFile(Header(_IdentityFile.kind, ""), [block]).save(path)

    def sign(self, digest: bytes) -> bytes:
        return self._key.sign(digest).signature

    def unseal(self, sealed: Bytes) -> bytes:
        try:
            return SealedBox(self._key.to_curve25519_private_key()).decrypt(bytes(sealed))
        except CryptoError as error:
            raise FileError("a sealed message cannot be opened") from error


def seal(public: bytes, content: Bytes) -> bytes:
    """`content` for the identity with this public key alone, in libsodium's sealed box."""
    try:
        return SealedBox(VerifyKey(public).to_curve25519_public_key()).encrypt(bytes(content))
    except CryptoError as error:
        raise FileError("a public key is not valid") from error


def is_signed(public: bytes, digest: bytes, signature: bytes) -> bool:
    try:
        VerifyKey(public).verify(digest, signature)
    except CryptoError:
        return False
    return True


@dataclass(frozen=True)
class Members:
    """The members file, of which every party holds a copy that it trusts."""

    keys: Mapping[str, bytes]
    """Public keys by name, in the file's order."""
    threshold: int
    tables: Mapping[str, Any] = field(default_factory=dict)
    """The file's other tables: one of rules for each protocol."""

    def __post_init__(self) -> None:
        if not all(re.fullmatch(NAME, name) for name in self.keys):
            raise OptionError("a member's name is up to 40 ASCII letters, digits, - and _")
        if len(set(self.keys.values())) < len(self.keys):
            raise OptionError("two members have the same key")
        check_threshold(self.threshold, len(self.keys))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with disk.explaining(f"read {path}"):
            content = Path(path).read_bytes()
        try:
            tables = tomllib.loads(content.decode("utf-8-sig"))
            listed, threshold = tables.pop("members", None), tables.pop("threshold", None)
            if not isinstance(listed, dict) or threshold is None:
                raise OptionError("it needs `threshold = NUMBER`, and then a table [members]")
            if strays := [name for name, table in tables.items() if not isinstance(table, dict)]:
                raise OptionError(f"`{strays[0]}` belongs in a table, such as [average]")
            if unknown := sorted(set(tables) - set(TABLES)):
                raise OptionError(f"[{unknown[0]}] is none of its tables: {', '.join(TABLES)}")
            return cls({name: _key(name, text) for name, text in listed.items()}, threshold, tables)
        except (ValueError, OptionError) as error:
            raise FileError(f"{path} is not a valid members file: {error}") from error

    def name_of(self, identity: Identity) -> str:
        for name, key in self.keys.items():
            if key == identity.public:
                return name
        raise OptionError(f"the members file does not list your key, {identity.public.hex()}")


def check_threshold(threshold: int, members: int) -> None:
    if members > MOST_MEMBERS:
        raise OptionError(f"there may be up to {MOST_MEMBERS:,} members, not {members:,}")
    if not (isinstance(threshold, int) and 2 <= threshold <= members):
        raise OptionError(f"the threshold must be from 2 to the {members} members, not {threshold}")


def _key(name: str, text: object) -> bytes:
    if not (isinstance(text, str) and re.fullmatch(f"[0-9a-fA-F]{{{2 * KEY_BYTES}}}", text)):
        raise OptionError(f"the key of {name} is not what `hecompile committee identity` printed")
    return bytes.fromhex(text)
