"""Prune weights, and round the others to signed powers of two.

A filter's weights are rounded one at a time, and those not yet rounded make up for each error
on the calibration rows. The next linear map makes up for what is left.
"""

from dataclasses import replace
from functools import reduce

import numpy as np
from numpy.polynomial import chebyshev

from hecompile.common.arrays import Floats, Values
from hecompile.ir.chains import Chain, apply_chain
from hecompile.ir.factors import Dense, Factor, Gather, Matrix
from hecompile.ir.graph import Graph, Linear, Node, Polynomial
from hecompile.passes.fitting.layerwise import Layerwise
from hecompile.passes.fitting.refit import filters, main_factor, refit, samples, with_filters

_LARGEST_DENSE = 1 << 22
_LARGEST_FILTER = 4096
_DAMPING = 0.01
_SWEEPS = 2
_COEFFICIENT_EXPONENTS = 16
_SAMPLES = 512


def round_to_powers(
    graph: Graph, rows: Values, exponents: int, coefficients: bool, terms: int = 1
) -> Graph:
    """Each filter keeps its highest `exponents` powers of two; smaller weights become zero.

    `coefficients` says whether to round the polynomials too. A weight is a sum of up to `terms`
    such powers.
    """
    return _Rounder(graph, exponents, coefficients, terms).run(rows)


def power_of_two(values: Floats, least: Floats | float = 0.0) -> Floats:
    """The nearest among zero and the signed powers of two that are `least` or more in size."""
    mantissas, exponents = np.frexp(np.maximum(np.abs(values), least))
    sizes = np.ldexp(np.where(mantissas < 0.75, 0.5, 1.0), exponents)
    return np.where(2 * np.abs(values) > least, np.copysign(sizes, values), 0.0)


class _Rounder(Layerwise):
    def __init__(self, graph: Graph, exponents: int, coefficients: bool, terms: int) -> None:
        super().__init__(graph)
        self._exponents, self._coefficients, self._terms = exponents, coefficients, terms

    def replacement(self, name: str, node: Node) -> Node:
        if isinstance(node, Linear) and node.factors:
            return self._linear(replace(node, factors=_unmixed(node.factors)))
        if isinstance(node, Polynomial) and self._coefficients and node.coefficients[:, :-1].any():
            return _rounded_series(node, self.values[node.source])
        return node

    def _linear(self, node: Linear) -> Linear:
        rows = self.values[node.source]
        if self.is_changed(node.source):
            node = refit(node, self.exact[node.source], rows)
        plain = tuple(map(_plainly_rounded, node.factors))
        if (main := main_factor(node)) is None:
            return replace(node, factors=plain)
        at, factor = main
        # The main factor makes up for the others' change of scale, as a mean's 1/9 becomes 1/8.
        others = [pair for i, pair in enumerate(zip(node.factors, plain, strict=True)) if i != at]
        gain = np.prod(
            [abs(old.weight).sum() / (abs(new.weight).sum() or 1) for old, new in others]
        )
        node = replace(node, factors=(*plain[:at], factor, *plain[at + 1 :]))

        given = samples(factor, apply_chain(node.factors[:at], rows))
        means, weights = given.mean(axis=1, keepdims=True), gain * filters(factor)
        if weights.shape[2] > _LARGEST_FILTER:
            rounded = _sum_of_powers(
                weights, _least(weights, self._exponents)[..., None], self._terms
            )
        else:
            centred = given - means
            rounded = _rounded(
                weights, centred.transpose(0, 2, 1) @ centred, self._exponents, self._terms
            )
        return with_filters(
            node, at, rounded, (means @ (weights - rounded).transpose(0, 2, 1)).ravel()
        )


def _unmixed(chain: Chain) -> Chain:
    """The chain, or its product if a weight of that is a sum, which no rounding of factors fits."""
    if len(chain) == 1:
        return chain
    matrices = [factor.matrix() for factor in reversed(chain)]
    if _product([(matrix != 0).astype(np.float64) for matrix in matrices]).max() <= 1:
        return chain
    product = _product(matrices)
    return (
        Dense(product.toarray()) if np.prod(product.shape) <= _LARGEST_DENSE else Gather(product),
    )


def _product(matrices: list[Matrix]) -> Matrix:
    return reduce(lambda left, right: left @ right, matrices).tocsr()


def _plainly_rounded(factor: Factor) -> Factor:
    if not isinstance(factor, Gather):
        return replace(factor, weight=power_of_two(factor.weight))
    weight = factor.weight.copy()
    weight.data = power_of_two(weight.data)
    return Gather(weight)


def _sum_of_powers(values: Floats, least: Floats, terms: int) -> Floats:
    total = power_of_two(values, least)
    for _ in range(terms - 1):
        total = total + power_of_two(values - total, least)
    return total


def _least(weights: Floats, exponents: int) -> Floats:
    return power_of_two(np.abs(weights).max(axis=2)) / 2.0 ** (exponents - 1)


def _rounded(weights: Floats, gram: Floats, exponents: int, terms: int = 1) -> Floats:
    """`[groups, filters, inputs]`, for inputs whose products sum to `gram[groups]`. Zeros stay."""
    order = np.argsort(-np.einsum("gii,gfi->i", gram, weights**2), kind="stable")
    weights, gram = weights[:, :, order], gram[:, order][:, :, order]
    energy = np.einsum("gii->gi", gram)
    energy += _DAMPING * (energy + energy.mean(axis=1, keepdims=True) / 10) + 1e-30
    least = _least(weights, exponents)
    most = np.ldexp(least, exponents - (terms == 1))

    def nearest(wanted: Floats, i: int) -> Floats:
        return np.where(
            weights[:, :, i], np.clip(_sum_of_powers(wanted, least, terms), -most, most), 0
        )

    # With gram == upper @ upper.T, column i of `upper` says how weight i offsets earlier errors.
    upper = np.linalg.cholesky(gram[:, ::-1, ::-1])[:, ::-1, ::-1]
    pulls = np.ascontiguousarray((upper / np.einsum("gii->gi", upper)[:, None]).transpose(0, 2, 1))
    result, errors = np.empty_like(weights), np.zeros_like(weights)
    for sweep in range(1 + _SWEEPS):
        for i in range(len(order)):
            errors[:, :, i] = 0
            pull = gram[:, i] / energy[:, i, None] if sweep else pulls[:, i]
            result[:, :, i] = nearest(weights[:, :, i] + (errors @ pull[:, :, None])[..., 0], i)
            errors[:, :, i] = weights[:, :, i] - result[:, :, i]
    return result[:, :, np.argsort(order)]


def _rounded_series(node: Polynomial, rows: Floats) -> Polynomial:
    """The constant term is a bias, and stays free."""
    channels, terms = node.coefficients.shape
    rng = np.random.default_rng(0)
    order, sizes = np.argsort(node.channel), np.bincount(node.channel, minlength=channels)
    columns = order[np.cumsum(sizes) - sizes + rng.integers(sizes, size=(_SAMPLES, channels))]
    basis = chebyshev.chebvander(
        rows[rng.integers(len(rows), size=columns.shape), columns].T, terms - 1
    )[..., 1:]
    means, old = basis.mean(axis=1, keepdims=True), node.coefficients[:, None, 1:]
    centred = basis - means
    new = _rounded(old, centred.transpose(0, 2, 1) @ centred, _COEFFICIENT_EXPONENTS)
    constants = node.coefficients[:, 0] + ((old - new) * means).sum(axis=(1, 2))
    return replace(node, coefficients=np.column_stack([constants, new[:, 0]]))
