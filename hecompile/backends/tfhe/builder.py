"""Real-valued sums and tables, and the integer circuit that they become.

A table's entries have all the precision they need, so the only errors are the cell that a sum
falls in and the rounding of weights, which have to be small since they multiply noise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from hecompile.backends.tfhe.forms import Wire, WireForm
from hecompile.circuits.tfhe.instructions import (
    MODULUS,
    WIDTH,
    Lookup,
    LookupCircuit,
    SparseProduct,
    Sum,
)
from hecompile.circuits.tfhe.ports import INPUT_BITS, InputPort, OutputPort, Ports
from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.errors import ModelError
from hecompile.ir.factors import Matrix

_ALARM_LIFT = 2
"""In cells, what a guarded table adds to each entry, so that a negated or zero one stands out."""
_MOST_COUNTED = 255
"""The most groups whose alarms one result counts. More would need lookups with less noise."""
_MOST_WATCHED = 15
"""Each element that a lookup watches takes a share of one cell, so more would raise the noise."""
_MOST_WEIGHTS = 1 << 23
_SLACK = 0.01


@dataclass(frozen=True)
class Table:
    """A lookup's real values, with a column for each element."""

    values: Floats  # [cells, size]
    guarded: Any = False
    """The elements that raise the alarm in the upper half, and in cells whose value is NaN."""


