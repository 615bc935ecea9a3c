"""Hand the comparisons to the client, without telling it the thresholds.

The client reports which cell of a uniform grid each feature falls in, as flags. A threshold moves
to an edge of its cell, and a condition becomes a sum of a few flags, chosen by the server.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Final

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Arrays, Floats, Indices, Values
from hecompile.frontend.trees.conditions import Conditions
from hecompile.frontend.trees.features import Features, Reading, likely_value, trace
from hecompile.ir.factors import Gather, Matrix
from hecompile.ir.graph import Add, Function, Graph, Input, Linear, Multiply, Node
from hecompile.ir.rewrite import fresh_name
from hecompile.runtime.interface.grid import Compare
from hecompile.runtime.interface.head import Copy, HeadStep

if TYPE_CHECKING:
    from hecompile.frontend.importer import Imported

_GRIDS = ((16, 2), (32, 2), (64, 2), (32, 3), (32, 4), (64, 4))
"""The base and the digits of a cell's number. Each digit after the first costs a product."""
_MOST_FLAGS = 1 << 14
"""While a batch takes no more flags than this, the number goes as one digit."""
_MANY_THRESHOLDS = 8
_UNBOUNDED = 1e30
_SIDES: Final = ("left", "right")


def refinements(
    imported: "Imported", batch_size: int = 1, rows: Arrays | None = None
) -> Iterator[tuple["Imported", str]]:
    """The model on ever finer grids, each with a description. Without trees, only the model.

    `rows`, by model input, only decide which edge of its cell a threshold moves to.
    Trees that read anything but single, perhaps scaled, inputs keep their comparisons as functions.
    """
    traced = {
        name: features
        for name, node in imported.graph.nodes.items()
        if isinstance(node, Function) and isinstance(node.function, Conditions)
        if (features := trace(imported.graph, imported.interface, node.source, node.function))
    }
    if not traced:
        yield imported, ""
        return
    columns = sum(len(np.unique(r.columns)) for f in traced.values() for r in f.readings)
    flat = {
        spec.name: np.asarray(rows[spec.name] if rows else [], np.float64).reshape(-1, spec.size)
        for spec in imported.interface.inputs
    }
    for base, digits in _GRIDS:
        levels = base**digits
        is_short = levels * columns * batch_size <= _MOST_FLAGS
        rewrite = _Rewrite(imported, traced, flat, *((levels, 1) if is_short else (base, digits)))
        yield rewrite.result(), f"{levels:,} levels a feature"


