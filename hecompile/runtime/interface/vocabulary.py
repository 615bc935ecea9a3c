"""The words that a model knows in a column of text, and how a user's cell becomes one of them."""

import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_GAP_SPELLINGS = frozenset(
    {"", "#N/A", "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"}
)
"""What pandas reads as a missing value, so a model trained on its tables never saw them."""


@dataclass(frozen=True)
class Vocabulary:
    words: tuple[str, ...] = ()
    """In alphabetical order, since the model's own order may be a learned ranking."""
    gap: str = ""
    """The text that the model takes for a missing value."""

    @cached_property
    def places(self) -> dict[str, int]:
        return {word: place for place, word in enumerate(self.words)}

    def from_cell(self, cell: str) -> str:
        """A cell of a table, in which spacing means nothing and `NA` is a missing value."""
        if not self.words:
            return cell
        if cell in self.places:
            return self.words[self.places[cell]]  # One object serves every row.
        plain = _plain(cell)
        return self._by_plain.get(plain, self.gap if plain in _GAP_SPELLINGS else plain)

    def from_number(self, number: Any) -> str | None:
        """A code such as 007 that has been parsed as a number. None if no word is a number."""
        if str(number) in self.places or not self.words:
            return str(number)
        return self._numerals.get(number, str(number)) if self._numerals else None

    @cached_property
    def _by_plain(self) -> dict[str, str]:
        return {_plain(word): word for word in sorted(self.words, key=len, reverse=True)}

    @cached_property
    def _numerals(self) -> dict[float, str]:
        numerals = {}
        for word in sorted(set(self.words) - _GAP_SPELLINGS, key=lambda w: (-len(w), w)):
            with suppress(ValueError):
                numerals[float(word)] = word
        return numerals


def _plain(text: str) -> str:
    """Without the differences that a reader cannot see."""
    return " ".join(unicodedata.normalize("NFC", text).split())
