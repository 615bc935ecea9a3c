"""How many rounded answers a key may decrypt, if the server's owner gets to see them all.

An answer's noise is a linear function of the secret, which the server can write down. Rounding
hides it except where the true value lies within the noise of a boundary between two steps, and
the share of such values falls in proportion to the step. On small rings, the best attack that we
know finds a key from about 1.5 * degree * step / noise values (`benchmarks/leakage.py`).
"""

_ALLOWED = 1 / 8
"""A twelfth of what the attack needs. It leaves nine tenths of the secret's RMS unknown."""


def values_per_key(ring_degree: int, grid_over_noise: float) -> int:
    """`grid_over_noise` is the rounding step over the standard deviation of an answer's noise.

    The count is measured, not proven, and assumes that the server's owner does not choose inputs.
    """
    return max(1, int(_ALLOWED * ring_degree * grid_over_noise))
