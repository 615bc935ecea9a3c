"""Columns with names in memory: data frames, Arrow tables, record arrays and single records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.errors import InputError
from hecompile.runtime.interface.columns import Places, find_columns
from hecompile.runtime.interface.steps import ModelInput


@dataclass(frozen=True)
class Frame:
    header: list[str]
    column: Callable[[int], NDArray[Any]]

    @staticmethod
    def of(rows: Any, width: int) -> "Frame | None":
        """None unless `rows` names its columns. A row has `width` values."""
        if hasattr(rows, "column_names") and hasattr(rows, "schema"):
            return Frame(list(rows.column_names), lambda place: _from_arrow(rows.column(place)))
        if hasattr(rows, "columns"):
            names = list(rows.columns)
            if hasattr(rows, "iloc"):  # A pandas frame may repeat a name.
                return Frame(list(map(str, names)), lambda place: np.asarray(rows.iloc[:, place]))
        elif isinstance(rows, np.ndarray | np.void) and rows.dtype.names:
            names, rows = list(rows.dtype.names), np.atleast_1d(rows)
        elif hasattr(rows, "to_frame") and width > 1 and _are_names(getattr(rows, "index", ())):
            return Frame.of(rows.to_frame().T, width)  # One row of a pandas frame.
        else:
            return None
        return Frame(list(map(str, names)), lambda place: np.asarray(rows[names[place]]))

    def places(self, inputs: Sequence[ModelInput], partial: bool = False) -> Places:
        return find_columns(self.header, inputs, partial, lambda at: _is_nested(self.column(at)))

    def values(self, places: Sequence[int]) -> NDArray[Any]:
        """An input's rows, from its columns or from one column of arrays."""
        columns = [self.column(place) for place in places]
        for place, column in zip(places, columns, strict=True):
            if column.dtype.kind in "mMc":
                raise InputError(
                    f"the column {self.header[place]!r} holds {column.dtype.name}; turn it into "
                    "what the model was trained on"
                )
        if len(columns) == 1 and _is_nested(columns[0]):
            return _stacked(columns[0], self.header[places[0]])
        if len({c.dtype for c in columns}) > 1 or columns[0].dtype.kind not in "biuf":
            columns = _alike(columns)
        return np.stack(columns, axis=1)


def _alike(columns: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Numbers beside text stay numbers, where numpy would spell them out."""
    are_numbers = all(column.dtype.kind in "biuf" for column in columns)
    return [column.astype(np.float64 if are_numbers else object) for column in columns]


def _are_names(labels: Any) -> bool:
    return len(labels) > 1 and all(isinstance(label, str) for label in labels)


def _from_arrow(column: Any) -> NDArray[Any]:
    if hasattr(column.type, "index_type"):  # A dictionary of categories.
        column = column.cast(column.type.value_type)
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _is_nested(column: NDArray[Any]) -> bool:
    return column.ndim > 1 or any(isinstance(cell, list | np.ndarray) for cell in column[:1])


def _stacked(column: NDArray[Any], name: str) -> NDArray[Any]:
    try:
        while column.dtype == object and isinstance(column.flat[0], list | np.ndarray):
            cells = np.stack(list(column.flat))
            column = cells.reshape(*column.shape, *cells.shape[1:])
    except ValueError as error:
        raise InputError(f"the arrays in column {name!r} differ in length; pad them") from error
    return column
