"""From a graph to the cheapest TFHE circuit that keeps the promise and fits in memory."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from hecompile.analysis.accuracy import Judge
from hecompile.backends.target import Lowered, Target
from hecompile.backends.tfhe.costs import CountedCircuit, figures
from hecompile.backends.tfhe.exact.translate import exact_circuit
from hecompile.backends.tfhe.search import Search, Trial
from hecompile.circuits.tfhe.instructions import LookupCircuit
from hecompile.circuits.tfhe.native import SECURITY_BITS, Compiled, Worker, require_concrete
from hecompile.circuits.tfhe.parameters import Parameters
from hecompile.circuits.tfhe.simulator import simulate
from hecompile.common.progress import announce
from hecompile.errors import AccuracyError, Error, ModelError, OptionError, ResourceError
from hecompile.ir.graph import Graph, Maximum
from hecompile.passes.order_pooling import order_pooling
from hecompile.runtime.formats.records import restore, store
from hecompile.runtime.interface.directions import Direction
from hecompile.runtime.interface.documents import TokenCounts
from hecompile.runtime.interface.head import Copy
from hecompile.runtime.interface.logarithms import Logarithm
from hecompile.runtime.interface.steps import Interface
from hecompile.runtime.schemes.tfhe import ClientRecord, ServerRecord

_Build = Callable[[LookupCircuit], Compiled]

_FEW_LEVELS = 2
"""With fewer, a lookup leaves too much noise for any useful weights."""


def lower(graph: Graph, target: Target, judge: Judge) -> Lowered:
    if target.security > SECURITY_BITS:
        raise OptionError(
            f"Concrete has TFHE parameters for {SECURITY_BITS} bits of security, not for "
            f"{target.security}"
        )
    require_concrete()
    maxima = (name for name, node in graph.nodes.items() if isinstance(node, Maximum))
    graph = order_pooling(graph, dict.fromkeys(maxima, True))
    worker = Worker()
    build = partial(_compiled, worker, target)
    try:
        exact = _sends_whole_numbers(judge.meaning.interface) and exact_circuit(
            graph, target.bounds
        )
        if exact and judge.measure(simulate(exact.circuit, judge.inputs)).passes:
            with suppress(ModelError):  # Its weights may multiply the noise too much.
                return _lowered(exact, build(exact.circuit), target)
        return _cheapest(Search(graph, target, judge), build, target)
    finally:
        worker.stop()


def _compiled(worker: Worker, target: Target, circuit: LookupCircuit) -> Compiled:
    """With the keys of the earlier program, if there is one and they will do."""
    if target.earlier:
        with suppress(ModelError):
            return worker.compile(circuit, like=restore(ClientRecord, target.earlier).description)
    return worker.compile(circuit)


def _sends_whole_numbers(interface: Interface) -> bool:
    """Whether every value that the client encrypts is whole. It refuses fractions for integers."""
    integers = {spec.name for spec in interface.inputs if np.dtype(spec.dtype).kind in "biu"}
    return all(
        step.source in integers
        if isinstance(step, Copy)
        else not isinstance(step, Direction | Logarithm | TokenCounts)
        for step in interface.head
    )


def _cheapest(search: Search, build: _Build, target: Target) -> Lowered:
    obstacle: Error | None = None
    for trial in search.accurate():
        try:
            return _lowered(*_with_narrow_weights(search, build, trial), target)
        except (ModelError, ResourceError) as error:
            # More lookups of fewer bits take longer, but need smaller keys.
            obstacle, search.most_bits = error, trial.discretized.circuit.lookup_bits - 1
    refusal = obstacle or AccuracyError(search.shortfall())
    remedies = [f"  {remedy}" for remedy in _remedies(search, build, target)]
    raise type(refusal)("\n".join([str(refusal), *["What to try:"] * bool(remedies), *remedies]))


def _remedies(search: Search, build: _Build, target: Target) -> Iterator[str]:
    """A tolerance is named only if a circuit that meets it has been built, and fits."""
    if not target.calibrated:
        yield "--calibration with real rows, so that the tables go where the values lie"
    elif search.best.accuracy.diverges_often:
        yield "more calibration rows: some of the held-out ones fell outside the tables"
    for tolerance, trial in search.reachable():
        with suppress(ModelError, ResourceError):
            _lowered(trial.discretized, build(trial.discretized.circuit), target)
            yield f"--tolerance {tolerance:g}"
            return


def _with_narrow_weights(
    search: Search, build: _Build, trial: Trial
) -> tuple[CountedCircuit, Compiled]:
    """Smaller weights multiply the noise less, which now and then buys cheaper parameters."""
    announce("Choosing TFHE parameters")
    best = trial.discretized
    compiled = build(best.circuit)
    if Parameters(compiled.description).summary().get("decomposition_levels", 0) <= _FEW_LEVELS:
        return best, compiled
    for fewer in (2, 1):
        bits = best.resolution.weight_bits - fewer
        narrower = search.trial(replace(best.resolution, weight_bits=bits))
        if narrower.accuracy.passes:
            cheaper = build(narrower.discretized.circuit)
            pays = cheaper.operations < 0.9 * compiled.operations
            return (narrower.discretized, cheaper) if pays else (best, compiled)
    return best, compiled


def _lowered(counted: CountedCircuit, compiled: Compiled, target: Target) -> Lowered:
    costs, allowed = figures(counted, compiled, target.batch_size), target.allowed_bytes
    if (needed := costs.estimated_memory_bytes) > allowed:
        raise ResourceError(
            f"the TFHE circuit that meets the tolerance, with lookups of "
            f"{counted.circuit.lookup_bits} bits, needs {needed / 1e9:.2f} GB of memory, and "
            f"{allowed / 1e9:.2f} GB are allowed; if the server has that much, say so with --memory"
        )
    server = ServerRecord(counted.circuit, compiled.description)
    return Lowered("tfhe", store(ClientRecord.of(server)), store(server), costs)
