"""Joint decryption. Whoever gathers a quorum's shares learns the plaintext.

To decrypt for one receiver, send the shares to that receiver alone.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from hecompile.crypto.ring.polynomials import Polynomials
from hecompile.crypto.rlwe.samples import batches
from hecompile.crypto.rlwe.threshold.flooding import Flooding
from hecompile.crypto.rlwe.threshold.ledger import names_of
from hecompile.crypto.rlwe.threshold.sharing import KeyShare, total


def decryption_share(
    key: KeyShare, masks: Polynomials, quorum: Sequence[int], flooding: Flooding
) -> Polynomials:
    """One member's share for the ciphertexts whose second parts are `masks`.

    The noise comes after Lagrange's coefficient, which is huge, so the quorum is fixed beforehand.
    """
    context, primes = masks.context, masks.primes
    summand = key.summand(quorum, primes)
    key.ledger.claim(names_of(masks), len(masks) * context.ring.degree / flooding.coefficients)
    share = Polynomials(context, primes, context.device.empty(*masks.stack.shape))

    def make(some: slice) -> None:
        flooded = flooding.draw(context, some.stop - some.start, primes)
        flooded.add_product(masks[some], summand)
        share.stack[some] = flooded.stack

    context.map(make, batches(context, len(masks)))
    return share


def constant_terms_share(
    key: KeyShare, masks: Polynomials, quorum: Sequence[int], flooding: Flooding
) -> Polynomials:
    """A share that opens only each plaintext's constant term. Its body is `constant_terms`."""
    summand = key.summand(quorum, masks.primes)
    key.ledger.claim(names_of(masks), len(masks) / flooding.coefficients)
    terms = constant_terms(masks * summand)
    return terms + flooding.draw(masks.context, len(terms), masks.primes)


def constant_terms(polynomials: Polynomials) -> Polynomials:
    """Polynomials whose coefficients are the constant terms of these, in order, and then zeros."""
    context, primes, modulus = polynomials.context, polynomials.primes, polynomials.modulus
    degree = context.ring.degree
    # A constant term is the mean of the transformed values. Their halves are summed apart, so that
    # no sum overflows.
    halves = polynomials.stack.reshape(len(polynomials), len(primes), 2, -1)
    sums = halves.sum(axis=3, dtype=np.int64).astype(object).sum(axis=2)
    weights = [modulus // p * pow(modulus // p * degree, -1, p) for p in primes]
    terms = np.zeros(len(polynomials) + -len(polynomials) % degree, object)
    terms[: len(polynomials)] = sums @ np.array(weights, object) % modulus
    return Polynomials.from_integers(context, terms.reshape(-1, degree), primes)


def combine(bodies: Polynomials, shares: Iterable[Polynomials]) -> Polynomials:
    """The plaintexts and all noise, from the ciphertexts' first parts and a quorum's shares."""
    return bodies + total(shares)
