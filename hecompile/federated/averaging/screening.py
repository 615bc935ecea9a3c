"""Judging updates by their projections on random vectors, which is all that the auditor sees.

The vectors' entries are -1, 0 and 1 at odds of 1:2:1. Even modulo the ring's primes, short
projections then mean a short update. Plain signs would not do: half the modulus, added to two
coordinates, would cancel in every projection.
"""

from collections.abc import Sequence
from functools import partial
from math import sqrt

import numpy as np
from scipy.spatial.distance import cdist

from hecompile.common.arrays import Floats
from hecompile.crypto.ring.cpu.keystream import KeyStream
from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.rlwe.ciphertext import Ciphertext
from hecompile.crypto.rlwe.encryption import encrypt
from hecompile.crypto.rlwe.keys import PublicKey
from hecompile.crypto.rlwe.samples import batches
from hecompile.federated.averaging.plan import DEGREE, PROJECTIONS, Plan
from hecompile.federated.averaging.records import Upload
from hecompile.federated.averaging.rules import MULTI_KRUM
from hecompile.federated.messages import digest

NORM_SLACK = 1.5
"""An honest norm is overestimated by this much about once in twenty million times."""

_GROUP = 4  # vectors that are drawn together
_UPLOADS_AT_ONCE = 12  # that share the vectors while those are in the cache
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(256, 4, 2).astype(np.float64)
_ENTRIES_OF_BYTE = _BITS[..., 0] - _BITS[..., 1]


def vectors(seed: bytes, some: slice, group: int) -> Floats:
    """Each vector of one group, on `some` of an upload's ciphertexts, in rows of `DEGREE`."""
    stream = KeyStream(digest(seed, repr((some.start, group)).encode()))
    coins = stream.read(_GROUP * (some.stop - some.start) * DEGREE // 4)
    return _ENTRIES_OF_BYTE.take(coins, axis=0).reshape(-1, DEGREE)


def project(plan: Plan, key: PublicKey, uploads: Sequence[Upload], seed: bytes) -> Ciphertext:
    """Rerandomized ciphertexts, `PROJECTIONS` for each upload, whose constant terms are those.

    The constant term of a product is an inner product with a signed permutation of one factor,
    and that leaves the distribution of the vectors as it is.
    """
    context, primes = plan.context, plan.primes
    result = encrypt(key, np.zeros((len(uploads) * PROJECTIONS, DEGREE)))

    def draw(some: slice, plains: Floats, group: int) -> None:
        entries = vectors(seed, some, group)
        context.arithmetic.embed(plains[group * len(entries) :][: len(entries)], entries, primes)

    def unpack(some: slice, source: Floats, item: tuple[int, Upload]) -> None:
        (index, upload), count = item, some.stop - some.start
        for part, content in enumerate((upload.bodies, upload.masks)):
            own = source[index * count :][:count, part : part + 1]
            own[...] = plan.unpacked(content, plan.count, some).stack

    def multiply(out: Floats, source: Floats, plains: Floats, limb: int) -> None:
        count, basis = len(plains) // PROJECTIONS, context.arithmetic.tables.basis((primes[limb],))
        upload, vector, term = np.indices((len(source) // count, PROJECTIONS, count)).reshape(3, -1)
        pairs = np.stack([upload * count + term, vector * count + term], axis=1)
        out, source, plains = (x[:, :, limb : limb + 1] for x in (out, source, plains))
        starts = np.arange(len(out) + 1) * count
        context.device.accumulate(out, source, plains, starts, pairs, False, basis)

    for some in batches(context, plan.count):
        count = some.stop - some.start
        plains = context.device.empty(PROJECTIONS * count, 1, len(primes), DEGREE)
        context.map(partial(draw, some, plains), range(PROJECTIONS // _GROUP))
        for first in range(0, len(uploads), _UPLOADS_AT_ONCE):
            block = uploads[first : first + _UPLOADS_AT_ONCE]
            source = context.device.empty(len(block) * count, 2, len(primes), DEGREE)
            context.map(partial(unpack, some, source), enumerate(block))
            out = result.stack[first * PROJECTIONS :][: len(block) * PROJECTIONS]
            context.map(partial(multiply, out, source, plains), range(len(primes)))
    return result


def judge(plan: Plan, names: Sequence[str], opened: Polynomials) -> dict[str, str]:
    """The reason for each update that is rejected, from the opened constant terms."""
    values = opened.floats().ravel()[: len(names) * PROJECTIONS] / 2.0**plan.scale_bits
    sketches = values.reshape(len(names), PROJECTIONS) * sqrt(2 / PROJECTIONS)
    blur = 2 * plan.rules.threshold * plan.projection_flooding.largest / 2.0**plan.scale_bits
    rejected, passed = {}, {}
    for name, sketch in zip(names, sketches, strict=True):
        clip = plan.weights[name] * 2.0**plan.unit_bits
        if (norm := np.linalg.norm(sketch)) > NORM_SLACK * plan.largest_norm(name) + blur:
            rejected[name] = f"its update's norm is about {norm / clip:.2g} times the clip"
        else:
            passed[name] = sketch / clip
    if plan.rules.defence == MULTI_KRUM and (attackers := plan.rules.attackers - len(rejected)) > 0:
        for index in multi_krum(np.array(list(passed.values())), attackers):
            rejected[list(passed)[index]] = "its update is among the farthest from the others"
    return rejected


def multi_krum(points: Floats, attackers: int) -> list[int]:
    """The `attackers` points that lie farthest from their nearest neighbours (Blanchard, El Mhamdi,
    Guerraoui and Stainer, 2017). Each is scored on all but `attackers + 1` of the others."""
    distances = np.sort(cdist(points, points, "sqeuclidean"), axis=1)
    scores = distances[:, 1 : len(points) - attackers - 1].sum(axis=1)
    return sorted(np.argsort(scores, kind="stable")[-attackers:].tolist())
