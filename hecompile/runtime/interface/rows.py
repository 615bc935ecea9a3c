"""Rows of a model's inputs: giving them their shape, and checking them before any work."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hecompile.common import disk
from hecompile.common.arrays import Arrays, Floats
from hecompile.errors import InputError
from hecompile.runtime.interface.columns import find_columns, frame_header
from hecompile.runtime.interface.steps import ModelInput

Rows = ArrayLike | Mapping[str, ArrayLike]
"""An array with the rows on its first axis, or such arrays by input name."""

_SLAB_ELEMENTS = 1 << 20


@dataclass(frozen=True, eq=False)
class Range:
    """What the client lets through: a bound for each element of a flat row, or one for all."""

    low: Floats
    high: Floats


def arrange(
    rows: Rows, inputs: Sequence[ModelInput], partial: bool = False
) -> dict[str, NDArray[Any]]:
    """Each input as `[rows, *shape]`, uncopied. With `partial`, some inputs may be absent."""
    names = [spec.name for spec in inputs]
    if len(inputs) > 1 and hasattr(rows, "columns"):  # A data frame, with a column for each input.
        frame: Any = rows
        rows = {name: frame[name] for name in names if name in frame.columns}
    if not isinstance(rows, Mapping):
        if len(inputs) > 1:
            raise InputError(
                f"the model has several inputs, {names}; give the rows of each by name"
            )
        rows = {names[0]: rows}
    if not rows or set(rows) - set(names) or (len(rows) < len(names) and not partial):
        raise InputError(f"the rows are named {list(rows)}, but the model's inputs are {names}")
    arranged = {spec.name: _shaped(rows[spec.name], spec) for spec in inputs if spec.name in rows}
    counts = {name: len(array) for name, array in arranged.items()}
    if len(set(counts.values())) > 1:
        raise InputError(f"every input needs the same number of rows, but they have {counts}")
    return arranged


def _shaped(rows: ArrayLike, spec: ModelInput) -> NDArray[Any]:
    if places := find_columns(frame_header(rows), spec.columns):
        frame: Any = rows
        rows = frame[[frame.columns[place] for place in places]]
    try:
        array = np.asarray(rows)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"input {spec.name!r} holds {array.dtype.name}; give it real numbers")
    if not array.size:
        raise InputError(f"input {spec.name!r} holds no rows")
    # Axes of length one say nothing, but any other reshape could scramble channels unnoticed.
    fitting = (_squeezed(spec.shape), _squeezed((spec.size,)))
    if _squeezed(array.shape[1:]) in fitting or array.shape in (spec.shape, (spec.size,)):
        return array.reshape(-1, *spec.shape)
    wanted = ", ".join(["rows", *map(str, spec.shape)])
    flat = f" or (rows, {spec.size})" if len(spec.shape) > 1 else ""
    raise InputError(
        f"input {spec.name!r} has shape {array.shape}, but the model takes ({wanted}){flat}"
    )


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def count(rows: Arrays) -> int:
    return len(next(iter(rows.values())))


def slabs(rows: Arrays, multiple: int = 1) -> Iterator[Arrays]:
    """A few megabytes of rows at a time. A mapped file is let go of as it is read."""
    width = sum(array[:1].size for array in rows.values())
    step = multiple * max(1, _SLAB_ELEMENTS // (width * multiple))
    for start in range(0, count(rows), step):
        yield {name: array[start : start + step] for name, array in rows.items()}
        for owner in rows.values():
            while isinstance(owner.base, np.ndarray):
                owner = owner.base
            if isinstance(owner.base, mmap.mmap | memoryview):
                disk.release(memoryview(owner.base))


def check(rows: Arrays, inputs: Sequence[ModelInput], ranges: Mapping[str, Range]) -> None:
    """Refuse, in one message, every row that the program could answer wrongly."""
    problems = [
        problem
        for spec in inputs
        if spec.name in rows
        for problem in _problems(rows[spec.name], spec, ranges[spec.name])
    ]
    if problems:
        raise InputError("\n".join(problems))


def _problems(array: NDArray[Any], spec: ModelInput, accepted: Range) -> Iterator[str]:
    whole = np.dtype(spec.dtype).kind in "biu" and array.dtype.kind == "f"
    # The model sees 0.1 as a float32, which must not put it outside a range that ends at 0.1.
    slack = 1e-6 * np.maximum(np.abs(accepted.low), np.abs(accepted.high))
    low, high = accepted.low - slack, accepted.high + slack
    absent, outside, fractional = np.zeros((3, len(array)), bool)
    start = 0
    for slab in slabs({spec.name: array}):
        flat = slab[spec.name].reshape(-1, spec.size)
        here = slice(start, start := start + len(flat))
        if not ((flat.min(axis=0) >= low) & (flat.max(axis=0) <= high)).all():
            absent[here] = np.isnan(flat).any(axis=1) & (not spec.missing)
            outside[here] = ((flat < low) | (flat > high)).any(axis=1)
        if whole:
            fractional[here] = (np.floor(flat) < flat).any(axis=1)

    subject = f"input {spec.name!r}"
    if absent.any():
        yield f"{subject} is NaN or empty in {name_rows(absent)}; fill in or drop those rows"
    if fractional.any():
        yield f"{subject} takes whole numbers, but has fractions in {name_rows(fractional)}"
    if outside.any():
        row = int(outside.argmax())
        values, least, most = np.broadcast_arrays(array[row].ravel(), accepted.low, accepted.high)
        at = int(np.nanargmax(np.maximum(least - values, values - most)))
        yield (
            f"{subject} is outside the compiled range in {name_rows(outside)}: row {row} holds "
            f"{values[at]:g} at element {at}, which may be {least[at]:g} to {most[at]:g}. Scale "
            "the rows as the training data was scaled (--divide-by can), or compile again with "
            "--calibration or --input-range that covers them"
        )


def name_rows(flags: NDArray[np.bool_]) -> str:
    """The flagged rows, as in "rows 3, 7-12 (counting from 0)"."""
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    text = ", ".join(
        f"{start}" if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in runs
    )
    return f"{'row' if flags.sum() == 1 else 'rows'} {text} (counting from 0)"
