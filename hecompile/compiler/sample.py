"""The rows that a compilation rests on: some to fit to, and the others to judge by."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike

import numpy as np

from hecompile.compiler.input_ranges import accepted_range
from hecompile.compiler.made_up import made_up_rows
from hecompile.compiler.options import Options
from hecompile.errors import InputError
from hecompile.frontend import Imported
from hecompile.passes.accuracy import Judge
from hecompile.passes.ranges import Interval
from hecompile.passes.rewrite import elements, take
from hecompile.runtime.arrays import Arrays, Values
from hecompile.runtime.readers import read_rows
from hecompile.runtime.rows import Range, Rows, arrange, check, count

Calibration = Rows | str | PathLike[str]

_ELEMENTS = 1 << 29
_FEWEST_ROWS, _MOST_ROWS = 256, 8192
_MADE_UP_SHARE = 4
HELD_OUT_SHARE = 0.4


@dataclass(frozen=True)
class Sample:
    rows: Arrays
    """Rows of the model's inputs, shuffled."""
    calibrated: bool
    ranges: Mapping[str, Range]
    """What the client will let through."""

    @property
    def held_out(self) -> int:
        """No fit sees this many of the first rows."""
        return max(1, round(HELD_OUT_SHARE * count(self.rows)))

    def for_fitting(self, imported: Imported) -> Values:
        return imported.interface.encode(take(self.rows, slice(self.held_out, None)))

    def judge(self, imported: Imported, options: Options, rows: int) -> Judge:
        """By the first `rows` rows."""
        interface, chosen = imported.interface, take(self.rows, slice(rows))
        inputs, expected = interface.encode(chosen), imported.reference(chosen)
        return Judge(
            imported.graph, interface.finish, inputs, expected, options.tolerance, options.task
        )

    def bounds(self, imported: Imported) -> dict[str, Interval]:
        """The accepted range of each of the graph's inputs."""
        ranges = {}
        for spec in imported.interface.inputs:
            accepted, zeros = self.ranges[spec.name], np.zeros(spec.size)
            ranges[spec.name] = (accepted.low + zeros, accepted.high + zeros)
        return imported.interface.bounds(ranges)


def row_shapes(calibration: Calibration | None) -> dict[str, tuple[int, ...]]:
    """They settle a model's free axes, such as the length of a sequence."""
    if calibration is None or isinstance(calibration, str | PathLike):
        return {}
    named = calibration if isinstance(calibration, Mapping) else {"": calibration}
    try:
        return {name: np.shape(rows)[1:] for name, rows in named.items()}
    except ValueError as error:
        raise InputError("the calibration rows differ in length; pad them to one") from error


def _read(calibration: Calibration, imported: Imported) -> Arrays:
    inputs = imported.interface.inputs
    try:
        if isinstance(calibration, str | PathLike):
            rows = read_rows(calibration, inputs)
        else:
            rows = arrange(calibration, inputs)
    except InputError as error:
        raise InputError(f"in the calibration rows: {error}") from error
    if count(rows) < 2:
        raise InputError(
            "calibration needs rows to fit to and others to check by, but has only one; "
            "give it a few hundred, or pass --input-range instead"
        )
    most = np.array([np.finfo(np.float32).max], np.float64)
    _check(rows, imported, {spec.name: Range(-most, most) for spec in inputs})
    return rows


def draw_sample(imported: Imported, calibration: Calibration | None, options: Options) -> Sample:
    interface, rng = imported.interface, np.random.default_rng(0)
    given = None if calibration is None else _read(calibration, imported)
    ranges = {
        spec.name: accepted_range(interface, spec, options.input_range, given)
        for spec in interface.inputs
    }
    wanted = int(np.clip(_ELEMENTS // elements(imported.graph), _FEWEST_ROWS, _MOST_ROWS))
    if given:
        _check(given, imported, ranges)
        return Sample(take(given, rng.permutation(count(given))[:wanted]), True, ranges)
    wanted = max(_FEWEST_ROWS, wanted // _MADE_UP_SHARE)
    rows = {
        spec.name: made_up_rows(interface, spec, ranges[spec.name], wanted, rng)
        for spec in interface.inputs
    }
    return Sample(rows, False, ranges)


def _check(rows: Arrays, imported: Imported, ranges: Mapping[str, Range]) -> None:
    try:
        check(rows, imported.interface.inputs, ranges)
    except InputError as error:
        raise InputError(f"in the calibration rows: {error}") from error
