"""Rows for a model that comes without calibration data."""

import numpy as np
from scipy import ndimage

from hecompile.common.arrays import Floats
from hecompile.compiler.input_ranges import DEFAULT_RANGE, is_only_compared
from hecompile.runtime.interface.grid import Compare
from hecompile.runtime.interface.head import OneHot
from hecompile.runtime.interface.rows import Range
from hecompile.runtime.interface.steps import Interface, ModelInput

_GRID_OVERHANG = 0.1


def made_up_rows(
    interface: Interface, spec: ModelInput, accepted: Range, count: int, rng: np.random.Generator
) -> Floats:
    """Rows of many kinds, since real ones may be of any: `[count, *spec.shape]`."""
    low, high = (np.broadcast_to(bound, spec.size) for bound in (accepted.low, accepted.high))
    if spec.tokens or spec.dtype == "bool":
        rows = np.floor(rng.uniform(low, high + 1, (count, spec.size)))
    elif is_only_compared(interface, spec):
        rows = rng.uniform(*DEFAULT_RANGE, (count, spec.size))
    else:
        rows = _varied(spec, low, high, count, rng)
    for step in interface.head:
        if isinstance(step, Compare) and step.source == spec.name:
            places = rng.uniform(-_GRID_OVERHANG, 1 + _GRID_OVERHANG, (count, len(step.columns)))
            rows[:, step.columns] = step.start + places * step.step * step.base**step.digits
    rows = np.clip(rows, low, high)
    for step in interface.head:
        if isinstance(step, OneHot) and step.source == spec.name:
            rows[:, step.columns] = rng.choice(step.values, (count, len(step.columns)))
    rows = rows if np.dtype(spec.dtype).kind == "f" else np.rint(rows)
    return np.reshape(rows, (count, *spec.shape))


def _varied(
    spec: ModelInput, low: Floats, high: Floats, count: int, rng: np.random.Generator
) -> Floats:
    """Rough or smooth, graded or at the ends of the range, dense or sparse, large or small."""

    def some(share: float) -> Floats:
        return (rng.random((count, 1)) < share).astype(np.float64)

    def field() -> Floats:
        values = rng.random((count, *spec.shape))
        smooth = values[: count // 2]
        if sum(length > 4 for length in spec.shape) > 1 or spec.size > 64:
            widths = [1, *(5 if length > 4 else 1 for length in spec.shape)]
            blurred = ndimage.uniform_filter(smooth, widths, mode="wrap")
            smooth[:] = np.clip(0.5 + (blurred - 0.5) * np.sqrt(np.prod(widths)), 0, 1)
        return values.reshape(count, -1)

    places = field()
    places += some(0.3) * (np.rint(places) - places)
    rest = np.clip(0, low, high)
    amplitude = 1 - some(0.3) * rng.uniform(0, 0.9, (count, 1))
    present = field() >= some(0.5) * rng.uniform(0, 0.9, (count, 1))
    rows = rest + (low + places * (high - low) - rest) * amplitude * present
    # Data that a range of [-1, 1] was assumed for is often all positive.
    rows += some(0.25) * (np.clip(np.abs(rows), low, high) - rows)
    return np.asarray(rng.permutation(rows))
