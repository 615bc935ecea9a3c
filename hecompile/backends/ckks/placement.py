"""Where to bootstrap: a shortest path over the boundaries between stages."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import networkx as nx
import numpy as np

from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.packing import Choice
from hecompile.backends.ckks.stages import Stage


def crossing(stages: Mapping[Operation, int], choices: Mapping[Operation, Choice]) -> list[int]:
    """The ciphertexts, on every branch, that a cut after each stage would have to refresh."""
    last: dict[Operation, int] = {}
    for operation, stage in stages.items():
        for source in operation.sources:
            last[source] = max(last.get(source, 0), stage)
    counts = np.zeros(max(stages.values()) + 1, np.int64)
    for operation, end in last.items():
        if operation.sources:  # an input arrives with all the levels there are
            counts[stages[operation] : end] += choices[operation].layout.count
    return [int(count) for count in counts]


def place(
    stages: Sequence[Stage], crossings: Sequence[int], limbs: Sequence[int], refresh: float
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
