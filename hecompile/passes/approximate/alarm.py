"""An alarm: a circuit output that tells when some value has left its polynomial's interval.

A Chebyshev power T_m lies within [-1, 1] on that interval, and grows faster outside it than any
other polynomial. The alarm is its mean over a layer's elements. A single element has to go some
way out before it lifts that mean, so each fit reaches that much further than its interval.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Values
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Graph, Linear, Polynomial
from hecompile.ir.interpreter import evaluate
from hecompile.runtime.interface.decoding import ALARM_LEVEL, Decoding

PREFIX = "alarm:"
NOISE = 0.02
"""The RMS error that an alarm can bear."""

_WIDEST_OVERHANG = 1.25


@dataclass(frozen=True)
class Alarm:
    power: int
    divisor: int
    """The number of watched elements, rounded up to a power of two."""

    @classmethod
    def watching(cls, elements: int, degree: int) -> "Alarm":
        """Its power is one squaring beyond those that a series of this degree computes anyway."""
        alarm = cls(1 << degree.bit_length(), 1 << (elements - 1).bit_length())
        while alarm.overhang > _WIDEST_OVERHANG:
            alarm = cls(2 * alarm.power, alarm.divisor)
        return alarm

    @property
    def overhang(self) -> float:
        """One element this far out raises the alarm, whatever the others and the noise do."""
        needed = (1 + ALARM_LEVEL + 10 * NOISE) * self.divisor
        return float(np.cosh(np.arccosh(needed) / self.power))

    def powers(self, source: str, shape: tuple[int, ...]) -> Polynomial:
        coefficients = np.zeros((1, self.power + 1))
        coefficients[0, -1] = 1
        return Polynomial(source, coefficients, np.zeros(prod(shape), np.int64), shape=shape)

    def mean(self, source: str, size: int) -> Linear:
        weights = sparse.csr_array(np.full((1, size), 1 / self.divisor))
        return Linear(source, (Gather(weights),), np.zeros(1), shape=(1,))


def alarms_of(graph: Graph) -> tuple[str, ...]:
    return tuple(key for key in graph.outputs if key.startswith(PREFIX))


def answers(graph: Graph, inputs: Values) -> Values:
    """The graph's outputs as a client reads them: NaN in each row that raises an alarm."""
    return Decoding(alarms=alarms_of(graph)).decode(evaluate(graph, inputs))
