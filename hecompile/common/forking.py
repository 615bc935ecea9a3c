"""State that stays usable in a forked child, where only the thread that forked lives on."""

import os
import threading
import weakref
from typing import Protocol


class Restartable(Protocol):
    def restart_after_fork(self) -> None:
        """Replace the locks and threads of the parent, which may have been in use."""


_watched: "weakref.WeakValueDictionary[int, Restartable]" = weakref.WeakValueDictionary()


def restart_in_children(owner: Restartable) -> None:
    """Have every forked child call `owner.restart_after_fork`, for as long as `owner` lives."""
    _watched[id(owner)] = owner


def _restart_all() -> None:
    for owner in list(_watched.values()):
        owner.restart_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all)


class ForkSafeLock:
    """A lock that is free in a forked child. What it guards must be usable at any moment."""

    def __init__(self) -> None:
        self.restart_after_fork()
        restart_in_children(self)

    def restart_after_fork(self) -> None:
        self._lock = threading.Lock()

    def locked(self) -> bool:
        return self._lock.locked()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        if self.locked():  # The holder itself may have forked.
            self._lock.release()
