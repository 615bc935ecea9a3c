"""Compiling with numba, through `hecompile.common.kernel_cache`.

Numba's own cache stops a run when its folder is read-only or full, does not read a folder that it
cannot write, and executes damaged files. Replacing it takes a few of numba's private names; should
one of them go, functions are simply compiled each time.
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
from numba.core import caching, compiler, event, serialize
from numba.core.compiler_lock import global_compiler_lock

from hecompile.common import kernel_cache
from hecompile.common.progress import announce

Function = TypeVar("Function", bound=Callable[..., Any])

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


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        announce("Compiling kernels for this machine (first run only)")

    def on_end(self, _: object) -> None:
        pass


@cache
def _source(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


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
        sources = list(map(_source, self._sources))
        return kernel_cache.entry_name(function.__name__, (origin, versions, settings, sources))

    def load(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            if code := kernel_cache.load(self._name(signature, context.codegen())):
                return compiler.CompileResult._rebuild(context, *serialize.loads(code))
        return None

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        return self.load(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            if not result.library.has_dynamic_globals:  # They are addresses in this process.
                name = self._name(signature, result.codegen)
                kernel_cache.save(name, serialize.dumps(result._reduce()))
        except Exception as error:
            kernel_cache.refusals.append(f"cannot serialize {self._function.__name__}: {error}")
