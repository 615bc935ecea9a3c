"""A circuit of whole numbers, built from sums that are never rounded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hecompile.backends.tfhe.exact.lattice import Expansion
from hecompile.circuits.tfhe.instructions import (
    MODULUS,
    WIDTH,
    Lookup,
    LookupCircuit,
    SparseProduct,
    Sum,
)
from hecompile.circuits.tfhe.ports import INPUT_BITS, InputPort, OutputPort, Ports
from hecompile.common.arrays import Floats, Indices
from hecompile.ir.affine import AffineForm


@dataclass(frozen=True, eq=False)
class _TableSum:
    """A vector whose element `element[i]` is the sum of the entries `tables[cell[i], i]`."""

    cell: "IntegerForm"
    tables: Floats
    element: Indices
    depth: int

    @property
    def size(self) -> int:
        return int(self.element[-1]) + 1


_Source = InputPort | _TableSum
IntegerForm = AffineForm[_Source]
"""Its sources hold whole numbers: inputs less their least value, and the results of lookups."""


def depth_of(form: IntegerForm) -> int:
    """The longest chain of lookups behind a form."""
    return max(source.depth if isinstance(source, _TableSum) else 0 for source in form.matrices)


class IntegerBuilder:
    def __init__(self, lookup_bits: int) -> None:
        self.bits, self.cells = lookup_bits, 1 << lookup_bits
        self.lookups = 0
        self._inputs: list[InputPort] = []
        self._tables: list[_TableSum] = []
        self._outputs: list[tuple[OutputPort, IntegerForm]] = []

    def input(self, port: InputPort) -> IntegerForm:
        """The port's spans are powers of two, so that it encodes whole numbers exactly."""
        self._inputs.append(port)
        return IntegerForm.of(port, len(port.low)) + port.low

    def output(self, port: OutputPort, integers: IntegerForm) -> None:
        self._outputs.append((port, integers))

    def apply(self, x: IntegerForm, functions: Sequence[Expansion]) -> IntegerForm:
        """For each element of `x`, which counts from 0, the value of its function."""
        low_bits = np.array([function.low_bits for function in functions])
        rest = x + np.array([function.shift for function in functions], np.float64)
        element = np.repeat(np.arange(x.size), [len(function.subsets) for function in functions])
        subsets = np.concatenate([function.subsets for function in functions])
        signs = []
        for position in range(low_bits.max()):
            long = np.flatnonzero(low_bits > position)
            bit = self._parity(rest[long]).scattered(long, x.size)
            rest = (rest - bit) * np.where(low_bits > position, 0.5, 1)
            signs.append(bit[element] * (self.cells * (subsets >> position & 1)))
        tables = np.hstack([function.tables for function in functions])
        return self._look_up(sum(signs, rest[element]), tables, element)

    def circuit(self) -> LookupCircuit:
        # Each sum that the circuit computes, in the integers of a ciphertext.
        cells = [source.cell * 2.0 ** (WIDTH - self.bits) for source in self._tables]
        results = [form * 2.0 ** (WIDTH - port.bits) for port, form in self._outputs]
        units = self._units([*cells, *results])
        wires: dict[_Source, int] = {port: at for at, port in enumerate(self._inputs)}
        steps: list[Sum | Lookup] = []

        def emit(step: Sum | Lookup) -> int:
            steps.append(step)
            return len(self._inputs) + len(steps) - 1

        def emit_sum(form: IntegerForm) -> int:
            terms = []
            for source, matrix in form.matrices.items():
                weights = matrix.sorted_indices()
                weights.eliminate_zeros()
                weights.data = np.rint(weights.data / units[source][weights.indices])
                terms.append(SparseProduct.of(wires[source], weights))
            used = [term for term in terms if len(term.weights)]
            return emit(Sum(tuple(used or terms[:1]), _integers(form.bias)))

        for source, cell in zip(self._tables, cells, strict=True):
            entries = _integers(source.tables * units[source][source.element])
            wires[source] = emit(Lookup.of(emit_sum(cell), entries))
            if (count := len(source.element)) > source.size:
                adding = sparse.csr_array((np.ones(count), (source.element, np.arange(count))))
                total = (SparseProduct.of(wires[source], adding),)
                wires[source] = emit(Sum(total, np.zeros(source.size, np.int64)))
        last = tuple(map(emit_sum, results))
        ports = Ports(tuple(self._inputs), tuple(port for port, _ in self._outputs), 0)
        return LookupCircuit(ports, self.bits, tuple(steps), last)

    def _parity(self, x: IntegerForm) -> IntegerForm:
        """Times the length of a table, an odd number falls in the half that is negated."""
        halves = np.full((self.cells, x.size), -0.5)
        return self._look_up(x * self.cells, halves, np.arange(x.size)) + 0.5

    def _look_up(self, cell: IntegerForm, tables: Floats, element: Indices) -> IntegerForm:
        self._tables.append(source := _TableSum(cell, tables, element, depth_of(cell) + 1))
        self.lookups += len(element)
        return IntegerForm.of(source, source.size)

    def _units(self, sums: Sequence[IntegerForm]) -> dict[_Source, Floats]:
        """The integer that stands for 1 in each source. The larger it is, the less noise grows."""
        divisors: dict[_Source, Indices] = {s: np.zeros(s.size, np.int64) for s in self._tables}
        for form in sums:
            for source, matrix in form.matrices.items():
                if source in divisors:
                    np.gcd.at(divisors[source], matrix.indices, matrix.data.astype(np.int64))
        units = {source: divisor.astype(np.float64) for source, divisor in divisors.items()}
        return units | {port: 2.0**INPUT_BITS / port.span for port in self._inputs}


def _integers(values: Floats) -> Indices:
    return np.asarray(np.rint(values % MODULUS).astype(np.int64))
