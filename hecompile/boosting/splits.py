"""The questions that a party's columns can ask of a row."""

from collections import Counter
from collections.abc import Mapping

import msgspec
import numpy as np

from hecompile.boosting.table import Column
from hecompile.crypto.twoparty.words import Bits, Words


class Split(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A row goes left if it has the `category`, or a number below the `threshold`.

    With no `column`, every row goes right: the node is really a leaf.
    """

    column: str = ""
    category: str | None = None
    threshold: float = 0.0
    missing_goes_left: bool = False

    def goes_left(self, columns: Mapping[str, Column], rows: slice) -> Bits:
        if not self.column:
            return np.zeros(rows.stop - rows.start, np.uint8)
        values = columns[self.column][rows]
        if self.category is not None:
            return np.asarray(values == self.category, np.uint8)
        threshold = np.float32(self.threshold)
        return np.asarray(
            ~(values >= threshold) if self.missing_goes_left else values < threshold, np.uint8
        )


class Candidates:
    """A party's possible splits, as many for each column whatever its values.

    A column has `bins` rows in a matrix of 0 and 1: one for its missing values, and one for each
    threshold or category. `with_missing` adds the first to the others, to send gaps left as well.
    Rows that a column does not need are empty, and split nothing.
    """

    def __init__(self, columns: Mapping[str, Column], rows: int, bins: int) -> None:
        count = max(len(columns), 1)
        # Each value gets a code, 0 for a gap, and a row of the matrix covers a range of codes.
        self._codes = np.zeros((count, rows), np.int16)
        self._low = np.ones((count, bins), np.int16)
        self._high = np.zeros((count, bins), np.int16)
        self._bins = bins
        self.splits = [Split()] * (count * (2 * bins - 1))
        """In the order of `with_missing`."""
        for place, (name, values) in enumerate(columns.items()):
            add = self._add_categories if values.dtype == object else self._add_thresholds
            add(place, name, values)

    def lefts(self, some: slice, rows: slice) -> Bits:
        """A block of the matrix."""
        low, high = self._low.reshape(-1, 1)[some], self._high.reshape(-1, 1)[some]
        codes = self._codes[(some.start + np.arange(len(low))) // self._bins, rows]
        return np.asarray((codes >= low) & (codes <= high)).view(np.uint8)

    def _add(self, place: int, codes: range, alone: Split, with_gaps: Split) -> None:
        row, first = codes[-1], place * (2 * self._bins - 1)
        self._low[place, row], self._high[place, row] = codes[0], row
        self.splits[first + row] = alone
        if row:
            self.splits[first + self._bins - 1 + row] = with_gaps

    def _add_categories(self, place: int, name: str, values: Column) -> None:
        """Each of the commonest against the rest. A gap is a category like any other."""
        counts = Counter(values.tolist())
        commonest = sorted(counts, key=lambda word: (-counts[word], word))[: self._bins - 1]
        codes = {word: code for code, word in enumerate(commonest, 1)}
        self._codes[place] = [codes.get(word, 0) for word in values.tolist()]
        for word, code in codes.items():
            self._add(place, range(code, code + 1), *[Split(name, category=word)] * 2)

    def _add_thresholds(self, place: int, name: str, values: Column) -> None:
        gaps = np.isnan(values)
        if not len(known := np.sort(values[~gaps])):
            return
        cuts, has_gaps = _cuts(known, self._bins), bool(gaps.any())
        self._codes[place] = np.where(gaps, 0, np.searchsorted(cuts, values, "right") + 1)
        if has_gaps:
            only_gaps = Split(name, threshold=float(known[0]), missing_goes_left=True)
            self._add(place, range(1), only_gaps, only_gaps)
            for row in range(len(cuts) + 1, self._bins):  # An empty row, with the gaps added.
                self.splits[place * (2 * self._bins - 1) + self._bins - 1 + row] = only_gaps
        for code, cut in enumerate(cuts.tolist(), 1):
            with_gaps = Split(name, threshold=cut, missing_goes_left=has_gaps)
            self._add(place, range(1, code + 1), Split(name, threshold=cut), with_gaps)


def with_missing(sums: Words, bins: int) -> Words:
    """From sums `[nodes, columns * bins, 2]` over the matrix's rows, those of every candidate."""
    columns = sums.reshape(len(sums), -1, bins, 2)
    both: Words = np.concatenate([columns, columns[:, :, 1:] + columns[:, :, :1]], axis=2)
    return both.reshape(len(sums), -1, 2)


def _cuts(ordered: Column, bins: int) -> Column:
    """The least value of every bin but the first: all values if they are few, or else quantiles.

    As in XGBoost, the least and the greatest value do not count, however often they occur.
    """
    if len(distinct := np.unique(ordered)) <= bins:
        return distinct[1:]
    inner = ordered[(ordered > ordered[0]) & (ordered < ordered[-1])]
    quantiles = np.unique(inner[np.arange(1, bins) * len(inner) // bins])
    return np.append(quantiles, ordered[-1:])[: bins - 1]
