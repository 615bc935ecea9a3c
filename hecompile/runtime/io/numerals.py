"""Numbers as spreadsheets spell them: decimal commas, thousands separators, words for gaps."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.errors import InputError
from hecompile.runtime.interface.conversion import UNREADABLE

MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?"])
_TRUTHS = {"true": 1.0, "false": 0.0}
_OTHER = {".": ",", ",": "."}
_SPELLINGS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group}'\u2019 \xa0\u202f]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?"
    )
    for mark, group in _OTHER.items()
}
_TO_ASCII = {0x2212: ord("-")} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
"""The minus sign, and the full-width forms of East Asian keyboards."""
_ENOUGH_VOTES = 50


def number(cell: str, mark: str) -> float | None:
    """The cell's value if `mark` is the decimal mark: NaN for a gap, None if it is no number."""
    text = cell.strip().lower().translate(_TO_ASCII)
    if text in MISSING:
        return np.nan
    if _SPELLINGS[mark].fullmatch(text) or text.lstrip("+-") in ("inf", "infinity"):
        with suppress(ValueError):
            return float(re.sub(rf"[^\w+\-{mark}]", "", text).replace(mark, "."))
    return _TRUTHS.get(text)


def is_number(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in _OTHER)


def is_error(cell: str) -> bool:
    """Whether the cell holds a spreadsheet's error, such as #DIV/0!."""
    return bool(re.fullmatch(r"#[A-Z/0]+[!?]", cell))


def is_text(cell: str) -> bool:
    """Whether the cell is words, unlike a number, even a mistyped one or one with a unit."""
    looks_so = re.search(r"^\W*[^\W\d]|[^\W\d]{3}", cell)
    return bool(looks_so) and not (is_number(cell) or is_error(cell))


class Numerals:
    """Reads the numbers of one table, all with the same decimal mark."""

    def __init__(self, cells: Callable[[], Iterable[str]], usual_mark: str) -> None:
        """`cells` goes through the table's numeric cells from the start, if the mark matters."""
        self._cells, self._usual_mark = cells, usual_mark
        self._grouped = self._contrary = ""

    @cached_property
    def mark(self) -> str:
        """The mark of most of the first numbers that can be read only one way."""
        votes, doubtful = Counter[str](), dict[str, str]()
        for cell in self._cells():
            if "." in cell or "," in cell:
                marks = [mark for mark in _OTHER if number(cell, mark) is not None]
                if len(marks) == 2:
                    doubtful.setdefault("." if "." in cell else ",", cell)
                elif marks:
                    votes[marks[0]] += 1
                    if votes.total() == _ENOUGH_VOTES:
                        break
        if votes:
            return votes.most_common(1)[0][0]
        if cell := doubtful.get(_OTHER[self._usual_mark], ""):
            raise _ambiguous(cell)
        return self._usual_mark

    def read(self, cells: Sequence[str]) -> tuple[Floats, list[int]]:
        """The cells' values, and the places of those that are no numbers."""
        text = "\0".join(cells)
        mark = self.mark if "." in text or "," in text else "."
        if "_" not in text and _OTHER[mark] not in text:
            plain = cells if mark == "." else text.replace(",", ".").split("\0")
            with suppress(ValueError):  # Nearly always the numbers are plain, and parse in bulk.
                filled = plain if all(plain) else [cell or "nan" for cell in plain]
                return np.fromiter(map(float, filled), np.float64, len(filled)), []
        values = {cell: self._value(cell, mark) for cell in set(cells)}
        if self._grouped and self._contrary:
            raise _ambiguous(self._grouped, f", since {self._contrary!r} has the other mark")
        unreadable = {cell for cell, value in values.items() if value is None}
        places = [at for at, cell in enumerate(cells) if cell in unreadable] if unreadable else []
        values |= dict.fromkeys(unreadable, UNREADABLE)
        return np.array([values[cell] for cell in cells], np.float64), places

    def _value(self, cell: str, mark: str) -> float | None:
        if "_" not in cell and _OTHER[mark] not in cell:
            try:
                return float(cell.replace(mark, "."))
            except ValueError:
                return number(cell, mark)
        value = number(cell, mark)
        if number(cell, _OTHER[mark]) is not None:
            if value is None:
                self._contrary = cell
            else:
                self._grouped = cell
        return value


def _ambiguous(cell: str, reason: str = "") -> InputError:
    return InputError(
        f"{cell!r} may be a decimal or a thousand{reason}; save the numbers with one decimal mark "
        "and without thousands separators, or with another count of decimals"
    )
