"""Primes and scales for a circuit without bootstrapping.

Scales grow from stage to stage, and a stage may shed primes or not. Each limb costs time in
every stage that carries it, so the search sheds them where that pays.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import ceil, floor, log2, prod, sqrt

from hecompile.backends.ckks.precision.stages import Stage
from hecompile.crypto.ring.modular import MAX_PRIME_BITS
from hecompile.crypto.ring.ring import MAX_TERMS, Ring, is_prime

_BEAM = 24
_MOST_SPECIAL = 12
_LARGEST_INPUT_SCALE = 48  # so that its coefficients are exact in float64


@dataclass(frozen=True)
class Rung:
    limbs: int
    scale: float


@dataclass(frozen=True)
class Ladder:
    """Rung 0 is the lowest. An operation reads at one rung, and leaves its result on the next."""

    ring: Ring
    rungs: tuple[Rung, ...]

    def working_scale(self, level: int) -> float:
        """The scale of the products that are divided down to rung `level`."""
        dropped = self.ring.primes[self.rungs[level].limbs : self.rungs[level + 1].limbs]
        return self.rungs[level].scale * prod(dropped)


class PrimePicker:
    def __init__(self, degree: int) -> None:
        self._step, self._taken = 2 * degree, set[int]()
        self._narrowest = log2(degree) + 7  # below this, primes are too scarce

    def _first(self, candidates: Iterator[int]) -> int:
        prime = next(n for n in candidates if n not in self._taken and is_prime(n))
        self._taken.add(prime)
        return prime

    def above(self, bits: float) -> int:
        if bits > MAX_PRIME_BITS - 0.001:
            return self.below(MAX_PRIME_BITS)
        return self._first(count(ceil(2**bits / self._step) * self._step + 1, self._step))

    def below(self, bits: int) -> int:
        return self._first(count(2**bits + 1 - self._step, -self._step))

    def special(self, primes: Sequence[int], limit: int, slack: float) -> tuple[int, ...]:
        """As many as fit in `limit` bits; none if the first would be `slack` bits too small."""
        room = floor(limit - log2(prod(primes)))
        if room < max(log2(max(primes)) - slack, self._narrowest):
            return ()
        sizes = [MAX_PRIME_BITS] * (room // MAX_PRIME_BITS) + [room % MAX_PRIME_BITS]
        return tuple(self.below(bits) for bits in sizes[:_MOST_SPECIAL] if bits >= self._narrowest)


@dataclass(frozen=True)
class Draft:
    """A ladder from the top, in bits."""

    scales: tuple[float, ...]
    drops: tuple[tuple[float, ...], ...]
    seconds: float = 0.0
    bits: float = 0.0


def _continuations(
    draft: Draft, stage: Stage, narrowest: float, widest: float
) -> Iterator[tuple[float, tuple[float, ...]]]:
    """Each scale that the stage could end at, and the primes that it would shed for that."""
    needed = max([draft.scales[source] + bits for source, bits in stage.weights.items()] or [0])
    scale = 2 * draft.scales[-1] if stage.multiplies else max(needed, draft.scales[-1], stage.floor)
    if scale < max(needed, stage.floor) - 1e-6:
        return
    yield scale, ()
    excess = scale - stage.rescaled_floor
    if excess < narrowest and not stage.multiplies:
        excess = narrowest  # finer weights make up the difference
    if excess >= narrowest:
        primes = ceil(excess / widest)
        if excess / primes >= narrowest:
            yield stage.rescaled_floor, (excess / primes,) * primes
        if primes > 1:
            yield scale - widest * (primes - 1), (widest,) * (primes - 1)


def drafts(
    stages: Sequence[Stage], degree: int, widest: float, headroom: float, limit: int
) -> list[Draft]:
    """The best ways down in fewer bits than `limit`.

    The last drop of each is the base: `headroom` bits above its scale.
    """
    narrowest = log2(degree) + 5
    beam, carried = [Draft((stages[0].floor,), ())], stages[0].limb_seconds
    for stage in stages[1:]:
        carried += stage.limb_seconds
        # A guess, in the same unit: rescaling a limb against one product with it.
        toll = stage.ciphertexts * degree * (40e-9 if stage.multiplies else 15e-9)
        grown = [
            Draft(
                (*draft.scales, scale),
                (*draft.drops, primes),
                draft.seconds + carried * len(primes) + toll * bool(primes),
                draft.bits + sum(primes),
            )
            for draft in beam
            for scale, primes in _continuations(draft, stage, narrowest, widest)
            if scale < 400 and draft.bits + sum(primes) + scale < limit
        ]
        # Bits still to be shed will cost at least what they would here.
        quick = sorted(grown, key=lambda d: d.seconds + 1.5 * carried * d.scales[-1] / widest)
        small = sorted(grown, key=lambda d: d.bits + 2 * d.scales[-1])
        beam = list(dict.fromkeys([*quick[:_BEAM], *small[:_BEAM]]))
    finished = []
    for draft in beam if stages[0].floor <= _LARGEST_INPUT_SCALE else []:
        bits = max(draft.scales[-1] + headroom, narrowest)
        limbs = ceil(bits / widest)
        base = (max(bits / limbs, narrowest),) * limbs
        seconds = draft.seconds + carried * limbs
        if (total := draft.bits + sum(base)) < limit:
            finished.append(Draft(draft.scales, (*draft.drops, base), seconds, total))
    return sorted(finished, key=lambda draft: (draft.seconds, draft.bits))


def realize(
    draft: Draft, stages: Sequence[Stage], degree: int, limit: int, slack: float
) -> Ladder | None:
    """Pick primes no smaller than drafted, and work the scales out from the bottom up."""
    picker = PrimePicker(degree)
    primes = [picker.above(bits) for bits in draft.drops[-1]]
    rungs = [Rung(len(primes), 2 ** draft.scales[-1])]
    for index in range(len(stages) - 1, 0, -1):
        dropped = [picker.above(bits) for bits in draft.drops[index - 1]]
        primes += dropped
        working = rungs[-1].scale * prod(dropped)
        weight = draft.scales[index] + sum(draft.drops[index - 1]) - draft.scales[index - 1]
        scale = sqrt(working) if stages[index].multiplies else working / 2**weight
        rungs.append(Rung(len(primes), scale))
    ring = Ring(degree, tuple(primes), picker.special(primes, limit, slack))
    if not ring.special or len(ring.digits(len(primes), len(ring.special))) > MAX_TERMS:
        return None
    return Ladder(ring, tuple(rungs))
