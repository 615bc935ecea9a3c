"""The cost model: the time, memory and bytes of a list of instructions.

The rates are those of one core of an AMD EPYC (Zen 3) with AVX2, in seconds for each residue.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import log2
from typing import assert_never

import numpy as np

from hecompile.circuits.ckks import instructions as c
from hecompile.circuits.ckks.evaluator import WAVE_BYTES
from hecompile.crypto.ckks.plaintexts import plain_length
from hecompile.crypto.ring.profile import CPU
from hecompile.crypto.ring.ring import Ring
from hecompile.crypto.rlwe.wire import packed_bytes

_TRANSFORM_LAYER = 0.20e-9
_PRODUCT = 0.22e-9  # modular, within a sum
_SHORT_PRODUCT = 0.015e-9  # of 16 bits
_PASS = 0.6e-9  # reduce and store
_STREAM = 0.5e-9  # read from main memory
_TENSOR = 1.6e-9
_UNPACK = 3.0e-9
_SAMPLE = 110e-9  # SEAL draws one error term
_LAUNCH = 8e-6

TYPICAL_SHARE = 0.75
"""Of these times, for the report. Cores with AVX-512 take about half, so this is near both."""
BASE_BYTES = 200_000_000
"""The interpreter, libraries and kernels."""

# What a second of the client's time and a byte on the wire are worth, in seconds of the server's.
CLIENT_WEIGHT, REQUEST_BYTE, KEY_BYTE = 0.15, 0.7e-9, 0.35e-9
# Encoded weights take memory, and the first request waits about ten times this for each byte.
WEIGHT_BYTE, FREE_WEIGHT_BYTES = 0.15e-9, 1 << 28


class Rates:
    """The time of each building block, for one ciphertext of a ring."""

    def __init__(self, ring: Ring) -> None:
        self.ring, self._n = ring, ring.degree
        self._transform = self._n * (log2(self._n) * _TRANSFORM_LAYER + _PASS / 2)
        self.digits = cache(lambda *sizes: len(ring.digits(*sizes)))

    def divide(self, parts: int, dropped: int, kept: int) -> float:
        products = kept * self._n * _PRODUCT * (dropped + 2 if dropped > 1 else 1)
        return (
            parts * ((dropped + kept) * self._transform + products) + 2 * _LAUNCH if dropped else 0
        )

    def decompose(self, limbs: int, special: int, slack: int = 0) -> float:
        digits = self.digits(limbs, special, slack)
        size, foreign = limbs / digits, digits * (limbs + special) - limbs
        products = foreign * self._n * _PRODUCT * (size + 2 if size > 1 else 1)
        return (limbs + foreign) * self._transform + products + 2 * _LAUNCH

    def switch(self, limbs: int, special: int, slack: int = 0) -> float:
        each = self.digits(limbs, special, slack) * (_PRODUCT + _STREAM) + _PASS
        return 2 * (limbs + special) * self._n * each + _LAUNCH

    def giant(self, limbs: int, special: int, slack: int = 0, keys: int = 1) -> float:
        hoisted = self.divide(1, special, limbs) + self.decompose(limbs, special, slack)
        return hoisted + keys * self.switch(limbs, special, slack)

    def rescale(self, parts: int, limbs: int, kept: int, special: int, slack: int = 0) -> float:
        sizes = (limbs, special, slack)
        relinearize = self.decompose(*sizes) + self.switch(*sizes) if special else 0
        return relinearize + self.divide(parts, limbs - kept + special, kept)

    def products(self, count: int, outputs: int, parts: int, limbs: int, length: int) -> float:
        each = self._n * parts * _PRODUCT + length * _STREAM
        return limbs * (count * each + outputs * parts * self._n * _PASS) + _LAUNCH

    def integer_products(
        self, count: int, size: float, inputs: int, outputs: int, parts: int, limbs: int
    ) -> float:
        """`count` weights of this mean `size`."""
        digits = 1 + (size > CPU.largest_digit / 3)
        weight, primes = count * min(size, CPU.largest_digit / 2), self.ring.basis(limbs)
        work = CPU.matrix_work(digits * count, digits * outputs, weight, primes)
        return parts * self._n * (work * _SHORT_PRODUCT + limbs * inputs * _PASS)

    def tensor(self, limbs: int) -> float:
        return limbs * self._n * _TENSOR

    def unpack(self, limbs: int) -> float:
        return limbs * (self._n * _UNPACK + 2 * _LAUNCH)

    def encode(self, residues: float) -> float:
        return 1.6 * residues * self._transform / self._n

    def request(self, limbs: int) -> float:
        """What a ciphertext costs before it reaches the server, in the server's seconds."""
        encrypt = self._n * _SAMPLE + limbs * 3 * self._transform
        return CLIENT_WEIGHT * encrypt + REQUEST_BYTE * packed_bytes(
            1, self._n, self.ring.basis(limbs)
        )

    def key_bytes(self, limbs: int, special: int, slack: int = 0) -> int:
        return packed_bytes(
            self.digits(limbs, special, slack), self._n, self.ring.basis(limbs, special)
        )

    def stack_bytes(self, count: int, parts: int, limbs: int) -> int:
        return 8 * count * parts * limbs * self._n


