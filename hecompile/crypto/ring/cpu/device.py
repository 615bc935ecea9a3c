"""The `Device` that runs on the CPU's threads."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any, TypeVar

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from hecompile.circuits.ckks.instructions import IntegerMatrix
from hecompile.common.arrays import Indices
from hecompile.common.resources import available_memory
from hecompile.crypto.ring.cpu import bases, panels, pointwise
from hecompile.crypto.ring.cpu import bit_packing as packing
from hecompile.crypto.ring.cpu.memory import Pool, discard
from hecompile.crypto.ring.cpu.team import Team
from hecompile.crypto.ring.device import Basis, Conversion, Stack, Uploaded, Window
from hecompile.crypto.rlwe import wire
from hecompile.crypto.rlwe.wire import Packed, Words

T = TypeVar("T")

_NOTHING, _NO_BIASES = np.empty((0, 0, 0, 0)), np.empty((0, 0))
_IDENTITY = (np.empty(0, np.int64), np.empty(0, np.uint16))
_STREAM_WORDS = 1 << 16  # few enough to be reduced while they are in the cache


@cache
def _zeros() -> memoryview:
    return memoryview(bytes(8 << 17))


def _key_stream(seed: bytes, attempt: int, limb: int, word: int) -> Any:
    return Cipher(
        algorithms.AES(seed), modes.CTR(wire.counter_block(attempt, limb, word))
    ).encryptor()


def _fair_word(seed: bytes, limb: int, index: int, limit: int) -> int:
    blocks = (_key_stream(seed, attempt, limb, index).update(bytes(16)) for attempt in count(1))
    words = (int(np.frombuffer(block, np.uint64)[index % 2]) for block in blocks)
    return next(word for word in words if word <= limit)


class CpuDevice:
    """One thread at a time may call it, except from within `each`."""

    batch_bytes = 1 << 18

    def __init__(self, threads: int) -> None:
        self._team, self._alone, self._pool = Team(threads), Team(1), Pool()
        self._launch = self._team.launch
        self._local = threading.local()

    def free_bytes(self) -> int:
        return available_memory()

    def empty(self, count: int, parts: int, limbs: int, n: int, lasting: bool = False) -> Stack:
        return self._pool.empty(count, parts, limbs, n, lasting)

    def discard(self, x: Stack) -> None:
        discard(x)

    def upload(self, array: NDArray[Any]) -> Uploaded:
        return array

    def windows(self, limbs: int, degree: int, tile: int, width: int) -> Sequence[Window]:
        starts = range(0, degree, tile)
        return [Window(range(i, i + 1), range(k, k + tile)) for i in range(limbs) for k in starts]

    def each(self, function: Callable[[T], None], items: Sequence[T]) -> None:
        if len(items) < 3 * self._team.size or self._launch == self._alone.launch:
            for item in items:
                function(item)
            return
        self._launch = self._alone.launch
        try:
            self._team.share(function, items)
        finally:
            self._launch = self._team.launch

    def expand(self, out: Stack, packed: Packed, limb: int, start: int, first: int = 0) -> None:
        """A seeded limb into `out[count, positions]`, from position `start` of item `first`."""
        assert packed.seed is not None
        p, tile = packed.primes[limb], packed.tile
        limit, step = wire.largest_fair_word(p), max(1, _STREAM_WORDS // tile)
        if not hasattr(self._local, "words"):
            self._local.words = np.empty(len(_zeros()) // 8 + 2, np.uint64)
        space: Words = self._local.words
        stream = _key_stream(packed.seed, 0, limb, 0)
        for position in range(0, out.shape[1], tile):
            index = (start + position) * packed.count + first * tile
            stream.reset_nonce(wire.counter_block(0, limb, index))
            for item in range(0, len(out), step):
                block = out[item : item + step, position : position + tile]
                stream.update_into(_zeros()[: 8 * block.size], space.data.cast("B"))
                words = space[: block.size]
                if packing.reduce_words()(block, words, p) >= limit >> 32:
                    for at in np.flatnonzero(words > np.uint64(limit)):
                        words[at] = _fair_word(packed.seed, limb, index + int(at), limit)
                    packing.reduce_words()(block, words, p)
                index += block.size

    def unpack(self, out: Stack, packed: Packed, window: Window) -> None:
        start, stop = window.positions.start, window.positions.stop

        def unpack_limb(limb: int) -> None:
            p, target = packed.primes[limb], out[:, :, limb - window.limbs.start]
            for part in range(2 if packed.seed is None else 1):
                words = packed.words(part, limb, start, stop)
                packing.unpack()(target[:, part], words, packed.tile, p.bit_length(), p)
            if packed.seed is not None:
                self.expand(target[:, 1], packed, limb, start)

        self.each(unpack_limb, window.limbs)

    def pack_limb(self, packed: Packed, part: int, limb: int, x: Stack, first: int = 0) -> None:
        """Write `x[count, degree]` into the body, as the ciphertexts from `first` on."""
        p, words = packed.primes[limb], packed.words(part, limb, 0, packed.degree)
        runs = words.reshape(packed.degree // packed.tile, packed.count, -1)
        packing.pack()(x, runs[:, first : first + len(x)], p.bit_length(), p)

    def pack(self, x: Stack, primes: tuple[int, ...]) -> Packed:
        packed = Packed.blank(len(x), x.shape[3], primes, x.shape[3], None)
        for part, limb in np.ndindex(2, len(primes)):
            self.pack_limb(packed, part, limb, x[:, part, limb])
        return packed

    def interpolate(self, out: Stack, x: Stack, factors: Uploaded, basis: Basis) -> None:
        self._launch(bases.interpolate, out, x, factors, basis.primes, basis.ids, basis.twiddles)

    def convert(
        self, out: Stack, coefficients: Stack, addend: Stack | None, conversion: Conversion
    ) -> None:
        c, basis = conversion, conversion.target
        stacks = (out, coefficients, _NOTHING if addend is None else addend)
        tables = (c.spans, c.weights, c.factors, c.inverses)
        self._launch(bases.convert, *stacks, *tables, basis.primes, basis.ids, basis.twiddles)

    def tensor(
        self, out: Stack, left: Stack, right: Stack, factor: int, addend: Stack | None, basis: Basis
    ) -> None:
        addend = _NOTHING if addend is None else addend
        self._launch(pointwise.tensor, out, left, right, addend, float(factor), basis.primes)

    def accumulate(
        self,
        out: Stack,
        source: Stack,
        plains: Stack,
        starts: Uploaded,
        products: Uploaded,
        overwrite: bool,
        basis: Basis,
    ) -> None:
        stacks = (out, source, plains)
        self._launch(pointwise.accumulate, *stacks, starts, products, overwrite, basis.primes)

    def add_plain(self, x: Stack, plains: Stack, choice: Uploaded, basis: Basis) -> None:
        self._launch(pointwise.add_plain, x, plains, choice, basis.primes)

    def prepare_permutation(self, sources: Indices) -> Uploaded:
        tile = pointwise.TILE
        return np.argsort(sources[::tile]) * tile, (sources % tile * 8).astype(np.uint16)

    def switch(
        self,
        out: Stack,
        digits: Stack,
        key: Stack,
        key_limbs: Uploaded,
        before: Stack,
        lifts: Uploaded,
        permutation: Uploaded | None,
        after: Stack | None,
        basis: Basis,
    ) -> None:
        operands = (digits, key, key_limbs, before, lifts, _NOTHING if after is None else after)
        self._launch(pointwise.switch, out, *operands, *(permutation or _IDENTITY), basis.primes)

    def prepare_matrix(self, matrix: IntegerMatrix, primes: tuple[int, ...]) -> Uploaded:
        return panels.cut_into_panels(matrix, primes)

    def matrix_product(
        self, out: Stack, x: Stack, matrix: Uploaded, biases: Uploaded | None, basis: Basis
    ) -> None:
        biases = _NO_BIASES if biases is None else biases
        space = self.empty(*panels.space_for(x, out.shape[2], matrix))
        self._launch(panels.product, out, x, space, biases, basis.primes, *matrix)
