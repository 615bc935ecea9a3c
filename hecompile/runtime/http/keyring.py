"""A connection's keys: a set for each choice of parameters, renewed before it is overused.

Answers may be passed on, and enough of them give a key away, so a program says how many values a
key may decrypt. Use is counted as a share of that, since versions that share a key may differ.
"""

import os
import threading
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.common.extras import needing
from hecompile.errors import FileError
from hecompile.runtime import key_folder
from hecompile.runtime.client import Client
from hecompile.runtime.formats.key_and_ciphertext_files import SecretKey
from hecompile.runtime.formats.program_files import ClientProgram

with needing("serve"):
    from filelock import FileLock

_USAGE, _LOCK = "usage", ".lock"
_SETS_IN_MEMORY = 4
_ROUNDING = 1e-9

_usage_in_memory: WeakKeyDictionary[SecretKey, float] = WeakKeyDictionary()
"""Shared by all connections, to which a caller may hand the same client in turn."""


@dataclass(eq=False)
class _KeySet:
    client: Client
    place: Path | None = None
    """The folder that holds the keys and their count of use."""

    @property
    def used(self) -> float:
        """A count that cannot be read, or could not be kept, is taken to be full."""
        if not self.place:
            return _usage_in_memory.get(self.client.secret_key, 0)
        try:
            if os.access(self.place, os.W_OK):
                return float((self.place / _USAGE).read_bytes())
        except FileNotFoundError:
            return 0
        except (OSError, ValueError):
            pass
        return 1

    def can_bear(self, share: float) -> bool:
        """An unused key takes any one request: no other would do better."""
        return not share or (used := self.used) == 0 or used + share <= 1 + _ROUNDING

    def count(self, share: float) -> None:
        if not self.place:
            _usage_in_memory[self.client.secret_key] = self.used + share
        elif share and os.access(self.place, os.W_OK):
            used = self.used + share
            with disk.replacing(self.place / _USAGE) as file:
                file.write(f"{used!r}\n".encode())


class Keyring:
    """Keys in memory or in a folder, which several threads and processes may share."""

    def __init__(self, keys: Client | PathLike | None) -> None:
        self._sets: deque[_KeySet] = deque(maxlen=_SETS_IN_MEMORY)
        self._spent: deque[_KeySet] = deque()
        self._folder: Path | None = None
        self._given: list[_KeySet] = []
        self._lock = threading.Lock()
        if isinstance(keys, Client):
            _ = keys.secret_key  # A public key is refused.
            self._given.append(_KeySet(keys))
        elif keys is not None:
            self._folder = Path(keys).absolute()
            if self._folder.is_file():
                raise FileError(
                    f"{keys} is a file; name the folder that holds {key_folder.SECRET_KEY}"
                )

    def client_for(self, program: ClientProgram, rows: int = 0) -> Client:
        """A client whose key may still decrypt `rows` rows, which are counted against it."""
        if program.is_interactive:
            return Client(program)  # Its keys belong to a session, and are never stored.
        share = _share(program, rows)
        with self._lock:
            fitting = (s for s in self._known() if s.client.secret_key.fits(program))
            keys = next(fitting, None)
            with self._folder_lock() if share or not keys else nullcontext():
                if not (keys and keys.can_bear(share)):
                    if keys and keys in self._sets:
                        self._sets.remove(keys)
                        self._spent.append(keys)
                    keys = self._stored(program, share) or self._fresh(program)
                    self._sets.append(keys)
                keys.count(share)
            if keys.client.program.header != program.header:
                keys.client = keys.client.for_program(program)
            return keys.client

    def holder_of(self, key_id: str, rows: int) -> Client | None:
        """The client with that key, if any, after counting `rows` rows against the key."""
        with self._lock:
            for keys in self._known():
                if keys.client.secret_key.header.key == key_id:
                    with self._folder_lock():
                        keys.count(_share(keys.client.program, rows))
                    return keys.client
        return None

    def release_spent(self) -> list[str]:
        """Let go of the evaluation keys of sets that have been renewed, and return their ids.

        Secret keys all stay, and so does the evaluation key at the top of the folder.
        """
        with self._lock:
            spent, self._spent = self._spent, deque()
        for keys in spent:
            keys.client.release_evaluation_key()
            if keys.place and keys.place != self._folder:
                with suppress(OSError):
                    (keys.place / key_folder.EVALUATION_KEY).unlink()
        return [keys.client.secret_key.header.key for keys in spent]

    def _known(self) -> list[_KeySet]:
        return [*reversed(self._sets), *self._given]

    def _writable_folder(self) -> Path | None:
        folder = self._folder
        return folder if folder and (os.access(folder, os.W_OK) or not folder.exists()) else None

    def _folder_lock(self) -> AbstractContextManager[object]:
        if not (folder := self._writable_folder()):
            return nullcontext()
        with disk.explaining(f"use the folder {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            return FileLock(folder / _LOCK).acquire()

    def _stored(self, program: ClientProgram, share: float) -> _KeySet | None:
        """The folder's newest keys for `program`, which another process may just have made."""
        if self._folder and (place := next(key_folder.fitting(self._folder, program), None)):
            keys = _KeySet(Client.with_keys(program, place), place)
            return keys if keys.can_bear(share) else None
        return None

    def _fresh(self, program: ClientProgram) -> _KeySet:
        keys = _KeySet(Client(program))
        if folder := self._writable_folder():
            keys.place = key_folder.vacant(folder)
            keys.client.save_keys(keys.place)
            (keys.place / _USAGE).unlink(missing_ok=True)  # left by keys that were deleted
        return keys


def _share(program: ClientProgram, rows: int) -> float:
    """How much of a key's life it takes to decrypt `rows` rows."""
    decoding = program.contract.decoding
    if decoding.values_per_key is None:
        return 0
    return rows * decoding.values_per_row / max(decoding.values_per_key, 1)
