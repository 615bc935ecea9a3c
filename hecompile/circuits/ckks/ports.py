"""Rows into slots, and slots back into rows with the diverged ones marked."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.circuits.ckks.instructions import Parameters
from hecompile.common.arrays import Floats, Values

OVERFLOW = 1 / 8
"""The share of the modulus at which a coefficient is taken to have wrapped around."""
_STRAY = 1 / 64
"""The share of an output's limit that its noise, or an empty slot, may reach."""


def held(parameters: Parameters, name: str, rows: Floats) -> Floats:
    """`[size + 1, rows]`, so that a port's elements index it: the last feature is zero."""
    table = np.zeros((rows.shape[1] + 1, len(rows)))
    np.divide(rows.T, parameters.inputs[name].unit[:, None], out=table[:-1])
    return table


def features(parameters: Parameters, name: str, rows: Floats) -> Floats:
    """The same, filled up to a whole chunk."""
    if missing := parameters.rows - len(rows):
        filler = parameters.fillers.get(name, rows[0])
        rows = np.concatenate([rows, np.broadcast_to(filler, (missing, len(filler)))])
    return held(parameters, name, rows)


def in_slots(parameters: Parameters, values: Floats) -> Floats:
    """From `[..., period, rows]` to `[..., slots]`."""
    ordered = values.swapaxes(-1, -2) if parameters.has_rows_in_runs else values
    return ordered.reshape(*values.shape[:-2], -1)


def by_feature(parameters: Parameters, slots: NDArray[Any], period: int) -> NDArray[Any]:
    """From `[count, slots]` to `[count, period, rows]`."""
    if parameters.has_rows_in_runs:
        return slots.reshape(len(slots), -1, period).swapaxes(1, 2)
    return slots.reshape(len(slots), period, -1)


def read_outputs(
    parameters: Parameters, slots: Mapping[str, NDArray[Any]], rows_touch: bool = False
) -> Values:
    """From `[count, period, rows]` for each output.

    A weight of zero is a little noisy, so a row that diverges spoils those that it touches.
    """
    outputs, sound = {}, []
    for name, port in parameters.outputs.items():
        flat, elements = slots[name].reshape(port.elements.size, -1), port.elements.ravel()
        used, limit = elements >= 0, parameters.limits[name]
        values = np.empty((len(port.unit), flat.shape[1]), flat.dtype)
        values[elements[used]] = flat[used]
        values *= port.unit[:, None]
        stray = np.concatenate([values.imag, flat[~used].real * port.unit.min()])
        sound.append((np.abs(values.real) <= limit).all(axis=0))
        sound.append((np.abs(stray) <= limit * _STRAY).all(axis=0))
        outputs[name] = values.real.T
    kept = np.all(sound, axis=0)[:, None]
    if rows_touch:
        kept = kept & np.roll(kept, 1) & np.roll(kept, -1)
    return {name: np.where(kept, values, np.nan) for name, values in outputs.items()}
