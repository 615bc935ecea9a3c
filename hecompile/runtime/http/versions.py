"""The versions of a program that a server holds. The one loaded last is the newest."""

import threading
import time
import weakref
from collections.abc import Callable

from hecompile.common import disk
from hecompile.errors import FileError, OptionError, ResourceError
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.http.settings import Settings

_KERNEL_BYTES = 300 << 20
"""What compiling and loading the kernels adds to the process."""
_LEAST_IDLE_SECONDS, _MOST_IDLE_SECONDS = 1, 600


class UnknownVersionError(FileError):
    """A request or a key is for no version that the server holds."""


class Version:
    """One program. Its encoded weights live only while it is the newest, or in use."""

    def __init__(
        self, file: ServerProgram, settings: Settings, on_unload: Callable[[str], None]
    ) -> None:
        self.file, self.id, self._on_unload = file.unloaded(), file.header.program, on_unload
        self._loaded: Callable[[], ServerProgram | None] = lambda: None
        self._lock = threading.Lock()
        self._kept: ServerProgram | None = self.loaded()
        # A broken program, or a missing device, fails now and not at the first request.
        self.needs = self._kept.server_scheme.memory_needs(settings.device)
        if file.is_interactive:
            self._kept.hybrid_server.rehearse(file.report.batch_size)
        self.key_parameters = self.file.key_parameters
        self.client_file = self.file.client_program.to_bytes()

        report = self.file.report
        chunks = -(-report.batch_size // self.file.client_scheme.rows_per_chunk)
        self.chunk_bytes = (report.request_bytes + 2 * report.response_bytes) // chunks
        self.key_file_bytes = report.evaluation_key_bytes
        self.key_limit = settings.max_body_bytes or 2 * self.key_file_bytes + (1 << 20)
        self.request_limit = settings.max_body_bytes or max(3 * report.request_bytes, 64 << 20)
        self.last_used = self._replaced_at = time.monotonic()

    def loaded(self) -> ServerProgram:
        """The program with its caches, which every `Server` of this version shares."""
        with self._lock:
            if (program := self._loaded()) is None:
                program = self.file.unloaded()
                self._loaded = weakref.ref(program)
                weakref.finalize(program, self._on_unload, self.id)
            return program

    def require_room(self, device: str, host_bytes: int, device_bytes: int) -> None:
        """Refuse a program that could not answer even one client with this much memory free."""
        working, files = self.needs.working_bytes, self.key_file_bytes + self.chunk_bytes
        wanted = [("memory", _KERNEL_BYTES + files + working * (device == "cpu"), host_bytes)]
        if device != "cpu":
            wanted.append(("the GPU's memory", working + self.key_file_bytes, device_bytes))
        for place, needed, free in wanted:
            if needed > free:
                raise ResourceError(
                    f"{self.file.name} needs about {needed / 1e9:.2f} GB of {place} to answer one "
                    f"client, and the server has {free / 1e9:.2f} GB; give it more, or compile "
                    "with --memory or a smaller --batch-size"
                )
        disk.require_scratch(max(self.key_file_bytes, self.chunk_bytes))

    def mark(self, is_newest: bool) -> None:
        if self._kept and not is_newest:
            self._replaced_at = time.monotonic()
        self._kept = self.loaded() if is_newest else None

    @property
    def is_idle(self) -> bool:
        """Whether it has been replaced and left unused.

        Clients that follow the newest version leave within moments, and pinned ones stay. So the
        longer a version has been used since it was replaced, the longer a pause it is allowed.
        """
        outlived = max(0, self.last_used - self._replaced_at)
        pause = time.monotonic() - max(self.last_used, self._replaced_at)
        return not self._kept and pause > min(_LEAST_IDLE_SECONDS + outlived, _MOST_IDLE_SECONDS)


class Versions:
    """From the oldest to the newest. Readers need no lock: a change swaps the whole tuple."""

    def __init__(self, capacity: int) -> None:
        self.held: tuple[Version, ...] = ()
        self._capacity, self._lock = capacity, threading.Lock()

    @property
    def newest(self) -> Version:
        return self.held[-1]

    def find(self, prefix: str) -> Version:
        """The version whose id starts with `prefix`."""
        found = [version for version in self.held if prefix and version.id.startswith(prefix)]
        if len(found) == 1:
            return found[0]
        names = ", ".join(version.id[:8] for version in self.held)
        raise UnknownVersionError(
            f"{prefix[:32]!r} names another program than those that the server holds: {names}"
        )

    def add(self, version: Version) -> None:
        """Make `version` the newest. Past the capacity, the one unused for longest goes."""
        with self._lock:
            version = next((same for same in self.held if same.id == version.id), version)
            others = [other for other in self.held if other is not version]
            if len(others) >= self._capacity:
                others.remove(min(others, key=lambda other: other.last_used))
            self._hold([*others, version])

    def remove(self, prefix: str) -> None:
        with self._lock:
            version = self.find(prefix)
            if len(self.held) == 1:
                raise OptionError(f"{version.id[:8]} is the only version; load another first")
            self._hold([other for other in self.held if other is not version])

    def _hold(self, versions: list[Version]) -> None:
        for version in versions:
            version.mark(is_newest=version is versions[-1])
        self.held = tuple(versions)
