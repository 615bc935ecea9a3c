"""What a member has committed itself to, on disk before anyone hears of it.

The file is an SQLite database, so an entry is whole or absent after a crash, and two processes
that share it cannot both make the same one.
"""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.crypto.rlwe.threshold.ledger import RefusalError, check_claim
from hecompile.errors import FileError

_TABLES = """
    pragma synchronous = extra;
    create table if not exists answers (name text primary key, question blob, answer blob);
    create table if not exists opened (key blob, name blob, primary key (key, name)) without rowid;
    create table if not exists budgets (key blob primary key, spent real);
"""


class Journal:
    """One member's commitments. Without a path they last only as long as the process."""

    def __init__(self, path: PathLike | None = None) -> None:
        self._path, self._lock = path, threading.RLock()
        if path is not None:
            with disk.explaining(f"write {path}"):
                os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        with self._explaining():
            self._database = sqlite3.connect(
                path or ":memory:", timeout=60, isolation_level=None, check_same_thread=False
            )
            self._database.executescript(_TABLES)

    @classmethod
    def beside(cls, identity_file: PathLike) -> Self:
        """The journal that belongs to an identity, by whichever link that is reached."""
        return cls(f"{Path(identity_file).resolve()}.journal")

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        journal = cls()
        journal._database.deserialize(content)
        return journal

    def to_bytes(self) -> bytes:
        return self._database.serialize()

    def close(self) -> None:
        self._database.close()

    def once(self, name: str, question: bytes, make: Callable[[], bytes]) -> bytes:
        """The answer that is stored under `name`, made first if need be. It is never given to a
        different `question`. What `make` enters in the journal is stored together with it."""
        with self._transaction() as database:
            query = "select question, answer from answers where name = ?"
            if (stored := database.execute(query, [name]).fetchone()) is None:
                stored = (question, make())
                database.execute("insert into answers values (?, ?, ?)", [name, *stored])
        if stored[0] != question:
            raise RefusalError("this member has answered otherwise, and never answers twice")
        return bytes(stored[1])

    def count(self, prefix: str) -> int:
        """How many answers have names that start with `prefix`."""
        with self._transaction() as database:
            query = "select count(*) from answers where substr(name, 1, ?) = ?"
            return int(database.execute(query, [len(prefix), prefix]).fetchone()[0])

    def ledger(self, key_id: bytes) -> "KeyLedger":
        return KeyLedger(self, key_id)

    def claim(self, key_id: bytes, names: Sequence[bytes], cost: float) -> None:
        with self._transaction() as database:
            rows = [(key_id, name) for name in names]
            added = database.executemany("insert or ignore into opened values (?, ?)", rows)
            query = "select total(spent) from budgets where key = ?"
            spent = cost + database.execute(query, [key_id]).fetchone()[0]
            check_claim(added.rowcount == len(names), spent)
            database.execute("replace into budgets values (?, ?)", [key_id, spent])

    def retire(self, key_id: bytes) -> None:
        """Drop a key's entries, and refuse it any decryption from now on."""
        with self._transaction() as database:
            database.execute("delete from opened where key = ?", [key_id])
            database.execute("replace into budgets values (?, 2)", [key_id])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explaining():
            is_outermost = not self._database.in_transaction
            if not is_outermost:
                yield self._database
                return
            self._database.execute("begin immediate")
            with self._database:
                yield self._database

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise FileError(f"cannot keep the journal {self._path}: {error}") from error


@dataclass(frozen=True)
class KeyLedger:
    """The ledger of one threshold key, in a journal."""

    journal: Journal
    key_id: bytes

    def claim(self, names: Sequence[bytes], cost: float) -> None:
        self.journal.claim(self.key_id, names, cost)
