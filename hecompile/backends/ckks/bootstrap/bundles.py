"""Narrow values side by side in one ciphertext, so that one bootstrap serves them all.

Joining them costs a level before the bootstrap, and parting them one after it.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate, groupby

import numpy as np

from hecompile.backends.ckks.emit.levels import Leveler
from hecompile.backends.ckks.layout.layouts import Layout, round_up
from hecompile.backends.ckks.maps import Weights, combine
from hecompile.backends.ckks.operations import Operation
from hecompile.common.arrays import Indices
from hecompile.ir.factors import Gather


def _groups(layouts: Mapping[Operation, Layout], capacity: int) -> Iterator[list[Operation]]:
    """Values that fit a ciphertext together. Sorted by their periods, they leave no gap."""
    narrow = sorted(
        (operation for operation, layout in layouts.items() if layout.count == 1),
        key=lambda operation: -layouts[operation].period,
    )
    ends = dict(zip(narrow, accumulate(layouts[o].period for o in narrow), strict=True))
    return (list(group) for _, group in groupby(narrow, lambda o: (ends[o] - 1) // capacity))


def _joined(layouts: list[Layout]) -> Layout:
    *starts, end = accumulate((layout.period for layout in layouts), initial=0)
    position = np.concatenate([s + each.slot for s, each in zip(starts, layouts, strict=True)])
    return Layout(position, round_up(end), 0 * position)


def _selecting(indices: Indices, size: int) -> Weights:
    return combine([Gather.select(indices, size)], with_taps=False)


def bootstrap_together(leveler: Leveler, wanted: Mapping[Operation, int], capacity: int) -> None:
    """Bring values up to their `wanted` levels, in ciphertexts of `capacity` features.

    A value with no partner is left to be bootstrapped where it is read.
    """
    layouts = {
        operation: value.layout
        for operation, level in wanted.items()
        if (value := leveler.latest[operation]).level < level
    }
    for group in _groups(layouts, capacity):
        if len(group) == 1:
            continue
        owners = np.repeat(np.arange(len(group)), [operation.size for operation in group])
        elements = np.concatenate([np.arange(operation.size) for operation in group])
        terms = tuple(
            (operation, _selecting(np.where(owners == index, elements, -1), operation.size))
            for index, operation in enumerate(group)
        )
        bundle = Operation(group[0].node, len(owners), (), terms)
        leveler.compute_in(
            bundle, _joined([layouts[operation] for operation in group]), leveler.bootstrap_level
        )
        for index, operation in enumerate(group):
            own = _selecting(np.flatnonzero(owners == index), bundle.size)
            part = Operation(operation.node, operation.size, (), ((bundle, own),))
            leveler.compute_in(part, layouts[operation], wanted[operation])
            leveler.latest[operation] = leveler.latest[part]
