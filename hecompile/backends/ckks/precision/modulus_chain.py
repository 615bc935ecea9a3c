"""The modulus chain of a circuit without bootstrapping: its primes, and each level's scale.

Scales grow from stage to stage, and a stage may shed primes or not. Each limb costs time in
every stage that carries it, so the search sheds them where that pays.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import ceil, floor, log2, prod, sqrt

from hecompile.backends.ckks.costs import PriceList
from hecompile.backends.ckks.precision.stages import Stage
from hecompile.crypto.ring.modular import MAX_PRIME_BITS
from hecompile.crypto.ring.ring import MAX_TERMS, Ring, is_prime

_BEAM = 24
_MOST_SPECIAL = 12
LARGEST_INPUT_SCALE = 48  # so that its coefficients are exact in float64


@dataclass(frozen=True)
class Level:
    """The primes that a ciphertext has at one point of the chain, and its scale there."""

    limbs: int
    scale: float


@dataclass(frozen=True)
class ModulusChain:
    """Level 0 is the lowest. An operation reads at one level, and leaves its result on the next."""

    ring: Ring
    levels: tuple[Level, ...]

    def working_scale(self, level: int) -> float:
        """The scale of the products that are divided down to `level`."""
        dropped = self.ring.primes[self.levels[level].limbs : self.levels[level + 1].limbs]
        return self.levels[level].scale * prod(dropped)


class PrimePicker:
    """Finds primes that suit a ring's transform, each only once."""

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
        """The special primes that fit in `limit` bits; none if they are `slack` bits too small."""
        room = floor(limit - log2(prod(primes)))
        if room < max(log2(max(primes)) - slack, self._narrowest):
            return ()
        sizes = [MAX_PRIME_BITS] * (room // MAX_PRIME_BITS) + [room % MAX_PRIME_BITS]
        return tuple(self.below(bits) for bits in sizes[:_MOST_SPECIAL] if bits >= self._narrowest)


@dataclass(frozen=True)
class Outline:
    """A chain before its primes are picked: in bits, each stage's scale and the primes it sheds."""

    scales: tuple[float, ...]
    drops: tuple[tuple[float, ...], ...]
    seconds: float = 0.0
    bits: float = 0.0


def _continuations(
    outline: Outline, stage: Stage, narrowest: float, widest: float
) -> Iterator[tuple[float, tuple[float, ...]]]:
    """Each scale that the stage could end at, and the primes that it would shed for that."""
    needed = max([outline.scales[source] + bits for source, bits in stage.weights.items()] or [0])
    scale = (
        2 * outline.scales[-1] if stage.multiplies else max(needed, outline.scales[-1], stage.floor)
    )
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


def outlines(
    stages: Sequence[Stage], prices: PriceList, widest: float, headroom: float, limit: int
) -> list[Outline]:
    """The quickest chains of fewer bits than `limit`, whose primes have at most `widest` bits.

    The last drop of each is the base: `headroom` bits above its scale.
    """
    narrowest = log2(prices.ring.degree) + 5
    beam, carried = [Outline((stages[0].floor,), ())], stages[0].limb_seconds
    for stage in stages[1:]:
        carried += stage.limb_seconds
        toll = stage.ciphertexts * prices.least_rescale(stage.multiplies)
        grown = [
            Outline(
                (*outline.scales, scale),
                (*outline.drops, primes),
                outline.seconds + carried * len(primes) + toll * bool(primes),
                outline.bits + sum(primes),
            )
            for outline in beam
            for scale, primes in _continuations(outline, stage, narrowest, widest)
            if scale < 400 and outline.bits + sum(primes) + scale < limit
        ]
        # Bits still to be shed will cost at least what they would here.
        quick = sorted(grown, key=lambda d: d.seconds + 1.5 * carried * d.scales[-1] / widest)
        small = sorted(grown, key=lambda d: d.bits + 2 * d.scales[-1])
        beam = list(dict.fromkeys([*quick[:_BEAM], *small[:_BEAM]]))
    finished = []
    for outline in beam:
        bits = max(outline.scales[-1] + headroom, narrowest)
        limbs = ceil(bits / widest)
        base = (max(bits / limbs, narrowest),) * limbs
        seconds = outline.seconds + carried * limbs
        if (total := outline.bits + sum(base)) < limit:
            finished.append(Outline(outline.scales, (*outline.drops, base), seconds, total))
    return sorted(finished, key=lambda outline: (outline.seconds, outline.bits))


def pick_ring(outline: Outline, degree: int, limit: int, slack: float) -> Ring | None:
    """Primes no smaller than outlined. None if they leave no room for a key switch."""
    picker = PrimePicker(degree)
    primes = tuple(picker.above(bits) for drop in reversed(outline.drops) for bits in drop)
    ring = Ring(degree, primes, picker.special(primes, limit, slack))
    if not ring.special or len(ring.digits(len(primes), len(ring.special))) > MAX_TERMS:
        return None
    return ring


def base_limbs(outline: Outline, ring: Ring) -> int:
    """The primes of `ring` that are left after those that the outline sheds."""
    return len(ring.primes) - sum(map(len, outline.drops[:-1]))


def chain_in(
    ring: Ring, outline: Outline, stages: Sequence[Stage], last_bits: float
) -> ModulusChain:
    """Work the scales out from the bottom up, so that the last one has `last_bits`."""
    levels = [Level(base_limbs(outline, ring), 2**last_bits)]
    for index in range(len(stages) - 1, 0, -1):
        below, shed = levels[-1], outline.drops[index - 1]
        working = below.scale * prod(ring.primes[below.limbs : below.limbs + len(shed)])
        weight = outline.scales[index] + sum(shed) - outline.scales[index - 1]
        scale = sqrt(working) if stages[index].multiplies else working / 2**weight
        levels.append(Level(below.limbs + len(shed), scale))
    return ModulusChain(ring, tuple(levels))


def spare_bits(chain: ModulusChain, stages: Sequence[Stage]) -> float:
    """The least by which a scale of the chain exceeds what its stage requires."""
    levels, spares = chain.levels[::-1], []
    for index, (stage, level) in enumerate(zip(stages, levels, strict=True)):
        is_rescaled = index and level.limbs < levels[index - 1].limbs
        spares.append(log2(level.scale) - (stage.rescaled_floor if is_rescaled else stage.floor))
        for source, bits in stage.weights.items():
            working = chain.working_scale(len(stages) - 1 - index)
            spares.append(log2(working / levels[source].scale) - bits)
    return min(spares)
