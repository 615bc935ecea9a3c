"""What a program that was compiled for a threshold key says of that key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf, sqrt

from hecompile.crypto.rlwe.threshold.flooding import Flooding


@dataclass(frozen=True)
class CommitteeTerms:
    """Any `threshold` of up to `members` decrypt, and each floods its share."""

    threshold: int
    members: int
    batches: int
    """How many batches of the compiled size one key may decrypt."""
    coefficients: int = 1
    """How many coefficients those have in all. It is known once there is a circuit."""
    noise: Mapping[str, float] = field(default_factory=dict)
    """For each output, a bound on the RMS noise of its coefficients, on any accepted rows."""

    def __post_init__(self) -> None:
        is_counted = (
            2 <= self.threshold <= self.members and min(self.batches, self.coefficients) > 0
        )
        if not (is_counted and all(1 <= noise < inf for noise in self.noise.values())):
            raise ValueError("the committee's terms are not valid")

    def flooding(self, output: str) -> Flooding:
        return Flooding(self.noise[output], self.coefficients)

    def slot_flooding(self, output: str, degree: int) -> float:
        """The deviation of a whole quorum's flooding in a slot's real part, times the scale."""
        return self.flooding(output).deviation * sqrt(self.threshold * degree / 2)
