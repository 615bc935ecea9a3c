"""Moves comparisons back through scalers, imputers and encoders, onto the model's own inputs.

A feature that depends on one column of numbers crosses a threshold at a few values of that
column, which bisection finds to the last bit. One that depends on a column of categories is
compared for each category, and the answer is a sum of the client's flags.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.trees.conditions import Comparisons
from hecompile.frontend.trees.dependence import MIXED, ancestry, replay, variables_of
from hecompile.ir.affine import AffineForm
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Add, Graph, Input, Linear
from hecompile.runtime.interface.grid import Ranks, ranks_of, values_of
from hecompile.runtime.interface.head import Copy, Exclusive, Missing
from hecompile.runtime.interface.steps import Interface

BELOW = "below a threshold"
"""In an affine form, the source that has a bit for each of the `Thresholds`."""

_PROBES = 1 << 12
_PROBED_INTEGERS = 1 << 8
_MOST_CROSSINGS = 64
"""For each comparison, on average. A feature that swings more may swing between the probes."""
_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Thresholds:
    """Comparisons of the model's inputs: whether the rank of a column is below an edge."""

    columns: Indices
    """They count through all of the model's inputs."""
    edges: Ranks
    if_missing: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, which: Indices) -> "Thresholds":
        return Thresholds(self.columns[which], self.edges[which], self.if_missing[which])

    @classmethod
    def joined(cls, parts: list["Thresholds"]) -> "Thresholds":
        return cls(
            np.concatenate([part.columns for part in parts]),
            np.concatenate([part.edges for part in parts]),
            np.concatenate([part.if_missing for part in parts]),
        )

    def distinct(self) -> tuple["Thresholds", Indices]:
        """Without repeats, and where each of these is among them."""
        table = np.c_[self.columns.astype(np.uint64), self.edges, self.if_missing]
        _, first, inverse = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return self[first], inverse.ravel()


NO_THRESHOLDS = Thresholds(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, bool))


def first_columns(interface: Interface) -> dict[str, int]:
    """The number of each model input's first column."""
    starts = np.cumsum([0, *(spec.size for spec in interface.inputs)]).tolist()
    return {spec.name: start for spec, start in zip(interface.inputs, starts, strict=False)}


