"""A TFHE circuit: sums and table lookups on vectors of integers modulo `MODULUS`.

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

from hecompile.circuits.tfhe.ports import Ports, require
from hecompile.common.arrays import Indices

WIDTH = 40
MODULUS = 2 << WIDTH
MOST_LOOKUP_BITS = 8
FAILURE_PROBABILITY = 2.0**-40


@dataclass(frozen=True, eq=False)
class SparseProduct:
    """An integer matrix, in compressed sparse rows, times the wire `source`."""

    source: int
    starts: Indices
    columns: Indices
    weights: Indices

    @classmethod
    def of(cls, source: int, matrix: Any) -> "SparseProduct":
        return cls(source, matrix.indptr, matrix.indices, matrix.data.astype(np.int64))

    def matrix(self, source_size: int) -> Any:
        shape = (len(self.starts) - 1, source_size)
        return sparse.csr_array((self.weights, self.columns, self.starts), shape=shape)


@dataclass(frozen=True, eq=False)
class Sum:
    """Adds up integer matrices times earlier wires, and a constant."""

    terms: tuple[SparseProduct, ...]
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

    @classmethod
    def of(cls, source: int, entries: Indices) -> "Lookup":
        """From a table for each element, `[cells, size]`."""
        tables, choice = np.unique(entries.T % MODULUS, axis=0, return_inverse=True)
        return cls(source, tables, choice.ravel())

    @property
    def size(self) -> int:
        return len(self.choice)


@dataclass(frozen=True, eq=False)
class LookupCircuit:
    """A wire is a vector of ciphertexts. The inputs come first, and each step makes one more.

    Only sums read the inputs.
    """

    ports: Ports
    lookup_bits: int
    steps: tuple[Sum | Lookup, ...]
    results: tuple[int, ...]
    """The wire behind each of `ports.results`."""

    def __post_init__(self) -> None:
        # Native code is generated from these indices, so none is taken on trust.
        require(1 <= self.lookup_bits <= MOST_LOOKUP_BITS, "the width of a lookup")
        sizes, inputs = self.sizes, len(self.ports.inputs)
        for wire, step in self.numbered_steps():
            require(step.size > 0, "an empty step")
            if isinstance(step, Lookup):
                require(step.source >= inputs, "a lookup's source")
                _check_lookup(step, sizes[:wire], self.lookup_bits)
            else:
                _check_sum(step, sizes[:wire])
        wanted = [size for _, size in self.ports.results]
        require([sizes[w] for w in self.results if w >= inputs] == wanted, "the size of a result")

    @property
    def sizes(self) -> list[int]:
        return self.ports.input_sizes + [s.size for s in self.steps]

    @property
    def lookups(self) -> int:
        return sum(step.size for step in self.steps if isinstance(step, Lookup))

    @cached_property
    def read_elements(self) -> list[Indices]:
        """For each input, the elements that some sum reads. Trees leave most of theirs alone."""
        terms = [term for step in self.steps if isinstance(step, Sum) for term in step.terms]
        return [
            np.unique(np.concatenate([[0], *(t.columns for t in terms if t.source == wire)]))
            for wire in range(len(self.ports.inputs))
        ]

    def numbered_steps(self) -> Iterator[tuple[int, Sum | Lookup]]:
        return enumerate(self.steps, len(self.ports.inputs))


def _check_lookup(step: Lookup, sizes: list[int], bits: int) -> None:
    require(_is_integer(step.tables, 2) and _is_integer(step.choice, 1), "a lookup's arrays")
    require(sizes[step.source] == step.size, "a lookup's size")
    require(step.tables.shape[1] == 1 << bits, "the length of a table")
    require(step.choice.min() >= 0 and step.choice.max() < len(step.tables), "a choice of table")


def _check_sum(step: Sum, sizes: list[int]) -> None:
    require(bool(step.terms) and _is_integer(step.bias, 1), "a sum")
    for term in step.terms:
        arrays = (term.starts, term.columns, term.weights)
        require(all(_is_integer(array, 1) for array in arrays), "a term's arrays")
        require(term.source >= 0 and len(term.starts) == step.size + 1, "a term's shape")
        term.matrix(sizes[term.source]).check_format(full_check=True)


def _is_integer(array: Indices, rank: int) -> bool:
    return array.dtype.kind == "i" and array.ndim == rank
