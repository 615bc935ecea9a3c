"""The matches of a maximum's tournament that cost a lookup: each distinct pair, once."""

from dataclasses import dataclass

import numpy as np

from hecompile.common.arrays import Indices
from hecompile.ir.tournament import rounds


@dataclass(frozen=True, eq=False)
class Matches:
    """One round. Players are numbered as the source's elements, followed by each winner so far."""

    left: Indices
    right: Indices
    window: Indices
    """For each match, one of the windows that it is played for."""


def distinct_matches(windows: Indices, source_size: int) -> tuple[list[Matches], Indices]:
    """The rounds that have a match, and the player who wins each window."""
    players, count, found = np.arange(source_size), source_size, []
    for pairs in rounds(windows):
        left, right = players[pairs.left], players[pairs.right]
        if len(left) > 1:
            # The odd player meets two rivals. One is enough, so the other gets a bye.
            right[0] = np.where(right[0] == left[-1], left[0], right[0])
        players, rivals = np.minimum(left, right).ravel(), np.maximum(left, right).ravel()
        if len(plays := np.flatnonzero(players != rivals)):
            distinct, first, match = np.unique(
                np.c_[players[plays], rivals[plays]], return_index=True, return_inverse=True, axis=0
            )
            found.append(Matches(distinct[:, 0], distinct[:, 1], plays[first] % len(windows)))
            players[plays] = count + match.ravel()
            count += len(distinct)
    return found, players
