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
from hecompile.runtime.interface.head import HeadStep
from hecompile.runtime.interface.rules import rules_for
from hecompile.runtime.interface.steps import Interface, ModelInput

Rows = ArrayLike | Mapping[str, ArrayLike]
"""An array with the rows on its first axis, or such arrays by input name."""

_SLAB_ELEMENTS = 1 << 20
_MOST_RUNS_NAMED = 100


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


@dataclass(frozen=True, eq=False)
class Screened:
    """Arranged rows, with the verdict on each."""

    rows: Arrays
    bad: NDArray[np.bool_]
    """For each row, whether the program could answer it wrongly."""
    message: str
    """A line for each cause, which names its rows. Empty if no row is bad."""

    def slabs(self, multiple: int = 1) -> Iterator[Arrays]:
        """As `slabs`, with a good row in place of each bad one, whose answer is to be dropped.

        The stand-in comes from the same run of `multiple` rows if that has a good one, so it puts
        no chunk at a risk that the chunk did not run already.
        """
        first_good, start = int(self.bad.argmin()), 0
        for slab in slabs(self.rows, multiple):
            bad = self.bad[start : start + count(slab)]
            if bad.any():
                sources = np.arange(start, start + len(bad))
                for chunk in np.unique(np.flatnonzero(bad) // multiple) * multiple:
                    here = bad[chunk : chunk + multiple]
                    good = first_good if here.all() else start + chunk + here.argmin()
                    sources[chunk : chunk + multiple][here] = good
                slab = {name: array[sources] for name, array in self.rows.items()}
            start += len(bad)
            yield slab


def screen(rows: Arrays, interface: Interface, ranges: Mapping[str, Range]) -> Screened:
    """Find the rows that the program could answer wrongly. Refuse them all if most are such."""
    screened = _screened(rows, interface.inputs, interface.head, ranges)
    if 2 * screened.bad.sum() > len(screened.bad):
        raise InputError(screened.message)
    return screened


def check(
    rows: Arrays,
    inputs: Sequence[ModelInput],
    ranges: Mapping[str, Range],
    head: Sequence[HeadStep] = (),
) -> None:
    """Refuse, in one message, every row that `screen` would set aside."""
    if message := _screened(rows, inputs, head, ranges).message:
        raise InputError(message)


def _screened(
    rows: Arrays,
    inputs: Sequence[ModelInput],
    head: Sequence[HeadStep],
    ranges: Mapping[str, Range],
) -> Screened:
    bad, lines = np.zeros(count(rows), bool), []
    for spec in inputs:
        if spec.name not in rows:
            continue
        accepted = ranges[spec.name]
        steps = [step for step in head if step.source == spec.name]
        rules, array = rules_for(spec, steps, (accepted.low, accepted.high)), rows[spec.name]
        broken, start = np.zeros((len(rules), len(array)), bool), 0
        for slab in slabs({spec.name: array}):
            flat = slab[spec.name].reshape(-1, spec.size)
            here = slice(start, start := start + len(flat))
            for flags, rule in zip(broken, rules, strict=True):
                flags[here] = rule.broken_by(flat)
        named = np.zeros(len(array), bool)
        for flags, rule in zip(broken, rules, strict=True):
            if (fresh := flags & ~named).any():
                row = int(fresh.argmax())
                lines.append(rule.explain(name_rows(fresh), row, array[row].reshape(spec.size)))
                named |= fresh
        bad |= named
    return Screened(rows, bad, "\n".join(lines))


def name_rows(flags: NDArray[np.bool_]) -> str:
    """The flagged rows, as in "rows 3, 7-12 (counting from 0)"."""
    runs = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    text = ", ".join(
        f"{start}" if stop == start + 1 else f"{start}-{stop - 1}"
        for start, stop in runs[:_MOST_RUNS_NAMED]
    )
    if rest := int(np.diff(runs[_MOST_RUNS_NAMED:]).sum()):
        text += f" and {rest:,} more"
    return f"{'row' if flags.sum() == 1 else 'rows'} {text} (counting from 0)"
