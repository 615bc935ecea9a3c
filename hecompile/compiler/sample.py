"""The rows that a compilation rests on: some to fit to, and the others to judge by."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike

import numpy as np

from hecompile.compiler.input_ranges import accepted_range
from hecompile.compiler.made_up import made_up_rows
from hecompile.compiler.options import Options
from hecompile.errors import InputError
from hecompile.frontend import Imported
from hecompile.ir.graph import Graph
from hecompile.passes.accuracy import Judge
from hecompile.passes.ranges import Interval
from hecompile.passes.rewrite import elements, take
from hecompile.runtime import readers
from hecompile.runtime.arrays import Arrays, Values
from hecompile.runtime.columns import frame_header
from hecompile.runtime.rows import Range, Rows, arrange, check, count
from hecompile.runtime.steps import Interface

Calibration = Rows | str | PathLike[str]

_ELEMENTS, _INPUT_ELEMENTS = 1 << 29, 1 << 25
_FEWEST_ROWS, _MOST_ROWS = 256, 8192
_MADE_UP_ROWS = 2048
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

    def judge(self, imported: Imported, options: Options) -> Judge:
        interface, chosen = imported.interface, take(self.rows, slice(self.held_out))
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
    if calibration is None:
        return {}
    if isinstance(calibration, str | PathLike):
        return readers.row_shapes(calibration)
    named = calibration if isinstance(calibration, Mapping) else {"": calibration}
    try:
        return {name: np.shape(rows)[1:] for name, rows in named.items()}
    except ValueError as error:
        raise InputError("the calibration rows differ in length; pad them to one") from error


def with_column_names(interface: Interface, calibration: Calibration | None) -> Interface:
    """ONNX does not name an input's columns, so later tables are matched to the calibration's."""
    inputs = interface.inputs
    if isinstance(calibration, str | PathLike):
        names = readers.header(calibration, inputs)
    else:
        frames = calibration if isinstance(calibration, Mapping) else {inputs[0].name: calibration}
        names = [name for spec in inputs for name in frame_header(frames.get(spec.name))]
    sizes = [spec.size for spec in inputs]
    if max(sizes) == 1 or not sum(sizes) == len(names) == len(set(filter(None, names))):
        return interface
    remaining = iter(names)
    named = (replace(spec, columns=tuple(islice(remaining, spec.size))) for spec in inputs)
    return replace(interface, inputs=tuple(named))


def _read(calibration: Calibration, imported: Imported) -> Arrays:
    inputs = imported.interface.inputs
    try:
        if isinstance(calibration, str | PathLike):
            rows = readers.read_rows(calibration, inputs)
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
    interface = imported.interface
    given = None if calibration is None else _read(calibration, imported)
    ranges = {
        spec.name: accepted_range(interface, spec, options.input_range, given)
        for spec in interface.inputs
    }
    if not given:
        return made_up_sample(imported, ranges)
    _check(given, imported, ranges)
    chosen = np.random.default_rng(0).permutation(count(given))[: _affordable_rows(imported.graph)]
    return Sample(take(given, chosen), True, ranges)


def made_up_sample(imported: Imported, ranges: Mapping[str, Range]) -> Sample:
    interface, rng = imported.interface, np.random.default_rng(0)
    wanted = min(_affordable_rows(imported.graph), _MADE_UP_ROWS)
    rows = {
        s.name: made_up_rows(interface, s, ranges[s.name], wanted, rng) for s in interface.inputs
    }
    return Sample(rows, False, ranges)


def _affordable_rows(graph: Graph) -> int:
    width = sum(graph.nodes[name].size for name in graph.inputs)
    rows = min(_ELEMENTS // elements(graph), _INPUT_ELEMENTS // width, _MOST_ROWS)
    return max(rows, _FEWEST_ROWS)


def _check(rows: Arrays, imported: Imported, ranges: Mapping[str, Range]) -> None:
    try:
        check(rows, imported.interface.inputs, ranges)
    except InputError as error:
        raise InputError(f"in the calibration rows: {error}") from error
