"""Growing one tree, a level at a time, from shared gradients.

A node holds shares of every row's gradient and Hessian, which are 0 for rows that do not reach it.
Their sums to the left of each candidate split are a product with its owner's matrix of 0 and 1.
"""

from collections.abc import Mapping

import numpy as np

from hecompile.boosting import gains
from hecompile.boosting.half import Tree
from hecompile.boosting.routing import going_left
from hecompile.boosting.settings import Settings, Widths
from hecompile.boosting.splits import Candidates, Split, with_missing
from hecompile.boosting.table import Column
from hecompile.common.resources import available_memory
from hecompile.crypto.twoparty.linear import Matrix, Products
from hecompile.crypto.twoparty.packing import Packing
from hecompile.crypto.twoparty.party import Party
from hecompile.crypto.twoparty.words import Words
from hecompile.errors import ResourceError, ServiceError

_BYTES_A_ROW_AND_NODE, _BYTES_A_CANDIDATE_AND_NODE = 64, 600


class Grower:
    """What one party keeps from tree to tree. Party 0 has the labels."""

    def __init__(
        self,
        party: Party,
        columns: Mapping[str, Column],
        rows: int,
        other_columns: int,
        settings: Settings,
    ) -> None:
        self._party, self._columns, self._rows, self._settings = party, columns, rows, settings
        self.widths = Widths.of(rows, settings)
        self._bins = bins = min(settings.bins, rows + 1)
        counts = max(len(columns), 1), max(other_columns, 1)
        self._heights = [count * bins for count in counts]  # of our matrix, and the other's
        self._require_memory()
        self._candidates, self._products = Candidates(columns, rows, bins), Products(party.channel)
        # A name's lowest bit is the owner, and the rest is the owner's number for the candidate.
        # Number 0 leaves a node whole, and counts as party 0's.
        names = [
            2 * np.arange(owner, 1 + count * (2 * bins - 1)) + owner
            for owner, count in enumerate(counts[:: -1 if party.index else 1])
        ]
        self._names = party.constant(np.concatenate(names))

    def grow(self, gradients: Words, tag: str) -> Tree:
        party, settings, widths = self._party, self._settings, self.widths
        nodes, splits = gradients[None], list[Split | None]()
        sums = self._left_sums(nodes)
        for level in range(settings.depth):
            totals = nodes.sum(axis=1, keepdims=True)
            choice = gains.choose(party, sums, totals, self._names, settings, widths)
            splits += (chosen := self._open(choice.names))
            if level + 1 < settings.depth:
                rows = slice(0, self._rows)
                lefts = going_left(party, chosen, self._columns, rows, nodes, widths.sums)
                nodes, sums = _children(nodes, lefts), _children(sums, self._left_sums(lefts))
        leaves = gains.leaves(party, choice.weights, settings, widths)
        return Tree(tag, tuple(splits), tuple(leaves.tolist()))

    def _left_sums(self, nodes: Words) -> Words:
        """`[nodes, candidates, 2]`, in the order of the names."""
        x = nodes.transpose(0, 2, 1).reshape(-1, self._rows)
        own, other = (
            Packing.of(len(x), self._rows, count, self.widths.sums, 0) for count in self._heights
        )
        self._products.ask(other, x)
        ours = self._products.answer(Matrix(own, self._candidates.lefts), x)
        both = (ours, self._products.collect(other))[:: -1 if self._party.index else 1]
        sums = np.concatenate(both, axis=1).reshape(len(nodes), 2, -1).transpose(0, 2, 1)
        return np.pad(with_missing(sums, self._bins), [(0, 0), (1, 0), (0, 0)])

    def _open(self, names: Words) -> list[Split | None]:
        """Show both parties who owns each split, and its owner which it is."""
        party, known = self._party, [Split(), *self._candidates.splits]
        is_ours = -party.open(names, 1) == party.index
        party.send(names[~is_ours], gains.NAME_BITS)
        numbers = party.learn(names[is_ours], gains.NAME_BITS) >> 1
        if not ((numbers >= 0) & (numbers < len(known))).all():
            raise ServiceError("the other party's shares make no sense; start both again")
        own = iter(numbers.tolist())
        return [known[next(own)] if flag else None for flag in is_ours]

    def _require_memory(self) -> None:
        candidates = 2 * sum(self._heights)
        each = _BYTES_A_ROW_AND_NODE * self._rows + _BYTES_A_CANDIDATE_AND_NODE * candidates
        if (needed := each << self._settings.depth - 1) > (free := available_memory()):
            raise ResourceError(
                f"these trees need about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
                "are free; lower --depth or --bins"
            )


def _children(parents: Words, lefts: Words) -> Words:
    pairs: Words = np.stack([lefts, parents - lefts], axis=1)
    return pairs.reshape(-1, *parents.shape[1:])
