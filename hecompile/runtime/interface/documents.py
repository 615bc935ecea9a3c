"""The client step that turns a document into counts of its words, as onnxruntime does."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.errors import FileError

_START, _END = "\x02", "\x03"
_SCALINGS: dict[str, np.ufunc] = {"count": np.positive, "binary": np.sign, "log": np.log1p}
_NORMS = {"L1": 1, "L2": 2, "MAX": np.inf}


@dataclass(frozen=True)
class Normalize:
    """ONNX's StringNormalizer: drops the `stopwords`, and changes the case of what is left."""

    case: str
    """LOWER, UPPER or NONE."""
    stopwords: tuple[str, ...]
    is_case_sensitive: bool
    is_ascii: bool
    """Whether only ASCII letters have a case, as in the locale C."""

    def apply(self, texts: Sequence[str]) -> list[str]:
        if self.stopwords:
            texts = [text for text in texts if self._compared(text) not in self._stopped] or [""]
        return [self._cased(text, self.case) for text in texts]

    @cached_property
    def _stopped(self) -> frozenset[str]:
        return frozenset(map(self._compared, self.stopwords))

    def _compared(self, text: str) -> str:
        return text if self.is_case_sensitive else self._cased(text, "LOWER")

    def _cased(self, text: str, case: str) -> str:
        if case == "NONE":
            return text
        change = str.lower if case == "LOWER" else str.upper
        if text.isascii():
            return change(text)
        # The C library maps one letter to one letter, whatever stands around it.
        return "".join(
            letter
            if (self.is_ascii and not letter.isascii()) or (case == "UPPER" and len(changed) > 1)
            else changed[0]
            for letter, changed in zip(text, map(change, text), strict=True)
        )


@dataclass(frozen=True)
class Tokenize:
    """onnxruntime's Tokenizer: the matches of `pattern`, or what lies between `separators`.

    Both are RE2 expressions, which take linear time. With neither, each character is a token.
    """

    pattern: str
    separators: tuple[str, ...]
    fewest_characters: int
    marks_ends: bool

    def apply(self, texts: Sequence[str]) -> list[str]:
        tokens = [token for text in texts for token in self._tokens(text)]
        return [_START, *tokens, _END] if self.marks_ends else tokens

    @cached_property
    def expressions(self) -> list[Any]:
        import re2

        options = re2.Options()
        options.longest_match, options.log_errors = True, False
        try:
            return [re2.compile(e.encode(), options) for e in self.separators or [self.pattern]]
        except re2.error as error:
            raise FileError(f"the tokenizer's expression is not valid RE2: {error}") from error

    def _tokens(self, text: str) -> list[str]:
        if self.pattern:
            return list(self._matches(text.encode(errors="replace")))
        if not self.separators:
            return list(text)
        tokens = [text]
        for separator in self.expressions:
            pieces = (p for token in tokens for p in _between(separator, token))
            tokens = [piece for piece in pieces if len(piece) >= self.fewest_characters]
        return tokens

    def _matches(self, data: bytes) -> Iterator[str]:
        search, at = self.expressions[0].search, 0
        while at < len(data) and (match := search(data, at)):
            start, at = match.span()
            if len(token := data[start:at].decode(errors="replace")) >= self.fewest_characters:
                yield token
            else:
                at = _next_character(data, start)


def _between(separator: Any, text: str) -> Iterator[str]:
    data, at = text.encode(errors="replace"), 0
    while at < len(data) and (match := separator.search(data, at)):
        start, end = match.span()
        yield data[at:start].decode(errors="replace")
        at = end if end > start else _next_character(data, start)
    yield data[at:].decode(errors="replace")


def _next_character(data: bytes, at: int) -> int:
    """Where the UTF-8 character after the one at `at` starts."""
    at += 1
    while at < len(data) and data[at] & 0xC0 == 0x80:
        at += 1
    return at


@dataclass(frozen=True, eq=False)
class TokenCounts:
    """How often each of `grams` occurs among the tokens of the `columns` of `source`.

    With a `norm`, a row's counts are divided by theirs, and one more element flags a row that has
    no known token. Weights such as inverse document frequencies are left to the server.
    """

    name: str
    source: str
    columns: Indices
    stages: tuple[Normalize | Tokenize, ...]
    grams: tuple[tuple[str, ...], ...]
    places: Indices
    """The element that each gram is counted in, of `size`."""
    size: int
    most_skipped: int
    """How many tokens may lie between those of a gram, if it is the same number each time."""
    scaling: str = "count"
    """What is sent for a count `c`: "count", "binary" for `c > 0`, or "log" for `log(1 + c)`."""
    norm: str = ""

    def __post_init__(self) -> None:
        fits = self.places.shape == (len(self.grams),) and self.places.dtype.kind == "i"
        if not (fits and ((self.places >= 0) & (self.places < self.size)).all()):
            raise ValueError(f"the grams of {self.source!r} have no places among its counts")

    @property
    def is_bounded(self) -> bool:
        """Whether the step's values are at most 1, however long the document is."""
        return bool(self.norm) or self.scaling == "binary"

    def counts(self, texts: Sequence[str]) -> Counter[int]:
        """One row's counts, by place."""
        for stage in self.stages:
            texts = stage.apply(texts)
        known, found = self._places, Counter[int]()
        for length in self._lengths:
            for stride in range(1, min(self.most_skipped + 1, len(texts)) + 1 if length > 1 else 2):
                grams = zip(*(texts[i * stride :] for i in range(length)), strict=False)
                found.update(known[gram] for gram in grams if gram in known)
        return found

    def encode(self, rows: NDArray[Any]) -> Floats:
        values = np.zeros((len(rows), self.size))
        for row, texts in zip(values, rows[:, self.columns].tolist(), strict=True):
            found = self.counts(texts)
            row[list(found)] = _SCALINGS[self.scaling](list(found.values()))
        if not self.norm:
            return values
        norms = np.linalg.norm(values, _NORMS[self.norm], axis=1, keepdims=True)
        return np.hstack([values / np.where(norms, norms, 1), norms == 0])

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        """`high` is how often a gram may occur in a document."""
        most = 1.0 if self.is_bounded else float(_SCALINGS[self.scaling](high.max()))
        size = self.size + bool(self.norm)
        return np.zeros(size), np.full(size, most)

    @cached_property
    def _places(self) -> dict[tuple[str, ...], int]:
        return dict(zip(self.grams, self.places.tolist(), strict=True))

    @cached_property
    def _lengths(self) -> set[int]:
        return set(map(len, self.grams))
