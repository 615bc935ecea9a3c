"""The loss: what labels become, and shares of each row's gradient and Hessian."""

from functools import cache

import numpy as np

from hecompile.boosting.half import Labels
from hecompile.boosting.settings import FRACTION_BITS, ONE, Objective, Settings
from hecompile.boosting.table import Column
from hecompile.common.arrays import Floats
from hecompile.crypto.twoparty.arithmetic import drop_low_bits, multiply, truncate
from hecompile.crypto.twoparty.comparison import clamp
from hecompile.crypto.twoparty.party import Party
from hecompile.crypto.twoparty.tables import interpolate, lines_through
from hecompile.crypto.twoparty.words import Words, as_words
from hecompile.errors import InputError

_GRID_BITS, _TABLE_BITS, _FINE_BITS = 8, 13, 7  # from -16 to 16, in 64 lines
_VALUE_BITS = 24
_REACH = 12 << _GRID_BITS
_LEAST_SPREAD = 2.0**-40  # of the labels' mean, so that the mean fits a share too
_LEAST_PROBABILITY = 2 / ONE  # keeps every Hessian positive


def objective_of(labels: Column, asked: Objective | None) -> Objective:
    """Binary for two values, and regression for more numbers, unless another is `asked` for."""
    count = len(set(labels.tolist()))
    objective = asked or ("binary" if count <= 2 or labels.dtype == object else "regression")
    if objective == "binary" and count != 2:
        raise InputError(
            f"binary classification needs labels of two values, and these have {count}"
        )
    if objective == "regression" and labels.dtype == object:
        raise InputError("regression needs labels that are numbers, and these are text")
    return objective


def targets_of(labels: Column, objective: Objective) -> tuple[Labels, Floats]:
    """How the labels are encoded, and what the trees are to fit. The first score is their mean."""
    if objective_of(labels, objective) == "regression":
        # A power of two tells a party that is given scores little more than they do.
        spread = max(labels.std(), abs(labels.mean()) * _LEAST_SPREAD)
        scale = float(2 ** np.ceil(np.log2(spread or 1)))
        return Labels(float(labels.mean()), scale), (labels - labels.mean()) / scale
    classes = sorted(set(labels.tolist()))
    targets = np.asarray(labels == classes[1], np.float64)
    names = tuple(name if isinstance(name, str) else f"{name:g}" for name in classes)
    return Labels(float(np.log(targets.mean() / (1 - targets.mean()))), classes=names), targets


def fixed(values: Floats | float) -> Words:
    return as_words(np.rint(np.multiply(values, ONE)))


def gradients(party: Party, scores: Words, targets: Words, settings: Settings, bits: int) -> Words:
    """Shares `[rows, 2]`, modulo `bits`, of each row's gradient and Hessian."""
    if settings.objective == "regression":
        return np.stack([scores - targets, party.constant(np.full(len(scores), ONE))], axis=1)
    square_bits = 2 * FRACTION_BITS - 1
    p = _sigmoid(party, scores, settings.score_bits, max(bits, square_bits))
    centred = p - party.constant(ONE // 2)
    square = multiply(party, centred, centred, square_bits, FRACTION_BITS + 1)
    hessians = party.constant(ONE * ONE // 4) - square
    hessians = truncate(party, hessians, FRACTION_BITS, square_bits, bits, is_signed=False)
    return np.stack([p - targets, hessians], axis=1)


@cache
def _sigmoid_lines() -> Words:
    x = (np.arange(1 << _TABLE_BITS) - (1 << _TABLE_BITS - 1)) / (1 << _GRID_BITS)
    p = _LEAST_PROBABILITY + (1 - 2 * _LEAST_PROBABILITY) / (1 + np.exp(-x))
    return lines_through(p[None, :, None] * (1 << _VALUE_BITS), _FINE_BITS)


def _sigmoid(party: Party, scores: Words, bits: int, out_bits: int) -> Words:
    """Within 0.003, and within 3% in the tails."""
    shift = FRACTION_BITS - _GRID_BITS
    x = drop_low_bits(party, scores, shift)
    x = clamp(party, x, -_REACH, _REACH, bits - shift, _FINE_BITS)[0]
    places = x + party.constant(1 << _TABLE_BITS - 1)
    p = interpolate(party, _sigmoid_lines(), places, _FINE_BITS, _VALUE_BITS + 1)[:, 0]
    shift = _VALUE_BITS - FRACTION_BITS
    return truncate(party, p, shift, _VALUE_BITS + 1, out_bits, is_signed=False)
