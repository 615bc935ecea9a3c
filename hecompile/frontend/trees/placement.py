"""Slots for rules and for copies of their comparisons, so that no step needs many rotations.

The slots take turns at the features, in a short pattern that repeats. A comparison lies in a slot
of its feature, where the client's digits already are, and a rule lies a short way before all of its
comparisons. Adding up a rule's comparisons is then a banded matrix, whatever the trees' shapes.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from hecompile.common.arrays import Indices
from hecompile.ir.factors import Matrix
from hecompile.runtime.interface.grid import BASE

BLOCK = 1 << 13
"""The slots of a ciphertext, at the least. No rule reaches from one block into the next."""
_LEAST_REACH = 128
_LOOKAHEAD, _FEW_SHARED = 256, 2


@dataclass(frozen=True, eq=False)
class Placement:
    sent: Indices
    """The feature that the client sends at each turn. It depends only on how many there are."""
    taken: Indices
    """For each turn of the slots, the turn of `sent` that the server moves there."""
    thresholds: Indices
    """The comparison in each slot, or -1."""
    rules: Indices
    """The slot of each rule. Slot 0 has none."""
    reads: Matrix
    """The rules' weights on the comparisons, `[rules, slots]`."""

    @property
    def size(self) -> int:
        return len(self.thresholds)

    @property
    def width(self) -> int:
        """The turns after which the features repeat."""
        return len(self.sent)

    @property
    def band(self) -> int:
        """A round number of slots that, from a rule's own on, hold all that it reads."""
        rules, slots = self.reads.nonzero()
        needed, step = int((slots - self.rules[rules]).max()) + 1, _LEAST_REACH // 2
        return min(-(-needed // step) * step, round_up(needed))


def round_up(size: float) -> int:
    """To a power of two."""
    return 1 << max(0, int(np.ceil(size)) - 1).bit_length()


def place_evenly(reads: Matrix, features: Indices) -> Placement:
    """`reads` is `[rules, comparisons]`, and `features` has each comparison's, counting from 0."""
    least = _most_in_a_rule(reads, features)
    sent = np.resize(np.arange(len(least)), round_up(len(least)))
    reach = max(_LEAST_REACH, len(sent) * int(least.max()))
    order = np.arange(reads.shape[0])
    # A longer reach takes more diagonals but fewer copies, which pays if it halves the vectors.
    options = (
        Placement(sent, np.arange(len(sent)), *_place(reads, features, sent, reach * n // 2, order))
        for n in (2, 3, 4)
    )
    return min(options, key=lambda option: option.size)


def place_by_demand(reads: Matrix, features: Indices) -> Placement:
    """With more turns for the features that the trees compare more often."""
    least = _most_in_a_rule(reads, features)
    width = round_up(max(_LEAST_REACH, 1.5 * least.sum()))
    # A comparison takes a slot about once for each stretch of rules that it is in.
    entries = reads.tocoo()
    stretches = entries.row.astype(np.int64) // (width // 2) * len(features) + entries.col
    demand = np.bincount(features[np.unique(stretches) % len(features)])
    copies = least.copy()
    for _ in range(width - least.sum()):
        copies[np.argmax(demand / copies)] += 1

    # Like features often stand side by side. Shuffled, each busy one has idle neighbours.
    rng = np.random.default_rng(0)
    sent = np.concatenate([rng.permutation(len(least)) for _ in range(0, width, len(least))])[
        :width
    ]
    distances = np.abs(np.arange(width)[:, None] - np.arange(width))
    owns = (np.flatnonzero(sent == feature) for feature in range(len(least)))
    nearest = np.array([own[distances[:, own].argmin(axis=1)] for own in owns])
    choices = np.repeat(nearest, copies, axis=0).T  # [turns, copies]
    turns, chosen = linear_sum_assignment((choices - np.arange(width)[:, None]) ** 4.0)
    taken = choices[turns, chosen]
    order = _balanced_order(reads, features, sent[taken], width)
    return Placement(sent, taken, *_place(reads, features, sent[taken], width, order))


def _most_in_a_rule(reads: Matrix, features: Indices) -> Indices:
    """For each feature, the most comparisons of it that one rule has."""
    entries = reads.tocoo()
    counts = sparse.csr_array(
        (np.ones(entries.nnz, np.int64), (entries.row, features[entries.col]))
    )
    return np.asarray(counts.max(axis=0).toarray().ravel())


def _balanced_order(reads: Matrix, features: Indices, pattern: Indices, reach: int) -> Indices:
    """The rules, with their runs in an order that keeps all features about as busy.

    A run is a tree or a branch: rules that share much with the one before.
    """
    used = sparse.csr_array(reads != 0).astype(np.int64)
    shared = used[1:].multiply(used[:-1]).sum(axis=1)
    firsts = [0]
    for rule in (np.flatnonzero(shared <= _FEW_SHARED) + 1).tolist():
        if not shared[rule - 1] or rule - firsts[-1] >= reach // 4:
            firsts.append(rule)
    runs = np.split(np.arange(reads.shape[0]), firsts[1:])
    entries = used.tocoo()
    pairs = np.unique(
        (np.searchsorted(firsts, entries.row, "right") - 1) * len(features) + entries.col
    )
    places = pairs // len(features), features[pairs % len(features)]
    counts = sparse.csr_array((np.ones(len(pairs)), places), (len(runs), pattern.max() + 1))
    needs = counts.toarray() * (len(pattern) / np.bincount(pattern))  # in slots

    order, waiting, backlog = [], list(range(len(runs)))[::-1], np.zeros(needs.shape[1])
    while waiting:
        candidates = waiting[-_LOOKAHEAD:]
        after = backlog + needs[candidates]
        best = int(np.argmin(after.max(axis=1) - after.mean(axis=1)))
        order.append(runs[waiting.pop(best - len(candidates))])
        backlog = (after[best] - max(len(order[-1]), after[best].max() - reach)).clip(0)
    return np.concatenate(order)


def _place(
    reads: Matrix, features: Indices, pattern: Indices, reach: int, order: Indices
) -> tuple[Indices, Indices, Matrix]:
    """Rule after rule, as early as its comparisons fit within `reach` slots from it on."""
    width, feature_of = len(pattern), features.tolist()
    block = max(BLOCK, 4 * round_up(reach))
    turns = [np.flatnonzero(pattern == feature).tolist() for feature in range(pattern.max() + 1)]
    free, latest = [0] * len(turns), [-1] * len(features)
    held: dict[int, int] = {}
    starts, members = reads.indptr.tolist(), reads.indices.tolist()
    rules, columns, position = np.empty(reads.shape[0], np.int64), members.copy(), 0
    for rule in order.tolist():
        own, position = members[starts[rule] : starts[rule + 1]], position + 1
        while behind := [member for member in own if latest[member] < position]:
            for member in behind:
                feature = feature_of[member]
                period, offset = divmod(max(free[feature], position), width)
                ahead, turn = divmod(bisect_left(turns[feature], offset), len(turns[feature]))
                slot = latest[member] = (period + ahead) * width + turns[feature][turn]
                held[slot], free[feature] = member, slot + 1
                position = max(position, slot - reach + 1, slot - slot % block)
        rules[rule] = position
        columns[starts[rule] : starts[rule + 1]] = [latest[member] for member in own]
    size = max(position, *columns) + 1
    thresholds = np.full(
        size if size > BLOCK else max(round_up(size), min(BASE * width, BLOCK)), -1
    )
    thresholds[columns] = [held[slot] for slot in columns]
    placed = sparse.csr_array((reads.data, columns, starts), shape=(len(rules), len(thresholds)))
    return thresholds, rules, placed
