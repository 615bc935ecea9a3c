"""Progress reports from long work, shown only where a caller has asked for them."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int, int | None], None]
"""Called with a task's label, the steps done, and the steps in all if known."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the reports of the work inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(label: str, done: int = 0, total: int | None = None) -> None:
    """Report that the task `label` has done this many of its steps."""
    if listener := _listener.get():
        listener(label, done, total)


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """The items, each reported as a step of the task `label`."""
    total = len(items) if isinstance(items, Sized) else total
    done = 0
    for item in items:
        announce(label, done, total)
        yield item
        done += 1
    announce(label, done, done)
