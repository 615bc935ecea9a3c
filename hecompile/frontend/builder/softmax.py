"""Softmax from bounded functions.

Spelled with exp and 1/x, softmax spans many orders of magnitude, which no polynomial follows.
So the scores meet in a tournament instead. Where groups with log-sum-exps a and b meet, the first
takes the share sigmoid(a - b), and together they have b + softplus(a - b). A score's probability
is the product of its shares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.frontend.builder.algebra import on_client, weighted_sum
from hecompile.frontend.builder.elements import elements_of, ids_of, rows_of
from hecompile.frontend.builder.pointwise import add, apply, detached, multiply, subtract
from hecompile.frontend.builder.tensor import (
    Tensor,
    Value,
    concatenate,
    encrypted,
    from_blocks,
    to_blocks,
)

_Flags = NDArray[np.bool_]
_HIDDEN = -1e4
"""An attention mask puts the scores that it hides at least this far below the others."""


def softmax(x: Tensor, axes: Sequence[int] = (-1,), logarithm: bool = False) -> Tensor:
    result = on_client("LogSoftmax" if logarithm else "Softmax", to_blocks(x, axes), x.dtype)
    if x.term:
        scores, constants = _without_constants(x)
        offsets = to_blocks(constants, axes)
        with np.errstate(invalid="ignore"):
            offsets = offsets - offsets.max(axis=-1, keepdims=True)
        kept = offsets > _HIDDEN
        blocks = encrypted(add(to_blocks(scores, axes), np.where(kept, offsets, 0)))
        log_sum, shares = _tournament(blocks, kept)
        if logarithm:
            shares = add(subtract(blocks, log_sum[..., None]), np.where(kept, 0, offsets))
        result = replace(result, term=encrypted(shares).term)
    return from_blocks(result, x.shape, axes)


def _without_constants(x: Tensor) -> tuple[Tensor, NDArray[Any]]:
    """Scores, and the mask that was added to them or put in their place."""
    term, scores, offsets = x.notes.get("offset", (None, x, 0.0))
    if term is not x.term or scores.shape != x.shape or np.min(offsets) > _HIDDEN:
        scores, offsets = x, 0.0
    constants = x.circuit.elements.split(elements_of(scores.ids))[1].reshape(x.shape)
    ids = np.where(constants == 0, scores.ids, ids_of(np.zeros((), np.int64), rows_of(scores.ids)))
    return Tensor.of(x.circuit, ids, x.dtype), offsets + constants


def log_sum_exp(blocks: Tensor) -> Tensor:
    result = on_client("LogSumExp", blocks, blocks.dtype)
    if blocks.term is None:
        return result
    return replace(result, term=_tournament(blocks, np.ones(blocks.shape, bool))[0].term)


@dataclass(frozen=True)
class _Groups:
    """Each group's log-sum-exp, left as a weighted sum so that using it takes one level."""

    terms: Tensor  # [..., groups, terms]
    weights: NDArray[Any]
    kept: _Flags  # [..., groups]

    def paired(self) -> "_Groups":
        """`[..., pairs, 2, terms]`. An odd group meets one that is masked."""
        count = self.kept.shape[-1]
        order = np.minimum(np.arange(count + count % 2), count - 1).reshape(-1, 2)
        real = np.arange(order.size).reshape(-1, 2) < count
        return _Groups(
            self.terms[..., order, :], self.weights[..., order, :], self.kept[..., order] & real
        )


def _tournament(x: Tensor, kept: _Flags) -> tuple[Tensor, Value]:
    """The log-sum-exp of the scores that are kept, and their softmax."""
    groups = _Groups(x[..., None], np.ones((*x.shape, 1)), kept)
    shares: Value = kept.astype(np.float64)
    position = np.arange(x.shape[-1])
    while (count := groups.kept.shape[-1]) > 1:
        pairs = groups.paired()
        joined = (*pairs.kept.shape[:-1], -1)
        terms, contested = pairs.terms.reshape(joined), pairs.kept.all(axis=-1)
        signed = (pairs.weights * np.array([[1.0], [-1.0]])).reshape(joined) * contested[..., None]
        lead = weighted_sum(terms[..., : count // 2, :], signed[..., : count // 2, :])
        match = np.minimum(np.arange(contested.shape[-1]), count // 2 - 1)

        pair, second = position // 2, position % 2
        won = encrypted(apply("Sigmoid", lead))[..., match[pair], None]
        slope = contested[..., pair] * (1.0 - 2 * second) * kept
        base = np.where(contested[..., pair], second, 1.0) * kept
        share = detached(add(weighted_sum(won, slope[..., None]), base))
        shares = multiply(shares, share) if isinstance(shares, Tensor) else share

        carried = np.stack([~pairs.kept[..., 1], pairs.kept[..., 1]], -1)[..., None]
        gain = apply("Softplus", lead)[..., match, None]
        groups = _Groups(
            encrypted(concatenate([terms, gain], -1)),
            np.concatenate([(pairs.weights * carried).reshape(joined), contested[..., None]], -1),
            pairs.kept.any(axis=-1),
        )
        position = pair
    if not isinstance(shares, Tensor):
        shares = add(multiply(x, 0.0), shares)
    return weighted_sum(groups.terms, groups.weights)[..., 0], shares
