"""Reading the calibration rows that the user gives."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike

import numpy as np

from hecompile.common.arrays import Arrays, Bounds
from hecompile.errors import InputError
from hecompile.frontend import Imported
from hecompile.runtime.interface.columns import with_names
from hecompile.runtime.interface.frames import Frame
from hecompile.runtime.interface.rows import Rows, arrange, check, count
from hecompile.runtime.interface.steps import Interface, ModelInput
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
    headings: dict[str, list[str]] = {}
    if isinstance(calibration, str | PathLike):
        headings = readers.headings(calibration, inputs)
    elif isinstance(calibration, Mapping):
        for spec in (spec for spec in inputs if spec.size > 1):
            headings |= _frame_headings(calibration.get(spec.name), [spec])
    elif isinstance(name := getattr(calibration, "name", None), str) and np.ndim(calibration) == 1:  # type: ignore[arg-type]
        headings = {inputs[0].name: [name]}  # One column of a pandas frame.
    else:
        headings = _frame_headings(calibration, inputs)
    return replace(interface, inputs=with_names(inputs, headings))


def _frame_headings(rows: object, inputs: Sequence[ModelInput]) -> dict[str, list[str]]:
    if not (frame := Frame.of(rows, sum(spec.size for spec in inputs))):
        return {}
    places = frame.places(inputs)
    return {name: [frame.header[at] for at in columns] for name, columns in places.items()}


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
    check_calibration(rows, imported, {spec.name: (-most, most) for spec in inputs})
    return rows


def check_calibration(rows: Arrays, imported: Imported, ranges: Mapping[str, Bounds]) -> None:
    try:
        check(rows, imported.interface.inputs, ranges, imported.interface.head)
    except InputError as error:
        raise InputError(f"in the calibration rows: {error}") from error