class CircuitBuilder:
    """Collects sums and lookups of real values, and chooses their integers at the end."""

    def __init__(self, lookup_bits: int, weight_bits: int) -> None:
        self.bits, self.cells = lookup_bits, 1 << lookup_bits
        self._cell = 1 << (WIDTH - lookup_bits)
        self._largest_weight = 1 << weight_bits
        self._watched = min(max(1, (2 * self.cells - 3) // (2 * _ALARM_LIFT)), _MOST_WATCHED)
        """How many guarded elements one lookup can watch without their sum wrapping."""
        self._weights = 0
        self._inputs: dict[Wire, InputPort] = {}
        self._sums: dict[Wire, WireForm] = {}
        self._tables: dict[Wire, tuple[Wire, Table | None]] = {}
        self._order: list[Wire] = []
        self._outputs: list[tuple[Wire, OutputPort]] = []

    def input(self, port: InputPort, rows: Floats) -> WireForm:
        ones = np.ones(len(port.low))
        samples = np.ascontiguousarray(((rows - port.low) / port.span).T)
        wire = Wire(ones, samples, 0, ones * 2.0 ** (self.bits - INPUT_BITS))
        self._inputs[wire] = port
        return WireForm.reading(wire) * port.span + port.low

    def settled_bounds(self, form: WireForm, step_for: Callable[[Bounds], Floats]) -> Bounds:
        """Bounds that still hold once the weights are rounded for the step that they lead to."""
        low, high = least, most = form.bounds()
        slack = _SLACK * np.maximum(high - low, 1e-6 * np.maximum(np.abs(high), 1e-12))
        while True:
            low, high = np.minimum(low, least - slack), np.maximum(high, most + slack)
            step = step_for((low, high))
            least, most = (self._rounded(form * (1 / step))[0] * step).bounds()
            if (low <= least).all() and (most <= high).all():
                return low, high
            slack = slack * np.where((low <= least) & (most <= high), 1, 2)

    def sum(self, cells: WireForm) -> Wire:
        """A wire for a form that counts in cells. Only sums and lookups of it may follow."""
        self._weights += sum(matrix.nnz for matrix in cells.matrices.values())
        if self._weights > _MOST_WEIGHTS:
            raise ModelError(
                f"under TFHE the sums between lookups would have over {_MOST_WEIGHTS:,} weights, "
                "which is the limit"
            )
        rounded, units = self._rounded(cells)
        for source, unit in units.items():
            source.unit = unit
        ones = np.ones(cells.size)
        wire = Wire(ones * np.inf, rounded.samples.T, cells.depth, ones)
        self._sums[wire] = WireForm(rounded.matrices, rounded.bias)
        self._order.append(wire)
        return wire

    def lookup(self, source: Wire, table: Table, samples: Floats) -> WireForm:
        """Look `source` up in `table`. `samples` are the results on the sample rows."""
        least: Floats = np.nanmin(table.values, axis=0)
        values = table.values - least
        span = np.nanmax(values, axis=0)
        # All the values that one lookup watches have to fit in one cell together.
        with np.errstate(divide="ignore"):
            coarsest = np.where(table.guarded, 1 / (self._watched * span), np.inf)
        shifted = Table(values, np.broadcast_to(table.guarded, span.shape))
        return (
            WireForm.reading(self._table_wire(source, shifted, span, samples - least, coarsest))
            + least
        )

    def is_not_negative(self, whole: WireForm) -> Wire:
        """A bit for each whole number from `-cells` to `cells - 1`: which half it falls in."""
        source, ones = self.sum(whole + self.cells), np.ones(whole.size)
        rounded = self._sums[source].matrices
        if any(abs(whole.matrices[wire] - m).max() > 1e-6 for wire, m in rounded.items()):
            raise AssertionError("a sum of bits has been rounded")
        samples = (self.cells - 0.5 < source.samples.T).astype(np.float64)
        return self._table_wire(source, None, ones, samples, ones * np.inf)

    @property
    def lookup_wires(self) -> list[Wire]:
        return list(self._tables)

    def needed_wires(self) -> set[Wire]:
        """The wires that an output or an alarm depends on. The circuit leaves out the others."""
        needed = {wire for wire, _ in self._outputs} | set(self._guarded())
        for wire in reversed(self._order):
            if wire in needed:
                is_sum = wire in self._sums
                needed.update(self._sums[wire].matrices if is_sum else [self._tables[wire][0]])
        return needed

    def output(self, port: OutputPort, form: WireForm) -> None:
        scale = 2.0 ** (self.bits - port.bits)
        self._outputs.append((self.sum((form * (1 / port.step) - port.first) * scale), port))

    def circuit(self) -> LookupCircuit:
        needed = self.needed_wires()
        order = [wire for wire in self._order if wire in needed]
        number = {wire: at for at, wire in enumerate([*self._inputs, *order])}
        for wire in self._tables:
            wire.unit = np.nan_to_num(wire.unit)
        steps = [
            self._sum_step(self._sums[wire], number)
            if wire in self._sums
            else Lookup.of(number[self._tables[wire][0]], self._table_integers(wire))
            for wire in order
        ]
        results, alarm_bits = [number[wire] for wire, _ in self._outputs], 0
        guarded = {number[wire]: elements for wire, elements in self._guarded().items()}
        if guarded:
            alarm, alarm_bits = self._alarm(guarded, len(number))
            steps += alarm
            results.append(len(self._inputs) + len(steps) - 1)
        outputs = tuple(port for _, port in self._outputs)
        ports = Ports(tuple(self._inputs.values()), outputs, alarm_bits)
        return LookupCircuit(ports, self.bits, tuple(steps), tuple(results))

    def _guarded(self) -> dict[Wire, Indices]:
        """The elements of each lookup that may raise the alarm, where there are any."""
        return {
            wire: np.flatnonzero(table.guarded)
            for wire, (_, table) in self._tables.items()
            if table and table.guarded.any()
        }

    def _table_wire(
        self, source: Wire, table: Table | None, span: Floats, samples: Floats, coarsest: Floats
    ) -> Wire:
        unread = np.full(len(span), np.nan)
        wire = Wire(span, np.ascontiguousarray(samples.T), source.depth + 1, unread, coarsest)
        self._tables[wire] = source, table
        self._order.append(wire)
        return wire

    def _rounded(self, form: WireForm) -> tuple[WireForm, dict[Wire, Floats]]:
        """The form with weights that are whole multiples of its wires' units, and those units."""
        terms, units, bias = {}, {}, form.bias
        for wire, matrix in form.matrices.items():
            units[wire] = self._unit(wire, matrix)
            unit, terms[wire] = units[wire][matrix.indices], matrix.copy()
            terms[wire].data = np.nan_to_num(np.rint(matrix.data / unit) * unit)
            bias = bias + (matrix - terms[wire]) @ wire.mean
        return WireForm(terms, bias), units

    def _unit(self, wire: Wire, matrix: Matrix) -> Floats:
        if wire.coarsest is None:
            return wire.unit
        columns, sizes = matrix.indices, np.abs(matrix.data)
        largest, smallest = np.zeros(len(wire.span)), np.full(len(wire.span), np.inf)
        np.maximum.at(largest, columns, sizes)
        np.minimum.at(smallest, columns, np.where(sizes > 0, sizes, np.inf))
        is_new = np.isnan(wire.unit)
        with np.errstate(divide="ignore", invalid="ignore"):
            # A weight that is alone in its column moves into the table, and leaves a 1.
            exact = np.where(is_new, smallest, wire.unit)
            multiples = sizes / exact[columns]
            misfits = np.abs(multiples - np.rint(multiples)) > 1e-9
            misfits |= is_new[columns] & (multiples > max(self._largest_weight, self.cells))
            rounds = np.bincount(columns, misfits, len(largest)) > 0
            fine = (largest * wire.span).max() / self._largest_weight / wire.span
            whole = np.where(is_new & rounds, largest, exact)
            limit = np.fmin(np.where(rounds, fine, np.inf), wire.coarsest)
            parts = np.maximum(1, np.ceil(whole / limit - 1e-9))
            # A lone weight far below an older unit nearly divides it, and so can stay small.
            weight = np.ceil(largest**2 / (whole * fine))
            fitted = np.rint(weight * whole / largest)
            is_lone = rounds & (smallest == largest) & (whole / fitted <= wire.coarsest)
            unit = whole / np.where(is_lone & (fitted >= 1) & (fitted < parts), fitted, parts)
        return np.where(largest > 0, unit, wire.unit)

    def _lift(self, wire: Wire) -> Indices:
        """The constant that each of a wire's integers holds besides its value."""
        if wire not in self._tables:
            return np.zeros(len(wire.span), np.int64)
        table = self._tables[wire][1]
        return self._integers(-wire.unit / 2 if table is None else table.guarded * _ALARM_LIFT)

    def _table_integers(self, wire: Wire) -> Indices:
        table, lift = self._tables[wire][1], self._lift(wire)
        if table is None:
            return np.tile(lift, (self.cells, 1))
        entries = self._integers(np.nan_to_num(table.values) * wire.unit) + lift
        return np.where(np.isnan(table.values), 0, entries)

    def _sum_step(self, form: WireForm, number: dict[Wire, int]) -> Sum:
        terms, bias = [], self._integers(form.bias)
        for wire, matrix in form.matrices.items():
            whole = matrix.sorted_indices()
            unit = wire.unit[whole.indices]
            whole.data = np.rint(whole.data / np.where(unit > 0, unit, 1)).astype(np.int64)
            bias = bias - whole @ self._lift(wire)
            terms.append(SparseProduct.of(number[wire], whole))
        used = [term for term in terms if term.weights.any()]
        return Sum(tuple(used or terms[:1]), bias % MODULUS)

    def _alarm(self, guarded: dict[int, Indices], wire: int) -> tuple[list[Sum | Lookup], int]:
        """Steps, the first of which makes `wire`, that count the groups in which an alarm stands.

        A group's entries are subtracted from their lifts plus one cell. That leaves cell 0 or 1
        if all are in order, and each zero or negated entry adds two or four cells.
        """
        count = sum(map(len, guarded.values()))
        group = np.arange(count) // self._watched
        groups, terms = int(group[-1]) + 1, []
        bias = self._integers(1.0 + _ALARM_LIFT * np.bincount(group))
        for source, elements in guarded.items():
            entries = np.full(len(elements), -1), (group[: len(elements)], elements)
            terms.append(
                SparseProduct.of(source, sparse.csr_array(entries, (groups, elements[-1] + 1)))
            )
            group = group[len(elements) :]
        bits, is_last = (2 * groups).bit_length(), groups <= _MOST_COUNTED
        entry = 1 << (WIDTH - bits) if is_last else _ALARM_LIFT * self._cell
        calm = np.where(np.arange(self.cells) < 2, entry, 0)
        steps: list[Sum | Lookup] = [
            Sum(tuple(terms), bias),
            Lookup(wire, calm[None], np.zeros(groups, np.int64)),
        ]
        if is_last:
            total = SparseProduct.of(wire + 1, sparse.csr_array(np.full((1, groups), -1)))
            return [*steps, Sum((total,), groups * calm[:1])], bits
        later, bits = self._alarm({wire + 1: np.arange(groups)}, wire + 2)
        return steps + later, bits

    def _integers(self, cells: Floats) -> Indices:
        return np.asarray(np.rint(np.fmod(cells, 2 * self.cells) * self._cell).astype(np.int64))
