"""One party's table: ids, columns of numbers or of text, and perhaps labels."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Indices
from hecompile.errors import InputError
from hecompile.runtime.interface.columns import folded, is_named
from hecompile.runtime.interface.frames import Frame
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.interface.vocabulary import Vocabulary
from hecompile.runtime.io.numerals import MISSING, is_number
from hecompile.runtime.io.parquet import import_pyarrow
from hecompile.runtime.io.spreadsheet import Spreadsheet
from hecompile.runtime.io.table_layout import survey

Column = NDArray[Any]
"""Numbers with NaN for a gap, or `str` objects with "" for a gap."""

_ENOUGH_CELLS = 200
_WORDS = Vocabulary(("",))


@dataclass(frozen=True, eq=False)
class Table:
    id_name: str
    ids: list[str]
    columns: dict[str, Column]
    """Numbers are float32, in which XGBoost and ONNX compare them too."""
    labels: Column | None = None

    def rows(self, some: Indices) -> "Table":
        columns = {name: column[some] for name, column in self.columns.items()}
        labels = None if self.labels is None else self.labels[some]
        return replace(
            self, ids=[self.ids[at] for at in some.tolist()], columns=columns, labels=labels
        )


@dataclass(frozen=True)
class _Source:
    header: Sequence[str]
    are_text: Callable[[list[int]], list[bool]]
    read: Callable[[dict[int, bool]], dict[int, NDArray[Any]]]
    """The columns at some places, each as text or not."""


def read_table(
    source: Any,
    *,
    id: str,
    label: str | None = None,
    text: Collection[str] = (),
    ignore: Collection[str] = (),
    columns: Mapping[str, bool] | None = None,
) -> Table:
    """A .csv or .parquet file, a data frame, or a mapping from names to columns.

    A column is text if most of its first cells are, or if `text` names it. `columns` names the
    only ones to read, and says whether each is text.
    """
    is_file = isinstance(source, str | os.PathLike)
    try:
        opened = _file(Path(source), id) if is_file else _frame(source)
        return _table(opened, id, label, text, ignore, columns)
    except InputError as error:
        raise InputError(f"{source if is_file else 'the table'}: {error}") from error


def _table(
    source: _Source,
    id_name: str,
    label: str | None,
    text: Collection[str],
    ignore: Collection[str],
    columns: Mapping[str, bool] | None,
) -> Table:
    header = [name.strip() for name in source.header]
    id_place, label_places = _place(header, id_name), [_place(header, label)] if label else []
    if id_place in label_places:
        raise InputError(f"{label!r} cannot be both the id and the label")
    kinds = {_place(header, name): True for name in text}
    if columns is None:
        others = {id_place, *label_places, *(_place(header, name) for name in ignore)}
        # A column without a name is the row numbers that pandas or R wrote.
        named = (
            n for at, n in enumerate(header) if at not in others and (is_named([n]) or n.isdigit())
        )
        places = {name: _place(header, name) for name in named}
    else:
        places = {name: _place(header, name) for name in columns}
        kinds |= {places[name]: is_text for name, is_text in columns.items()}
    unknown = [at for at in (*places.values(), *label_places) if at not in kinds]
    kinds |= dict(zip(unknown, source.are_text(unknown), strict=True))
    read = source.read(kinds | {id_place: True})
    ids = _ids(read[id_place], id_name)
    if not ids:
        raise InputError("it holds no rows")

    def column(at: int, kind: type[Any]) -> Column:
        return _words(read[at]) if kinds[at] else _numbers(read[at], header[at], kind)

    labels = column(label_places[0], np.float64) if label_places else None
    if (
        labels is not None
        and (gaps := labels == "" if labels.dtype == object else np.isnan(labels)).any()
    ):
        raise InputError(f"the id {ids[gaps.argmax()]!r:.40} has no label; remove such rows")
    return Table(id_name, ids, {n: column(at, np.float32) for n, at in places.items()}, labels)


def _place(header: list[str], name: str) -> int:
    places = [at for at, cell in enumerate(header) if cell == name]
    places = places or [at for at, cell in enumerate(header) if folded(cell) == folded(name)]
    if len(places) > 1:
        raise InputError(f"it has {len(places)} columns called {name!r}; give each its own name")
    if not places:
        raise InputError(f"it has no column {name!r}, only {', '.join(header):.300}")
    return places[0]


def _file(path: Path, id_name: str) -> _Source:
    if path.suffix.lower() in (".parquet", ".pq"):
        pyarrow = import_pyarrow()
        try:
            table = pyarrow.parquet.read_table(path)
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"it is not a readable Parquet file: {error}") from error
        return _frame(table.select([n for n in table.column_names if "__index_level_" not in n]))
    layout = survey(path, [ModelInput(id_name, (1,), "object"), ModelInput("", (1,), "float64")])
    if not layout.header:
        raise InputError(f"it needs a line of column names, with {id_name!r} among them")

    def are_text(places: list[int]) -> list[bool]:
        cells, lines = {at: list[str]() for at in places}, layout.lines()
        while wanting := [at for at in places if len(cells[at]) < _ENOUGH_CELLS]:
            if not (block := list(islice(lines, _ENOUGH_CELLS))):
                break
            for at in wanting:
                found = (cell for line in block for cell in line.cells[at : at + 1])
                cells[at] += [cell for cell in found if cell.strip().lower() not in MISSING]
        return [2 * sum(map(is_number, cells[at])) < len(cells[at]) for at in places]

    def read(kinds: dict[int, bool]) -> dict[int, NDArray[Any]]:
        specs = {
            at: ModelInput(layout.header[at].strip(), (1,), "object" if is_text else "float64")
            for at, is_text in kinds.items()
        }
        # With a lone column of text, the reader would take whole lines for its cells.
        spare = [ModelInput("", (1,), "float64", is_used=False)] * (len(specs) == 1)
        blocks = list(Spreadsheet(path, [*specs.values(), *spare]).blocks())
        for unreadable in (cause for block in blocks for cause in block.unreadable.values()):
            cause = unreadable.cause.replace(
                "the model takes plain numbers", "mend it, or use --text"
            )
            raise InputError(cause)
        return {at: np.concatenate([b[s.name][:, 0] for b in blocks]) for at, s in specs.items()}

    return _Source(layout.header, are_text, read)


def _frame(rows: Any) -> _Source:
    if isinstance(rows, Mapping):
        arrays = [np.asarray(c, None if hasattr(c, "dtype") else object) for c in rows.values()]
        if any(array.ndim != 1 or len(array) != len(arrays[0]) for array in arrays):
            raise InputError("its columns must be flat, and of one length")
        frame: Frame | None = Frame(list(map(str, rows)), arrays.__getitem__)
    else:
        frame = Frame.of(rows, 1)
    if frame is None:
        raise InputError("it must be a file's path, a data frame, or a mapping of columns")
    column = frame.column

    def is_text(at: int) -> bool:
        cells = column(at)
        return cells.dtype.kind in "OU" and any(isinstance(cell, str) for cell in cells)

    return _Source(
        frame.header,
        lambda places: list(map(is_text, places)),
        lambda kinds: {at: column(at) for at in kinds},
    )


def _spelled(cell: Any) -> str:
    """A cell as a file would have it. A data frame holds 7 as 7.0 if its column has a gap."""
    if isinstance(cell, str):
        return cell
    if cell is None or str(cell) in ("nan", "<NA>", "NaT"):
        return ""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _ids(cells: NDArray[Any], name: str) -> list[str]:
    ids = [_spelled(cell).strip() for cell in cells.tolist()]
    if "" in ids:
        raise InputError(f"row {ids.index('') + 1} has no {name!r}; give every row an id")
    if len(set(ids)) < len(ids):
        twice, count = Counter(ids).most_common(1)[0]
        raise InputError(f"the id {twice!r:.40} is a duplicate, in {count} rows; keep one row each")
    return ids


def _words(cells: NDArray[Any]) -> Column:
    spelled = list(map(_spelled, cells.tolist()))
    words = {cell: _WORDS.from_cell(cell) for cell in set(spelled)}
    return np.array([words[cell] for cell in spelled], object)


def _numbers(cells: NDArray[Any], name: str, kind: type[Any]) -> Column:
    try:
        if cells.dtype == object:
            cells = np.array([cell if _spelled(cell) else np.nan for cell in cells], np.float64)
        with np.errstate(over="ignore"):
            numbers = cells.astype(kind, casting="same_kind")
            if np.isinf(numbers.astype(np.float32)).any():
                raise InputError(f"the column {name!r} holds an infinite or huge value; mend it")
    except (TypeError, ValueError) as error:
        raise InputError(f"the column {name!r} does not hold plain numbers: {error}") from error
    return numbers
