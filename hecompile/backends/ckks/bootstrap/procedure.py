"""The bootstrapping circuit, and the ladder that it shares with the model.

Values are real, so the slots go into the coefficients first, at the cheap bottom of the chain.
After the modulus raise they come back to the slots with multiples of the first prime added, and
one evaluation of a sine removes those. The raise happens under a secret of weight 32 (Bossuat,
Troncoso-Pastoriza and Hubaux, 2022), which keeps the multiples few.
"""

from fractions import Fraction
from functools import cache, reduce
from math import comb, factorial, pi, sqrt

import numpy as np
from numpy.polynomial import chebyshev
from scipy import sparse

from hecompile.backends.ckks.costs import Rates
from hecompile.backends.ckks.emit.emitter import Emitter, Value
from hecompile.backends.ckks.layout.layouts import Frame, contiguous
from hecompile.backends.ckks.maps import Map
from hecompile.backends.ckks.operations import Operation, chebyshev_series, in_order
from hecompile.backends.ckks.precision.modulus_chain import Ladder, PrimePicker, Rung
from hecompile.backends.ckks.precision.stages import assign_stages
from hecompile.circuits.ckks import instructions as c
from hecompile.crypto.ckks import noise
from hecompile.crypto.ckks.encoding import slot_exponents
from hecompile.crypto.ring.ring import SPARSE_WEIGHT, Ring
from hecompile.crypto.rlwe.wire import INPUT

WRAP = 2.0**9
"""The first prime over the scale. More makes the sine straighter and the noise larger."""
MOST_MULTIPLES = 13
PRIME_BITS = 47

_BASE_BITS, _ENCODING_BITS = 40, 30
_RANGE = MOST_MULTIPLES + 0.3
_DOUBLINGS, _SINE_DEGREE = 3, 15
_SINE_LEVELS = 1 + _SINE_DEGREE.bit_length() + _DOUBLINGS
_NOISE_GAIN = 100.0  # of one rescale's noise, through the sine; the tests measure it
_FEWEST_SLOTS = 16


def failure_probability(slots: int) -> Fraction:
    """That some slot gets more multiples than the sine covers: an Irwin-Hall tail."""
    n = SPARSE_WEIGHT + 1
    margin = Fraction(n - 1, 2) - MOST_MULTIPLES
    terms = ((-1) ** k * comb(n, k) * (margin - k) ** n for k in range(int(margin) + 1))
    return Fraction(2 * slots * sum(terms), factorial(n))


