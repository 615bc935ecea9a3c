"""Differential privacy for whole updates: Google's accountant, and OpenDP's discrete Gaussian.

The discrete Gaussian has the continuous one's Renyi bound (Canonne, Kamath and Steinke, 2020).
"""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from hecompile.common.arrays import Indices
from hecompile.common.extras import needing
from hecompile.crypto.ring.context import Context
from hecompile.errors import OptionError

_VALUES_AT_ONCE = 1 << 14


@cache
def noise_multiplier(epsilon: float, delta: float, rounds: int) -> float:
    """The noise in each round, over the sensitivity, that keeps all rounds within the budget."""
    with needing("parties"):
        accounting: Any = import_module("dp_accounting")

    def event(multiplier: float) -> Any:
        return accounting.SelfComposedDpEvent(accounting.GaussianDpEvent(multiplier), rounds)

    bracket = accounting.ExplicitBracketInterval(1e-3, 1e6)
    try:
        return float(
            accounting.calibrate_dp_mechanism(
                accounting.rdp.RdpAccountant, event, epsilon, delta, bracket
            )
        )
    except ValueError as error:
        raise OptionError(f"no noise fits an epsilon of {epsilon}; try 0.1 to 100") from error


def discrete_gaussian(context: Context, deviation: float, count: int) -> Indices:
    with needing("parties"):
        import opendp.prelude as opendp

    opendp.enable_features("contrib")
    integers = opendp.vector_domain(opendp.atom_domain(T="i64"))
    mechanism = opendp.m.make_gaussian(integers, opendp.l2_distance(T="f64"), deviation)
    zeros = np.array_split(np.zeros(count, np.int64), -(-count // _VALUES_AT_ONCE))
    return np.concatenate(context.map(lambda some: np.array(mechanism(some), np.int64), zeros))
