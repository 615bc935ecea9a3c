"""What a TFHE circuit costs: its lookups, and the time, sizes and memory that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass

from hecompile.backends.target import Figures, LayerCost
from hecompile.circuits.tfhe.instructions import LookupCircuit, Sum
from hecompile.circuits.tfhe.native import Compiled
from hecompile.circuits.tfhe.parameters import Parameters
from hecompile.runtime.schemes.tfhe import SEEDED_BYTES, memory_bytes

LOOKUP_COST = {2: 0.65, 3: 0.7, 4: 1, 5: 2.3, 6: 5.4, 7: 13, 8: 32}
"""The time of a lookup, by its bits, in lookups of four bits."""

# Measured on one core of an AMD EPYC (Zen 3).
_SECONDS_PER_OPERATION = 1.85e-10  # as Concrete counts them
_SECONDS_PER_KEY_BYTE = 1e-9
_SECONDS_PER_INPUT_BYTE = 2e-8
_SECONDS_PER_PRODUCT_BYTE = 1e-10


@dataclass(frozen=True)
class CountedCircuit:
    """A circuit, and each graph node's part in it."""

    circuit: LookupCircuit
    lookups: Mapping[str, int]
    depth: Mapping[str, int]
    """By node: how many lookups it makes, and how many of them one after another."""
    longest_chain: int


def figures(counted: CountedCircuit, compiled: Compiled, rows: int) -> Figures:
    circuit, parameters = counted.circuit, Parameters(compiled.description)
    each = _SECONDS_PER_OPERATION * compiled.operations / max(circuit.lookups, 1)
    seconds = each * circuit.lookups + _other_seconds(circuit, parameters)
    layers = (
        LayerCost(name, counted.depth[name], rows * each * count)
        for name, count in counted.lookups.items()
    )
    return Figures(
        depth=counted.longest_chain,
        request_bytes=rows * SEEDED_BYTES * sum(circuit.ports.input_sizes),
        response_bytes=rows * sum(parameters.output_bytes),
        evaluation_key_bytes=parameters.key_bytes,
        estimated_seconds=rows * seconds,
        estimated_memory_bytes=memory_bytes(circuit, parameters),
        layers=tuple(layers),
        parameters={
            "lookups": circuit.lookups,
            "lookup_bits": circuit.lookup_bits,
            "alarm_bits": circuit.ports.alarm_bits,
            "failure_probability": compiled.failure_probability,
            **parameters.summary(),
        },
    )


def _other_seconds(circuit: LookupCircuit, parameters: Parameters) -> float:
    """The time to transform the keys, expand the inputs and compute the sums."""
    sums = (step for step in circuit.steps if isinstance(step, Sum))
    products = sum(len(term.weights) for step in sums for term in step.terms)
    inputs = sum(map(len, circuit.read_elements))
    for_each_byte = _SECONDS_PER_INPUT_BYTE * inputs + _SECONDS_PER_PRODUCT_BYTE * products
    keys = _SECONDS_PER_KEY_BYTE * parameters.expanded_key_bytes
    return keys + for_each_byte * parameters.ciphertext_bytes
