"""How many answers it takes to find a key, if the server's owner sees them and knows the inputs.

A response's noise comes mostly from its last rescale, which drops remainders `r` that the server
knows. So an answer is off by a known linear function of the secret, `-(r[0] + r[1] * s) / scale`
(Li and Micciancio, 2021). Here that is all the noise, and every slot is shown: the worst case.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from hecompile.crypto.ckks.encoding import decode, encode
from hecompile.crypto.ckks.leakage import values_per_key
from hecompile.crypto.ring.context import Context
from hecompile.crypto.ring.ring import Ring
from hecompile.crypto.rlwe.encryption import decrypt, encrypt
from hecompile.crypto.rlwe.keys import SecretKey
from hecompile.runtime.interface.decoding import ColumnCoding

_SCALE = 2.0**24
_TERNARY = np.array([-1.0, 0.0, 1.0])


@dataclass(frozen=True)
class Leak:
    """The secret, and what the attacker knows: `rows @ secret` is within `half` of `centres`."""

    secret: np.ndarray
    rows: np.ndarray
    centres: np.ndarray
    half: float

    def __getitem__(self, some):
        return Leak(self.secret, self.rows[some], self.centres[some], self.half)


def leak(degree, count, grid_over_noise, rng, on_boundaries=False):
    """`count` answers under real encryption, rounded as a client rounds them, or not if 0."""
    ring = Ring.of_bits(degree, [48, 48])
    key, prime = SecretKey(Context(ring, security=None, threads=1)), ring.primes[-1]
    noise = np.sqrt(degree / 24 * (1 + 2 * degree / 3)) / _SCALE
    step = grid_over_noise * noise
    truth = rng.uniform(-1, 1, (-(-count // ring.slots), ring.slots))
    truth = (np.rint(truth / step) + 0.5) * step if on_boundaries else truth
    before = encrypt(key, encode(truth, _SCALE * prime, degree))
    decrypted = decode(decrypt(key, before.rescaled()).floats(), _SCALE).real
    coding = ColumnCoding(*(np.full(ring.slots, value) for value in (0, 1, step)))
    answers = coding.decode(decrypted)

    first, second = (part.floats() / prime for part in before.modulo((prime,)).parts)
    powers = decode(np.eye(degree), 1).T  # of each slot's root
    rows = -(decode(second, _SCALE)[:, :, None] * powers).real.reshape(-1, degree)
    centres = (answers - truth + decode(first, _SCALE).real).ravel()
    return Leak(key.coefficients, rows / noise, centres / noise, grid_over_noise / 2)[:count]


def least_squares(known):
    """The estimate that takes rounding for more noise."""
    rows, prior = known.rows, (known.half**2 / 3 + 1e-9) / (2 / 3)
    return np.linalg.solve(rows.T @ rows + prior * np.eye(rows.shape[1]), rows.T @ known.centres)


def posterior_mean(known, rounds=40):
    """The estimate that uses each answer's exact interval and that the secret is ternary, by
    expectation propagation (Minka, 2001). Only answers near a boundary of the grid say anything."""
    known = known[np.abs(known.centres) + 6 > known.half]
    count, degree = known.rows.shape
    rows = np.concatenate([known.rows, np.eye(degree)])
    # Each answer, and each coefficient's prior, stands in as a Gaussian factor on its row.
    precisions, shifts = np.append(np.zeros(count), np.full(degree, 1.5)), np.zeros(len(rows))
    for _ in range(rounds):
        spread = rows @ np.linalg.inv(rows.T * precisions @ rows)
        variance, mean = np.einsum("ij,ij->i", spread, rows), spread @ (rows.T @ shifts)
        others = np.maximum(1 / variance - precisions, 1e-6)
        centre, width = (mean / variance - shifts) / others, others**-0.5
        answers = _in_intervals(centre[:count], width[:count], known)
        coefficients = _on_ternary(centre[count:], width[count:])
        mean, variance = np.concatenate([answers, coefficients], axis=1)
        wanted = np.clip(1 / np.maximum(variance, 1e-9) - others, 1e-3 * others, 1e4)
        precisions += (wanted - precisions) / 2
        shifts += (mean * (wanted + others) - centre * others - shifts) / 2
    return coefficients[0]


def _in_intervals(centre, width, known):
    """The mean and variance of Gaussians, cut to the answers' intervals."""
    offset = (known.centres - centre) / width
    low, high = np.abs(offset) - known.half / width, np.abs(offset) + known.half / width
    low = np.minimum(low, 8)
    mass = stats.norm.sf(low) - stats.norm.sf(high)
    at_low, at_high = stats.norm.pdf(low) / mass, stats.norm.pdf(high) / mass
    mean = at_low - at_high
    variance = 1 + low * at_low - high * at_high - mean**2
    return centre + np.sign(offset) * mean * width, variance * width**2


def _on_ternary(centre, width):
    """The mean and variance of Gaussians, held to -1, 0 and 1."""
    distances = ((_TERNARY - centre[:, None]) / width[:, None]) ** 2
    odds = np.exp((distances.min(axis=1, keepdims=True) - distances) / 2)
    mean, square = (odds @ _TERNARY**power / odds.sum(axis=1) for power in (1, 2))
    return mean, square - mean**2


def is_found(known, attack):
    return np.array_equal(np.rint(attack(known)).clip(-1, 1), known.secret)


def uncertainty(known):
    """The RMS error of the best estimate, over that of knowing nothing."""
    return np.linalg.norm(posterior_mean(known) - known.secret) / np.linalg.norm(known.secret)


def values_needed(known, attack):
    """The fewest answers, in steps of 19%, from which `attack` finds the whole key."""
    counts = np.rint(len(known.secret) * 2 ** np.arange(-1, 20, 0.25)).astype(int)
    tried = counts[counts <= len(known.rows)]
    return next((count for count in tried if is_found(known[:count], attack)), np.inf)


def measure(degree, ratio, keys=5):
    rng, figures = np.random.default_rng(0), []
    for _ in range(keys):
        known = leak(degree, 4 * degree * ratio, ratio, rng)
        chosen = leak(degree, 8 * degree, ratio, rng, on_boundaries=True)
        allowed = known[: values_per_key(degree, ratio)]
        needed = [values_needed(each, posterior_mean) for each in (known, chosen)]
        figures.append((*needed, uncertainty(allowed)))
    return np.median(figures, axis=0)


def run(_arguments=None):
    print("ring degree | step / noise | values allowed | needed | if chosen | uncertainty left")
    for degree, ratios in {64: (4, 16, 128, 1024), 128: (4, 16, 128), 256: (4, 16, 128)}.items():
        for ratio in ratios:
            needed, chosen, left = measure(degree, ratio)
            allowed = values_per_key(degree, ratio)
            print(f"{degree} | {ratio} | {allowed} | {needed:.0f} | {chosen:.0f} | {left:.0%}")


if __name__ == "__main__":
    run()
