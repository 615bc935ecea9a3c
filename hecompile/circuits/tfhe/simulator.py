"""A TFHE circuit run in the clear, in numpy. It needs no Concrete."""

from typing import Any

import numpy as np

from hecompile.circuits.tfhe.instructions import MODULUS, WIDTH, Lookup, LookupCircuit
from hecompile.common.arrays import Indices, Values

NOISE = 0.5 / 7.14
"""In cells: the deviation at which noise passes half a cell with a probability of 2^-40.

Such noise leaves a value at the centre of a cell alone, and now and then tips a value near its
edge into the next one. That is all that approximate rounding does.
"""

_BLOCK_ELEMENTS = 1 << 22


def simulate(circuit: LookupCircuit, inputs: Values) -> Values:
    ports, sizes = circuit.ports, circuit.sizes
    random = np.random.default_rng(0)
    block = max(1, _BLOCK_ELEMENTS // sum(sizes))
    parts = []
    for start in range(0, max(1, len(inputs[ports.inputs[0].name])), block):
        entered = [port.integers(inputs[port.name][start:][:block]) for port in ports.inputs]
        wires = [np.ascontiguousarray(integers.T) for integers, _ in entered]
        for step in circuit.steps:
            if isinstance(step, Lookup):
                cells = _cells(wires[step.source], circuit.lookup_bits, random)
                both_halves = np.hstack([step.tables, -step.tables])
                wires.append(both_halves[step.choice[:, None], cells])
            else:
                # int64 wraps modulo a multiple of the modulus, so overflow does no harm.
                products = (t.matrix(sizes[t.source]) @ wires[t.source] for t in step.terms)
                wires.append(sum(products, step.bias[:, None]))
        results = [
            _cells(wires[wire], bits, None).T
            for wire, (bits, _) in zip(circuit.results, ports.results, strict=True)
        ]
        parts.append(ports.decode(results, np.all([inside for _, inside in entered], axis=0)))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _cells(wire: Indices, bits: int, random: Any) -> Indices:
    position = (wire & (MODULUS - 1)) / 2 ** (WIDTH - bits)
    if random is not None:
        position += NOISE * random.standard_normal(wire.shape, np.float32)
    return np.asarray(np.rint(position).astype(np.int64) & ((2 << bits) - 1))
