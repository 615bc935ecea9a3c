"""The order of a polynomial's transformed values, and how `X -> X ** exponent` permutes them."""

from functools import cache

import numpy as np

from hecompile.common.arrays import Indices

GENERATOR = 5
"""`X -> X ** GENERATOR` rotates the slots by one."""


@cache
def bit_reversal(size: int) -> Indices:
    order = np.zeros(1, np.int64)
    while len(order) < size:
        order = np.concatenate([2 * order, 2 * order + 1])
    return order


def automorphism(degree: int, exponent: int) -> Indices:
    """Where each transformed value of `a(X ** exponent)` lies in the transform of `a`."""
    order = bit_reversal(degree)
    return order.take((2 * order + 1) * exponent % (2 * degree) // 2)
