"""Messages and progress, on standard error."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hecompile.common.progress import listening
from hecompile.common.text import printable

_SECONDS_BETWEEN_LINES = 5


def say(message: str) -> None:
    """Print a message on standard error, with any control characters spelled out."""
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def size_text(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the progress of the work inside the block: bars on a terminal, lines in a log."""
    with _bars() if sys.stderr.isatty() else _lines():
        yield


@contextmanager
def _bars() -> Iterator[None]:
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    )
    tasks: dict[str, progress.TaskID] = {}
    open_ended: set[str] = set()

    def show(label: str, done: int, total: int | None) -> None:
        # Work with no total never says that it has ended: the next report does.
        for ended in open_ended - {label}:
            bars.remove_task(tasks.pop(ended))
        open_ended.clear()
        if label not in tasks:
            tasks[label] = bars.add_task(printable(label), total=total)
        bars.update(tasks[label], completed=done, total=total)
        if total in (None, done):
            open_ended.add(label)

    with bars, listening(show):
        yield


@contextmanager
def _lines() -> Iterator[None]:
    """Progress for a log: quick work says nothing, and long work says each new place it reaches."""
    latest = ""
    finished = threading.Event()

    def remember(label: str, done: int, total: int | None) -> None:
        nonlocal latest
        latest = f"{label}: {done} of {total}" if total else label

    def report() -> None:
        said = ""
        while not finished.wait(_SECONDS_BETWEEN_LINES):
            if latest != said:
                say(said := latest)

    threading.Thread(target=report, daemon=True).start()
    try:
        with listening(remember):
            yield
    finally:
        finished.set()
