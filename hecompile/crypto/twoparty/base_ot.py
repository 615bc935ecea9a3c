"""The few oblivious transfers that need public-key operations, on libsodium's Ed25519 group.

Chou and Orlandi, "The simplest protocol for oblivious transfer" (2015), for honest but curious
parties. Both directions run at once.
"""

import hashlib
from collections.abc import Sequence

from hecompile.common.extras import needing
from hecompile.crypto.rlwe import sampling
from hecompile.crypto.twoparty.channel import Channel
from hecompile.errors import ServiceError

with needing("parties"):
    from nacl import bindings as sodium
    from nacl.exceptions import CryptoError

KEY_BYTES, POINT_BYTES = 16, 32

Pairs = list[tuple[bytes, bytes]]


def transfer_keys(
    channel: Channel, choices: Sequence[int]
) -> tuple[Pairs, list[bytes], tuple[bytes, bytes]]:
    """Pairs of random keys, of which the other party gets one each; the chosen keys of its pairs;
    and this party's and the other's public points, which are new each time."""
    times, base = (
        sodium.crypto_scalarmult_ed25519_noclamp,
        sodium.crypto_scalarmult_ed25519_base_noclamp,
    )
    secret, blinds = _scalar(), [_scalar() for _ in choices]
    ours = base(secret)
    theirs = channel.exchange(ours)
    try:
        asked = [
            (point, sodium.crypto_core_ed25519_add(point, theirs))[choice]
            for point, choice in zip(map(base, blinds), choices, strict=True)
        ]
        channel.send(b"".join(asked))
        chosen = [_key(i, theirs, asked[i], times(blind, theirs)) for i, blind in enumerate(blinds)]
        points, square, pairs = channel.receive(POINT_BYTES * len(asked)), times(secret, ours), []
        for i in range(len(asked)):
            point = points[POINT_BYTES * i :][:POINT_BYTES]
            if_zero = times(secret, point)
            if_one = sodium.crypto_core_ed25519_sub(if_zero, square)
            pairs.append((_key(i, ours, point, if_zero), _key(i, ours, point, if_one)))
    except CryptoError as error:
        raise ServiceError("the other party sent a point that is not in the group") from error
    return pairs, chosen, (ours, theirs)


def _scalar() -> bytes:
    return sodium.crypto_core_ed25519_scalar_reduce(sampling.seed() + sampling.seed())


def _key(index: int, *points: bytes) -> bytes:
    return hashlib.sha256(index.to_bytes(4) + b"".join(points)).digest()[:KEY_BYTES]
