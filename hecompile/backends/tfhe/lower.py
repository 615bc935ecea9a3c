"""From a graph to the cheapest TFHE circuit that meets the tolerance."""

from dataclasses import replace

from hecompile.analysis.accuracy import Accuracy, Judge
from hecompile.backends.target import Figures, LayerCost, Lowered, Target
from hecompile.backends.tfhe.quantize import Quantized, is_bit_product, quantize
from hecompile.backends.tfhe.tables import Widths
from hecompile.circuits.tfhe import native
from hecompile.circuits.tfhe.instructions import Circuit, Sum
from hecompile.circuits.tfhe.parameters import Parameters
from hecompile.circuits.tfhe.simulator import simulate
from hecompile.common.progress import announce
from hecompile.errors import AccuracyError, ModelError, OptionError, ResourceError
from hecompile.ir.graph import Add, Graph, Input, Linear, Maximum, Node
from hecompile.ir.rewrite import elements, take
from hecompile.passes.order_pooling import order_pooling
from hecompile.runtime.formats.records import store
from hecompile.runtime.schemes.tfhe import SEEDED_BYTES, ClientRecord, ServerRecord, memory_bytes

_LOOKUP_COST = {3: 0.7, 4: 1, 5: 2.3, 6: 5.4, 7: 13, 8: 32}
_EXTRA_LOOKUPS = ((0, 0), (1, 0), (1, 0.25), (1, 0.5), (1, 1), (2, 0), (4, 0))
"""Coarse lookups, and the share of staggered ones."""
_EXACT_WEIGHT_BITS = (7, 10, 13)
_MOST_CAUTION = 8
_FEW_LEVELS = 2
"""With fewer, a lookup leaves too much noise for any useful weights."""
_NARROWING_LOSS = 0.3
"""The share of the tolerance that narrower weights may use up."""
_MOST_LOOKUPS = 100_000
_SAMPLE_ELEMENTS, _FEWEST_ROWS = 1 << 24, 256
# Measured on one core of an AMD EPYC (Zen 3).
_SECONDS_PER_OPERATION = 1.85e-10  # as Concrete counts them
_SECONDS_PER_KEY_BYTE = 1e-9
_SECONDS_PER_INPUT_BYTE = 2e-8
_SECONDS_PER_PRODUCT_BYTE = 1e-10


