"""Drawing calibration rows so that rare classes and the tails of the outputs are well covered."""

import numpy as np

from hecompile.analysis.accuracy.clauses import RAREST_THRESHOLD
from hecompile.common.arrays import Arrays, Floats, Indices

_MOST_TAILS = 16
_COMMON = 0.2
"""A kind of row that is rarer than this is drawn that many times more often."""


def rarity(outputs: Arrays) -> Floats:
    """For each row, the share of rows that are in its class, or as far out in some tail."""
    rows = len(next(iter(outputs.values())))
    shares = np.ones(rows)
    for values in outputs.values():
        flat = values.reshape(rows, -1)
        width = flat.shape[1]
        if flat.dtype.kind != "f":
            if width == 1:
                shares = np.minimum(shares, _class_shares(flat[:, 0]))
            continue
        flat = np.nan_to_num(flat.astype(np.float64))
        if width > 1 and values.ndim == 2:
            shares = np.minimum(shares, _class_shares(flat.argmax(axis=1)))
        if width > _MOST_TAILS:
            flat = np.abs(flat - flat.mean(axis=0)).max(axis=1, keepdims=True)
        tails = np.min([_ranks(sign * column) for column in flat.T for sign in (1, -1)], axis=0)
        # Among many columns, every row is far out in one. So the rows are ranked once more.
        shares = np.minimum(shares, _ranks(tails) / rows)
    return shares


def _ranks(values: Floats) -> Indices:
    """For each value, how many are at most as large."""
    return np.searchsorted(np.sort(values), values, "right").astype(np.int64)


def _class_shares(labels: Indices) -> Floats:
    """As a multiple of an even share, so that balanced classes are not rare."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(sizes[classes] / len(labels) * max(len(sizes) / 2, 1))


def draw(shares: Floats, wanted: int, held_out: int) -> tuple[Indices, Floats]:
    """`wanted` rows, and for each the weight that makes shares among them true again.

    The first `held_out` rows and the others are each shuffled, and equally rich in rare rows.
    """
    rng = np.random.default_rng(0)
    order = np.lexsort((rng.random(len(shares)), shares))
    chances = _chances(np.maximum(_COMMON / np.maximum(shares[order], RAREST_THRESHOLD), 1), wanted)
    at = _systematic(chances, wanted)
    is_held = np.zeros(wanted, bool)
    is_held[_systematic(np.full(wanted, held_out / wanted), held_out)] = True
    at = np.concatenate([rng.permutation(at[is_held]), rng.permutation(at[~is_held])])
    return order[at], 1 / chances[at]


def _chances(priorities: Floats, wanted: int) -> Floats:
    """In proportion to the falling `priorities`, but at most 1, and `wanted` in all."""
    certain = np.arange(wanted)
    gains = (wanted - certain) / np.cumsum(priorities[::-1])[::-1][:wanted]
    first = np.argmax(gains * priorities[:wanted] <= 1 + 1e-9)
    return np.asarray(np.minimum(gains[first] * priorities, 1))


def _systematic(chances: Floats, wanted: int) -> Indices:
    """Each position with its chance, at even steps, so that no stretch is missed by luck."""
    return np.searchsorted(np.cumsum(chances), np.arange(wanted) + 0.5).astype(np.int64)
