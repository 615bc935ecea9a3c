"""How a table of text is laid out: its delimiter, its titles, its header and its first row."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from hecompile.common import disk
from hecompile.errors import InputError
from hecompile.runtime.interface.columns import name_counter
from hecompile.runtime.interface.steps import ModelInput
from hecompile.runtime.io.numerals import MISSING, is_text

T = TypeVar("T")

_OPENING_LINES = 100
"""The delimiter, any titles and the header are looked for in this many lines."""
_OPENING_CHARACTERS, _FEWEST_OPENING_LINES = 1 << 19, 8
_LONGEST_LINE = 64 << 20
_UNSPLIT = "\x1f"
"""The delimiter of a single column of text, in which commas are only commas."""
_NOT_UTF8 = "it is not a table in UTF-8 text; save it as 'CSV UTF-8'"


class Line(NamedTuple):
    number: int
    cells: list[str]
    is_multiline: bool


@dataclass(frozen=True)
class TableLayout:
    path: Path
    delimiter: str
    is_quoted: bool = True
    is_padded: bool = True
    """Whether spaces after a delimiter are dropped. In a column of text they may matter."""
    header: Sequence[str] = ()
    skipped: int = 0
    """How many of the lines that hold anything come before the first row."""

    def lines(self, checks_quotes: bool = False) -> Iterator[Line]:
        """The lines that hold anything, from the first row on."""
        return islice(self._filled_lines(checks_quotes), self.skipped, None)

    def _filled_lines(self, checks_quotes: bool) -> Iterator[Line]:
        for line in self._records(strict=False):
            if line.is_multiline and checks_quotes:
                # One stray quote would otherwise take the lines after it into its cell.
                deque(self._records(strict=True), maxlen=0)
                checks_quotes = False
            # A lone "" is how a table of one column spells a missing value.
            if any(map(str.strip, line.cells)) or line.cells == [""]:
                yield line

    def _records(self, strict: bool) -> Iterator[Line]:
        is_spaced, done = self.delimiter == " ", 0
        with _opened(self.path) as file:
            reader = csv.reader(
                (text.strip() if is_spaced or text.isspace() else text for text in _texts(file)),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
                skipinitialspace=self.is_padded,
                strict=strict,
            )
            try:
                for cells in reader:
                    yield Line(done + 1, cells, reader.line_num > done + 1)
                    done = reader.line_num
            except csv.Error as error:
                raise InputError(
                    f"line {done + 1} is not valid CSV: {error}; look for a stray quote"
                ) from error


def extent(cells: Sequence[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return next((len(cells) - n for n, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def survey(path: Path, inputs: Sequence[ModelInput]) -> TableLayout:
    """The layout of a table that is to hold `inputs`, which are none if they are yet unknown."""
    with _opened(path) as file:
        texts = _opening(filter(str.strip, _texts(file)), len)
    has_text = any(spec.is_text for spec in inputs)
    is_one_text = has_text and sum(spec.size for spec in inputs) == 1
    if is_one_text and path.suffix.lower() == ".txt":
        return TableLayout(path, _UNSPLIT, is_quoted=False, is_padded=False)
    delimiter = _named_delimiter(texts, inputs) or _delimiter(texts, inputs)
    is_padded = not has_text or delimiter == " " or any(f'{delimiter} "' in t for t in texts)
    layout = TableLayout(path, delimiter, is_padded=is_padded)
    opening = _opening(layout.lines(), lambda line: sum(map(len, line.cells)))
    words = {word.strip() for s in inputs for known in s.vocabularies for word in known.words}
    if (position := _named_header(opening, inputs, words)) is not None:
        return replace(layout, header=opening[position].cells, skipped=position + 1)
    header, skipped = _header(opening, words, has_text)
    if header and is_one_text and extent(header) == 1:
        raise InputError(
            f"its first line, {header[0]!r:.40}, may be a header or a row; head the column "
            f"{inputs[0].columns[0] if inputs[0].columns else inputs[0].name!r}, or save one row "
            "a line, without a header, as .txt"
        )
    return replace(layout, header=header, skipped=skipped)


def _opening(lines: Iterable[T], length: Callable[[T], int]) -> list[T]:
    """The first lines, and fewer of them if they are very long."""
    taken, characters = [], 0
    for line in islice(lines, _OPENING_LINES):
        taken.append(line)
        characters += length(line)
        if characters > _OPENING_CHARACTERS and len(taken) >= _FEWEST_OPENING_LINES:
            break
    return taken


@contextmanager
def _opened(path: Path) -> Iterator[IO[str]]:
    try:
        with disk.explaining(f"read {path}"), open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(_NOT_UTF8) from error


def _texts(file: IO[str]) -> Iterator[str]:
    while text := file.readline(_LONGEST_LINE):
        if "\0" in text:
            raise InputError(f"it holds NUL bytes, so {_NOT_UTF8}")
        if len(text) == _LONGEST_LINE:
            raise InputError(f"it has a line of over {_LONGEST_LINE >> 20} MiB; save it as .npy")
        yield text


def _named_delimiter(texts: Sequence[str], inputs: Sequence[ModelInput]) -> str | None:
    """The delimiter that splits one of the first lines into the most of the model's names."""
    count_names, best, most = name_counter(inputs), None, 0
    for text in (text for text in texts if re.search(r"[^\W\deE]", text)):
        for delimiter in (delimiter for delimiter in ",;\t|" if delimiter in text):
            cells = [cell.strip().strip('"') for cell in text.split(delimiter)]
            if (found := count_names(cells)) > most:
                best, most = delimiter, found
        is_one_text = len(inputs) == 1 and inputs[0].is_text and inputs[0].size == 1
        if is_one_text and not most and count_names([text.strip().strip('"')]):
            return _UNSPLIT
    return best


