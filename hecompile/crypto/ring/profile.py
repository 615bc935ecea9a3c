"""What a planner may know of the device that will run its circuit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hecompile.crypto.ring.cpu import memory, panels


@dataclass(frozen=True)
class DeviceProfile:
    largest_digit: int
    """An entry of an `IntegerMatrix` above this is split in two, and takes twice the time."""
    idle_bytes: int
    """The most memory that the device keeps for reuse after large stacks have been freed."""
    matrix_work: Callable[[int, int, float, Sequence[int]], float]
    """The 16-bit products that an `IntegerMatrix` takes for each position of a polynomial, from
    its number of entries, its rows, the sum of its entries' sizes, and the primes."""


CPU = DeviceProfile(
    largest_digit=panels.LARGEST_DIGIT,
    idle_bytes=memory.IDLE_BYTES,
    matrix_work=lambda *matrix: panels.best_width(*matrix)[0],
)
