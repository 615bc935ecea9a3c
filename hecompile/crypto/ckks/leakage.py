"""How many rounded answers a key may decrypt, if the server's owner gets to see them all."""


def values_per_key(ring_degree: int, grid_over_noise: float) -> int:
    """`grid_over_noise` is the rounding step over the standard deviation of an answer's noise."""
    return int(ring_degree * max(grid_over_noise, 1.0) / 8)
