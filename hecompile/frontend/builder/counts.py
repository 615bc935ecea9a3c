"""Counts of tokens, which the client scales for as long as that takes no learned weight."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.algebra import dense
from hecompile.frontend.builder.elements import ids_of
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.pointwise import add, apply, multiply
from hecompile.frontend.builder.tensor import Tensor, Value
from hecompile.runtime.interface.documents import TokenCounts


@dataclass(frozen=True, eq=False)
class Counts:
    """`weights * counts + offset`, with the counts of `step` along the last axis."""

    circuit: GraphBuilder
    dtype: np.dtype[Any]
    step: TokenCounts
    rows: Indices
    """The row of the batch that each vector of counts belongs to."""
    weights: Floats
    offset: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape, self.step.size)

    @property
    def size(self) -> int:
        return self.rows.size * self.step.size

    @property
    def is_unweighted(self) -> bool:
        return bool((self.weights == 1).all())

    def scaled(self, scaling: str) -> "Counts":
        return replace(self, step=replace(self.step, scaling=scaling), offset=0.0)

    def numbers(self) -> Value:
        """The same values in the circuit."""
        return add(multiply(self._sent(self.step), self.weights), self.offset)

    def normalized(self, norm: str) -> Value:
        """Divided by their norm, L1 or L2. The weights must be positive, and the offset zero.

        The result is the same if the client first divides the counts by their own norm. What the
        server divides by then lies between the least and the greatest weight, for any document.
        """
        sent = self._sent(replace(self.step, norm=norm))
        unit, is_empty = sent[..., :-1], sent[..., -1:]
        if self.is_unweighted:
            return unit
        power = {"L1": 1, "L2": 2}[norm]
        weights = self.weights / self.weights.max()
        powers = weights**power
        # A document with no known token stays zero whatever it is divided by.
        total = add(
            dense(multiply(unit, unit) if power == 2 else unit, powers[None]),
            multiply(is_empty, float(powers.mean())),
        )
        least = powers.min()
        inverse = apply("InverseNorm", total, function=lambda x: x.clip(least, 1) ** (-1 / power))
        return multiply(multiply(unit, weights), inverse)

    def _sent(self, step: TokenCounts) -> Tensor:
        circuit, size = self.circuit, step.size + bool(step.norm)
        name = circuit.add_input(replace(step, name=circuit.fresh_name("counts")), (size,))
        elements = circuit.elements.start[name] + np.arange(size)
        return Tensor.of(circuit, ids_of(elements, self.rows[..., None]), self.dtype)
