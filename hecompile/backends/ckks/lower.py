"""Graph to CKKS circuit: plan it from a model of the noise, then check it in the simulator."""

from collections.abc import Mapping
from math import log2

import numpy as np
import psutil

from hecompile.backends.ckks import maps, sensitivity
from hecompile.backends.ckks.plan import Brief, Estimate
from hecompile.backends.ckks.search import Search
from hecompile.backends.ckks.translate import translate
from hecompile.backends.target import Lowered, Target
from hecompile.errors import ModelError, ResourceError
from hecompile.ir.graph import Graph, Linear, Polynomial
from hecompile.ir.interpreter import evaluate
from hecompile.passes.ranges import interval_bounds, observed_bounds
from hecompile.runtime.arrays import Floats, Indices, Values
from hecompile.runtime.ckks.ports import OVERFLOW
from hecompile.runtime.ckks.simulator import simulate
from hecompile.runtime.progress import announce
from hecompile.runtime.records import store

_GROWTHS = (np.inf, 1.5)  # fuse every chain of linear maps, or split those that would swell
_SIGMAS = 1.3  # on the worst sample row, whose gain is itself well above the usual
_FAR = 8  # an output this many times the largest in calibration has diverged
_SPARE_BITS = 2  # beyond the bound that decryption refuses
_SAMPLE_ELEMENTS = 1 << 25
_ATTEMPTS = 4


def _some(rows: Values, indices: Indices) -> Values:
    return {name: values[indices] for name, values in rows.items()}


class Study:
    """What the sample rows say about a graph."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        elements = sum(node.size for node in graph.nodes.values())
        total = len(next(iter(target.samples.values())))
        rows = _some(
            target.samples, np.arange(min(total, max(128, 4 * _SAMPLE_ELEMENTS // elements)))
        )
        outputs = evaluate(graph, rows)
        peaks = {name: np.abs(values).max(axis=1) for name, values in outputs.items()}
        # A rare row that explodes should not set the ranges for all the others.
        tame = [p <= 100 * np.nanquantile(p, 0.9, method="lower") for p in peaks.values()]
        kept = np.flatnonzero(np.all([*tame, *map(np.isfinite, peaks.values())], axis=0))
        if not len(kept):
            raise ModelError("the model's outputs overflow on every sample row")
        self.rows, self.outputs = _some(rows, kept), _some(outputs, kept)
        self.peaks = _some(peaks, kept)
        bounds = {**observed_bounds(graph, self.rows), **target.bounds}
        self.sizes = {
            name: np.broadcast_to(np.maximum(-low, high), graph.nodes[name].size)
            for name, (low, high) in bounds.items()
        }
        self.allowances = {name: target.precision * self._largest(name) for name in outputs}

    def _largest(self, name: str) -> Floats:
        """For each row, the largest output to expect in a batch that holds it."""
        peaks, batch = self.peaks[name], self.target.batch_size if self.target.calibrated else 1
        others = min(np.quantile(peaks, batch / (batch + 1)), 16 * np.median(peaks))
        return np.maximum(peaks, others or peaks.max() or 1)

    def limits(self) -> dict[str, float]:
        limits = {name: _FAR * float(peaks.max() or 1) for name, peaks in self.peaks.items()}
        is_fitted = any(isinstance(node, Polynomial) for node in self.graph.nodes.values())
        if self.target.calibrated or is_fitted:
            return limits
        proven = interval_bounds(self.graph, self.target.bounds)
        for name, node in self.graph.outputs.items():
            bound = 1.01 * float(np.abs(proven[node]).max()) + self.allowances[name].max()
            limits[name] = min(bound, 2**6 * limits[name])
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

    def excess(self, estimate: Estimate) -> float:
        """The simulated error, in allowances."""
        slots = sum(s.result.count * s.result.period for s in estimate.circuit.main.instructions)
        rows = self.hardest(int(np.clip(_SAMPLE_ELEMENTS // slots, 32, 1024)))
        simulated = simulate(estimate.circuit, _some(self.rows, rows))
        errors = [
            np.max(np.abs(simulated[n] - self.outputs[n][rows]) / a[rows, None])
            for n, a in self.allowances.items()
        ]
        return float(np.nan_to_num(np.max(errors), nan=2.0**4))


def searches(study: Study) -> list[Search]:
    """One for each distinct way to fuse the graph's linear maps."""
    graph, target, limits = study.graph, study.target, study.limits()
    memory = target.memory_bytes or psutil.virtual_memory().total * 3 // 5
    options = (target.batch_size, target.security, memory, target.public_key)
    brief = Brief(*options, limits, study.fillers(limits))
    chains = [
        node.factors for node in graph.nodes.values() if isinstance(node, Linear) and node.factors
    ]
    found = []
    for growth in {sum(len(maps.split(c, g)) for c in chains): g for g in _GROWTHS[::-1]}.values():
        network = translate(graph, study.sizes, growth)
        elements = sum(operation.size for operation in network.operations)
        rows = study.hardest(int(np.clip(_SAMPLE_ELEMENTS // elements, 8, 128)))
        gains = sensitivity.gains(network, _some(study.rows, rows), _some(study.allowances, rows))
        largest = max(limits[name] / held.unit.min() for name, held in network.outputs.items())
        found.append(Search(brief, network, gains, log2(largest / OVERFLOW) + _SPARE_BITS))
    return found


def lower(graph: Graph, target: Target) -> Lowered:
    announce("Choosing parameters")
    study = Study(graph.pruned(), target)
    options, margin, previous = searches(study), log2(_SIGMAS), np.inf
    for _ in range(_ATTEMPTS):
        announce("Choosing parameters")
        plans = [(search.rank(plan), plan) for search in options if (plan := search.best(margin))]
        if not plans:
            raise ModelError(
                f"no CKKS parameters with {target.security}-bit security have the depth and "
                "precision that this model needs; try a lower --security, a larger --tolerance "
                "or --backend tfhe"
            )
        (shortfall, _), plan = min(plans, key=lambda pair: pair[0])
        if shortfall:
            raise ResourceError(
                f"the smallest program for this model needs {shortfall / 1e9:.1f} GB of memory, "
                f"and {plan.brief.memory_bytes / 1e9:.1f} GB are allowed; use a smaller "
                "--batch-size, or pass --memory if the server is larger than this machine"
            )
        estimate = plan.build(sketch=False)
        # Other rows than these, and more of them, will stray somewhat further.
        excess = study.excess(estimate) / (0.7 if plan.rows == plan.ladder.ring.slots else 0.5)
        # More bits stop helping once a bootstrap's own noise is the larger part.
        if excess <= 1 or (plan.bootstrapper and excess > previous / 1.5):
            break
        margin, previous = margin + log2(excess) + 0.25, excess
    else:
        raise ModelError(
            "encryption noise could not be kept small enough for this model; its outputs may "
            "be tiny differences of large values"
        )
    circuit = estimate.circuit
    return Lowered("ckks", store(circuit.parameters), store(circuit), estimate.figures)
