"""Loading a server.hec again whenever it is replaced."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from hecompile.common import disk
from hecompile.errors import Error
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.http.deployment import log


class WatchedFile:
    """The path of a server.hec, and how the file looked when it was last read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read = self._seen = self._state()

    def program(self) -> ServerProgram:
        """A private copy, since `cp` would change a mapped file under the requests."""
        with disk.explaining(f"read {self._path}"), open(self._path, "rb") as file:
            content = disk.spooled(iter(partial(file.read, 1 << 20), b""))
        return ServerProgram.from_bytes(content, str(self._path))

    def poll(self, load: Callable[[ServerProgram], object]) -> None:
        """Call `load` if the file has changed, and has then stood still since the last poll."""
        before, self._seen = self._seen, self._state()
        if self._seen != before or self._seen in (None, self._read):
            return
        self._read = self._seen
        try:
            load(self.program())
        except (Error, MemoryError) as error:
            log.warning("The versions stay as they were: %s", error)

    def _state(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            status = os.stat(self._path)
            return status.st_ino, status.st_size, status.st_ctime_ns
        return None