def _levels(slots: int) -> int:
    """Of each Fourier transform."""
    return -(-(slots.bit_length() - 1) // 5)


def slots_for(width: int) -> int:
    return max(width, _FEWEST_SLOTS)


@cache
def _fourier_maps(slots: int) -> tuple[list[Map], list[Map]]:
    """Slots to coefficients and back, in the order of use. Both skip the bit reversal."""
    each, layers = np.arange(slots), []
    for half in (1 << k for k in range(slots.bit_length() - 1)):
        roots = np.exp(2j * pi * slot_exponents(2 * half)[each % half] / (8 * half))
        values = np.concatenate([np.ones(slots), np.where(each & half, -roots, roots)])
        places = (np.tile(each, 2), np.concatenate([each & ~half, each | half]))
        layers.append(sparse.csr_array((values, places), shape=(slots, slots)))
    groups = np.array_split(np.arange(len(layers)), _levels(slots))
    forward = [reduce(lambda a, b: b @ a, (layers[k] for k in group)) for group in groups]
    backward = [m.conj().T / 2 ** len(group) for m, group in zip(forward, groups, strict=True)]
    forward, backward = ([Map(sparse.csr_array(m), each) for m in ms] for ms in (forward, backward))
    return forward, backward[::-1]


def _sine(x: Operation) -> Operation:
    """cos(2 pi _RANGE x), from an even polynomial for an eighth of the angle."""
    minus_one, channel = -np.ones(x.size), np.zeros(x.size, np.int64)

    def doubled(y: Operation) -> Operation:
        return Operation(x.node, x.size, ((y, y, 2),), (), minus_one)

    angle = 2 * pi * _RANGE / 2**_DOUBLINGS
    series = chebyshev.chebinterpolate(lambda y: np.cos(angle * np.sqrt((y + 1) / 2)), _SINE_DEGREE)
    result = chebyshev_series(doubled(x), x.node, series[None], channel)
    for _ in range(_DOUBLINGS):
        result = doubled(result)
    return result


class Bootstrapper:
    """A ring with `levels` for the model, at scales of `bits`, between those of a bootstrap."""

    def __init__(self, degree: int, slots: int, levels: int, bits: float, limit: int) -> None:
        self._slots, self._levels, picker = slots, levels, PrimePicker(degree)
        transform = _levels(slots)
        primes = [picker.above(_BASE_BITS)]
        scales = [primes[0] / WRAP]
        for step in range(transform):
            primes.append(picker.above(_ENCODING_BITS + max(0, bits - 31) / transform))
            scales.append(scales[0] * (2**bits / scales[0]) ** ((step + 1) / transform))
        for _ in range(levels):
            primes.append(picker.above(bits))
            scales.append(sqrt(scales[-1] * primes[-1]))
        lower = tuple(Rung(limbs, scale) for limbs, scale in enumerate(scales, 1))
        # The sine leaves 2 pi / WRAP times the value; a change of scale makes that up for free.
        scales = [scales[-1] * WRAP / (2 * pi)]
        for step in range(_SINE_LEVELS + transform):
            primes.append(picker.below(PRIME_BITS))
            scales.append(sqrt(scales[-1] * primes[-1]) if step < _SINE_LEVELS else scales[-1])
        scales[-1] = primes[0] * _RANGE
        upper = tuple(Rung(limbs, scale) for limbs, scale in enumerate(scales, len(lower)))
        self.ring = Ring(degree, tuple(primes), picker.special(primes, limit, 0))
        self.ladder = Ladder(self.ring, lower[transform:])
        self._whole = Ladder(self.ring, lower[: transform + 1] + upper)

    def emit(self, rates: Rates, sketch: bool) -> c.BootstrapProcedure:
        slots, transform = self._slots, _levels(self._slots)
        layout, emitter = contiguous(slots, Frame(slots, 1)), Emitter(self._whole, rates, 1, sketch)

        def compute(
            operation: Operation, level: int, folds: tuple[int, ...] = (), conjugate: bool = False
        ) -> Operation:
            emitter.compute_as(operation, layout, level, folds, conjugate)
            return operation

        x = Operation(INPUT, slots)
        emitter.receive(x, INPUT, layout, transform)
        to_coefficients, to_slots = _fourier_maps(slots)
        for step, weights in enumerate(to_coefficients, 1):
            x = compute(Operation(INPUT, slots, (), ((x, weights),)), transform - step)
        top = len(self._whole.rungs) - 1
        shape = emitter.resting(layout, top)
        raised = c.Raise(emitter.values[x].index, emitter.best_special(shape.limbs), result=shape)
        x = Operation(INPUT, slots)
        emitter.values[x] = Value(emitter.add(raised), top, layout)
        # With few slots, the folds clear the coefficients that hold no value.
        repeats = self.ring.slots // slots
        folds = tuple(slots << k for k in range(repeats.bit_length() - 1))
        for step, weights in enumerate(to_slots, 1):
            is_first, is_last = step == 1, step == transform
            share = (1 / repeats if is_first else 1) * (0.5 if is_last else 1)
            quarter_turn = np.full(slots, -0.25 / _RANGE) if is_last else None
            term = (x, _scaled(weights, share))
            operation = Operation(INPUT, slots, (), (term,), quarter_turn)
            x = compute(operation, top - step, folds=folds * is_first, conjugate=is_last)
        angle = Operation(INPUT, slots)
        emitter.values[angle] = emitter.values[x]
        operations = in_order([_sine(angle)])
        for operation, stage in list(assign_stages(operations).items())[1:]:
            compute(operation, top - transform - stage)
        size = noise.rounding(self.ring.degree) * _NOISE_GAIN * WRAP / 2**PRIME_BITS
        return c.BootstrapProcedure(emitter.block({INPUT: operations[-1]}), WRAP, size)


@cache
def _scaled(weights: Map, factor: float) -> Map:
    return Map(weights.matrix * factor, weights.anchors)
