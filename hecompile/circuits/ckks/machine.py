"""A circuit on a device, with its weights encoded: all that does not depend on a client's keys."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from hecompile.circuits.ckks import instructions as c
from hecompile.common.forking import ForkSafeLock
from hecompile.crypto.ckks.plaintexts import encode_periodic, plain_length, scalar_residues
from hecompile.crypto.ring.arithmetic import Arithmetic
from hecompile.crypto.ring.device import Device, Stack, Uploaded
from hecompile.crypto.ring.ring import Primes
from hecompile.errors import ResourceError

PORTION_BYTES = 1 << 25
"""Weights that are not kept are encoded this many at a time."""


class Cache:
    """Keeps what it makes while there is room; the rest is made again at each use."""

    def __init__(self, room: int) -> None:
        self._room, self._kept = room, dict[Hashable, Stack]()
        self.is_open = True
        """False while what is made will not be needed again."""

    def would_keep(self, name: Hashable, size: int) -> bool:
        return name in self._kept or size <= self._room * self.is_open

    def get(self, name: Hashable, size: int, make: Callable[[bool], Stack]) -> Stack:
        """The stack kept under `name`, or else a new one. `make` is told if it will be kept."""
        if name in self._kept:
            return self._kept[name]
        if not self.would_keep(name, size):
            return make(False)
        self._room -= size
        return self._kept.setdefault(name, make(True))


def kept_key_bytes(circuit: c.Circuit) -> int:
    """The most memory in which one evaluator keeps its expanded keys."""
    return min(circuit.cache_bytes, circuit.parameters.expanded_key_bytes)


class Machine:
    """What all evaluators of one circuit share. An evaluator holds `lock` while it runs."""

    def __init__(self, circuit: c.Circuit, device: Device[Any]) -> None:
        free = device.free_bytes()
        if circuit.working_bytes > free:
            raise ResourceError(
                f"the program needs {circuit.working_bytes / 1e9:.1f} GB of memory and "
                f"{free / 1e9:.1f} GB are free; compile it with a smaller --batch-size or "
                "with --memory, or run it on a larger machine"
            )
        self.circuit, self.device, self.ring = circuit, device, circuit.parameters.ring
        self.arithmetic: Arithmetic[Stack] = Arithmetic(self.ring, device)
        self.lock = ForkSafeLock()
        room = min(circuit.cache_bytes, (free - circuit.working_bytes) * 4 // 5)
        self.key_room = min(room, kept_key_bytes(circuit))
        self.weights = Cache(room - self.key_room)
        self._uploads: dict[int, Any] = {}
        self.runs = cache(lambda block: block.runs(circuit.parameters.tile < self.ring.degree))
        self.keys = cache(partial(c.Diagonals.keys, slots=self.ring.slots))
        self.biases = cache(self._biases)
        self.matrix = cache(partial(device.prepare_matrix, primes=self.ring.primes))

    def _biases(self, step: c.MatrixProduct) -> Any:
        if not step.bias:
            return None
        values, primes = step.bias.values[step.bias.choice, 0], self.ring.basis(step.result.limbs)
        return self.device.upload(scalar_residues(values, step.result.scale, primes).T.copy())

    def uploaded(self, array: Any) -> Any:
        """One of the circuit's own arrays on the device, kept as long as the machine."""
        if id(array) not in self._uploads:
            self._uploads[id(array)] = self.device.upload(array)
        return self._uploads[id(array)]

    def _plain_bytes(self, values: Any, stride: int, primes: Primes) -> int:
        length = plain_length(values.shape[1], stride)
        return 0 if length == 1 else 8 * len(values) * len(primes) * length

    def plains(
        self, values: Any, stride: int, scale: float, primes: Primes, lift: int = 1
    ) -> Stack:
        encode = partial(encode_periodic, self.arithmetic, values, stride, scale, primes, lift)
        size = self._plain_bytes(values, stride, primes)
        return self.weights.get((id(values), scale, primes, lift), size, encode)

    def portions(
        self, term: c.Term, stride: int, primes: Primes, lift: int
    ) -> Iterator[tuple[Stack, Uploaded, Uploaded]]:
        """A term's plaintexts, starts and products: whole if they are kept or small."""
        values, form = term.diagonals, (stride, term.scale, primes, lift)
        size = self._plain_bytes(values, stride, primes)
        if size <= PORTION_BYTES or self.weights.would_keep((id(values), *form[1:]), size):
            plains = self.plains(values, *form)
            yield plains, self.uploaded(term.starts), self.uploaded(term.products)
            return
        step, choices = max(1, len(values) * PORTION_BYTES // size), term.products[:, 1]
        for first in range(0, len(values), step):
            own = np.flatnonzero((first <= choices) & (choices < first + step))
            starts, products = np.searchsorted(own, term.starts), term.products[own] - (0, first)
            plains = encode_periodic(self.arithmetic, values[first : first + step], *form)
            yield plains, self.device.upload(starts), self.device.upload(products)
