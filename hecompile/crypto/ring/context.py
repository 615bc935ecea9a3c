"""A ring, ready to compute in on the CPU."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from hecompile.common.resources import available_cores
from hecompile.crypto.ring.arithmetic import Arithmetic
from hecompile.crypto.ring.cpu.device import CpuDevice
from hecompile.crypto.ring.cpu.team import Team
from hecompile.crypto.ring.ring import Ring
from hecompile.errors import OptionError

T = TypeVar("T")
R = TypeVar("R")


class Context:
    """What polynomials, keys and ciphertexts of one ring share. Any thread may use it."""

    def __init__(self, ring: Ring, security: int | None = 128, threads: int | None = None) -> None:
        """Refuses a ring of less than `security` bits. Pass `None` only for a test's toy ring, or
        for one that has been checked. `threads` defaults to the cores available."""
        if security is not None and (flaw := ring.flaw(security)):
            raise OptionError(f"the ring's {flaw}")
        self.ring, self.security, self.threads = ring, security, threads or available_cores()
        self.device = CpuDevice(1)
        self.arithmetic = Arithmetic(ring, self.device)
        self._team = Team(self.threads)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """The results of `function` on independent items, which the threads share."""
        results: dict[int, R] = {}

        def run(numbered: tuple[int, T]) -> None:
            results[numbered[0]] = function(numbered[1])

        self._team.share(run, enumerate(items))
        return [results[index] for index in range(len(results))]
