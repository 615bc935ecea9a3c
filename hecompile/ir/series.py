"""Chebyshev series on many values. numpy's `chebval` goes through memory once for each term."""

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.common.jit import cached_njit

_RUN = 512


@cached_njit(nogil=True, fastmath={"contract"})
def clenshaw(x: Floats, terms: Floats) -> Floats:
    """Column `i` of `x` goes through the series `terms[:, i]`."""
    result = np.empty_like(x)
    after, later = np.empty(_RUN), np.empty(_RUN)
    for start in range(0, x.shape[1], _RUN):
        for row in range(len(x)):
            points = x[row, start : start + _RUN]
            after[:], later[:] = 0, 0
            for degree in range(len(terms) - 1, 0, -1):
                term = terms[degree, start : start + _RUN]
                for i in range(len(points)):
                    after[i], later[i] = term[i] + 2 * points[i] * after[i] - later[i], after[i]
            out, term = result[row, start : start + _RUN], terms[0, start : start + _RUN]
            for i in range(len(points)):
                out[i] = term[i] + points[i] * after[i] - later[i]
    return result
