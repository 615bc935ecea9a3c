"""The client's step that sends an input on a logarithmic scale."""

from dataclasses import dataclass

import numpy as np

from hecompile.common.arrays import Bounds, Floats, Indices


def compressed(x: Floats) -> Floats:
    """log(1 + |x|), with the sign of x."""
    return np.asarray(np.copysign(np.log1p(np.abs(x)), x))


def expanded(u: Floats) -> Floats:
    """The inverse of `compressed`. Its last bits are rounded off, so that a float32 comes back."""
    mantissa, exponent = np.frexp(np.copysign(np.expm1(np.abs(u)), u))
    return np.asarray(np.ldexp(np.rint(np.ldexp(mantissa, 42)), exponent - 42))


@dataclass(frozen=True, eq=False)
class Logarithm:
    """The `columns` of `source`, compressed."""

    name: str
    source: str
    columns: Indices
    optional: bool
    """Whether they may be NaN, which is sent as zero."""

    def encode(self, rows: Floats) -> Floats:
        return compressed(np.nan_to_num(rows[:, self.columns]))

    def bounds(self, low: Floats, high: Floats) -> Bounds:
        least, most = low[self.columns], high[self.columns]
        if self.optional:
            least, most = np.minimum(least, 0), np.maximum(most, 0)
        return compressed(least), compressed(most)
