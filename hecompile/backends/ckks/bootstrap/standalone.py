"""A circuit that only bootstraps, for measuring the procedure's time and precision."""

import numpy as np

from hecompile.backends.ckks.bootstrap.procedure import WRAPS, Bootstrapper, ring_for
from hecompile.backends.ckks.costs import PriceList
from hecompile.backends.ckks.emit.keys import KeyChooser
from hecompile.backends.ckks.emit.select import Fidelity
from hecompile.circuits.ckks import instructions as c
from hecompile.crypto.ring.profile import CPU

_SCALE_BITS = 36


def bootstrap_only(
    degree: int, slots: int, levels: int, limit: int, wrap: float = WRAPS[0]
) -> c.Circuit:
    """From input `x` to output `y`, with `levels` left and a modulus of at most `limit` bits."""
    ring = ring_for(degree, slots, levels, _SCALE_BITS, 0, limit)
    bootstrapper = Bootstrapper(ring, slots, CPU, wrap)
    procedure = bootstrapper.procedure(KeyChooser(PriceList(ring, CPU)), Fidelity.ROUNDED)
    chain = bootstrapper.chain.levels
    low, high = (c.Shape(1, 2, level.limbs, level.scale, slots) for level in (chain[0], chain[-1]))
    main = c.Block((c.Receive("x", result=low), c.Bootstrap(0, result=high)), {"y": 1}, 1)
    x, y = (c.Port(np.arange(slots)[None], np.ones(slots), s.limbs, s.scale) for s in (low, high))
    keys = c.sized_keys([procedure.block], degree // 2)
    parameters = c.Parameters(
        ring, 128, 1, 1, degree, keys, {"x": x}, {"y": y}, {"y": 2}, {}, False
    )
    return c.Circuit(parameters, main, procedure, 0, 2**34)
