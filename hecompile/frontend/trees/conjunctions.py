"""Two ways to compute whether all of a rule's conditions hold."""

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.frontend.trees.nodes import Nodes
from hecompile.ir.affine import AffineForm
from hecompile.ir.factors import Matrix

_FEW = 4
"""Up to this many conditions, `u` is scaled by a power of two, which keeps its weights exact."""
_NEARLY_ONE = 1 - 2.0**-20
"""The largest `u`. Its powers then neither pass 1 nor shrink, so a fixed point holds them well."""


def product_of_bits(nodes: Nodes, conditions: str, members: Matrix) -> AffineForm[str]:
    """Multiply the conditions. Under TFHE that is one exact lookup for a rule."""
    lengths, factors = np.diff(members.indptr), []
    for place in range(lengths.max()):
        chosen = np.full(len(lengths), -1)
        chosen[lengths > place] = members.indices[members.indptr[:-1][lengths > place] + place]
        factors.append(nodes.linear(nodes.picked(conditions, chosen) + (chosen < 0) * 1.0))
    while len(factors) > 1:
        left, right, *factors = factors
        factors.append(nodes.product(left, right, of_bits=True))
    return nodes.whole(factors[0])


def zero_test(nodes: Nodes, failures: AffineForm[str], most: int) -> AffineForm[str]:
    """Put the count `m` of failed conditions into the polynomial whose roots are 1, ..., `most`.

    With `u = n + 1 - 2m` for an even `n >= most`, its factors pair up as `u**2 - k**2` for the odd
    `k` below `n`, so it takes `log2(n)` levels and only `n / 2` products.
    """
    if most == 1:
        return failures * -1 + 1
    n = 2 if most == 2 else -(-most // 4) * 4
    unit = 1 / (2 * n) if n <= _FEW else _NEARLY_ONE / (n + 1)
    values: Floats = (n + 1 - 2 * np.arange(most + 1.0)) * unit  # of each node, for each m
    u = nodes.linear((failures * -2 + (n + 1.0)) * unit, _span(values))
    roots, values = (np.arange(1, n, 2) * unit) ** 2, values**2
    square = nodes.product(u, u, _span(values))
    if n == 2:
        return (nodes.whole(square) - float(roots[0])) * float(1 / (values[0] - roots[0]))

    # Outer and inner roots go together, so that no factor is much larger than the others.
    factors = []
    for a, b in zip(roots[: n // 4], roots[::-1], strict=False):
        pair = (values - a) * (values - b)
        rest = nodes.linear(nodes.whole(square) * -(a + b) + a * b)
        factors.append((nodes.total([nodes.product(square, square), rest], _span(pair)), pair))
    while len(factors) > 1:
        (left, ours), (right, theirs), *factors = factors
        factors.append((nodes.product(left, right, _span(ours * theirs)), ours * theirs))
    name, values = factors[0]
    return nodes.whole(name) * float(1 / values[0])


def _span(values: Floats) -> tuple[float, float]:
    return float(values.min()), float(values.max())
