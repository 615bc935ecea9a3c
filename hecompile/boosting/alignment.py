"""Finding the ids that two parties have in common, and showing neither the other's remaining ones.

The Diffie-Hellman set intersection of Meadows (1986) and of Huberman, Franklin and Hogg (1999), on
Curve25519: each party blinds the hashes of its ids, the other blinds them again, and equal ids
then have equal points. Both learn the common ids, and how many the other has.
"""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from hecompile.boosting.greeting import swap
from hecompile.boosting.settings import MOST_ROWS
from hecompile.common.arrays import Indices
from hecompile.common.extras import needing
from hecompile.common.progress import track
from hecompile.common.resources import available_cores
from hecompile.crypto.rlwe import sampling
from hecompile.crypto.twoparty.channel import Channel
from hecompile.errors import InputError, ServiceError

with needing("parties"):
    from nacl import bindings as sodium
    from nacl.exceptions import CryptoError

T = TypeVar("T")

_PRIME, _POINT_BYTES = 2**255 - 19, 32
_AT_ONCE, _PER_MESSAGE = 512, 1 << 15


class _Count(msgspec.Struct):
    ids: Annotated[int, msgspec.Meta(ge=1, le=MOST_ROWS)]


def align(channel: Channel, ids: Sequence[str]) -> Indices:
    """The places of the common `ids`, in an order that is the same for both parties."""
    if len(ids) > MOST_ROWS:
        raise InputError(f"a table may have {MOST_ROWS:,} rows, not {len(ids):,}")
    ordered = sorted(range(len(ids)), key=ids.__getitem__)
    names = [ids[at].encode(errors="surrogatepass") for at in ordered]
    count = swap(channel, _Count(len(ids))).ids
    # One comparison settles it for tables that were matched beforehand.
    whole = b"".join(len(name).to_bytes(4) + name for name in names)
    if count == len(ids) and _are_common(channel, [whole], 1)[0]:
        return np.array(ordered)
    common = np.array(ordered)[_are_common(channel, names, count)]
    if not len(common):
        raise InputError(
            "the two tables have no id in common; check that both spell them alike, with the same "
            f"leading zeros and capitals (here the first is {ids[0]!r:.40})"
        )
    return common


def _are_common(channel: Channel, names: list[bytes], count: int) -> list[bool]:
    secret, shuffle = sampling.seed(), sampling.seed()

    def blind(points: Sequence[bytes]) -> list[bytes]:
        try:
            return [sodium.crypto_scalarmult(secret, point) for point in points]
        except CryptoError as error:
            raise ServiceError("the other party sent a point that is not in the group") from error

    # Sent in the order of secret hashes, points say nothing of the ids' order.
    order = sorted(range(len(names)), key=lambda at: hashlib.sha256(shuffle + names[at]).digest())
    theirs, ours, step = set[bytes](), list[bytes](), _PER_MESSAGE
    with ThreadPoolExecutor(available_cores()) as pool:

        def each(function: Callable[[Sequence[T]], list[bytes]], items: Sequence[T]) -> list[bytes]:
            runs = (items[at : at + _AT_ONCE] for at in range(0, len(items), _AT_ONCE))
            return [point for run in pool.map(function, runs) for point in run]

        for start in track(range(0, max(len(names), count), step), "Matching ids"):
            own = [names[at] for at in order[start : start + step]]
            channel.send(b"".join(each(lambda run: blind(_on_curve(run)), own)))
            twice = each(blind, _points(channel, min(step, max(count - start, 0))))
            channel.send(b"".join(twice))
            theirs.update(twice)
            ours += _points(channel, len(own))
    found = {at for at, point in zip(order, ours, strict=True) if point in theirs}
    return [at in found for at in range(len(names))]


def _points(channel: Channel, count: int) -> list[bytes]:
    data = channel.receive(count * _POINT_BYTES)
    return [data[at : at + _POINT_BYTES] for at in range(0, len(data), _POINT_BYTES)]


def _on_curve(names: Sequence[bytes]) -> list[bytes]:
    """Hashes as points, by Elligator 2, in the form `(1 + y) / (1 - y)` that X25519 takes.

    A bare hash would be on the curve or on its twist, and blinding would not hide which.
    """
    digests = (hashlib.sha256(b"hecompile id " + name).digest() for name in names)
    points = map(sodium.crypto_core_ed25519_from_uniform, digests)
    ys = [int.from_bytes(point, "little") % 2**255 for point in points]
    # One inversion serves all, by Montgomery's trick.
    products = list(accumulate(ys, lambda product, y: product * (1 - y) % _PRIME, initial=1))
    inverse, found = pow(products.pop(), -1, _PRIME), []
    for y in reversed(ys):
        found.append(((1 + y) * inverse * products.pop() % _PRIME).to_bytes(_POINT_BYTES, "little"))
        inverse = inverse * (1 - y) % _PRIME
    return found[::-1]
