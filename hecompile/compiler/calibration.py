"""Reading the calibration rows that the user gives."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from os import PathLike

import numpy as np

from hecompile.common.arrays import Arrays
from hecompile.errors import InputError
from hecompile.frontend import Imported
from hecompile.runtime.interface.columns import frame_header
from hecompile.runtime.interface.rows import Range, Rows, arrange, check, count
from hecompile.runtime.interface.steps import Interface
from hecompile.runtime.io import readers

Calibration = Rows | str | PathLike[str]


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


def read_calibration(calibration: Calibration, imported: Imported) -> Arrays:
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
    check_calibration(rows, imported, {spec.name: Range(-most, most) for spec in inputs})
    return rows


def check_calibration(rows: Arrays, imported: Imported, ranges: Mapping[str, Range]) -> None:
    try:
        check(rows, imported.interface.inputs, ranges, imported.interface.head)
    except InputError as error:
        raise InputError(f"in the calibration rows: {error}") from error
