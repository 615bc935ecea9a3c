"""Rows from a table of text, as spreadsheets save it. A bad line costs only its own row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from hecompile.errors import InputError
from hecompile.runtime.interface.columns import Places, find_columns, folded, in_order
from hecompile.runtime.interface.conversion import UNREADABLE, Arranged, Unreadable
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io.numerals import MISSING, Numerals, is_error, is_number, is_text
from hecompile.runtime.io.table_layout import Line, TableLayout, extent, survey

_BLOCK_CELLS = 1 << 14
_TOTALS = frozenset(
    case(word) + colon
    for word in ("total", "totals", "subtotal", "grand total", "sum")
    for case in (str.lower, str.upper, str.title, str.capitalize)
    for colon in ("", ":")
)


def table_width(path: Path) -> int:
    """How many values a row has, where no model says so."""
    layout = survey(path, ())
    first = next(layout.lines(), None)
    return sum(map(bool, layout.header)) or (extent(first.cells) if first else 0)


class Spreadsheet:
    """A table, and where in it the model's inputs are."""

    def __init__(self, path: Path, inputs: Sequence[ModelInput], partial: bool = False) -> None:
        layout = survey(path, inputs)
        self._inputs, self._places = inputs, _places(layout, inputs, partial)
        held = [spec for spec in inputs if spec.name in self._places]
        self._numeric = [spec for spec in held if not spec.is_text]
        self._texts = [spec for spec in held if spec.is_text]
        self._columns = [place for spec in self._numeric for place in self._places[spec.name]]
        self._width = extent(layout.header) or sum(spec.size for spec in inputs)
        self._layout = layout
        while layout.header and self._starts_with_units():
            self._layout = replace(self._layout, skipped=self._layout.skipped + 1)
        if not layout.header:
            self._require_row(_first(layout))
        self._numerals = Numerals(self._numeric_cells, "," if layout.delimiter == ";" else ".")

    @property
    def headings(self) -> dict[str, list[str]]:
        """The headings of each input's columns, if the table has a header."""
        header = self._layout.header
        return {
            name: [header[at] for at in places] for name, places in self._places.items() if header
        }

    def blocks(self) -> Iterator[Arranged]:
        """Flat rows by input name, some thousands of cells at a time."""
        lines = self._layout.lines(checks_quotes=True)
        size = max(1, _BLOCK_CELLS // self._width)
        block = list(islice(lines, size))
        while block:
            following = list(islice(lines, size))
            yield self._read(block, is_last=not following)
            block = following

    def _fits(self, cells: list[str]) -> bool:
        width = self._width
        return len(cells) == width or (len(cells) > width and extent(cells) <= width)

    def _numeric_cells(self) -> Iterator[str]:
        rows = (line.cells for line in self._layout.lines() if self._fits(line.cells))
        return (cells[column] for cells in rows for column in self._columns)

    def _starts_with_units(self) -> bool:
        """Whether the first line under the header has only the likes of `kg` for its numbers."""
        padded, columns = _first(self._layout).cells + [""] * self._width, self._columns
        if not columns:  # The model reads only text, so the other columns have to tell.
            second = [cell for line in islice(self._layout.lines(), 1, 2) for cell in line.cells]
            columns = [
                at for at, cell in enumerate(second[: self._width]) if cell and is_number(cell)
            ]
        given = [padded[column].strip() for column in columns]
        filled = [cell for cell in given if cell.lower() not in MISSING]
        if not filled or any(is_number(cell) or is_error(cell) for cell in filled):
            return False
        for spec in self._texts:
            for element, column in enumerate(self._places[spec.name]):
                word, known = padded[column].strip(), spec.vocabulary(element)
                if word and (
                    len(filled) == 1 or not self._columns or known.from_cell(word) in known.places
                ):
                    return False
        units = sum(is_text(cell) or not re.search(r"\d", cell) for cell in filled)
        return self._width > 1 and 2 * units >= len(filled)

    def _require_row(self, line: Line) -> None:
        cells = [line.cells[column] for column in self._columns if column < len(line.cells)]
        if (texts := list(filter(is_text, cells))) and 2 * len(texts) >= len(cells):
            raise InputError(
                f"line {line.number} has {texts[0]!r:.40} among its numbers, so it may be a header "
                "or a row; give every column a name that is no number, or mend the row"
            )

    def _read(self, block: Sequence[Line], is_last: bool) -> Arranged:
        rows = [line.cells for line in block]
        faults: dict[int, str] = {}
        odd = [row for row, cells in enumerate(rows) if len(cells) != self._width]
        for row in (row for row in odd if not self._fits(rows[row])):
            found = len(rows[row]) if len(rows[row]) < self._width else extent(rows[row])
            faults[row] = (
                f"line {block[row].number} has {found} columns where {self._width} are expected; "
                "give every row the same columns, and remove any footer"
            )
            rows[row] = [""] * self._width
        faults |= self._repeated_headers(block) | self._totals(block, is_last)
        by_input = {spec.name: dict(faults) for spec in (*self._numeric, *self._texts)}

        cells = _picked(rows, self._columns)
        numbers, places = self._numerals.read(cells) if cells else (np.empty(0), [])
        numbers = numbers.reshape(len(rows), len(self._columns))
        numbers[list(faults)] = UNREADABLE
        owners = [spec.name for spec in self._numeric for _ in range(spec.size)] if places else []
        for place in places:
            row, at = divmod(place, len(self._columns))
            if row not in by_input[owners[at]]:
                by_input[owners[at]][row] = self._no_number(block[row], self._columns[at])

        ends = np.cumsum([spec.size for spec in self._numeric], dtype=np.int64)
        read = Arranged(
            zip((s.name for s in self._numeric), np.split(numbers, ends, 1), strict=False)
        )
        for spec in self._texts:
            read[spec.name] = texts = np.empty((len(rows), spec.size), object)
            for element, column in enumerate(self._places[spec.name]):
                cells, vocabulary = _picked(rows, [column]), spec.vocabulary(element)
                words = {cell: vocabulary.from_cell(cell) for cell in set(cells)}
                texts[:, element] = list(map(words.__getitem__, cells))
        for name, causes in by_input.items():
            if lost := [causes[row] for row in causes if block[row].is_multiline]:
                raise InputError(f"{lost[0]}. It runs over several lines: look for a stray quote")
            if causes:
                read.unreadable[name] = Unreadable(np.array(sorted(causes)), causes[min(causes)])
        return read

    def _repeated_headers(self, block: Sequence[Line]) -> dict[int, str]:
        """Where files were joined. Had one another order of columns, its rows would be misread."""
        header = list(self._layout.header[: self._width])
        names = {cell for cell in header if is_text(cell)} if len(header) > 1 else set()
        faults = {}
        for row in [row for row, line in enumerate(block) if line.cells[-1] in names]:
            cells = [cell.lstrip("\ufeff") for cell in block[row].cells]
            if sorted(map(folded, cells)) == sorted(map(folded, header)):
                faults[row] = f"line {block[row].number} repeats the header"
                if list(map(folded, cells)) != list(map(folded, header)):
                    raise InputError(f"{faults[row]} in another order; give each part as a file")
        return faults

    def _totals(self, block: Sequence[Line], is_last: bool) -> dict[int, str]:
        """A customer may be called Total too, but would have a whole row, and seldom the last."""
        known = (s.vocabulary(0).words for s in self._texts if self._places[s.name][0] == 0)
        labels = _TOTALS.difference(*known) if self._width > 1 else frozenset()
        return {
            row: f"line {line.number} holds totals; remove it"
            for row, line in enumerate(block)
            if line.cells[0] in labels
            and ((is_last and line is block[-1]) or "" in line.cells[: self._width])
        }

    def _no_number(self, line: Line, column: int) -> str:
        cell, header = line.cells[column], self._layout.header
        name = f" ({header[column].strip():.40})" if header else ""
        mark = f" with {self._numerals.mark!r} as its decimal mark" if is_number(cell) else ""
        return (
            f"line {line.number}, column {column + 1}{name} holds {cell[:40]!r}, which is not a "
            f"number{mark}; the model takes plain numbers"
        )


def _picked(rows: Sequence[list[str]], columns: Sequence[int]) -> list[str]:
    """Those cells of each row, one after another."""
    if not columns:
        return []
    picked = map(itemgetter(*columns), rows)
    return list(chain.from_iterable(picked) if len(columns) > 1 else picked)


def _first(layout: TableLayout) -> Line:
    for line in layout.lines():
        return line
    raise InputError("it holds no rows")


def _places(layout: TableLayout, inputs: Sequence[ModelInput], partial: bool) -> Places:
    if layout.header:
        return find_columns(layout.header[: extent(layout.header)], inputs, partial)
    width = sum(spec.size for spec in inputs)
    opening = list(chain([_first(layout)], islice(layout.lines(), 1, 5)))
    fits = any(extent(line.cells) <= width <= len(line.cells) for line in opening)
    return in_order(inputs, range(width if fits else extent(opening[0].cells)))
