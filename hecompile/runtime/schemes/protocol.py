"""What an encryption scheme provides to `Client` and `Server`.

A scheme works on one chunk of rows at a time and deals only in named arrays. Files, ids,
checksums, range checks and the client's clear steps are handled above it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol, cast

from numpy.typing import NDArray

from hecompile.common.arrays import Arrays, Floats, Values
from hecompile.errors import FileError
from hecompile.runtime.formats.records import Stored

NEEDS_CONNECTION = (
    "a hybrid program needs a connection, since client and server compute it together and pass no "
    "files; use `hecompile serve` and `hecompile query`, or `hecompile predict` to try it"
)


class Encryptor(Protocol):
    """Encrypts with a secret or a public key."""

    def encrypt(self, name: str, rows: Floats) -> Arrays:
        """Encrypt up to `rows_per_chunk` rows of the circuit input `name`."""


class KeyHolder(Encryptor, Protocol):
    """Does what takes the secret key."""

    def evaluation_key(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """A fresh evaluation key, one array at a time, so that it can stream to disk."""

    def public_key(self) -> Arrays:
        """A fresh public key. Raises `OptionError` if the program cannot use one."""

    def decrypt(self, response: Arrays, rows: int) -> Values:
        """The circuit's outputs for one chunk. Rows that diverged are NaN."""


class ClientScheme(Protocol):
    """One program's public parameters."""

    @property
    def rows_per_chunk(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """Public parameters as JSON, for `inspect`."""

    def key_parameters(self) -> Any:
        """Exactly what keys depend on, as JSON. Stored keys hold its digest: keep its form."""

    def make_secret(self) -> Arrays: ...

    def key_holder(self, secret: Arrays) -> KeyHolder: ...

    def public_encryptor(self, public_key: Arrays) -> Encryptor: ...


class Evaluator(Protocol):
    """One circuit with one client's evaluation key."""

    def run(self, inputs: Mapping[str, Arrays], final: bool = False) -> Arrays:
        """Evaluate one chunk. Safe to call from any thread; malformed arrays raise `FileError`.

        `final` says that no chunk will follow, so that nothing need be kept for one.
        """


@dataclass(frozen=True)
class MemoryNeeds:
    """What a circuit takes of one device's memory."""

    working_bytes: int
    """The least with which one chunk runs."""
    key_bytes: int
    """The most that each evaluator adds."""
    free_bytes: int
    """What the device has free now."""


class ServerScheme(Protocol):
    """One loaded circuit. Its evaluators share whatever does not depend on a key."""

    def simulate(self, inputs: Values) -> Values:
        """Any number of rows in the clear, with modelled noise.

        A row is NaN if it would diverge when sent alone.
        """

    def memory_needs(self, device: str) -> MemoryNeeds:
        """Raises `ResourceError` if the machine has no such device."""

    def listing(self) -> Iterator[str]:
        """The circuit's instructions as lines of text, for `inspect --circuit`."""

    def evaluator(self, key: Arrays, device: str, threads: int) -> Evaluator:
        """`key` may be read-only and mapped from disk."""


class Scheme(Protocol):
    """A module of this package."""

    def load_client(self, stored: Stored) -> ClientScheme: ...

    def load_server(self, stored: Stored) -> ServerScheme: ...


def scheme(backend: str) -> Scheme:
    """The scheme's module, imported only now: each has slow or optional dependencies."""
    if backend not in ("ckks", "tfhe", "hybrid"):
        raise FileError(f"the program needs the unknown back end {backend!r}; upgrade hecompile")
    return cast(Scheme, import_module(f"hecompile.runtime.schemes.{backend}"))
