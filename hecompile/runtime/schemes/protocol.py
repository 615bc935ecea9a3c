"""What an encryption scheme provides to `Client` and `Server`.

A scheme works on one chunk of rows at a time and deals only in named arrays. Files, ids,
checksums, range checks and the client's clear steps are handled above it.
"""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, Protocol, cast

from numpy.typing import NDArray

from hecompile.common.arrays import Arrays, Floats, Values
from hecompile.errors import FileError
from hecompile.runtime.formats.records import Stored


class Encryptor(Protocol):
    def encrypt(self, name: str, rows: Floats) -> Arrays:
        """Encrypt up to `rows_per_chunk` rows of the circuit input `name`."""


class KeyHolder(Encryptor, Protocol):
    def evaluation_key(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """A fresh evaluation key, one array at a time, so that it can stream to disk."""

    def public_key(self) -> Arrays:
        """A fresh public key. Raises `OptionError` if the program cannot use one."""

    def decrypt(self, response: Arrays, rows: int) -> Values:
        """The circuit's outputs for one chunk. Rows that diverged are NaN."""


class ClientScheme(Protocol):
    @property
    def rows_per_chunk(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """Public parameters as JSON, for `inspect`."""

    def make_secret(self) -> Arrays: ...

    def key_holder(self, secret: Arrays) -> KeyHolder: ...

    def public_encryptor(self, public_key: Arrays) -> Encryptor: ...


class Evaluator(Protocol):
    def run(self, inputs: Mapping[str, Arrays], final: bool = False) -> Arrays:
        """Evaluate one chunk. Safe to call from any thread; malformed arrays raise `FileError`.

        `final` says that no chunk will follow, so that nothing need be kept for one.
        """


class ServerScheme(Protocol):
    """One loaded circuit. Its evaluators share whatever does not depend on a key."""

    def simulate(self, inputs: Values) -> Values:
        """Any number of rows in the clear, with modelled noise. Rows that diverge are NaN."""

    def evaluator(self, key: Arrays, device: str, threads: int) -> Evaluator:
        """`key` may be read-only and mapped from disk."""


class Scheme(Protocol):
    def load_client(self, stored: Stored) -> ClientScheme: ...

    def load_server(self, stored: Stored) -> ServerScheme: ...


def scheme(backend: str) -> Scheme:
    """The scheme's module, imported only now: each has slow or optional dependencies."""
    if backend not in ("ckks", "tfhe"):
        raise FileError(f"the program needs the unknown back end {backend!r}; upgrade hecompile")
    return cast(Scheme, import_module(f"hecompile.runtime.schemes.{backend}"))
