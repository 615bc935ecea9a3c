"""One party's state in a two-party computation."""

import hashlib
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hecompile.crypto.twoparty import base_ot
from hecompile.crypto.twoparty.channel import Channel
from hecompile.crypto.twoparty.extension import COLUMNS, Receiver, Sender
from hecompile.crypto.twoparty.permutations import permutations
from hecompile.crypto.twoparty.words import (
    Bits,
    Words,
    as_words,
    pack,
    packed_words,
    random_bytes,
    signed,
    unpack,
)


class Party:
    """A channel, with oblivious transfers in both directions. Setting up takes three rounds.

    It serves one thread. After any error it is out of step with the other, and must be dropped.
    """

    def __init__(self, channel: Channel, index: int) -> None:
        """One party has the `index` 0, and the other 1."""
        self.channel, self.index = channel, index
        choices = random_bytes(COLUMNS) & np.uint8(1)
        pairs, chosen, (ours, theirs) = base_ot.transfer_keys(channel, choices.tolist())
        self.session = hashlib.sha256(b"".join(sorted([ours, theirs]))).digest()
        """A public name that both parties have, and no other pair of parties."""
        self.permutations = permutations(self.session)
        self.receiver = Receiver(channel, pairs, permutations(ours))
        self.sender = Sender(channel, choices, chosen, permutations(theirs))

    def constant(self, value: ArrayLike) -> Words:
        """This party's share of whole numbers that both know."""
        words = as_words(value)
        return np.zeros_like(words) if self.index else words

    def negated(self, bits: Bits) -> Bits:
        """Shares of the opposites of shared bits."""
        return bits if self.index else bits ^ np.uint8(1)

    def send(self, values: NDArray[Any], *widths: int) -> None:
        """Send the low bits of `values`, which are as many equal runs as there are `widths`."""
        self.channel.send(pack(values, widths))

    def receive(self, shape: Sequence[int], *widths: int) -> Words:
        count = prod(shape) // len(widths)
        packed = self.channel.receive_array(np.uint64, packed_words(count, widths))
        return unpack(packed, count, widths).reshape(shape)

    def open(self, x: Words, bits: int) -> NDArray[np.int64]:
        """Show shared signed numbers to both parties."""
        self.send(x, bits)
        return self.learn(x, bits)

    def learn(self, x: Words, bits: int) -> NDArray[np.int64]:
        """Shared signed numbers, of which the other party calls `send` on its shares."""
        return signed(x + self.receive(x.shape, bits), bits)
