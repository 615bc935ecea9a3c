"""Each output's limit, and the bits that the last modulus needs above its scale.

A value too large for the modulus wraps around, and must not come back looking plausible. Either
the modulus holds all that an accepted row can give, or a wrap shows with probability 1 - 2^-40.
For the latter, each coefficient of a wrapped answer is taken as uniform. An answer with empty
slots has many independent coefficients, and each of them then has to be small by chance.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, floor, inf, log2

import numpy as np

from hecompile.backends.ckks.layout.layouts import Layout
from hecompile.backends.ckks.precision.bounds import magnitude
from hecompile.backends.ckks.precision.samples import SampleRows
from hecompile.backends.ckks.translate import Network
from hecompile.circuits.ckks.ports import OVERFLOW, STRAY
from hecompile.common.arrays import Bounds, Floats
from hecompile.errors import ModelError
from hecompile.ir.graph import Polynomial
from hecompile.ir.interpreter import evaluate

_DETECTION_BITS = 40
_LEAST_HEADROOM = 3  # bits, so that the modulus holds the inputs too
_SIGMAS = 8  # of noise, which no check may mistake for a divergence
_LEAST_ROOM, _MADE_UP_ROOM = 3, 7
"""In bits: how far a limit lies above the samples' largest output, real or made up."""
_FITTED_ROOM, _EXACT_ROOM = 3, 8
"""The bits by which it may grow. A fitted polynomial's large outputs are likely to be wrong."""
_DECODABLE_BITS = 46  # between one row's answer and another's noise, in float64
_WORTH_SPREADING = 8  # bits that a bound has to lie above the limit


@lru_cache(256)
def _independent_coefficients(layout: Layout, stride: int) -> int:
    """How many coefficients of an answer wrap independently, if all its values are equal.

    They are conjugates of one number, whose degree is the count of the slot mask's frequencies.
    """
    if layout.period == 1:
        return 1
    masks = np.unique(layout.elements() >= 0, axis=0).repeat(min(stride, 64), axis=1)
    return int((np.abs(np.fft.fft(masks, axis=1)) > 1e-6).sum(axis=1).min())


def _detection_bits(layout: Layout, stride: int) -> float:
    """The bits above the limit with which a wrap shows. A row is checked in its own slots
    against the limit, and in the other rows' only against the share `OVERFLOW` of the modulus."""
    independent = _independent_coefficients(layout, stride)
    own = min(independent, layout.period)
    by_others = (independent - own) * -log2(2 * OVERFLOW)
    return 1 + max(3, (_DETECTION_BITS - by_others) / own)


@dataclass(frozen=True)
class OutputRange:
    """The sizes of one output's slot values, in bits."""

    least_limit: int
    most_limit: int
    bound: float
    """What no accepted row exceeds. It may be infinite."""

    @property
    def wants_empty_slots(self) -> bool:
        return self.bound > self.least_limit + _WORTH_SPREADING

    @property
    def ample_limit(self) -> int:
        """The limit past which more room is not worth a longer response."""
        return max(self.least_limit, self.most_limit - _FITTED_ROOM)

    def headroom(self, limit: float, layout: Layout, stride: int) -> float:
        """The bits that the modulus needs above the scale, for a limit of `limit` bits."""
        holds_all = max(self.bound + 1, limit + 1.5)
        return max(_LEAST_HEADROOM, min(holds_all, limit + _detection_bits(layout, stride)))

    def limit(self, available: float, layout: Layout, stride: int) -> int:
        """The most generous limit that `available` bits above the scale have room for."""
        limits = range(self.most_limit, self.least_limit, -1)
        roomy = (n for n in limits if self.headroom(n, layout, stride) <= available)
        return next(roomy, self.least_limit)


def output_ranges(
    network: Network, samples: SampleRows, bounds: Mapping[str, Bounds]
) -> dict[str, OutputRange]:
    """`bounds` hold for every accepted row. They set the limits if the target asks for a proof."""
    graph, target, found = samples.graph, samples.target, {}
    is_fitted = any(isinstance(node, Polynomial) for node in graph.nodes.values())
    for name, value in network.outputs.items():
        allowances = samples.allowances[name] / value.unit
        noise = _SIGMAS * float(allowances.max())
        bound = log2(
            1.02 * float((magnitude(bounds[graph.outputs[name]]) / value.unit).max()) + noise
        )
        peak = log2(float(np.abs(samples.outputs[name] / value.unit).max()) + noise)
        least = min(bound, peak + (_LEAST_ROOM if target.calibrated else _MADE_UP_ROOM))
        if target.proven is not None:
            most_bits = log2(allowances.min()) + _DECODABLE_BITS if target.batch_size > 1 else inf
            if not bound < most_bits:
                raise ModelError(
                    f"the proven bounds of {name!r} are too wide to decode beside other rows"
                )
            least = bound
        limit = ceil(max(least, log2(noise / STRAY)))
        most = min(limit + (_FITTED_ROOM if is_fitted else _EXACT_ROOM), bound + 1)
        found[name] = OutputRange(limit, max(limit, floor(most)), bound)
    return found


def fillers(
    network: Network, samples: SampleRows, ranges: Mapping[str, OutputRange]
) -> dict[str, Floats]:
    """An accepted row near zero to fill chunks with, unless it would diverge.

    It lies on a grid of powers of two, so that it tells nothing more of the accepted range.
    """
    row = {}
    for name, value in network.inputs.items():
        low, high = (np.broadcast_to(b, value.unit.shape) for b in samples.target.bounds[name])
        nearest = np.clip(0.0, low, high)
        step = np.exp2(np.floor(np.log2(np.where(high > low, high - low, 1))))
        row[name] = np.clip(np.sign(nearest) * np.ceil(np.abs(nearest) / step) * step, low, high)
    outputs = evaluate(samples.graph, {name: values[None] for name, values in row.items()})
    is_tame = all(
        (np.abs(outputs[name] / value.unit) <= 0.99 * 2.0 ** ranges[name].least_limit).all()
        for name, value in network.outputs.items()
    )
    return row if is_tame else {}