class _Rewrite:
    def __init__(
        self,
        imported: "Imported",
        traced: dict[str, Features],
        rows: Values,
        base: int,
        digits: int,
    ) -> None:
        self.imported, self.traced, self.rows = imported, traced, rows
        self.base, self.digits = base, digits
        self.nodes: dict[str, Node] = {}
        self.grids: dict[str, Compare] = {}
        self.origin: tuple[str, ...] = ()
        interface = imported.interface
        self.with_gaps = {spec.name for spec in interface.inputs if spec.missing} | {
            reading.source
            for f in traced.values()
            if f.has_missing_branch
            for reading in f.readings
        }

    def result(self) -> "Imported":
        graph, interface = self.imported.graph, self.imported.interface
        for spec in interface.inputs:
            self._add_grid(spec.name)
        for name, node in graph.nodes.items():
            if name in self.traced:
                self.origin = node.origin
                node = Linear(
                    self._conditions(self.traced[name]),
                    (),
                    np.zeros(node.size),
                    shape=node.shape,
                    origin=node.origin,
                )
            self.nodes[name] = node
        pruned = Graph(self.nodes, graph.outputs).pruned()
        uses = pruned.use_counts()
        steps: list[HeadStep] = [*interface.head, *self.grids.values()]
        head = tuple(step for step in steps if uses[step.name])
        # A NaN is let through only if nothing but trees reads the input.
        gaps = self.with_gaps - {step.source for step in head if isinstance(step, Copy)}
        inputs = tuple(replace(s, missing=s.missing or s.name in gaps) for s in interface.inputs)
        return replace(
            self.imported,
            graph=Graph({name: n for name, n in pruned.nodes.items() if uses[name]}, graph.outputs),
            interface=replace(interface, inputs=inputs, head=head),
        )

    def _add_grid(self, source: str) -> None:
        readings = [r for f in self.traced.values() for r in f.readings if r.source == source]
        if not readings:
            return
        columns = np.unique(np.concatenate([r.columns for r in readings]))
        owners = np.concatenate([r.cut_columns for r in readings])
        values = np.concatenate([r.conditions.cuts[0] for r in readings])
        order = np.argsort(owners)
        by_column = np.split(values[order], np.searchsorted(owners[order], columns[1:]))
        start, end = np.transpose([_span(thresholds) for thresholds in by_column])
        name, levels = self._fresh(f"{source}.grid"), self.base**self.digits
        step = (end - start) / levels
        self.grids[source] = Compare(name, source, columns, start, step, self.base, self.digits)
        self.nodes[name] = Input(shape=(len(columns), self.digits, self.base))

    def _conditions(self, features: Features) -> str:
        terms, bias = list(features.flags.items()), features.bias.copy()
        for reading in features.readings:
            grid, conditions = self.grids[reading.source], reading.conditions
            places = Gather.select(reading.places, len(bias)).weight.T
            last, missing = conditions.ends
            missing = missing if reading.source in self.with_gaps else last
            bias += places @ missing
            present = self._flags(grid, reading.columns, 0, np.full(len(last), self.base))
            direct = sparse.diags_array(last - missing) @ present

            edges = _edges(grid, reading, self.rows[reading.source])
            distinct, edge = np.unique(
                np.c_[reading.cut_columns, edges], axis=0, return_inverse=True
            )
            signs = conditions.signs @ Gather.select(edge, len(distinct)).weight
            coarse, finer = self._below(grid, distinct[:, 0], distinct[:, 1], 0)
            terms.append((grid.name, places @ (direct + signs @ coarse)))
            if finer:
                terms.append((finer, places @ signs))
        return self._sum(terms, bias)

    def _below(
        self, grid: Compare, columns: Indices, edges: Indices, digit: int
    ) -> tuple[Matrix, str | None]:
        """Whether the cell's number, from `digit` on, is below `edges`: flags, plus a node.

        It is if this digit is lower, or if it is the same and the following ones are lower.
        """
        own, rest = np.divmod(edges, self.base ** (self.digits - digit - 1))
        lower = self._flags(grid, columns, digit, own)
        if digit + 1 == self.digits:
            return lower, None
        same = self._flags(grid, columns, digit, np.minimum(own + 1, self.base)) - lower
        following, finer = self._below(grid, columns, rest, digit + 1)
        terms = [(grid.name, following)]
        if finer:
            terms.append((finer, sparse.eye_array(len(edges))))
        zeros = np.zeros(len(edges))
        left, right = self._sum([(grid.name, same)], zeros), self._sum(terms, zeros)
        return lower, self._add(Multiply(left, right, True, shape=zeros.shape, origin=self.origin))

    def _flags(self, grid: Compare, columns: Indices, digit: int, limits: Indices) -> Matrix:
        """Selects the flags that say whether the digit of each column is below its limit."""
        first = (np.searchsorted(grid.columns, columns) * self.digits + digit) * self.base
        chosen = np.where(limits > 0, first + limits - 1, -1)
        return Gather.select(chosen, self.nodes[grid.name].size).weight

    def _sum(self, terms: list[tuple[str, Matrix]], bias: Floats) -> str:
        total = ""
        for source, matrix in terms:
            factors = (Gather(sparse.csr_array(matrix)),)
            part = self._add(
                Linear(source, factors, bias * (not total), shape=bias.shape, origin=self.origin)
            )
            total = (
                self._add(Add(total, part, shape=bias.shape, origin=self.origin)) if total else part
            )
        return total

    def _add(self, node: Node) -> str:
        self.nodes[name := self._fresh(type(node).__name__.lower())] = node
        return name

    def _fresh(self, stem: str) -> str:
        return fresh_name(stem, self.nodes, self.imported.graph.nodes)


def _span(thresholds: Floats) -> tuple[float, float]:
    """Round numbers on either side of the thresholds, too coarse to give any of them away."""
    known = np.unique(thresholds[np.abs(thresholds) < _UNBOUNDED])
    if not len(known):
        return -1.0, 1.0
    width = np.ptp(known)
    width = width / 2 if len(known) >= _MANY_THRESHOLDS else max(width, np.abs(known).max())
    # LightGBM writes zero as 1e-35.
    unit = 2.0 ** np.ceil(np.log2(width)) / 2 if width > 1 / _UNBOUNDED else 0.5
    start, end = np.floor(known[0] / unit - 1 / 16), np.ceil(known[-1] / unit + 1 / 16)
    return float(start * unit), float(end * unit)


def _edges(grid: Compare, reading: Reading, rows: Floats) -> Indices:
    """For each cut, the first cell above it.

    The cut's own cell goes to the side that most of the `rows` in it are on, and failing that to
    the side of the threshold itself: for `x <= t` that is often a midpoint which data also hits.
    """
    (values, closed), levels = reading.conditions.cuts, grid.base**grid.digits
    at = np.searchsorted(grid.columns, reading.cut_columns)
    cells = grid.cells(values, at)
    votes = closed * (np.array([likely_value(value) for value in values]) <= values) - 0.5
    order = np.lexsort((closed, values, at))
    for cuts in np.split(order, np.flatnonzero(np.diff(at[order])) + 1) if len(at) else ():
        seen = np.sort(rows[:, grid.columns[at[cuts[0]]]].astype(np.float32)).astype(np.float64)
        seen_cells = grid.cells(seen, at[cuts[:1]])
        under, up_to = (np.searchsorted(seen, values[cuts], side) for side in _SIDES)
        first, end = (np.searchsorted(seen_cells, cells[cuts], side) for side in _SIDES)
        votes[cuts] += 2 * np.where(closed[cuts], up_to, under) - first - end
    edges = cells.astype(np.int64) + (votes > 0)
    edges = np.where(np.abs(values) < _UNBOUNDED, edges, np.where(values > 0, levels, 0))
    # Cuts within one cell have to stay in order, or an interval between two would count as -1.
    offsets = at * (levels + 1)
    edges[order] = np.maximum.accumulate((edges + offsets)[order]) - offsets[order]
    return edges
