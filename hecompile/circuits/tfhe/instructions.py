"""A TFHE program: sums and table lookups on vectors of integers modulo `MODULUS`.

A lookup reads only the top bits of its source. They split the integers into twice as many cells
as the table has entries, and a cell of the upper half yields minus the entry of its twin in the
lower half. The compiler relies on that, both to save a bit and to notice values out of range.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices, Values

WIDTH = 40
MODULUS = 2 << WIDTH
INPUT_BITS = 20
MOST_LOOKUP_BITS = 8
FAILURE_PROBABILITY = 2.0**-40


@dataclass(frozen=True, eq=False)
class Term:
    """An integer matrix, in compressed sparse rows, times the wire `source`."""

    source: int
    starts: Indices
    columns: Indices
    weights: Indices

    def matrix(self, source_size: int) -> Any:
        shape = (len(self.starts) - 1, source_size)
        return sparse.csr_array((self.weights, self.columns, self.starts), shape=shape)


@dataclass(frozen=True, eq=False)
class Sum:
    terms: tuple[Term, ...]
    bias: Indices

    @property
    def size(self) -> int:
        return len(self.bias)


@dataclass(frozen=True, eq=False)
class Lookup:
    """Element `i` of the wire `source` goes through `tables[choice[i]]`."""

    source: int
    tables: Indices
    choice: Indices

    @property
    def size(self) -> int:
        return len(self.choice)


@dataclass(frozen=True, eq=False)
class Entry:
    """A circuit input. Its bounds span the integers from 0 to `2**INPUT_BITS`."""

    name: str
    low: Floats
    span: Floats

    def integers(self, rows: Floats) -> tuple[Indices, Any]:
        """The rows as integers, and which of the rows lie within the bounds."""
        scaled = (rows - self.low) / self.span
        # The client lets through what rounds to a bound in float32.
        inside = (np.abs(scaled - 0.5) <= 0.501).all(axis=1)
        return np.rint(np.nan_to_num(scaled).clip(0, 1) * 2**INPUT_BITS).astype(np.int64), inside


@dataclass(frozen=True, eq=False)
class Exit:
    """A circuit output, `(integer + first) * step`, read from the top `bits` of a wire."""

    name: str
    bits: int
    first: Floats
    step: Floats


@dataclass(frozen=True, eq=False)
class Ports:
    """All that a client knows of the circuit."""

    entries: tuple[Entry, ...]
    exits: tuple[Exit, ...]
    alarm_bits: int
    """The width of one more result, which is zero unless a value left its table; 0 for none."""

    def __post_init__(self) -> None:
        pairs = [(e.low, e.span) for e in self.entries] + [(e.first, e.step) for e in self.exits]
        _require(all(a.ndim == 1 and a.size and a.shape == b.shape for a, b in pairs), "a port")
        _require(all(1 <= bits <= WIDTH for bits, _ in self.results), "the width of a result")

    @property
    def results(self) -> list[tuple[int, int]]:
        """The bits and the size of each result."""
        alarm = [(self.alarm_bits, 1)] if self.alarm_bits else []
        return [(port.bits, len(port.step)) for port in self.exits] + alarm

    def outputs(self, results: list[Indices], trusted: Any = True) -> Values:
        """The outputs behind `results`, each `[rows, size]`. A row with an alarm is NaN."""
        if self.alarm_bits:
            trusted = trusted & (results[-1][:, 0] == 0)
        return {
            port.name: np.where(np.c_[trusted], (result + port.first) * port.step, np.nan)
            for port, result in zip(self.exits, results, strict=False)
        }


@dataclass(frozen=True, eq=False)
class Circuit:
    """The entries are the first wires, which only sums read. Each step makes one more."""

    ports: Ports
    lookup_bits: int
    steps: tuple[Sum | Lookup, ...]
    results: tuple[int, ...]
    """The wire behind each of `ports.results`."""

    def __post_init__(self) -> None:
        # Native code is generated from these indices, so none is taken on trust.
        _require(1 <= self.lookup_bits <= MOST_LOOKUP_BITS, "the width of a lookup")
        sizes, entries = self.sizes, len(self.ports.entries)
        for wire, step in self.numbered_steps():
            _require(step.size > 0, "an empty step")
            if isinstance(step, Lookup):
                _require(step.source >= entries, "a lookup's source")
                _check_lookup(step, sizes[:wire], self.lookup_bits)
            else:
                _check_sum(step, sizes[:wire])
        wanted = [size for _, size in self.ports.results]
        _require([sizes[w] for w in self.results if w >= entries] == wanted, "the size of a result")

    @property
    def sizes(self) -> list[int]:
        return [len(port.low) for port in self.ports.entries] + [s.size for s in self.steps]

    @property
    def lookups(self) -> int:
        return sum(step.size for step in self.steps if isinstance(step, Lookup))

    @cached_property
    def read_elements(self) -> list[Indices]:
        """For each entry, the elements that some sum reads. Trees leave most of theirs alone."""
        terms = [term for step in self.steps if isinstance(step, Sum) for term in step.terms]
        return [
            np.unique(np.concatenate([[0], *(t.columns for t in terms if t.source == wire)]))
            for wire in range(len(self.ports.entries))
        ]

    def numbered_steps(self) -> Iterator[tuple[int, Sum | Lookup]]:
        return enumerate(self.steps, len(self.ports.entries))


def _check_lookup(step: Lookup, sizes: list[int], bits: int) -> None:
    _require(_is_integer(step.tables, 2) and _is_integer(step.choice, 1), "a lookup's arrays")
    _require(sizes[step.source] == step.size, "a lookup's size")
    _require(step.tables.shape[1] == 1 << bits, "the length of a table")
    _require(step.choice.min() >= 0 and step.choice.max() < len(step.tables), "a choice of table")


def _check_sum(step: Sum, sizes: list[int]) -> None:
    _require(bool(step.terms) and _is_integer(step.bias, 1), "a sum")
    for term in step.terms:
        arrays = (term.starts, term.columns, term.weights)
        _require(all(_is_integer(array, 1) for array in arrays), "a term's arrays")
        _require(term.source >= 0 and len(term.starts) == step.size + 1, "a term's shape")
        term.matrix(sizes[term.source]).check_format(full_check=True)


def _is_integer(array: Indices, rank: int) -> bool:
    return array.dtype.kind == "i" and array.ndim == rank


def _require(condition: Any, part: str) -> None:
    if not condition:
        raise ValueError(f"{part} is malformed")
