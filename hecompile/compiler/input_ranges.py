"""The inputs that a program accepts: wide enough for ordinary new rows, and not much wider."""

import numpy as np

from hecompile.analysis.channels import WIDE_INPUT
from hecompile.common.arrays import Arrays, Bounds, Floats
from hecompile.compiler.text_ranges import text_range
from hecompile.runtime.interface.grid import GridStep
from hecompile.runtime.interface.head import Missing, OneHot
from hecompile.runtime.interface.rows import slabs
from hecompile.runtime.interface.steps import Interface, ModelInput

DEFAULT_RANGE = (-1.0, 1.0)

_SPAN_MARGIN = 0.25
_TAIL_MARGIN = 3
_FEW_ROWS = 20
_SATURATED_MARGIN, _SATURATED_ROWS = 1 / 16, 100


def accepted_range(
    interface: Interface,
    spec: ModelInput,
    asked: tuple[float, float] | None,
    calibration: Arrays | None,
) -> Bounds:
    if spec.is_text:
        return text_range(interface, spec, calibration)
    low: Floats | float
    high: Floats | float
    if spec.tokens:
        low, high = spec.tokens
    elif spec.dtype == "bool":
        low, high = 0, 1
    elif asked:
        low, high = asked
    elif is_only_compared(interface, spec):
        high = float(np.finfo(np.float32).max)
        low = -high
    elif calibration:
        low, high = _widened(calibration, spec)
    else:
        low, high = DEFAULT_RANGE
    if np.dtype(spec.dtype).kind in "iu":
        limits = np.iinfo(spec.dtype)
        low, high = np.maximum(low, float(limits.min)), np.minimum(high, float(limits.max))
    return np.array(low, np.float64, ndmin=1), np.array(high, np.float64, ndmin=1)


def is_only_compared(interface: Interface, spec: ModelInput) -> bool:
    """Whether the client turns the input into bits, which are in range whatever it holds."""
    steps = (step for step in interface.head if step.source == spec.name)
    return all(isinstance(step, GridStep | Missing | OneHot) for step in steps)


def _widened(calibration: Arrays, spec: ModelInput) -> tuple[Floats, Floats]:
    """Beyond the values seen, by more where their tail is long. Pixels that saturate have none."""
    lows, highs = [], []
    for slab in slabs({spec.name: calibration[spec.name]}):
        flat = np.nan_to_num(slab[spec.name].reshape(-1, spec.size).astype(np.float64))
        is_wide = spec.size >= WIDE_INPUT
        lows.append(flat.min(axis=1, keepdims=True) if is_wide else flat)
        highs.append(flat.max(axis=1, keepdims=True) if is_wide else flat)
    least, most = np.concatenate(lows), np.concatenate(highs)
    spans = np.ptp(most, axis=0)
    if np.median(spans) >= (most.max() - least.min()) / 2:
        least, most = least.min(axis=1, keepdims=True), most.max(axis=1, keepdims=True)

    low, usually_low = np.quantile(least, [0, 0.1], axis=0)
    usually_high, high = np.quantile(most, [0.9, 1], axis=0)
    is_saturated = (low == usually_low) & (high == usually_high) & (low < high)
    if spec.size >= WIDE_INPUT and len(least) >= _SATURATED_ROWS and is_saturated.all():
        margin = _SATURATED_MARGIN * (high - low)
        return _rounded_outward(low - margin, high + margin, 16)
    # An element that hardly ever varied may yet vary as the others do.
    typical = np.maximum(np.abs(high), max(float(np.median(high - low)), 1))
    margin = np.where(usually_low == usually_high, typical, _SPAN_MARGIN * (high - low))
    caution = 1 + _FEW_ROWS / len(least)
    return _rounded_outward(
        low - caution * (margin + _TAIL_MARGIN * (usually_low - low)),
        high + caution * (margin + _TAIL_MARGIN * (high - usually_high)),
        2,
    )


def _rounded_outward(low: Floats, high: Floats, steps: int) -> tuple[Floats, Floats]:
    """To a grid of about that many steps. The client learns the range, and must learn no row."""
    step = np.exp2(np.floor(np.log2((high - low) / steps)))
    return step * np.floor(low / step), step * np.ceil(high / step)