class Tracer:
    """Restates `Comparisons` nodes, which it must be given in the graph's order."""

    def __init__(self, graph: Graph, interface: Interface, dtype: str) -> None:
        self._graph, self._dtype = graph, dtype
        self._head = {step.name: step for step in interface.head}
        self._first = first_columns(interface)
        self._columns = sum(spec.size for spec in interface.inputs)
        self._seen = NO_THRESHOLDS
        # Each run of exclusive flags is a variable too, numbered after the columns.
        self._variables: dict[str, Indices] = {}
        runs = self._columns
        for name in graph.inputs:
            size, step = graph.nodes[name].size, self._head[name]
            if isinstance(step, Copy | Missing):
                own = step.columns if isinstance(step, Missing) else np.arange(size)
                self._variables[name] = self._first[step.source] + own
            elif isinstance(step, Exclusive):
                self._variables[name] = runs + np.arange(size) // step.width
                runs += len(step.columns)
            else:
                self._variables[name] = np.full(size, MIXED)

    def restate(
        self, source: str, comparisons: Comparisons
    ) -> tuple[Thresholds, AffineForm[str]] | None:
        """Comparisons of the node `source`, in terms of `BELOW` and of the client's flags.

        None if some element depends on more than one column.
        """
        features, picks = self._distinct_features(source)
        variables = variables_of(features, self._variables)[picks]
        if (variables == MIXED).any():
            return None
        form = self._on_flags(features, picks, variables, comparisons)
        numeric = np.flatnonzero((variables >= 0) & (variables < self._columns))
        if not len(numeric):
            return NO_THRESHOLDS, form
        columns, lanes = np.unique(variables[numeric], return_inverse=True)

        def below(rows: Floats, at: Indices | slice, which: Indices) -> NDArray[np.bool_]:
            values = self._features(features, columns, rows)
            return comparisons.below(values[at, picks[numeric[which]]], numeric[which])

        if (found := self._on_numbers(below, self._probes(features, columns), lanes)) is None:
            return None
        crossings, restated = found
        thresholds = Thresholds(columns[crossings.columns], crossings.edges, crossings.if_missing)
        self._seen = Thresholds.joined([self._seen, thresholds])
        form.bias[numeric] = 0
        return thresholds, form + restated.scattered(numeric, len(picks))

    def _distinct_features(self, name: str) -> tuple[Graph, Indices]:
        """The graph of the values that `name` only repeats, and which of them each element is."""
        match node := self._graph.nodes[name]:
            case Linear(factors=(Gather(weight=matrix),)) if not node.bias.any():
                if (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all():
                    return ancestry(self._graph, node.source), matrix.indices.astype(np.int64)
        return ancestry(self._graph, name), np.arange(node.size)

    def _on_flags(
        self, features: Graph, picks: Indices, variables: Indices, comparisons: Comparisons
    ) -> AffineForm[str]:
        """Each comparison with no flag set, plus what each flag of its variable changes."""
        steps = [s for name in features.inputs if isinstance(s := self._head[name], Exclusive)]
        rows = 1 + max((step.width for step in steps), default=0)
        inputs = {name: np.zeros((rows, features.nodes[name].size)) for name in features.inputs}
        for step in steps:
            inputs[step.name] = np.tile(np.eye(rows, step.width, k=-1), len(step.columns))
        values = replay(features, inputs, self._dtype)
        unset, matrices = comparisons(values[:1, picks])[0], {}
        for step in steps:
            runs = variables - self._variables[step.name][0]
            own = np.flatnonzero((runs >= 0) & (runs < len(step.columns)))
            answers = comparisons.below(values[1 : 1 + step.width, picks[own]], own)
            changes = sparse.coo_array(answers - unset[own])
            places = own[changes.col], runs[own[changes.col]] * step.width + changes.row
            shape = len(picks), len(step.columns) * step.width
            matrices[step.name] = sparse.csr_array((changes.data, places), shape=shape)
        return AffineForm(matrices, unset)

    def _features(self, features: Graph, columns: Indices, rows: Floats) -> Floats:
        """The features for `rows` of these columns. All other columns are zero."""
        inputs = {}
        for name in features.inputs:
            variables, step = self._variables[name], self._head[name]
            at = np.searchsorted(columns, variables).clip(max=len(columns) - 1)
            values = np.where(columns[at] == variables, rows[:, at], 0)
            if isinstance(step, Copy) and (optional := list(step.optional)):
                values[:, optional] = np.nan_to_num(values[:, optional])
            inputs[name] = np.isnan(values) * 1.0 if isinstance(step, Missing) else values
        return replay(features, inputs, self._dtype)

    def _probes(self, features: Graph, columns: Indices) -> Ranks:
        """`[probes, columns]`, ascending. Between two, a threshold is crossed once at most."""
        largest = float(np.finfo(self._dtype).max)
        ends = ranks_of(np.array([-largest, largest]), self._dtype)
        if all(isinstance(node, Input | Linear | Add) for node in features.nodes.values()):
            return np.repeat(ends[:, None], len(columns), axis=1)
        common = np.r_[ends, _dense_probes(self._dtype)]
        edges = [self._seen.edges[self._seen.columns == column] for column in columns]
        probes = np.full((len(common) + 2 * max(map(len, edges)), len(columns)), ends[1])
        for lane, own in enumerate(edges):
            listed = np.r_[common, own, own - np.uint64(1)].clip(*ends)
            probes[: len(listed), lane] = np.sort(listed)
        return probes

    def _on_numbers(
        self,
        below: Callable[[Floats, Indices | slice, Indices], NDArray[np.bool_]],
        probes: Ranks,
        lanes: Indices,
    ) -> tuple[Thresholds, AffineForm[str]] | None:
        """Where each comparison flips along its column of the `probes`, which `lanes` gives."""
        count, rows = len(lanes), values_of(probes, self._dtype)
        parts = np.array_split(np.arange(count), -(-count * len(probes) // _BLOCK_ELEMENTS))
        answers = np.hstack([below(rows, slice(None), part) for part in parts])
        owners, before = np.nonzero((answers[1:] != answers[:-1]).T)
        if len(owners) > _MOST_CROSSINGS * count:
            return None
        lane, start = lanes[owners], answers[before, owners]
        low, high, row = probes[before, lane], probes[before + 1, lane], _places_within(lane)
        rows = np.zeros((row.max(initial=0) + 1, probes.shape[1]))
        while (high - low > 1).any():
            middle = low + (high - low) // np.uint64(2)
            rows[row, lane] = values_of(middle, self._dtype)
            is_early = below(rows, row, owners) == start
            low, high = np.where(is_early, middle, low), np.where(is_early, high, middle)

        # NaN counts as above every edge, unless it belongs just below the last, or below rank 0.
        last, everyone = answers[-1], np.arange(count)
        is_odd = below(np.full_like(rows[:1], np.nan), slice(None), everyone)[0] != last
        lone = np.setdiff1d(np.flatnonzero(is_odd), owners)
        if_missing = is_odd[owners] & (np.diff(owners, append=-1) != 0)
        crossings = Thresholds.joined(
            [
                Thresholds(lane, high, if_missing),
                Thresholds(lanes[lone], np.zeros(len(lone), np.uint64), np.ones(len(lone), bool)),
            ]
        )
        signs, places = np.r_[start, ~last[lone]] * 2.0 - 1, np.arange(len(crossings))
        matrix = sparse.csr_array((signs, (np.r_[owners, lone], places)), (count, len(places)))
        return crossings, AffineForm({BELOW: matrix}, last.astype(np.float64))


@cache
def _dense_probes(dtype: str) -> Ranks:
    """Several values for each power of two, and the small integers with their neighbours."""
    largest = float(np.finfo(np.float32).max)
    low, high = ranks_of(np.array([-largest, largest]), "float32").tolist()
    spread = np.linspace(low, high, _PROBES)
    whole = ranks_of(np.arange(-_PROBED_INTEGERS, _PROBED_INTEGERS + 1.0), dtype)
    others = ranks_of(values_of(spread.astype(np.uint64), "float32"), dtype)
    return np.concatenate([others, whole - np.uint64(1), whole, whole + np.uint64(1)])


def _places_within(groups: Indices) -> Indices:
    """How many earlier elements are of each element's group."""
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), np.int64)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places
