"""Rows from files as people have them. Large files are mapped, never loaded whole."""

import io
import math
import re
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial as bind
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from hecompile.common import disk
from hecompile.common.arrays import Arrays
from hecompile.common.disk import PathLike
from hecompile.errors import InputError
from hecompile.runtime.interface.rows import arrange, slabs
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io.spreadsheet import read_table, table_header, table_width

_TABLES = (".csv", ".tsv", ".txt")
_IMAGES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_rows(
    paths: PathLike | Sequence[PathLike],
    inputs: Sequence[ModelInput],
    partial: bool = False,
    divisor: float = 1,
) -> Arrays:
    """The rows of all the files, in order, as `[rows, *shape]` by input name.

    A folder stands for the images in it. With `partial`, the files may hold only some inputs.
    """
    named = paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    files = [file for path in named for file in _files(Path(path))]
    parts = (_read(file, inputs, partial) for file in files)
    if len(files) == 1 and divisor == 1:
        return next(parts)
    spools: dict[str, disk.Spool] = {}
    try:
        for file, part in zip(files, parts, strict=True):
            spools = spools or {name: disk.Spool() for name in part}
            if set(part) != set(spools):
                raise InputError(f"{file} holds {list(part)}, but {files[0]} holds {list(spools)}")
            for slab in slabs(part):
                for name, array in slab.items():
                    spools[name].write((array.astype(np.float64) / divisor).tobytes())
        flat = {name: np.frombuffer(spool.view()) for name, spool in spools.items()}
    finally:
        for spool in spools.values():
            spool.close()
    return {s.name: flat[s.name].reshape(-1, *s.shape) for s in inputs if s.name in flat}


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    with disk.explaining(f"read {path}"):
        images = [f for f in path.iterdir() if f.suffix.lower() in _IMAGES and f.name[0] != "."]
    if not images:
        raise InputError(f"the folder {path} holds no images; name a file of rows")
    return sorted(images, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.name))


def row_shapes(path: PathLike) -> dict[str, tuple[int, ...]]:
    """The shape of a row of each array in the file, for a model that leaves some axes open.

    An array that would serve a model with one input, whatever its name, is also under "".
    """
    file = Path(path)
    suffix = file.suffix.lower()
    with _naming(file):
        if suffix == ".npy":
            return {"": _array(disk.mapped(file)).shape[1:]}
        if suffix == ".npz":
            with _archive(file) as (archive, held):
                return {
                    name: _layout(archive.open(entry))[0][1:]
                    for name, entry in held.items()
                    if entry.filename.endswith(".npy")
                }
        return {"": (table_width(file),)} if suffix in _TABLES else {}


def header(path: PathLike, inputs: Sequence[ModelInput]) -> list[str]:
    """The name of each element of a row, where the file has them."""
    return table_header(Path(path), inputs) if Path(path).suffix.lower() in _TABLES else []


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    disk.mapped(path)  # A missing or unreadable file is reported the same way for every format.
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _read(path: Path, inputs: Sequence[ModelInput], partial: bool) -> Arrays:
    suffix = path.suffix.lower()
    with _naming(path):
        if suffix == ".npy":
            return arrange(_array(disk.mapped(path)), inputs)
        if suffix == ".npz":
            return arrange(_members(path, [spec.name for spec in inputs]), inputs, partial)
        if suffix in _TABLES:
            return arrange(read_table(path, inputs, partial), inputs, partial)
        if suffix in _IMAGES:
            return arrange(_image(path, inputs[0]), inputs)
        raise InputError("rows must be in a .npy, .npz, .csv or image file")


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


def _array(data: memoryview) -> NDArray[Any]:
    shape, by_column, dtype = _layout(start := io.BytesIO(data[: 1 << 16]))
    if dtype.hasobject:
        raise InputError("it holds Python objects; save the array with a numeric dtype")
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


def _members(path: Path, names: Sequence[str]) -> Arrays:
    with _archive(path) as (archive, held):
        chosen = {name: held[name] for name in names if name in held}
        if not chosen and len(names) == 1 and "" in held:
            chosen = {names[0]: held[""]}
        if not chosen:
            raise InputError(f"it holds the arrays {[*filter(None, held)]}; name them {names}")
        return {name: _array(_unpacked(archive, entry)) for name, entry in chosen.items()}


def _unpacked(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> memoryview:
    if entry.file_size > max(shutil.disk_usage(tempfile.gettempdir()).free, 1 << 20):
        raise InputError(
            f"it unpacks to {entry.file_size:,} bytes, more than {tempfile.gettempdir()} has "
            "free; save the rows as .npy, or point TMPDIR at a larger disk"
        )
    with archive.open(entry) as member:
        return disk.spooled(iter(bind(member.read, 1 << 20), b""))


def _image(path: Path, spec: ModelInput) -> NDArray[Any]:
    """One row, with the channels that the model has, where the model has them."""
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            stored = Image.open(path)
        with stored:
            width, height = stored.size
            channels, rest = divmod(spec.size, width * height)
            if rest or channels not in _IMAGE_MODES:
                raise InputError(_misfit(width, height, spec))
            image = ImageOps.exif_transpose(stored) or stored
            is_deep = channels == 1 and image.mode[0] in "IF"  # Converting would clip at 255.
            image = image if is_deep else image.convert(_IMAGE_MODES[channels])
            pixels = np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Warning) as error:
        raise InputError(f"it is not a readable image: {error}") from error
    wanted = [length for length in spec.shape if length != 1]
    for layout in (pixels.transpose(2, 0, 1), pixels):
        if wanted in (list(layout.squeeze().shape), [spec.size]):
            if len(wanted) == 1 and channels > 1:
                raise InputError(
                    "the model takes flat rows, so the order of the image's channels is unknown; "
                    "flatten it as in training, and save it as .npy"
                )
            return np.asarray(layout).reshape(1, *spec.shape)
    raise InputError(_misfit(pixels.shape[1], pixels.shape[0], spec))


def _misfit(width: int, height: int, spec: ModelInput) -> str:
    return (
        f"the image is {width} wide and {height} high, but the model takes rows of shape "
        f"{spec.shape}; resize it as in training"
    )
