"""The ranges and the allowed error of a graph, from its sample rows."""

from collections.abc import Mapping

import numpy as np

from hecompile.analysis.accuracy import FAR
from hecompile.analysis.ranges import interval_bounds, observed_bounds
from hecompile.backends.target import Target
from hecompile.circuits.ckks.instructions import Circuit
from hecompile.circuits.ckks.simulator import simulate
from hecompile.common.arrays import Floats, Indices
from hecompile.errors import ModelError
from hecompile.ir.graph import Graph, Polynomial
from hecompile.ir.interpreter import evaluate
from hecompile.ir.rewrite import elements, take

SAMPLE_ELEMENTS = 1 << 25
"""About how many values one look at the sample rows may compute."""
_OUTLIERS = 3


class Study:
    """What the sample rows say about a graph."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        total = len(next(iter(target.samples.values())))
        rows = take(
            target.samples, np.arange(min(total, max(128, 4 * SAMPLE_ELEMENTS // elements(graph))))
        )
        outputs = evaluate(graph, rows)
        peaks = {name: np.abs(values).max(axis=1) for name, values in outputs.items()}
        # A rare row that explodes should not set the ranges for all the others.
        tame = [p <= 100 * np.nanquantile(p, 0.9, method="lower") for p in peaks.values()]
        kept = np.flatnonzero(np.all([*tame, *map(np.isfinite, peaks.values())], axis=0))
        if not len(kept):
            raise ModelError("the model's outputs overflow on every sample row")
        self.rows, self.outputs = take(rows, kept), take(outputs, kept)
        self.peaks = take(peaks, kept)
        bounds = {**observed_bounds(graph, self.rows), **target.bounds}
        self.sizes = {
            name: np.broadcast_to(np.maximum(-low, high), graph.nodes[name].size)
            for name, (low, high) in bounds.items()
        }
        self.allowances = {name: target.precision * self._largest(name) for name in outputs}
        for name, columns in target.allowances.items():
            self.allowances[name] = np.full(len(kept), 5 * np.min(columns))

    def _largest(self, name: str) -> Floats:
        """For each row, the largest output to expect in a batch that holds it."""
        peaks, batch = self.peaks[name], self.target.batch_size
        # The sample's few largest may be outliers that a batch lacks.
        share = max(0.5, 1 - _OUTLIERS / min(batch, len(peaks)))
        # Real rows may all give smaller outputs than the wildest of the made-up ones.
        share = min(share, 1 if self.target.calibrated else 0.6)
        others = min(np.quantile(peaks, share), 16 * np.median(peaks))
        return np.maximum(peaks, others or peaks.max() or 1)

    def limits(self) -> dict[str, float]:
        if proven := self.target.proven:
            outputs = self.graph.outputs.items()
            return {n: 1.01 * float(np.abs(proven[node]).max()) + 1e-3 for n, node in outputs}
        limits = {name: FAR * float(peaks.max() or 1) for name, peaks in self.peaks.items()}
        is_fitted = any(isinstance(node, Polynomial) for node in self.graph.nodes.values())
        if self.target.calibrated or is_fitted:
            return limits
        proven = interval_bounds(self.graph, self.target.bounds)
        for name, node in self.graph.outputs.items():
            bound = 1.01 * float(np.abs(proven[node]).max()) + self.allowances[name].max()
            limits[name] = min(bound, 2**4 * limits[name])
        return limits

    def fillers(self, limits: Mapping[str, float]) -> dict[str, Floats]:
        """A row that differs from the real ones makes their overflow show, if it is tame."""
        sizes = {name: self.graph.nodes[name].size for name in self.graph.inputs}
        row = {
            name: np.clip(np.zeros(size), *self.target.bounds[name]) for name, size in sizes.items()
        }
        outputs = evaluate(self.graph, {name: values[None] for name, values in row.items()})
        return row if all((np.abs(outputs[n]) <= limits[n]).all() for n in limits) else {}

    def hardest(self, count: int) -> Indices:
        """Half the rows with the largest outputs, and half as they come."""
        hardness = np.max(
            [peaks / self.allowances[n].min() for n, peaks in self.peaks.items()], axis=0
        )
        return np.union1d(
            np.argsort(-hardness)[: count // 2], np.arange(min(count // 2, len(hardness)))
        )

    def excess(self, circuit: Circuit) -> float:
        """The simulated error, in allowances."""
        slots = sum(s.result.count * s.result.period for s in circuit.main.instructions)
        rows = self.hardest(int(np.clip(SAMPLE_ELEMENTS // slots, 32, 1024)))
        simulated = simulate(circuit, take(self.rows, rows))
        errors = [
            np.max(np.abs(simulated[n] - self.outputs[n][rows]) / a[rows, None])
            for n, a in self.allowances.items()
        ]
        return float(np.nan_to_num(np.max(errors), nan=2.0**4))
