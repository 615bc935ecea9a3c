"""Parquet files of rows and of outputs, through pyarrow."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from hecompile.common.extras import needing
from hecompile.errors import InputError
from hecompile.runtime.interface.columns import Places, find_columns
from hecompile.runtime.interface.conversion import Arranged
from hecompile.runtime.interface.frames import Frame
from hecompile.runtime.interface.rows import arrange
from hecompile.runtime.interface.steps import ModelInput

_BATCH_CELLS = 1 << 20


def import_pyarrow() -> Any:
    with needing("parquet"):
        import pyarrow.parquet
    return pyarrow


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, list[Any]]]:
    """The file and its fields. An index that pandas stored without a name is not among them."""
    pyarrow = import_pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield file, [f for f in file.schema_arrow if not f.name.startswith("__index_level_")]
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"it is not a readable Parquet file: {error}") from error


def _places(fields: list[Any], inputs: Sequence[ModelInput], partial: bool) -> Places:
    names, is_nested = [field.name for field in fields], import_pyarrow().types.is_nested
    return find_columns(names, inputs, partial, lambda place: is_nested(fields[place].type))


def parquet_row_shape(path: Path) -> tuple[int, ...]:
    """The shape of a row, where no model says so: that of a lone column of arrays, or flat."""
    with _opened(path) as (file, fields):
        if len(fields) == 1 and file.metadata.num_rows:
            frame = Frame.of(next(file.iter_batches(1, columns=[fields[0].name])), 1)
            assert frame
            return frame.values([0]).shape[1:]
        return (len(fields),)


def parquet_headings(path: Path, inputs: Sequence[ModelInput]) -> dict[str, list[str]]:
    with _opened(path) as (_, fields):
        places = _places(fields, inputs, partial=False)
    return {name: [fields[at].name for at in columns] for name, columns in places.items()}


def read_parquet(path: Path, inputs: Sequence[ModelInput], partial: bool) -> Iterator[Arranged]:
    """Rows by input name, a batch at a time. Only the model's columns are read."""
    with _opened(path) as (file, fields):
        places = _places(fields, inputs, partial)
        if not file.metadata.num_rows:
            raise InputError("it holds no rows")
        names = list({fields[at].name: None for columns in places.values() for at in columns})
        size = max(1, _BATCH_CELLS // sum(spec.size for spec in inputs))
        for batch in filter(len, file.iter_batches(size, columns=names, use_threads=False)):
            frame = Frame.of(batch, 1)
            assert frame
            if len(frame.header) != len(names):
                raise InputError("it repeats the name of a column; give each its own")
            order = {name: place for place, name in enumerate(frame.header)}
            values = {
                name: frame.values([order[fields[at].name] for at in columns])
                for name, columns in places.items()
            }
            yield arrange(values, inputs, partial)


def write_parquet(
    file: IO[bytes],
    names: Sequence[str],
    dtypes: Sequence[str],
    parts: Iterable[tuple[Sequence[NDArray[Any]], NDArray[Any]]],
) -> None:
    """Each part is some rows of every column, and flags for those of them that are to be null."""
    pyarrow = import_pyarrow()
    types = [pyarrow.string() if d == "object" else pyarrow.from_numpy_dtype(d) for d in dtypes]
    schema = pyarrow.schema(list(zip(names, types, strict=True)))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for columns, is_null in parts:
            arrays = [
                pyarrow.array(column, kind, mask=is_null)
                for column, kind in zip(columns, types, strict=True)
            ]
            writer.write_batch(pyarrow.record_batch(arrays, schema=schema))
