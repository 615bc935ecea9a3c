"""The grid that decrypted answers are rounded to: the coarsest that the promise leaves room for.

People pass answers on, and unrounded ones give away the key. The further the grid's step is above
the encryption's noise, the more answers a key is good for.
"""

from dataclasses import replace

import numpy as np

from hecompile.analysis.accuracy import Accuracy, Judge
from hecompile.common.arrays import Values
from hecompile.compiler.targets import whole_numbers
from hecompile.crypto.ckks.leakage import values_per_key
from hecompile.runtime.interface.decoding import Decoding

_SHARE = 0.3
"""The RMS error of rounding, at most, as a share of what the promise allows."""
_STEPS_PER_RMS = 12**0.5
_FINEST = 2
"""The least step, in standard deviations of the noise."""
_HALVINGS = 12


def round_answers(
    judge: Judge, decoding: Decoding, decrypted: Values, noise: Values, ring_degree: int
) -> tuple[Decoding, Accuracy]:
    """`decrypted` are the circuit's outputs for the judge's rows, with RMS noise `noise`."""
    codings, whole = decoding.codings, whole_numbers(judge.exact)
    noise = {key: np.maximum(noise[key] * c.unit, 2.0**-500) for key, c in codings.items()}
    unrounded = judge.measure(decoding.decode(decrypted))
    for halvings in range(_HALVINGS):
        steps = {}
        for key, allowance in judge.allowances.items():
            coarsest = np.floor(np.log2(_SHARE * _STEPS_PER_RMS * allowance)) - halvings
            coarsest = np.where(whole[key], np.minimum(coarsest, 0), coarsest)
            steps[key] = np.exp2(np.maximum(coarsest, np.ceil(np.log2(_FINEST * noise[key]))))
        distance = min(float((steps[key] / noise[key]).min()) for key in steps)
        rounding = replace(
            decoding,
            codings={key: replace(coding, step=steps[key]) for key, coding in codings.items()},
            # A power of two, since the client learns it.
            values_per_key=values_per_key(ring_degree, 2.0 ** min(int(np.log2(distance)), 32)),
        )
        accuracy = judge.measure(rounding.decode(decrypted))
        if accuracy.excess <= max(1, unrounded.excess) and accuracy.measured_excess <= 1:
            break
    return rounding, accuracy
