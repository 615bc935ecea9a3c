"""AES under public keys, as the random permutations from which fast hashes are made.

`pi(x) ^ x` is correlation robust: Guo, Katz, Wang and Yu, "Efficient and secure multiparty
computation from fixed-key block ciphers" (2020). Each batch takes a new key, so that an attacker's
work on one batch is of no use on the next.
"""

import hashlib
from collections.abc import Iterator
from itertools import count

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from hecompile.crypto.ring.cpu.keystream import with_slack
from hecompile.crypto.twoparty.words import Bits, Words


class Permutation:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES128(key), modes.ECB()).encryptor()

    def hash(self, blocks: Words, space: Bits | None = None) -> Words:
        """`pi(x) ^ x` of contiguous `[..., 2]`; in `space`, from `with_slack`, if it is given."""
        space = with_slack(blocks.nbytes) if space is None else space
        self._cipher.update_into(blocks.reshape(-1).view(np.uint8).data, space.data)
        out = space[: blocks.nbytes].view(np.uint64).reshape(blocks.shape)
        out ^= blocks
        return out

    def stretch(self, keys: Words, words: int) -> Words:
        """`[..., words]` of pseudorandom words from secret `keys[..., 2]`."""
        blocks = np.repeat(keys[..., None, :], -(-words // 2), axis=-2)
        blocks[..., 0] ^= np.arange(blocks.shape[-2], dtype=np.uint64)
        return self.hash(blocks).reshape(*keys.shape[:-1], 2 * blocks.shape[-2])[..., :words]


def permutations(name: bytes) -> Iterator[Permutation]:
    """The same endless sequence for everyone who knows its `name`."""
    for number in count():
        yield Permutation(hashlib.sha256(name + number.to_bytes(8)).digest()[:16])