@dataclass(frozen=True)
class Price:
    seconds: float
    weight_bytes: int = 0
    scratch_bytes: int = 0


def price_diagonals(rates: Rates, step: c.Diagonals, counts: Iterable[int], stride: int) -> Price:
    """`counts` are the ciphertexts of each term's source."""
    shape, limbs, special = step.result, step.limbs, step.special
    sums = len(step.giants) * shape.count
    seconds = shape.count * rates.divide(shape.parts, limbs - shape.limbs + special, shape.limbs)
    if special:
        groups = [1] * sum(map(bool, step.gaps)) + [
            *map(len, step.keys(stride, rates.ring.slots).folds)
        ]
        seconds += shape.count * sum(rates.giant(limbs, special, step.slack, n) for n in groups)
    weights = babies = 0
    for term, count in zip(step.terms, counts, strict=True):
        used, length = limbs, plain_length(term.diagonals.shape[1], stride)
        if term.babies != (0,):
            used, switches = limbs + special, len(term.babies) * rates.switch(limbs, special)
            seconds += count * (rates.decompose(limbs, special) + switches)
            babies = max(babies, rates.stack_bytes(count * len(term.babies), 2, used))
        seconds += rates.products(len(term.products), sums, shape.parts, used, length)
        weights += 8 * len(term.diagonals) * used * length
    scratch = babies + rates.stack_bytes(sums, shape.parts, limbs + special)
    return Price(seconds, weights, scratch if special or limbs > shape.limbs else 0)


def _price(rates: Rates, block: c.Block, step: c.Instruction, refresh: Price) -> Price:
    shape, shapes = step.result, [block.instructions[source].result for source in step.sources]
    match step:
        case c.Receive():
            return Price(shape.count * rates.unpack(shape.limbs))
        case c.MatrixProduct():
            entries = len(step.matrix.weights)
            sample = np.abs(step.matrix.weights[:: entries // 1000 + 1])
            size = float(sample.mean()) if entries else 0.0
            stacks = (shapes[0].count, shape.count, shape.parts, shape.limbs)
            return Price(rates.integer_products(entries, size, *stacks), 6 * entries)
        case c.Diagonals():
            return price_diagonals(rates, step, (source.count for source in shapes), block.stride)
        case c.Multiply():
            return Price(shape.count * rates.tensor(shape.limbs) + _LAUNCH)
        case c.Rescale():
            sizes = (shape.parts, shapes[0].limbs, shape.limbs, step.special, step.slack)
            return Price(shape.count * rates.rescale(*sizes))
        case c.Raise():
            switch = rates.rescale(2, shape.limbs, shape.limbs, step.special)
            return Price(switch + rates.divide(2, 1, shape.limbs))
        case c.Bootstrap():
            return Price(shape.count * refresh.seconds, 0, refresh.scratch_bytes)
        case _:
            assert_never(step)


def price_block(
    rates: Rates, block: c.Block, tile: int, refresh: Price = Price(0)
) -> tuple[Price, list[float]]:
    """The whole, with the peak of live ciphertexts as its scratch, and each instruction's time."""
    prices = [_price(rates, block, step, refresh) for step in block.instructions]
    weights = sum(price.weight_bytes for price in prices)
    sizes = []
    for step in block.instructions:
        shape = step.result
        sizes.append(rates.stack_bytes(shape.count, shape.parts, shape.limbs))
        if step.bias:
            length = plain_length(step.bias.values.shape[1], block.stride)
            weights += 8 * len(step.bias.values) * shape.limbs * length
    live: dict[int, int] = {}
    peak = 0
    for run in block.runs(tile < rates.ring.degree):
        live |= {index: sizes[index] for index in run.kept}
        if run.tiled:
            scratch = sum(sizes[index] for index in run.steps) * tile // rates.ring.degree
        else:
            scratch, step = prices[run.steps[0]].scratch_bytes, block.instructions[run.steps[0]]
            if isinstance(step, c.Rescale) and step.source in run.freed:
                scratch -= max(0, sizes[run.steps[0]] - WAVE_BYTES)
        peak = max(peak, sum(live.values()) + scratch)
        for index in run.freed:
            live.pop(index, None)
    seconds = [price.seconds for price in prices]
    return Price(sum(seconds), weights, peak), seconds
