"""Where to bootstrap: a shortest path over the boundaries between stages."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import networkx as nx
import numpy as np

from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.precision.stages import Stage
from hecompile.common.arrays import Indices

_LONGEST_RUN = 20
"""Of stages. A value that waits longer is refreshed only for the run that reads it."""


def crossing(stages: Mapping[Operation, int], amounts: Mapping[Operation, int]) -> Indices:
    """How much, on every branch, a cut after each stage would have to refresh."""
    counts, counted = np.zeros(max(stages.values()) + 1, np.int64), dict(stages)
    for operation, stage in sorted(stages.items(), key=lambda item: item[1]):
        for source in operation.sources:
            if source.sources:  # an input arrives with all the levels there are
                counts[max(counted[source], stage - _LONGEST_RUN) : stage] += amounts[source]
                counted[source] = stage
    return counts


def place(
    stages: Sequence[Stage], crossings: Indices, limbs: Sequence[int], refresh: float
) -> tuple[float, list[int]]:
    """The time, and each stage's level. `limbs` are each level's; `refresh` is one bootstrap.

    A run of stages ends on level 0, so that a short run is a cheap one.
    """
    runs = nx.DiGraph()
    for end in range(1, len(stages)):
        seconds = 0.0
        for length in range(1, min(end, len(limbs) - 1) + 1):
            seconds += stages[end - length + 1].limb_seconds * limbs[length]
            runs.add_edge(end - length, end, weight=seconds + refresh * crossings[end - length])
    seconds, cuts = nx.single_source_dijkstra(runs, 0, len(stages) - 1)
    levels = [end - stage for start, end in pairwise(cuts) for stage in range(start + 1, end + 1)]
    return seconds, [cuts[1], *levels]