def _delimiter(texts: Sequence[str], inputs: Sequence[ModelInput]) -> str:
    width, has_text = sum(spec.size for spec in inputs), any(spec.is_text for spec in inputs)
    rows = [text for text in texts if has_text or re.search(r"(^|[\s,;|\"])[+-]?\.?\d", text)]
    for delimiter in "\t;|" if has_text else ";\t|":
        if 2 * sum(delimiter in text for text in rows) > len(rows):
            return delimiter
    if width == 1 and texts and "," not in texts[0] and is_text(texts[0]):
        return _UNSPLIT if has_text else ";"  # Under a single heading, no comma splits.
    spaced = rows and "," not in rows[-1] and len(rows[-1].split()) == width > 1
    return " " if spaced else ","


def _headings(line: Line, words: set[str]) -> tuple[list[str], int]:
    """The cells that are text but none of the model's `words`, and how many are filled."""
    filled = [cell for cell in line.cells if cell.strip().lower() not in MISSING]
    return [cell for cell in filled if cell.strip() not in words and is_text(cell)], len(filled)


def _named_header(
    opening: Sequence[Line], inputs: Sequence[ModelInput], words: set[str]
) -> int | None:
    """The position of the first line with the most of the model's names, above any row."""
    count_names, best, most = name_counter(inputs), None, 0
    has_text, widest = any(spec.is_text for spec in inputs), _widest(opening)
    for position, line in enumerate(opening):
        headings, filled = _headings(line, words)
        # A row may hold a word that is also a name, but it has more values than that.
        found = count_names(line.cells) if count_names(headings) else 0
        if found > most and 2 * found > filled - len(headings) + count_names(headings):
            best, most = position, found
        is_row = len(headings) < filled if has_text else not headings
        if is_row and extent(line.cells) >= widest:
            break
    return best


def _widest(opening: Sequence[Line]) -> int:
    """How many cells a row has, going by the later lines, and whatever a bad one has."""
    extents = sorted(extent(line.cells) for line in opening[len(opening) // 2 :])
    return extents[len(extents) * 3 // 4] if extents else 0


def _header(opening: Sequence[Line], words: set[str], has_text: bool) -> tuple[list[str], int]:
    """A header that has none of the model's names, if any, and the lines before the first row.

    A first row with a typing error must not pass for a title, so only lines above the header, or
    lines with no number at all, are skipped.
    """
    header: list[str] = []
    skipped, widest = 0, _widest(opening)
    for position, line in enumerate(opening):
        headings, filled = _headings(line, words)
        is_full = extent(line.cells) >= widest
        if filled and len(headings) == filled:
            # An empty line sets a title apart, and a row of merged cells has gaps or repeats.
            is_next = header and line.number == opening[position - 1].number + 1
            if is_next and _are_distinct(header):
                break
            skipped, header = position + 1, line.cells if is_full else header
        elif not header and _counts_columns(line, opening[position + 1 :]):
            return line.cells, position + 1
        elif header or not headings or (has_text and is_full):
            break
    return header, skipped


def _are_distinct(header: Sequence[str]) -> bool:
    names = [cell.strip() for cell in header[: extent(header)]]
    return len(set(names)) == len(names) and all(names[1:])


def _counts_columns(line: Line, later: Sequence[Line]) -> bool:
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
