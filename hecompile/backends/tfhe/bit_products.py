"""Products of bits, as trees have them. Each is exact: a lookup of the sign of a whole number."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hecompile.backends.tfhe.builder import CircuitBuilder
from hecompile.backends.tfhe.forms import Wire, WireForm
from hecompile.ir.graph import Graph, Multiply, Node


def is_bit_product(node: Node) -> bool:
    return isinstance(node, Multiply) and node.of_bits


def bit_product_readers(graph: Graph) -> Counter[str]:
    """How often each node is read by anything but a product of bits, which merges with it."""
    readers = graph.use_counts()
    for node in graph.nodes.values():
        readers.subtract(node.sources if is_bit_product(node) else ())
    return readers


@dataclass(frozen=True)
class _Margin:
    """Whole numbers from `-reach` to `reach - 1`. Each stands for the bit `margin >= 0`."""

    form: WireForm
    reach: int


class BitMultiplier:
    def __init__(self, builder: CircuitBuilder) -> None:
        self._builder = builder
        self._margins: dict[Wire, _Margin] = {}

    def factors(self, left: list[WireForm], right: list[WireForm]) -> list[WireForm]:
        """The factors of a product of two products, no more than one lookup can multiply."""
        few, many = sorted((left, right), key=len)
        while len(few) + len(many) > self._builder.cells:
            few, many = [self.product(many)], few
        return few + many

    def product(self, bits: Sequence[WireForm]) -> WireForm:
        missing = sum(bits[1:], bits[0]) - len(bits)
        varying = np.sum([np.less(bit.bounds()[0], 1) for bit in bits], axis=0)
        rows = np.flatnonzero(varying > 1)
        if len(rows) == missing.size:
            merged = self._merged(*bits) if len(bits) == 2 else None
            return self._sign(merged or _Margin(missing, len(bits)))
        # With at most one factor that is not 1, the product is that factor.
        linear: WireForm = (missing + 1) * (varying <= 1).astype(np.float64)
        if not len(rows):
            return linear
        return linear + self._sign(_Margin(missing[rows], len(bits))).scattered(rows, missing.size)

    def _merged(self, left: WireForm, right: WireForm) -> _Margin | None:
        """`a * (b + product)` from the inner product's margin, which then needs no lookup itself.

        Numbers are compared digit by digit in this form. A lookup of two bits settles three.
        """
        plain, nested = sorted((left, right), key=lambda form: form.depth)
        inner = [wire for wire in nested.matrices if wire.depth]
        if plain.depth or len(inner) != 1 or (margin := self._margins.get(inner[0])) is None:
            return None
        chosen = nested.matrices[inner[0]]
        counts, reach = np.diff(chosen.indptr), margin.reach
        if 2 * reach > self._builder.cells or (counts > 1).any() or (chosen.data != 1).any():
            return None
        rest = WireForm({w: m for w, m in nested.matrices.items() if not w.depth}, nested.bias)
        # `rest` is 1 only where the inner product is 0, and -1 only where it is 1.
        either = (margin.form + 1).mapped(chosen) - 1 + rest * reach
        return _Margin(either + (plain - 1) * reach, 2 * reach)

    def _sign(self, margin: _Margin) -> WireForm:
        wire = self._builder.is_not_negative(margin.form)
        self._margins[wire] = margin
        return WireForm.reading(wire)