def lower(graph: Graph, target: Target, judge: Judge) -> Lowered:
    if target.security > native.SECURITY_BITS:
        raise OptionError(
            f"Concrete has TFHE parameters for {native.SECURITY_BITS} bits of security, not for "
            f"{target.security}; use --security {native.SECURITY_BITS} or --backend ckks"
        )
    native.concrete()
    maxima = (name for name, node in graph.nodes.items() if isinstance(node, Maximum))
    graph = order_pooling(graph, dict.fromkeys(maxima, True))
    _check_size(graph)
    rows = slice(max(_FEWEST_ROWS, _SAMPLE_ELEMENTS // elements(graph)))
    target = replace(target, samples=take(target.samples, rows))
    quantized, compiled = _narrow_weights(graph, target, judge, *_search(graph, target, judge))

    circuit = quantized.circuit
    figures = _figures(quantized, compiled, target.batch_size)
    allowed = target.allowed_bytes
    if figures.estimated_memory_bytes > allowed:
        raise ResourceError(
            f"lookups of {circuit.lookup_bits} bits need "
            f"{figures.estimated_memory_bytes / 1e9:.1f} GB of memory, and {allowed / 1e9:.1f} GB "
            "are allowed; raise --tolerance, or use --backend ckks"
        )
    server = ServerRecord(circuit, compiled.description)
    return Lowered("tfhe", store(ClientRecord.of(server)), store(server), figures)


def _search(graph: Graph, target: Target, judge: Judge) -> tuple[Quantized, float]:
    tried: list[tuple[Accuracy, Widths]] = []
    caution, useless = 1.0, set()
    for widths in _candidates(graph):
        bits, coarse = widths.lookup_bits, widths.coarse_lookups
        if any((bits, fewer) in useless for fewer in range(coarse)):
            continue
        announce(f"Trying lookups of {bits} bits")
        while True:
            quantized = quantize(graph, target, replace(widths, caution=caution))
            accuracy = _measure(quantized, judge)
            if accuracy.passes or _is_clearly_within(accuracy, judge.tolerance):
                return quantized, accuracy.excess
            tried.append((accuracy, widths))
            if not accuracy.diverges_often or caution >= _MOST_CAUTION:
                break
            caution *= 1.5
        if quantized.coarse_lookups < coarse:
            useless.add((bits, coarse))
    best, widths = min(tried, key=lambda pair: pair[0].excess)
    advice = "more calibration rows" if target.calibrated else "--calibration with typical rows"
    raise AccuracyError(
        f"no TFHE circuit meets the tolerance of {judge.tolerance:g}: the best, with lookups of "
        f"{widths.lookup_bits} bits, has {best}. Try {advice}, a larger --tolerance, or "
        "--backend ckks"
    )


def _is_clearly_within(accuracy: Accuracy, tolerance: float) -> bool:
    """Whether many rows show far fewer changes than allowed, and the forecast only just misses.

    The forecast leans high, and each step of the search costs seconds for every row.
    """
    if accuracy.changed is None or accuracy.rows * tolerance < 10:
        return False
    is_low = accuracy.changed <= tolerance / 3 and accuracy.measured_excess <= 0.8
    return is_low and accuracy.excess <= 1.5


def _narrow_weights(
    graph: Graph, target: Target, judge: Judge, best: Quantized, excess: float
) -> tuple[Quantized, native.Compiled]:
    """Smaller weights multiply the noise less, which now and then buys cheaper parameters."""
    announce("Choosing TFHE parameters")
    compiled = native.compile_circuit(best.circuit)
    if Parameters(compiled.description).summary().get("decomposition_levels", 0) <= _FEW_LEVELS:
        return best, compiled
    for fewer in (2, 1):
        widths = replace(best.widths, weight_bits=best.widths.weight_bits - fewer)
        narrower = quantize(graph, target, widths)
        if _measure(narrower, judge).excess <= min(1, excess + _NARROWING_LOSS):
            cheaper = native.compile_circuit(narrower.circuit)
            pays = cheaper.feedback.complexity < 0.9 * compiled.feedback.complexity
            return (narrower, cheaper) if pays else (best, compiled)
    return best, compiled


def _measure(quantized: Quantized, judge: Judge) -> Accuracy:
    return judge.measure(simulate(quantized.circuit, judge.inputs))


def _check_size(graph: Graph) -> None:
    least = sum(
        node.size * (node.windows.shape[1] - 1 if isinstance(node, Maximum) else 1)
        for node in graph.nodes.values()
        if _is_tabulated(node)
    )
    if least > _MOST_LOOKUPS:
        raise ModelError(
            f"one row would take over {least:,} lookups, and the limit is {_MOST_LOOKUPS:,}; use "
            "--backend ckks"
        )


def _is_tabulated(node: Node) -> bool:
    return not (isinstance(node, Input | Linear | Add) or is_bit_product(node))


def _candidates(graph: Graph) -> list[Widths]:
    """From the cheapest up."""
    if any(map(_is_tabulated, graph.nodes.values())):
        return sorted(
            (
                Widths(bits, bits + 2, *extra)
                for bits in _LOOKUP_COST
                # Below four bits, lookups hardly get cheaper.
                for extra in _EXTRA_LOOKUPS[: None if bits >= 4 else 1]
            ),
            key=lambda w: _LOOKUP_COST[w.lookup_bits] * (1 + w.coarse_lookups + w.staggered),
        )
    factors: dict[str, int] = {}
    for name, node in graph.nodes.items():
        if is_bit_product(node):
            factors[name] = sum(factors.get(source, 1) for source in node.sources)
    bits = min(max((max(factors.values(), default=1) - 1).bit_length(), 2), 4)
    return [Widths(bits, weight_bits) for weight_bits in _EXACT_WEIGHT_BITS]


def _figures(quantized: Quantized, compiled: native.Compiled, rows: int) -> Figures:
    circuit, parameters = quantized.circuit, Parameters(compiled.description)
    each = _SECONDS_PER_OPERATION * compiled.feedback.complexity / max(circuit.lookups, 1)
    seconds = each * circuit.lookups + _other_seconds(circuit, parameters)
    layers = (
        LayerCost(name, quantized.depth[name], rows * each * count)
        for name, count in quantized.lookups.items()
    )
    return Figures(
        depth=quantized.longest_chain,
        request_bytes=rows * SEEDED_BYTES * sum(len(port.low) for port in circuit.ports.entries),
        response_bytes=rows * sum(parameters.output_bytes),
        evaluation_key_bytes=parameters.key_bytes,
        estimated_seconds=rows * seconds,
        estimated_memory_bytes=memory_bytes(circuit, parameters),
        layers=tuple(layers),
        parameters={
            "lookups": circuit.lookups,
            "lookup_bits": circuit.lookup_bits,
            "weight_bits": quantized.widths.weight_bits,
            "failure_probability": compiled.feedback.p_error,
            **parameters.summary(),
        },
    )


def _other_seconds(circuit: Circuit, parameters: Parameters) -> float:
    """Transforming the keys, expanding the inputs, and the sums."""
    sums = (step for step in circuit.steps if isinstance(step, Sum))
    products = sum(len(term.weights) for step in sums for term in step.terms)
    inputs = sum(map(len, circuit.read_elements))
    for_each_byte = _SECONDS_PER_INPUT_BYTE * inputs + _SECONDS_PER_PRODUCT_BYTE * products
    keys = _SECONDS_PER_KEY_BYTE * parameters.expanded_key_bytes
    return keys + for_each_byte * parameters.ciphertext_bytes
