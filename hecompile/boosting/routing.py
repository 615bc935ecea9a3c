"""Sending shared values down trees, with neither party learning which way a row goes.

The owner of a split multiplies by its own left-or-right bits, at one oblivious transfer a row.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from hecompile.boosting.half import Tree
from hecompile.boosting.splits import Split
from hecompile.boosting.table import Column
from hecompile.crypto.twoparty.party import Party
from hecompile.crypto.twoparty.transfers import bit_products
from hecompile.crypto.twoparty.words import Words

_VALUES_AT_ONCE = 1 << 22


def going_left(
    party: Party,
    splits: Sequence[Split | None],
    columns: Mapping[str, Column],
    rows: slice,
    values: Words,
    bits: int,
) -> Words:
    """`values[nodes, rows, k]` for the rows that each node's split sends left, and 0 for others."""
    (_, count, k), is_ours = values.shape, np.array([split is not None for split in splits])
    lefts = np.array([s.goes_left(columns, rows) for s in splits if s is not None], np.uint8)
    chosen, offered = bit_products(
        party, lefts.reshape(1, -1), values[~is_ours].reshape(1, -1, k), [bits]
    )
    out = np.empty(values.shape, np.uint64)
    out[is_ours] = values[is_ours] * lefts.reshape(-1, count, 1) + chosen.reshape(-1, count, k)
    out[~is_ours] = offered.reshape(-1, count, k)
    return out


def predict(
    party: Party, trees: Sequence[Tree], columns: Mapping[str, Column], count: int, bits: int
) -> Words:
    """Shares of the sum of the leaves that each of `count` rows reaches. All trees go at once."""
    sums = np.zeros(count, np.uint64)
    if not trees:
        return sums
    leaves = np.array([tree.leaves for tree in trees], np.uint64)
    step = max(1, 2 * _VALUES_AT_ONCE // leaves.size)
    for rows in (slice(at, min(at + step, count)) for at in range(0, count, step)):
        values, nodes = leaves.reshape(-1, 1, 1), leaves.shape[1]
        while nodes := nodes // 2:
            splits = [split for tree in trees for split in tree.splits[nodes - 1 : 2 * nodes - 1]]
            shape = (len(splits), rows.stop - rows.start, 1)
            leads = np.broadcast_to(values[::2] - values[1::2], shape)
            values = values[1::2] + going_left(party, splits, columns, rows, leads, bits)
        sums[rows] = values.sum(axis=0)[:, 0]
    return sums
