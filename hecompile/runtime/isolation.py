"""Finding the rows that cost others their answers, and answering those others.

Rows that share a ciphertext can spoil each other: an overflow voids the whole chunk, and in some
layouts a row that diverges drowns its two neighbours.
"""

from collections.abc import Callable

import numpy as np

from hecompile.common.arrays import Arrays, Floats, Indices, Values
from hecompile.common.progress import announce
from hecompile.runtime.interface.results import Flags, unanswered

Compute = Callable[[Arrays], Values]
"""The circuit's outputs for at most one chunk of good rows."""


def bystanders(values: Values, rejected: Flags, rows_per_chunk: int) -> Flags:
    """The good rows with no answer whose loss may be another's doing: a neighbour is lost too."""
    lost = unanswered(values)
    rows = np.flatnonzero(lost)
    first = rows - rows % rows_per_chunk
    size = np.minimum(rows_per_chunk, len(lost) - first)
    before, after = (lost[first + (rows - first + step) % size] for step in (-1, 1))
    flags = np.zeros(len(lost), bool)
    flags[rows] = (before | after) & (size > 1)
    flags[rejected] = False
    return flags


def isolate(
    values: dict[str, Floats],
    rows: Arrays,
    unclear: Flags,
    rows_per_chunk: int,
    run: Compute,
    simulate: Compute | None = None,
) -> None:
    """Run the `unclear` rows again, and put the answers of all but the culprits into `values`.

    A simulator names the culprits at once, so that one more run answers the rest. Without one, or
    where it misses a culprit, each takes about log2(`rows_per_chunk`) runs of binary splitting.
    """

    def chosen(group: Indices) -> Arrays:
        return {name: array[group] for name, array in rows.items()}

    def lost_among(group: Indices) -> Indices:
        announce("Looking for the rows that diverged")
        outputs = run(chosen(group))
        for name, output in outputs.items():
            values[name][group] = output
        return group[unanswered(outputs)]

    indices = np.flatnonzero(unclear)
    if not len(indices):
        return
    chunks = np.split(indices, np.flatnonzero(np.diff(indices // rows_per_chunk)) + 1)
    if simulate:
        innocent = np.concatenate([c[~unanswered(simulate(chosen(c)))] for c in chunks])
        _split([], innocent, rows_per_chunk, lost_among)
    else:
        _split(chunks, indices[:0], rows_per_chunk, lost_among)


def _split(
    failed: list[Indices], untried: Indices, most: int, lost_among: Callable[[Indices], Indices]
) -> None:
    """Hwang's generalized binary splitting. A row is given up only once it has failed alone."""
    total, culprits = len(untried) + sum(map(len, failed)), 0
    while failed or len(untried):
        if failed:
            group = failed.pop()
        else:
            # The more culprits have turned up, the likelier a large group is to hold another.
            size = min(most, max(1, total // max(culprits, 1)))
            tried, untried = untried[:size], untried[size:]
            group = lost_among(tried)
            if len(tried) == 1:
                culprits += len(group)
                continue
        while len(group):
            half, rest = np.array_split(group, 2)
            if not len(lost := lost_among(half)):
                group = rest
                continue
            untried = np.concatenate([rest, untried])
            if len(half) == 1:
                culprits += 1
                break
            group = lost
