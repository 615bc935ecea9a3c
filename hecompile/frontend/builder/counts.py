"""Counts of tokens, which the client scales for as long as that takes no learned weight."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.algebra import dense
from hecompile.frontend.builder.elements import elements_of, ids_of
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.pointwise import add, apply, multiply
from hecompile.frontend.builder.tensor import Tensor, Value, encrypted
from hecompile.runtime.interface.documents import TokenCounts


@dataclass(frozen=True, eq=False)
class Counts:
    """`weights * counts + offset`, with the counts of `step` along the last axis."""

    builder: GraphBuilder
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
        if self.is_unweighted:
            return sent[..., :-1]
        power = {"L1": 1, "L2": 2}[norm]
        weights = self.weights / self.weights.max()
        powers = weights**power
        least = float(powers.min())
        # The last element flags a document with no known token, which is zero whatever divides it.
        terms = multiply(sent, sent) if power == 2 else sent
        total = encrypted(dense(terms, np.append(powers, powers.mean())[None]))
        (part,), _ = self.builder.elements.split(elements_of(total.ids))
        nodes = self.builder.nodes
        nodes[part.name] = replace(nodes[part.name], known_range=(least, 1.0))
        inverse = apply("InverseNorm", total, function=lambda x: x.clip(least, 1) ** (-1 / power))
        return multiply(multiply(sent[..., :-1], weights), inverse)

    def _sent(self, step: TokenCounts) -> Tensor:
        builder, size = self.builder, step.size + bool(step.norm)
        name = builder.add_input(replace(step, name=builder.fresh_name("counts")), (size,))
        elements = builder.elements.start[name] + np.arange(size)
        return Tensor.of(builder, ids_of(elements, self.rows[..., None]), self.dtype)
