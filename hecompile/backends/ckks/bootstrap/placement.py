"""Where to bootstrap: a shortest path over the boundaries between stages.

A cut after a stage bootstraps every value that crosses it. That takes time and adds error, so
the path is the quickest whose error stays within a budget, by Lagrangian relaxation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

from hecompile.backends.ckks.operations import Operation, sinks
from hecompile.backends.ckks.precision.stages import Stage
from hecompile.common.arrays import Floats

_LONGEST_RUN = 20
"""A value that waits for more stages than this is bootstrapped only for the run that reads it."""
_PENALTY_BITS = (-10.0, 30.0)  # the range of a unit of error's price, in bootstraps
_BISECTIONS = 7


def crossing(stages: Mapping[Operation, int], amounts: Mapping[Operation, float]) -> Floats:
    """For a cut after each stage, the total amount of the values that it would bootstrap."""
    totals, counted = np.zeros(max(stages.values()) + 1), dict(stages)
    at_lowest_level = set(sinks(stages))
    for operation, stage in sorted(stages.items(), key=lambda item: item[1]):
        for source in operation.sources:
            if source.sources:  # an input arrives with all the levels there are
                # Any value above the lowest level will do for a sink, however long it has waited.
                end = stages[source] + 1 if operation in at_lowest_level else stage
                totals[max(counted[source], end - _LONGEST_RUN) : end] += amounts[source]
                counted[source] = max(counted[source], end)
    return totals


@dataclass(frozen=True)
class Placement:
    seconds: float
    error: float
    """What its bootstraps add, in allowances."""
    levels: list[int]
    """Of each stage. A run of stages ends on level 0, so that a short run is a cheap one."""


def _shortest(
    stages: Sequence[Stage],
    limbs: Sequence[int],
    seconds: Floats,
    variances: Floats,
    penalty: float,
) -> Placement:
    tolls = (seconds + penalty * variances).tolist()
    best = [(0.0, 0)]
    for end in range(1, len(stages)):
        run, options = 0.0, []
        for length in range(1, min(end, len(limbs) - 1) + 1):
            run += stages[end - length + 1].limb_seconds * limbs[length]
            options.append((best[end - length][0] + tolls[end - length] + run, end - length))
        best.append(min(options))
    levels, end, variance = list[int](), len(stages) - 1, 0.0
    while end:
        levels, end = [*range(end - best[end][1] - 1, -1, -1), *levels], best[end][1]
        variance += variances[end]
    return Placement(best[-1][0] - penalty * variance, sqrt(variance), [levels[0] + 1, *levels])


def place(
    stages: Sequence[Stage], limbs: Sequence[int], seconds: Floats, variances: Floats, budget: float
) -> Placement | None:
    """The quickest placement whose error is within `budget`, or else the one with the least.

    `limbs` are each level's. `seconds` and `variances` are each cut's; infinite time forbids it.
    """
    best = _shortest(stages, limbs, seconds, variances, 0)
    if best.seconds == inf:
        return None
    if best.error <= budget:
        return best
    unit, (low, high) = best.seconds / len(stages) / budget**2, _PENALTY_BITS
    best = _shortest(stages, limbs, seconds, variances, unit * 2**high)
    for _ in range(_BISECTIONS if best.error <= budget else 0):
        middle = (low + high) / 2
        trial = _shortest(stages, limbs, seconds, variances, unit * 2**middle)
        best, low, high = (trial, low, middle) if trial.error <= budget else (best, middle, high)
    return best
