"""Compiling with numba, through a cache of machine code that is only ever a help.

Numba's own cache stops a run when its folder is read-only or full, does not read a folder that it
cannot write, and executes damaged files. Here an entry is named after all that it was compiled
from and ends in a checksum, and any failure to read or write one only means compiling again.
"""

import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import caching, compiler, event
from numba.core.compiler_lock import global_compiler_lock

from hecompile.common.progress import announce

Function = TypeVar("Function", bound=Callable[..., Any])

_CHECKSUM_BYTES = hashlib.sha256().digest_size

if hasattr(os, "register_at_fork"):
    # A child cannot finish what another thread was compiling, so a fork waits for it.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def cached_njit(*, inlines: Sequence[Path] = (), **options: Any) -> Callable[[Function], Function]:
    """In place of `numba.njit(cache=True, **options)`.

    `inlines` lists the source files, besides the function's own, whose code it is compiled from.
    """

    def define(function: Function) -> Function:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _KernelCache(function, (Path(inspect.getfile(function)), *inlines))
        return cast(Function, dispatcher)

    return define


@global_compiler_lock  # type: ignore[untyped-decorator]
def entry_point(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    """The machine code of a `cached_njit` function that allocates nothing, for one signature."""
    # `compile` would first import all of numba's compiler, even for code that is cached.
    with suppress(AttributeError):
        if cached := dispatcher._cache.load(signature, dispatcher.targetctx):
            return cached.entry_point
    with event.install_listener("numba:compile", _Announcer()):
        return dispatcher.compile(signature)


def cache_folders() -> list[Path]:
    """Where machine code is looked for. It is saved in the first that takes it."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "hecompile")]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folders = [Path(__file__).resolve().parents[1] / "__pycache__" / "kernels"]
    return folders + [Path(home, "hecompile", "kernels")] * os.path.isabs(home)


failures: list[Exception] = []
"""Why each kernel that this process compiled and could not save was refused."""


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        announce("Compiling kernels for this machine (first run only)")

    def on_end(self, _: object) -> None:
        pass


@cache
def _source(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


class _Entries(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Numba's data files in one folder, with checksums and without an index."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder), "", None)
        self._folder = folder

    def load(self, name: str) -> Any:
        stored = (self._folder / name).read_bytes()
        if hashlib.sha256(stored[:-_CHECKSUM_BYTES]).digest() != stored[-_CHECKSUM_BYTES:]:
            raise ValueError(f"{name} is damaged")
        return self._load_data(name)

    def save(self, name: str, payload: Any) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._save_data(name, payload)

    def _dump(self, payload: Any) -> bytes:
        data: bytes = super()._dump(payload)
        return data + hashlib.sha256(data).digest()


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """The cache of one function, in the form that numba's dispatcher calls."""

    def __init__(self, function: Callable[..., Any], sources: Sequence[Path]) -> None:
        self._function, self._sources = function, sources

    def _name(self, signature: Any, codegen: Any) -> str:
        function = self._function
        versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        settings = (numba.config.OPT, numba.config.BOUNDSCHECK, codegen.magic_tuple())
        origin = (function.__module__, function.__code__.co_firstlineno, captured, signature)
        facts = repr((origin, versions, settings, list(map(_source, self._sources))))
        return f"{function.__name__}-{hashlib.sha256(facts.encode()).hexdigest()[:32]}.nbc"

    def load(self, signature: Any, context: Any) -> Any:
        for folder in cache_folders():
            with suppress(Exception):
                payload = _Entries(folder).load(self._name(signature, context.codegen()))
                return compiler.CompileResult._rebuild(context, *payload)
        return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        return self.load(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # It holds addresses of this process.
            return
        refusals = []
        for folder in cache_folders():
            try:
                _Entries(folder).save(self._name(signature, result.codegen), result._reduce())
                return
            except Exception as error:
                refusals.append(error.with_traceback(None))
        failures.append(refusals[0])
