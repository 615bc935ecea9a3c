"""What a server holds, and keeps within its memory: a program's versions and the clients' keys."""

import ctypes
import gc
import logging
import sys
import time
from collections.abc import Callable, Sequence

from hecompile.common.resources import available_cores, available_memory
from hecompile.runtime.formats.key_and_ciphertext_files import EvaluationKey, Request
from hecompile.runtime.formats.program_files import ServerProgram
from hecompile.runtime.http.key_cache import Binding, HeldKey, KeyCache
from hecompile.runtime.http.metrics import Metrics
from hecompile.runtime.http.settings import Settings
from hecompile.runtime.http.versions import UnknownVersionError, Version, Versions
from hecompile.runtime.server import Server

_MOST_KEYS, _VERSIONS = 32, 3
_KEYS_SHARE, _BODIES_SHARE = 1 / 4, 1 / 8
_SPARE_BYTES = 64 << 20

log = logging.getLogger("hecompile")


class Deployment:
    """Its methods may be called from any thread."""

    def __init__(self, programs: Sequence[ServerProgram], settings: Settings) -> None:
        self.settings = settings
        self._threads = settings.threads or max(1, available_cores() // settings.workers)
        self._unloaded: set[str] = set()
        self.metrics = Metrics()
        self.keys = KeyCache(self.metrics.evictions.inc)
        self.versions = Versions(settings.max_versions or max(_VERSIONS, len(programs)))
        self.metrics.keys.set_function(self.keys.__len__)
        self.metrics.versions.set_function(lambda: len(self.versions.held))

        # Measured while nothing is held, since all that is held later can be let go.
        self._host_bytes = available_memory()
        first = [Version(program, settings, self._unloaded.add) for program in programs]
        self._device_bytes = first[0].needs.free_bytes
        for version in first:
            self._admit(version)

    @property
    def body_bytes(self) -> int:
        """How much the bodies of waiting requests may take. A container's TMPDIR is memory."""
        return int(self._host_bytes * _BODIES_SHARE)

    @property
    def max_keys(self) -> int:
        """The setting, or what fits in a share of the host's memory, and of a GPU's."""
        on_host = _fitting(self._host_bytes, [v.key_file_bytes for v in self.versions.held])
        is_cpu = self.settings.device == "cpu"
        return self.settings.max_keys or (on_host if is_cpu else min(on_host, self._max_bindings))

    @property
    def _max_bindings(self) -> int:
        """How many of the keys stay expanded. The others are expanded again when they are used."""
        sizes = [version.needs.key_bytes for version in self.versions.held]
        return self.settings.max_keys or _fitting(self._device_bytes, sizes)

    @property
    def _spare_bytes(self) -> int:
        """What must stay free on the host for the requests that may yet arrive."""
        places = self.settings.workers + self.settings.max_queue
        return _SPARE_BYTES + min(self.body_bytes, places * self.versions.newest.chunk_bytes)

    def load(self, program: ServerProgram) -> str:
        """Make `program` the newest version. Requests under way end on the version they began."""
        self._admit(Version(program, self.settings, self._unloaded.add))
        log.info("Version %s is now the newest", program.header.program[:8])
        return program.header.program

    def retire(self, version: str) -> None:
        self.versions.remove(version)
        log.info("Retired version %s; the newest is %s", version[:8], self.versions.newest.id[:8])

    def make_room_for_upload(self, size: int) -> None:
        working = self.versions.newest.needs.working_bytes * (self.settings.device == "cpu")
        self._free_until(lambda: available_memory() >= size + working + self._spare_bytes)

    def add_key(self, key: EvaluationKey) -> None:
        version = next((v for v in reversed(self.versions.held) if key.fits(v.file)), None)
        if version is None:
            raise UnknownVersionError(
                f"the key was made for another program ({key.header.program[:8]}) than those that "
                "the server holds; make keys from the server's client.hec"
            )
        held = HeldKey(key)
        self._bind(held, version)  # A malformed key fails now.
        self.keys.add(held, self.max_keys)
        self.metrics.uploads.inc()

    def run(self, request: Request, held: HeldKey, version: Version) -> bytes:
        """The bytes of the response."""
        version.last_used = time.monotonic()
        binding = self._bind(held, version)
        with self.metrics.run_seconds.time():
            response = binding.server.run_lazily(request).to_bytes()
        binding.has_run, version.last_used = True, time.monotonic()
        self.metrics.rows.inc(request.rows)
        return response

    def tidy(self) -> None:
        """Let go of what only retired or idle versions used. To be called every second or so."""
        versions = self.versions.held
        for held in self.keys.all():
            bound = (binding := held.binding) and binding.version
            if bound and (bound.is_idle or bound not in versions):
                held.binding = None
            if not any(held.key.fits(version.file) for version in versions):
                self.keys.remove(held.key.header.key)
        if self._unloaded:
            self._unloaded.clear()
            _give_back_memory()

    def _admit(self, version: Version) -> None:
        version.require_room(self.settings.device, self._host_bytes, self._device_bytes)
        self.versions.add(version)

    def _bind(self, held: HeldKey, version: Version) -> Binding:
        binding = held.binding
        if binding is None or binding.version is not version:
            held.key.require_program(version.file)
            held.binding = binding = None
        elif binding.has_run:
            return binding
        # The first run expands the key, so there must be room for it then as well.
        program, device = version.loaded(), self.settings.device

        def has_room() -> bool:
            needs = program.server_scheme.memory_needs(device)
            spare = self._spare_bytes if device == "cpu" else _SPARE_BYTES
            return needs.free_bytes >= needs.working_bytes + needs.key_bytes + spare

        self.keys.unbind_beyond(self._max_bindings - 1, spared=held)
        self._free_until(has_room, spared=held)
        binding = binding or Binding(version, Server(program, held.key, device, self._threads))
        held.binding = binding
        return binding

    def _free_until(self, has_room: Callable[[], bool], spared: HeldKey | None = None) -> None:
        """Drop what is cheapest to get back first. With nothing left to drop, the work goes on."""
        while not has_room() and (self.keys.unbind(spared) or self.keys.evict(spared)):
            _give_back_memory()


def _give_back_memory() -> None:
    """Return what has been dropped to the system, which counts it against the limit until then."""
    gc.collect()  # A circuit's caches refer to themselves.
    # glibc keeps freed pages in the heap of the thread that used them.
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _fitting(free_bytes: int, sizes: Sequence[int]) -> int:
    """How many keys of the largest of `sizes` fit in their share of the memory."""
    return max(1, min(_MOST_KEYS, int(free_bytes * _KEYS_SHARE / max(1, *sizes))))
