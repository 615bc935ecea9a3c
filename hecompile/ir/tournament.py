"""The maximum of each window as rounds of pairs, by max(a, b) == b + relu(a - b)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hecompile.common.arrays import Indices


@dataclass(frozen=True, eq=False)
class Round:
    """Entry `[i, window]` of the result is the larger of the elements `left` and `right` there.

    The first round indexes the source, and each later one the flat result of the round before.
    An element without a rival meets itself, or meets two, which changes no maximum.
    """

    left: Indices  # [pairs, windows]
    right: Indices


def rounds(windows: Indices) -> Iterator[Round]:
    """At least one round, for `windows[window, element]`. The last has one pair for each window."""
    players = windows.T
    while True:
        pairs = -(-len(players) // 2)
        yield Round(players[:pairs], players[-pairs:])
        if pairs == 1:
            return
        players = np.arange(pairs * len(windows)).reshape(pairs, -1)
