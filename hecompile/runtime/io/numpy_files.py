"""Rows from .npy and .npz files, which are mapped and never unpickled."""

import io
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from hecompile.common import disk
from hecompile.common.arrays import Arrays
from hecompile.errors import InputError


def _layout(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """A .npy file's shape, whether it is stored by column, and its dtype."""
    try:
        if npy.read_magic(file) == (1, 0):
            shape, by_column, dtype = npy.read_array_header_1_0(file)
        else:
            shape, by_column, dtype = npy.read_array_header_2_0(file)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise InputError("it is not a .npy array; save it with numpy.save") from error
    return shape, by_column, dtype


def read_npy(data: memoryview) -> NDArray[Any]:
    shape, by_column, dtype = _layout(start := io.BytesIO(data[: 1 << 16]))
    if dtype.hasobject:
        raise InputError("it holds Python objects; save the array with a numeric dtype, or as str")
    try:
        array = np.frombuffer(data, dtype, math.prod(shape), start.tell())
        return array.reshape(shape, order="F" if by_column else "C")
    except (ValueError, OverflowError) as error:
        raise InputError("it is cut short; copy it or save it again") from error


@contextmanager
def _archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]]:
    """A .npz file and its arrays by name. A lone array, or `x`, is also under ""."""
    try:
        with zipfile.ZipFile(path) as archive:
            held = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
            if "x" in held or len(held) == 1:
                held[""] = held.get("x") or next(iter(held.values()))
            yield archive, held
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError("it is not a whole .npz archive; save it with numpy.savez") from error


def read_npz(path: Path, names: Sequence[str]) -> Arrays:
    with _archive(path) as (archive, held):
        chosen = {name: held[name] for name in names if name in held}
        if not chosen and len(names) == 1 and "" in held:
            chosen = {names[0]: held[""]}
        if not chosen:
            raise InputError(f"it holds the arrays {[*filter(None, held)]}; name them {names}")
        return {name: read_npy(_unpacked(archive, entry)) for name, entry in chosen.items()}


def _unpacked(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> memoryview:
    if entry.file_size > max(shutil.disk_usage(tempfile.gettempdir()).free, 1 << 20):
        raise InputError(
            f"it unpacks to {entry.file_size:,} bytes, more than {tempfile.gettempdir()} has "
            "free; save the rows as .npy, or point TMPDIR at a larger disk"
        )
    with archive.open(entry) as member:
        return disk.spooled(iter(partial(member.read, 1 << 20), b""))


def npz_row_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with _archive(path) as (archive, held):
        return {
            name: _layout(archive.open(entry))[0][1:]
            for name, entry in held.items()
            if entry.filename.endswith(".npy")
        }
