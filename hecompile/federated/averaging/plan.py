"""A round's parameters, which every party derives for itself from the rules and the roster.

An update is clipped, multiplied by its share of the largest weight, and rounded to units, of which
the clip is `2 ** unit_bits`. A unit is `2 ** scale_bits` in a coefficient, more than twice all the
noise and flooding, so the sum comes out exactly.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil, log2, prod, sqrt
from statistics import median_high

import numpy as np

from hecompile.common.disk import Bytes
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.packed import Packed, packed_bytes
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.ring.ring import Ring
from hecompile.crypto.rlwe.keys import PublicKey, SecretKey
from hecompile.crypto.rlwe.samples import batches, samples
from hecompile.crypto.rlwe.threshold import share_wire
from hecompile.crypto.rlwe.threshold.flooding import Flooding, encryption_noise
from hecompile.crypto.rlwe.threshold.sharing import total
from hecompile.errors import FileError, OptionError
from hecompile.federated.averaging import privacy
from hecompile.federated.averaging.records import Hello, PublicShare
from hecompile.federated.averaging.rules import Rules
from hecompile.federated.messages import Signed, as_bytes, as_words, decode, digest, encode

DEGREE, PROJECTIONS = 4096, 64
LARGEST_PASSING_NORM = 4
"""Over the clip. A norm this large passes the screening less than once in 10**12 times."""

_PRIME_BITS = ((44, 44), (47, 47), (35, 35, 35))
_FEWEST_UNIT_BITS, _MOST_UNIT_BITS = 24, 32
_NOISE_MARGIN = 2  # over the modelled deviation, of a root mean square of hundreds of values
_RELEASES = 2  # the projections and the sum, each of which gets half of the flooding's budget
_WEIGHT_CAP_OVER_MEDIAN, _CLIP_OVER_MEDIAN = 10, 2


@cache
def _context(prime_bits: tuple[int, ...]) -> Context:
    return Context(Ring.of_bits(DEGREE, prime_bits))


def opened_hello(signed: Signed, rules: Rules) -> Hello:
    """A hello, checked against the key that it names. Whose key that is, the caller checks."""
    key = decode(signed.record, Hello).key
    return signed.opened(Hello, {signed.sender: key}, encode(rules))


class Plan:
    """The parameters and the public facts of one attempt."""

    def __init__(self, rules: Rules, roster: Sequence[Signed]) -> None:
        self.rules, self.hellos = rules, {s.sender: opened_hello(s, rules) for s in roster}
        self.names, hellos = list(self.hellos), list(self.hellos.values())
        self.keys = {name: hello.key for name, hello in self.hellos.items()}
        rules.check(len(hellos))
        if len(set(self.keys.values())) < len(roster):
            raise FileError("the roster lists a member twice")
        if len({(hello.parameters, hello.layout) for hello in hellos}) > 1:
            raise FileError("the roster's updates have different shapes")
        self.parameters = hellos[0].parameters
        rules.check_size(self.parameters)
        self.count = -(-self.parameters // DEGREE)
        """Ciphertexts in an upload."""
        self.clip, self.weights = _clip(rules, hellos), _weights(rules, self.hellos)
        self._size_noise()
        self._choose_ring()
        sizes = repr((self.primes, self.scale_bits, self.unit_bits)).encode()
        self.id = digest(encode(rules), sizes, *map(encode, roster))

    def _size_noise(self) -> None:
        rules, members, values = self.rules, len(self.names), self.count * DEGREE
        fresh = _NOISE_MARGIN * encryption_noise(DEGREE, members)
        self.sum_flooding = Flooding(fresh * sqrt(members), _RELEASES * values)
        projected = fresh * sqrt(values / 2 + 1)
        self.projection_flooding = Flooding(projected, _RELEASES * PROJECTIONS * members)
        self.noise_multiplier = 0.0
        if rules.epsilon is not None:
            budget = (rules.epsilon, rules.delta, rules.rounds)
            self.noise_multiplier = privacy.noise_multiplier(*budget)

    def _choose_ring(self) -> None:
        threshold = self.rules.threshold
        self.scale_bits = (2 * (threshold + 1) * self.sum_flooding.largest).bit_length()
        clips = LARGEST_PASSING_NORM * len(self.names) + 16 * self.noise_multiplier * sqrt(
            threshold
        )
        for prime_bits in _PRIME_BITS:
            self.context = _context(prime_bits)
            self.primes = self.context.ring.primes
            room = log2(prod(self.primes) / (2 * clips)) - self.scale_bits
            self.unit_bits = min(_MOST_UNIT_BITS, int(room))
            if self.unit_bits >= _FEWEST_UNIT_BITS:
                return
        raise OptionError("the sum and its noise do not fit; take fewer members or less noise")

    def largest_norm(self, name: str) -> float:
        """In units, of a member's clipped, weighted and rounded update."""
        return self.weights[name] * 2.0**self.unit_bits + sqrt(self.parameters) / 2 + 1

    @property
    def privacy_noise(self) -> float:
        """In units, the deviation of what each member of the quorum adds to the sum."""
        return ceil(self.noise_multiplier * max(map(self.largest_norm, self.names)))

    def public_share(self, secret: SecretKey) -> PublicShare:
        """A dealer's part of the public key. The plan's id is the seed of the common half."""
        zero = samples(secret.polynomial, 1, lambda _: np.zeros(DEGREE), self.id)
        return PublicShare(zero.body.tobytes())

    def key_id(self, public: Sequence[Signed]) -> bytes:
        return digest(self.id, *map(encode, public))

    def public_key(self, public: Sequence[Signed]) -> PublicKey:
        """The joint key of the dealers who signed `public`."""
        bodies = (signed.opened(PublicShare, self.keys, self.id).body for signed in public)
        joined = share_wire.pack(total(self.unpacked(body, 1) for body in bodies))
        return PublicKey(self.context, Packed(1, DEGREE, self.primes, DEGREE, joined, self.id))

    def size(self, count: int) -> int:
        """In bytes, of `count` packed polynomials."""
        return packed_bytes(count, DEGREE, self.primes)

    def unpacked(self, content: Bytes, count: int, some: slice = slice(None)) -> Polynomials:
        return share_wire.unpack(self.context, as_words(content), count, self.primes, some)

    def summed(self, parts: Sequence[Bytes]) -> Polynomials:
        """The sum of packed parts of uploads, or of shares."""
        context = self.context
        stack = context.device.empty(self.count, 1, len(self.primes), DEGREE)

        def add(some: slice) -> None:
            stack[some] = total(self.unpacked(part, self.count, some) for part in parts).stack

        context.map(add, batches(context, self.count))
        return Polynomials(context, self.primes, stack)


def packed(polynomials: Polynomials) -> memoryview:
    return as_bytes(share_wire.pack(polynomials))


def _clip(rules: Rules, hellos: Sequence[Hello]) -> float:
    if rules.clip is not None:
        return rules.clip
    exponents = [hello.norm_exponent for hello in hellos if hello.norm_exponent is not None] or [0]
    if rules.defence is None:
        return 2.0 ** max(exponents)
    return _CLIP_OVER_MEDIAN * 2.0 ** median_high(exponents)


def _weights(rules: Rules, hellos: Mapping[str, Hello]) -> dict[str, float]:
    """Each member's capped weight, over the largest."""
    declared = [hello.weight for hello in hellos.values()]
    cap = rules.max_weight or _WEIGHT_CAP_OVER_MEDIAN * median_high(declared)
    largest = min(cap, max(declared))
    return {name: min(cap, hello.weight) / largest for name, hello in hellos.items()}
