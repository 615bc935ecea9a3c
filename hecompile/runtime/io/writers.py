"""A model's outputs as .npy, .npz, .csv, .json or .parquet."""

import codecs
import csv
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np
from numpy.typing import NDArray

from hecompile.common.disk import PathLike
from hecompile.errors import OptionError
from hecompile.runtime.formats.stored_file import destination
from hecompile.runtime.interface.results import Results
from hecompile.runtime.interface.rows import count, slabs
from hecompile.runtime.interface.steps import Interface, ModelOutput
from hecompile.runtime.io.parquet import import_pyarrow, write_parquet

Writer = Callable[[IO[bytes], Results], None]


def writer(path: PathLike, interface: Interface) -> Writer:
    """What writes the model's outputs in the format that `path` ends with."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise OptionError(f"cannot write {path}: its name must end with {', '.join(_WRITERS)}")
    if suffix == ".npy" and len(interface.outputs) > 1:
        names = [spec.name for spec in interface.outputs]
        raise OptionError(f"a .npy file holds one array, but the model returns {names}; use .npz")
    if suffix == ".parquet":
        import_pyarrow()
    return _WRITERS[suffix]


def write_results(path: PathLike, results: Results) -> None:
    write = writer(path, results.interface)
    with destination(path) as file:
        write(file, results)


def as_json(results: Results) -> dict[str, Any]:
    """The outputs by name, as nested lists. What is not finite, or has diverged, is None."""
    lists = {}
    for spec in results.interface.outputs:
        array = results.by_name[spec.name]
        plain = _plain(array, spec)
        plain[~np.isfinite(array) if array.dtype.kind == "f" else results.diverged] = None
        lists[spec.name] = plain.tolist()
    return lists


def table(results: Results) -> Iterator[list[Any]]:
    """A header, then each row with a cell for every element of every output."""
    outputs = results.interface.outputs
    yield _header(outputs)
    for slab in slabs(results.by_name):
        parts = [_plain(slab[spec.name], spec) for spec in outputs]
        yield from np.hstack([part.reshape(len(part), -1) for part in parts]).tolist()


def _header(outputs: Iterable[ModelOutput]) -> list[str]:
    return [name for spec in outputs for name in _column_names(spec)]


def _column_names(spec: ModelOutput) -> list[str]:
    size = int(np.prod(spec.shape))
    if size == 1:
        return [spec.name]
    return [f"{spec.name}_{column}" for column in spec.columns or range(size)]


def _plain(array: NDArray[Any], spec: ModelOutput) -> NDArray[Any]:
    """Python values, with no more digits than the output's type holds."""
    if array.dtype.kind != "f":
        return array.astype(object)
    if np.dtype(spec.dtype).kind == "f":
        return array.astype(str).astype(np.float64).astype(object)
    return np.where(np.isnan(array), np.nan, _typed(array, spec).astype(object))


def _write_array(file: IO[bytes], array: NDArray[Any]) -> None:
    # numpy.save would bypass the file object, and lose the reason when a disk is full.
    array = np.ascontiguousarray(array.astype(str) if array.dtype == object else array)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.ravel().view(np.uint8).data)


def _write_npy(file: IO[bytes], results: Results) -> None:
    _write_array(file, results.outputs)


def _write_npz(file: IO[bytes], results: Results) -> None:
    # numpy.savez takes names as keywords, and an output may be called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in results.by_name.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_array(member, array)


def _write_parquet(file: IO[bytes], results: Results) -> None:
    """The columns of `table`, each in its output's type. A row without an answer is null."""
    outputs = results.interface.outputs
    dtypes = [spec.dtype for spec in outputs for _ in _column_names(spec)]

    def parts() -> Iterator[tuple[list[NDArray[Any]], NDArray[Any]]]:
        start = 0
        for slab in slabs(results.by_name):
            is_null = results.diverged[start : (start := start + count(slab))]
            flat = (_typed(slab[spec.name], spec).reshape(len(is_null), -1) for spec in outputs)
            yield [column for values in flat for column in values.T], is_null

    write_parquet(file, _header(outputs), dtypes, parts())


def _typed(array: NDArray[Any], spec: ModelOutput) -> NDArray[Any]:
    """In the output's own type, in which the whole numbers of a row without an answer are zero."""
    is_widened = array.dtype.kind == "f" != np.dtype(spec.dtype).kind
    return np.nan_to_num(array).astype(spec.dtype) if is_widened else array


def _write_json(file: IO[bytes], results: Results) -> None:
    file.write(json.dumps(as_json(results)).encode() + b"\n")


def write_csv_file(file: IO[bytes], results: Results) -> None:
    """In UTF-8, whatever the locale."""
    write_csv(codecs.getwriter("utf-8")(file, "replace"), table(results))


def write_csv(text: TextIO | codecs.StreamWriter, lines: Iterable[list[Any]]) -> None:
    """Text is quoted and numbers are not, so that the label "007" is not taken for 7."""
    inert = ([_inert(cell) for cell in line] for line in lines)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(inert)


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and re.match(r"(?![+-][\d.]+\Z)(\s*[=+\-@]|[\t\r\n])", cell)
    return f"'{cell}" if is_formula else cell


_WRITERS: dict[str, Writer] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".csv": write_csv_file,
    ".json": _write_json,
    ".parquet": _write_parquet,
}
