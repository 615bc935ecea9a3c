"""Rows from files as people have them, by the reader that each file's suffix calls for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from hecompile.common import disk
from hecompile.common.disk import PathLike
from hecompile.errors import InputError
from hecompile.runtime.interface.conversion import Arranged, Unreadable, placeholder
from hecompile.runtime.interface.rows import arrange, count
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io import images
from hecompile.runtime.io.gathering import concatenated
from hecompile.runtime.io.numpy_files import npz_row_shapes, read_npy, read_npz
from hecompile.runtime.io.parquet import parquet_headings, parquet_row_shape, read_parquet
from hecompile.runtime.io.spreadsheet import Spreadsheet, table_width

_TABLES = (".csv", ".tsv", ".txt")
_PARQUET = (".parquet", ".pq")


def read_rows(
    paths: PathLike | Sequence[PathLike],
    inputs: Sequence[ModelInput],
    partial: bool = False,
    divisor: float = 1,
) -> Arranged:
    """The rows of all the files, in order, as `[rows, *shape]` by input name.

    A folder stands for the images in it. With `partial`, the files may hold only some inputs.
    """
    named = paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    files = [
        file
        for path in map(Path, named)
        for file in (images.images_in(path) if path.is_dir() else [path])
    ]
    parts = _parts(files, inputs, partial)
    if len(files) == 1 and divisor == 1 and files[0].suffix.lower() in (".npy", ".npz"):
        return next(parts)
    return arrange(concatenated(parts, inputs, divisor), inputs, partial)


def row_shapes(path: PathLike) -> dict[str, tuple[int, ...]]:
    """The shape of a row of each array in the file, for a model that leaves some axes open.

    An array that would serve a model with one input, whatever its name, is also under "".
    """
    file = Path(path)
    suffix = file.suffix.lower()
    if file.is_dir():
        return {}
    with _naming(file):
        if suffix == ".npy":
            return {"": read_npy(disk.mapped(file)).shape[1:]}
        if suffix == ".npz":
            return npz_row_shapes(file)
        if suffix in _PARQUET:
            return {"": parquet_row_shape(file)}
        return {"": (table_width(file),)} if suffix in _TABLES else {}


def headings(path: PathLike, inputs: Sequence[ModelInput]) -> dict[str, list[str]]:
    """The names of each input's columns, where the file has them."""
    file = Path(path)
    if file.suffix.lower() in _PARQUET:
        return parquet_headings(file, inputs)
    return Spreadsheet(file, inputs).headings if file.suffix.lower() in _TABLES else {}


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    disk.mapped(path)  # A missing or unreadable file is reported the same way for every format.
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _parts(
    files: Sequence[Path], inputs: Sequence[ModelInput], partial: bool
) -> Iterator[Arranged]:
    """Runs of rows, which agree in their inputs and in the depth of their pixels."""
    first: list[str] = []
    depths: dict[str, Path] = {}
    for file in files:
        with _naming(file):
            for part in _read(file, inputs, partial, is_alone=len(files) == 1):
                for spec in (spec for spec in inputs if not spec.is_used and len(files) > 1):
                    part.setdefault(spec.name, placeholder(spec, count(part), 0.0))
                first = first or sorted(part)
                if sorted(part) != first:
                    raise InputError(f"it holds {sorted(part)}, but {files[0]} holds {first}")
                if file.suffix.lower() in images.SUFFIXES and not part.unreadable:
                    depths.setdefault(
                        "more" if part[inputs[0].name].itemsize > 1 else "no more", file
                    )
                if len(depths) > 1:
                    (_, other), (own, _) = depths.items()
                    raise InputError(
                        f"it has {own} than 8 bits a pixel, unlike {other}; save them alike"
                    )
                for name, unreadable in part.unreadable.items():
                    part.unreadable[name] = replace(unreadable, cause=f"{file}: {unreadable.cause}")
                yield part


def _read(
    path: Path, inputs: Sequence[ModelInput], partial: bool, is_alone: bool
) -> Iterator[Arranged]:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        yield arrange(read_npy(disk.mapped(path)), inputs, partial)
    elif suffix == ".npz":
        yield arrange(read_npz(path, [spec.name for spec in inputs]), inputs, partial)
    elif suffix in _TABLES:
        yield from Spreadsheet(path, inputs, partial).blocks()
    elif suffix in _PARQUET:
        yield from read_parquet(path, inputs, partial)
    elif suffix in images.SUFFIXES:
        yield from _read_image(path, inputs, is_alone)
    else:
        raise InputError("rows must be in a .npy, .npz, .csv, .parquet or image file")


def _read_image(path: Path, inputs: Sequence[ModelInput], is_alone: bool) -> Iterator[Arranged]:
    """Among other files, an image that cannot be read is one bad row."""
    spec, pages = inputs[0], 0
    if len(inputs) > 1 or spec.is_text:
        raise InputError(f"an image cannot hold the model's inputs, {[s.name for s in inputs]}")
    try:
        for pixels in images.read_image(path, spec):
            yield Arranged({spec.name: pixels})
            pages += 1
    except InputError as error:
        if is_alone or pages:  # How many pages a damaged file has left is unknown.
            raise
        unreadable = Unreadable(np.zeros(1, np.int64), str(error))
        yield Arranged({spec.name: placeholder(spec, 1)}, {spec.name: unreadable})
