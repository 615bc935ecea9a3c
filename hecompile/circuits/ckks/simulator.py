"""Runs a circuit's instructions in the clear, with their rounding and modelled noise.

A value is `[count, period, rows]`, already divided by its scale.
"""

from functools import cache
from math import hypot, prod, sqrt
from typing import Any, assert_never

import numpy as np
from numba import types

from hecompile.circuits.ckks import instructions as c
from hecompile.circuits.ckks import ports
from hecompile.common.arrays import Floats, Values
from hecompile.common.progress import track
from hecompile.crypto.ckks import noise
from hecompile.crypto.ring.cpu.team import array, routine

_BLOCK_ELEMENTS = 1 << 20
_SLOTS = types.float64[:, :, ::1]
_INDICES = array(1, types.int64)


@routine(_SLOTS, _SLOTS, array(2), _INDICES, array(2, types.int64), _INDICES, _INDICES, types.int64)
def _add_products(
    out: Any,
    x: Any,
    diagonals: Any,
    starts: Any,
    products: Any,
    babies: Any,
    giants: Any,
    width: int,
) -> None:
    """Rotations become offsets, and folds a smaller period, so zero weights cost nothing."""
    count, period, rows = out.shape
    for total in range(len(starts) - 1):
        giant, item = giants[total // count], total % count
        for index in range(starts[total], starts[total + 1]):
            baby, source = babies[products[index, 0] // len(x)], products[index, 0] % len(x)
            diagonal = diagonals[products[index, 1]]
            for slot in range(width):
                weight = diagonal[slot & len(diagonal) - 1]
                if weight:
                    target = out[item, slot - giant & period - 1]
                    value = x[source, slot + baby & x.shape[1] - 1]
                    for r in range(rows):
                        target[r] += weight * value[r]


@routine(_SLOTS, _SLOTS, _INDICES, array(1, types.int32), array(1, types.int32))
def _add_matrix_product(out: Any, x: Any, starts: Any, columns: Any, weights: Any) -> None:
    for item in range(len(out)):
        target = out[item, 0]
        for index in range(starts[item], starts[item + 1]):
            weight, value = float(weights[index]), x[columns[index], 0]
            for r in range(len(target)):
                target[r] += weight * value[r]


@routine(types.float64[:, ::1], types.float64[::1], types.float64[::1], _INDICES)
def _add_noise(x: Any, sizes: Any, pool: Any, offsets: Any) -> None:
    for slot in range(len(x)):
        target, draws = x[slot], pool[offsets[slot] :]
        for r in range(len(target)):
            target[r] += sizes[r] * draws[r]


@cache
def _normal_pool() -> Floats:
    return np.random.default_rng(0).standard_normal(1 << 16)


class _Run:
    def __init__(self, circuit: c.Circuit, inputs: Values, seed: int) -> None:
        self._circuit, self._inputs = circuit, inputs
        self._ring, self._rows = circuit.parameters.ring, circuit.parameters.rows
        self._random = np.random.default_rng(seed)
        rows = len(next(iter(inputs.values())))
        self._even = np.ones(rows)
        # Rounding noise is multiplied by the secret, which is larger in some slots than others.
        # That evens out over a row that has many slots.
        features = min(self._ring.slots // self._rows, 16)
        self._secret = np.sqrt(self._random.gamma(features, 1 / features, rows))
        self._steps = circuit.main.instructions

    def outputs(self) -> dict[str, Floats]:
        values: dict[int, Floats] = {}
        last = self._circuit.main.last_uses()
        for index, step in enumerate(self._steps):
            values[index] = x = self._apply(step, values)
            if step.bias:
                bias = step.bias.values[step.bias.choice]
                x += np.tile(bias, step.result.period // bias.shape[1])[:, :, None]
            for source in set(step.sources):
                if last[source] == index:
                    del values[source]
        return {name: values[index] for name, index in self._circuit.main.outputs.items()}

    def _disturb(self, x: Floats, sizes: Floats) -> Floats:
        flat, pool = x.reshape(-1, len(sizes)), _normal_pool()
        _add_noise()(
            flat, sizes, pool, self._random.integers(len(pool) - len(sizes), size=len(flat))
        )
        return x

    def _rounding(self, shape: c.Shape) -> Floats:
        return np.asarray(self._secret * (noise.rounding(self._ring.degree) / shape.scale))

    def _apply(self, step: c.Instruction, values: dict[int, Floats]) -> Floats:
        shape, parameters = step.result, self._circuit.parameters
        match step:
            case c.Receive():
                held = ports.held(parameters, step.name, self._inputs[step.name])
                size = noise.fresh(self._ring.degree, parameters.public_key) / shape.scale
                spread = self._secret if parameters.public_key else self._even
                return self._disturb(held[parameters.inputs[step.name].elements], size * spread)
            case c.MatrixProduct():
                out, matrix = np.zeros((shape.count, 1, len(self._even))), step.matrix
                arrays = (matrix.starts, matrix.columns, matrix.weights)
                _add_matrix_product()(out, values[step.source], *arrays)
                return out * (self._steps[step.source].result.scale / shape.scale)
            case c.Diagonals():
                return self._diagonals(step, values)
            case c.Multiply():
                out = values[step.left] * values[step.right]
                if step.factor != 1:
                    out *= step.factor
                if step.addend is not None:
                    out += values[step.addend]
                return out
            case c.Rescale():
                sizes, before = self._rounding(shape), self._steps[step.source].result
                if step.special:
                    size = noise.switching_in(self._ring, before.limbs, step.special, step.slack)
                    sizes = np.hypot(sizes, size / before.scale)
                return self._disturb(values[step.source].copy(), sizes)
            case c.Bootstrap():
                assert self._circuit.bootstrap
                turn = 2 * np.pi / self._circuit.bootstrap.wrap
                out = np.sin(values[step.source] * turn) / turn
                return self._disturb(out, self._circuit.bootstrap.noise * self._secret)
            case c.Raise():
                raise ValueError("a modulus raise has no meaning outside a bootstrap")
            case _:
                assert_never(step)

    def _diagonals(self, step: c.Diagonals, values: dict[int, Floats]) -> Floats:
        shape, giants = step.result, np.array(step.giants)
        out = np.zeros((shape.count, shape.period, len(self._even)))
        width, variance = shape.period << len(step.folds), 0 * self._even
        for term in step.terms:
            x, diagonals = values[term.source], term.diagonals
            if diagonals.shape[1] == 1:
                diagonals = np.rint(diagonals.astype(np.float64) * term.scale) / term.scale
            else:
                # Every slot of every diagonal is rounded, the zeros too.
                sample = x.reshape(-1, x.shape[2])[:: x.size // x.shape[2] // 509 + 1]
                size = noise.plaintext(diagonals.shape[1], self._circuit.main.stride) / term.scale
                summed = len(term.products) / shape.count * width / shape.period * 4**step.conjugate
                variance += size**2 * summed * np.mean(sample**2, axis=0)
            if term.babies != (0,):
                size = noise.switching_in(self._ring, step.limbs, step.special)
                size /= self._steps[term.source].result.scale
                x = self._disturb(x.copy(), size * self._even)
            planes = [(x, diagonals)]
            if step.conjugate:  # of an input whose real and imaginary parts are both used
                planes = [
                    (x[0::2].copy(), 2 * diagonals.real),
                    (x[1::2].copy(), -2 * diagonals.imag),
                ]
            steps = (np.array(term.babies), giants, width)
            for plane, weights in planes:
                weights = weights.astype(np.float64, copy=False)
                _add_products()(out, plane, weights, term.starts, term.products, *steps)
        if step.special or step.limbs > shape.limbs:
            variance += self._rounding(shape) ** 2
        if turns := (len(step.giants) - (step.giants[0] == 0) + 1) * width // shape.period - 1:
            size = noise.switching_in(self._ring, step.limbs, step.special, step.slack)
            size = hypot(size, noise.rounding(self._ring.degree)) * sqrt(turns)
            variance += (
                size / shape.scale / prod(self._ring.primes[shape.limbs : step.limbs])
            ) ** 2
        return self._disturb(out, np.sqrt(variance))


def simulate(circuit: c.Circuit, inputs: Values) -> Values:
    parameters, total = circuit.parameters, len(next(iter(inputs.values())))
    widest = max(step.result.count * step.result.period for step in circuit.main.instructions)
    step = min(max(_BLOCK_ELEMENTS // widest, 32), 1024)
    parts, peaks = [], []
    with np.errstate(all="ignore"):
        for start in track(range(0, total, step), "Simulating"):
            some = {name: rows[start : start + step] for name, rows in inputs.items()}
            slots = _Run(circuit, some, start).outputs()
            parts.append(ports.read_outputs(parameters, slots))
            peaks.append(np.max([_fullness(parameters, *item) for item in slots.items()], axis=0))
    # One row that overflows a coefficient spoils every row of its ciphertext.
    starts = np.arange(0, total, parameters.rows)
    overflowed = ~(np.add.reduceat(np.concatenate(peaks), starts) <= ports.OVERFLOW)
    spoiled = np.repeat(overflowed, parameters.rows)[:total, None]
    return {
        name: np.where(spoiled, np.nan, np.concatenate([part[name] for part in parts]))
        for name in parameters.outputs
    }


def _fullness(parameters: c.Parameters, name: str, slots: Floats) -> Floats:
    """The most that each row can add to a coefficient, as a share of the modulus."""
    port = parameters.outputs[name]
    modulus = prod(parameters.ring.basis(port.limbs))
    return np.asarray(
        np.abs(slots).mean(axis=1).max(axis=0) * (port.scale / modulus / parameters.rows)
    )
