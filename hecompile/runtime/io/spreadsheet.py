"""Tables of numbers as spreadsheets save them: titles, headers, semicolons, decimal commas."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hecompile.common import disk
from hecompile.common.arrays import Arrays
from hecompile.errors import InputError
from hecompile.runtime.interface.columns import find_columns, folded
from hecompile.runtime.interface.steps import ModelInput

_OPENING_LINES = 100
"""The delimiter, any titles and the header are looked for in this many lines."""
_LONGEST_LINE = 64 << 20
_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?"])
_TRUTHS = {"true": 1.0, "false": 0.0}
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group}' \xa0\u202f]\d{{3}})+)([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in [(".", ","), (",", ".")]
}


class _Line(NamedTuple):
    number: int
    cells: list[str]


def read_table(path: Path, inputs: Sequence[ModelInput], partial: bool) -> Arrays:
    """Flat rows by input name: from the columns of that name if there are such, else in order."""
    with _opened(path) as file:
        delimiter, header, skipped, first = _survey(file, inputs)
        inputs, columns, extent = _columns(header, first, inputs, partial)

        def body() -> Iterator[_Line]:
            for line in islice(_lines(file, delimiter), skipped, None):
                if len(line.cells) < extent or any(map(str.strip, line.cells[extent:])):
                    raise InputError(
                        f"line {line.number} has {_extent(line.cells)} columns where {extent} "
                        "are expected; give every row the same columns, and remove any footer"
                    )
                yield _Line(line.number, [line.cells[column] for column in columns])

        mark = _decimal_mark(body(), delimiter)
        data = disk.spooled(_numbers(line, mark, columns) for line in body())
    table = np.frombuffer(data).reshape(-1, len(columns))
    parts = np.split(table, np.cumsum([spec.size for spec in inputs])[:-1], axis=1)
    return {spec.name: part for spec, part in zip(inputs, parts, strict=True)}


def table_width(path: Path) -> int:
    """How many values a row has, where no model says so."""
    with _opened(path) as file:
        _, header, _, first = _survey(file, ())
    return sum(map(bool, header)) or _extent(first.cells)


def table_header(path: Path, inputs: Sequence[ModelInput]) -> list[str]:
    """The folded names of the columns that `read_table` takes, if they have any."""
    with _opened(path) as file:
        _, header, _, first = _survey(file, inputs)
    _, columns, _ = _columns(header, first, inputs, partial=False)
    is_named = any(name and not name.isdigit() for name in header)  # pandas counts 0, 1, ...
    return [header[column] for column in columns] if is_named else []


def _survey(file: IO[str], inputs: Sequence[ModelInput]) -> tuple[str, list[str], int, _Line]:
    """The delimiter, the header, how many lines come before the first row, and that row."""
    delimiter = _delimiter(file, sum(spec.size for spec in inputs))
    opening = list(islice(_lines(file, delimiter), _OPENING_LINES))
    names = {name for spec in inputs for name in (folded(spec.name), *spec.columns)}
    header, skipped = _header(opening, names)
    return delimiter, header, skipped, opening[skipped]


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    with (
        disk.explaining(f"read {path}"),
        open(path, encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        yield file


def _texts(file: IO[str]) -> Iterator[str]:
    file.seek(0)
    while text := file.readline(_LONGEST_LINE):
        if "\0" in text or len(text) == _LONGEST_LINE:
            raise InputError("it is not a table in UTF-8 text; save it as 'CSV UTF-8'")
        yield text


def _lines(file: IO[str], delimiter: str) -> Iterator[_Line]:
    """The lines that hold anything."""
    texts = (text.strip() if delimiter == " " or text.isspace() else text for text in _texts(file))
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            # A lone "" is how a table of one column spells a missing value.
            if any(map(str.strip, cells)) or cells == [""]:
                yield _Line(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} is not valid CSV: {error}") from error


def _delimiter(file: IO[str], width: int) -> str:
    opening = list(islice(filter(str.strip, _texts(file)), _OPENING_LINES))
    numeric = [text for text in opening if re.search(r"(^|[\s,;|\"])[+-]?\.?\d", text)]
    for delimiter in ";\t|":
        if 2 * sum(delimiter in text for text in numeric) > len(numeric):
            return delimiter
    if width == 1 and opening and "," not in opening[0] and _is_text(opening[0]):
        return ";"  # Under a single heading, a comma can only be a decimal one.
    spaced = numeric and "," not in numeric[-1] and len(numeric[-1].split()) == width > 1
    return " " if spaced else ","


def _header(opening: Sequence[_Line], names: set[str]) -> tuple[list[str], int]:
    """The names of the columns, if any, and how many lines come before the first row.

    A first row with a typing error must not pass for a title, so only lines above the header, or
    lines with no number at all, are skipped.
    """
    header: list[str] = []
    skipped = 0
    widest = max((_extent(line.cells) for line in opening[len(opening) // 2 :]), default=0)
    for position, line in enumerate(opening):
        filled = [cell for cell in line.cells if cell.strip().lower() not in _MISSING]
        texts = sum(map(_is_text, filled))
        # In a single column, only an empty line tells a title and a header from a bad first row.
        may_be_row = header and widest == 1 and line.number == opening[position - 1].number + 1
        if filled and texts == len(filled) and not may_be_row:
            skipped = position + 1
            if _extent(line.cells) >= widest and names.isdisjoint(header):
                header = list(map(folded, line.cells))
        elif not header and _counts_columns(line, opening[position + 1 :]):
            header, skipped = line.cells, position + 1
        elif header or not texts:
            break
    if skipped >= len(opening):
        raise InputError("it holds no rows of numbers")
    return header, skipped


def _counts_columns(line: _Line, later: Sequence[_Line]) -> bool:
    """Whether this is the header 0,1,2,... that pandas writes for unnamed columns."""
    names = line.cells if line.cells[0] else line.cells[1:]
    if len(names) < 2 or names != list(map(str, range(len(names)))) or not later:
        return False
    if line.cells[0] and len(names) < 64 and all(map(str.isdigit, later[0].cells)):
        raise InputError(
            f"line {line.number} counts 0, 1, ..., so it may be a header or a row; delete it if "
            "it is a header, or put a line of column names above it"
        )
    return True


def _columns(
    header: list[str], first: _Line, inputs: Sequence[ModelInput], partial: bool
) -> tuple[Sequence[ModelInput], list[int], int]:
    """The inputs that the table holds, their columns, and how many columns a line has."""
    by_name = [spec for spec in inputs if spec.size == 1 and header.count(folded(spec.name)) == 1]
    if len(by_name) == len(inputs) or (partial and by_name):
        return by_name, [header.index(folded(spec.name)) for spec in by_name], _extent(header)
    if places := find_columns(header, [name for spec in inputs for name in spec.columns]):
        return inputs, places, _extent(header)
    if by_name:
        absent = [spec.name for spec in inputs if spec not in by_name]
        raise InputError(f"its header names some of the model's inputs, but not {absent}")
    width = sum(spec.size for spec in inputs)
    named = [column for column, name in enumerate(header) if name]
    if len(named) == width:  # A column without a name is an index or a margin.
        return inputs, named, _extent(header)
    found = len(named) or _extent(first.cells)
    if named or not found <= width <= len(first.cells):
        raise InputError(
            f"it has {found} columns, but the model takes {width} values a row; keep only the "
            "model's input columns, without ids or labels"
        )
    return inputs, list(range(width)), width


def _extent(cells: Sequence[str]) -> int:
    return max((column + 1 for column, cell in enumerate(cells) if cell.strip()), default=0)


def _decimal_mark(lines: Iterable[_Line], delimiter: str) -> str:
    """The mark of the first number that can be read only one way."""
    doubtful = None
    for line in lines:
        text = "".join(line.cells)
        for cell in line.cells if "." in text or "," in text else ():
            point, comma = _number(cell, "."), _number(cell, ",")
            if (point is None) != (comma is None):
                return "." if comma is None else ","
            if "." in cell or "," in cell:
                doubtful = doubtful or (line.number, cell)
    usual = "," if delimiter == ";" else "."
    if doubtful and usual not in doubtful[1] and not _is_text(doubtful[1]):
        raise InputError(
            f"{doubtful[1]!r} on line {doubtful[0]} may be a decimal or a thousand; save the "
            "numbers without thousands separators, or with another count of decimals"
        )
    return usual


def _numbers(line: _Line, mark: str, columns: Sequence[int]) -> bytes:
    text = "\0".join(line.cells)
    if "_" not in text and (mark == "." or "." not in text):
        with suppress(ValueError):  # Nearly every line holds plain numbers, which parse in bulk.
            return np.array(text.replace(mark, ".").split("\0"), np.float64).tobytes()
    numbers = [_number(cell, mark) for cell in line.cells]
    if None in numbers:
        at = numbers.index(None)
        raise InputError(
            f"line {line.number}, column {columns[at] + 1} holds {line.cells[at][:40]!r}, which is "
            f"not a number with {mark!r} as its decimal mark; the model takes plain numbers"
        )
    return np.array(numbers).tobytes()


def _number(cell: str, mark: str) -> float | None:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING:
        return np.nan
    if _SPELLINGS[mark].fullmatch(text) or text.lstrip("+-") in ("inf", "infinity"):
        with suppress(ValueError):
            return float(re.sub(rf"[^\w+\-{mark}]", "", text).replace(mark, "."))
    return _TRUTHS.get(text)


def _is_text(cell: str) -> bool:
    """Whether the cell is words, unlike a number, even a mistyped one or one with a unit."""
    is_number = any(_number(cell, mark) is not None for mark in ".,")
    is_error = re.fullmatch(r"#[A-Z/0]+[!?]", cell)
    return not (is_number or is_error) and bool(re.search(r"^\W*[^\W\d]|[^\W\d]{3}", cell))
