"""A TFHE circuit in Concrete's MLIR dialects. Only numbers from the circuit enter it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from hecompile.circuits.tfhe.instructions import WIDTH, Lookup, LookupCircuit, SparseProduct, Sum
from hecompile.circuits.tfhe.worker import FUNCTION
from hecompile.common.arrays import Indices

_DENSE_SHARE = 1 / 4
_MOST_GATHERED = 2048
"""How many ciphertexts, of 16 KB or more each, one product may copy."""


@dataclass(frozen=True)
class DenseBlocks:
    """Groups of rows of a matrix. The rows of a group read the same columns."""

    rows: Indices  # [groups, rows in each]
    columns: Indices  # [groups, columns in each]
    weights: Indices  # [groups, columns in each, rows in each]


def dense_blocks(matrix: Any) -> Iterator[DenseBlocks]:
    """A sparse matrix as dense products: a convolution, for one, has a group for each pixel."""
    size, used = matrix.shape[0], np.unique(matrix.indices)
    if len(used) and matrix.nnz >= _DENSE_SHARE * size * len(used):
        yield DenseBlocks(np.arange(size)[None], used[None], matrix[:, used].toarray().T[None])
        return
    groups, by_shape = defaultdict(list), defaultdict(list)
    for row, columns in enumerate(np.split(matrix.indices, matrix.indptr[1:-1])):
        groups[columns.tobytes()].append(row)
    counts = np.diff(matrix.indptr)
    for rows in groups.values():
        by_shape[counts[rows[0]], len(rows)].append(rows)
    for (count, _), alike in by_shape.items():
        step = max(1, _MOST_GATHERED // max(count, 1))
        for start in range(0, len(alike), step):
            members = np.array(alike[start : start + step])
            if count:
                at = matrix.indptr[members][:, None] + np.arange(count)[:, None]
                yield DenseBlocks(members, matrix.indices[at[..., 0]], matrix.data[at])
            else:
                zeros = np.zeros_like(members)
                yield DenseBlocks(members, zeros[:, :1], zeros[:, None])


def to_mlir(circuit: LookupCircuit) -> str:
    """The circuit as a function of its `read_elements` alone, since seeds are slow to expand."""
    return _Writer(circuit).program()


@dataclass(frozen=True)
class _Value:
    name: str
    shape: tuple[int, ...]
    element: str = f"!FHE.eint<{WIDTH}>"

    @property
    def type(self) -> str:
        return f"tensor<{'x'.join(map(str, self.shape))}x{self.element}>"


class _Writer:
    def __init__(self, circuit: LookupCircuit) -> None:
        self.circuit = circuit
        self.lines: list[str] = []
        self.sizes = circuit.sizes
        self.wires = [
            _Value(f"%in{at}", read.shape) for at, read in enumerate(circuit.read_elements)
        ]

    def program(self) -> str:
        arguments = ", ".join(f"{value.name}: {value.type}" for value in self.wires)
        for step in self.circuit.steps:
            self.wires.append(self._lookup(step) if isinstance(step, Lookup) else self._sum(step))
        results = [
            self._top(self.wires[wire], bits)
            for wire, (bits, _) in zip(
                self.circuit.results, self.circuit.ports.results, strict=True
            )
        ]
        types = ", ".join(value.type for value in results)
        ending = f"return {', '.join(value.name for value in results)} : {types}"
        opening = f"func.func @{FUNCTION}({arguments}) -> ({types}) {{"
        return "\n".join([opening, *self.lines, ending, "}"])

    def _lookup(self, step: Lookup) -> _Value:
        cells = self._top(self.wires[step.source], self.circuit.lookup_bits)
        tables, choice = self._constant(step.tables, "i64"), self._constant(step.choice, "index")
        return self._operation("apply_mapped_lookup_table", cells.shape, cells, tables, choice)

    def _sum(self, step: Sum) -> _Value:
        shape = (step.size,)
        products = map(self._product, step.terms)
        total = reduce(lambda a, b: self._operation("add_eint", shape, a, b), products)
        return self._operation("add_eint_int", shape, total, self._constant(step.bias))

    def _product(self, term: SparseProduct) -> _Value:
        matrix, source = term.matrix(self.sizes[term.source]), self.wires[term.source]
        if term.source < len(self.circuit.read_elements):
            matrix = matrix[:, self.circuit.read_elements[term.source]]
        parts, rows = [], []
        for blocks in dense_blocks(matrix):
            gathered = self._gather(source, blocks.columns[:, None])
            shape = blocks.rows[:, None].shape
            product = self._operation(
                "matmul_eint_int", shape, gathered, self._constant(blocks.weights)
            )
            flat = _Value(self._name(), (blocks.rows.size,))
            self.lines.append(
                f"{flat.name} = tensor.collapse_shape {product.name} [[0, 1, 2]] "
                f": {product.type} into {flat.type}"
            )
            parts.append(flat)
            rows.append(blocks.rows.ravel())
        whole = self._operation("concat", matrix.shape[:1], *parts) if parts[1:] else parts[0]
        order = np.argsort(np.concatenate(rows))
        return whole if (np.diff(order) == 1).all() else self._gather(whole, order)

    def _gather(self, source: _Value, indices: Indices) -> _Value:
        at = self._constant(indices, "index")
        return self._operation("fancy_index", indices.shape, source, at)

    def _top(self, source: _Value, bits: int) -> _Value:
        """`source` with all but its top `bits` counted as noise, which costs nothing to do."""
        return self._operation("reinterpret_precision", source.shape, source, bits=bits)

    def _operation(
        self, name: str, shape: tuple[int, ...], *operands: _Value, bits: int = WIDTH
    ) -> _Value:
        value = _Value(self._name(), shape, f"!FHE.eint<{bits}>")
        names, types = ", ".join(o.name for o in operands), ", ".join(o.type for o in operands)
        self.lines.append(f'{value.name} = "FHELinalg.{name}"({names}) : ({types}) -> {value.type}')
        return value

    def _constant(self, array: Indices, element: str = "i48") -> _Value:
        """Concrete wants a sum's constants narrower than 64 bits, and a table's entries not."""
        value = _Value(self._name(), array.shape, element)
        octets = np.ascontiguousarray(array, "<i8").view(np.uint8).reshape(-1, 8)
        digits = octets[:, : 6 if element == "i48" else 8].tobytes().hex()
        self.lines.append(f'{value.name} = arith.constant dense<"0x{digits}"> : {value.type}')
        return value

    def _name(self) -> str:
        return f"%v{len(self.lines)}"
