"""Finding a model's inputs among the columns of a table, a Parquet file or a data frame."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from hecompile.errors import InputError
from hecompile.runtime.interface.steps import ModelInput

Places = dict[str, list[int]]
"""The columns that hold each input, by the input's name."""

_MOST_SHOWN = 8


def folded(name: str) -> str:
    """A name without what people change in passing: case, padding, and spaces for underscores."""
    return re.sub(r"[\s_]", "_", unicodedata.normalize("NFC", name.strip().casefold()))


def _as_exported(name: str) -> str:
    """Exporters make identifiers of column names, so that `net-pay` is the input `net_pay`."""
    return re.sub(r"[^\w+]", "_", folded(name)).removeprefix("_")


def _is_name(cell: str) -> bool:
    """pandas calls a column without a name `Unnamed: 0`."""
    return bool(cell.strip()) and not re.fullmatch(r"Unnamed: \d+", cell)


def is_named(header: Sequence[str]) -> bool:
    """Whether the header does more than count the columns."""
    return any(_is_name(cell) and not cell.strip().isdigit() for cell in header)


def name_counter(inputs: Sequence[ModelInput]) -> Callable[[Sequence[str]], int]:
    """A function that counts how many of the model's column names are among some cells."""
    given = (name for s in inputs for name in (*s.columns, *[s.name] * (s.size == 1)))
    names = set(map(_as_exported, given)) - {""}
    return lambda cells: len(names.intersection(map(_as_exported, set(cells)))) if names else 0


class _Header:
    def __init__(self, cells: Sequence[str]) -> None:
        spellings: list[Callable[[str], str]] = [str.strip, folded, _as_exported]
        self._places = {spell: defaultdict[str, list[int]](list) for spell in spellings}
        for spell, places in self._places.items():
            for place, cell in enumerate(cells):
                places[spell(cell)].append(place)

    def of_column(self, name: str) -> list[int]:
        return self._places[folded].get(folded(name), [])

    def of_input(self, name: str) -> list[int]:
        """The columns of that name, in the strictest spelling that finds any."""
        found = (places.get(spell(name)) for spell, places in self._places.items())
        return next(filter(None, found), [])


def find_columns(
    header: Sequence[str],
    inputs: Sequence[ModelInput],
    partial: bool = False,
    holds_arrays: Callable[[int], bool] = lambda place: False,
) -> Places:
    """Where the inputs are. Columns are taken in order only if they or the model have no names.

    With `partial`, the table may hold only some inputs. A column that `holds_arrays` can be a whole
    input of several elements.
    """
    if not is_named(header):
        return in_order(inputs, [at for at, cell in enumerate(header) if _is_name(cell)])
    named, found = _Header(header), {}
    lacking: dict[ModelInput, list[str]] = {}
    for spec in inputs:
        hits, own = list(map(named.of_column, spec.columns)), named.of_input(spec.name)
        if hits and all(len(places) == 1 for places in hits):
            found[spec.name] = [place for (place,) in hits]
        elif len(own) == 1 and (spec.size == 1 or holds_arrays(own[0])):
            found[spec.name] = own
        elif spec.is_used:
            unclear = [name for name, at in zip(spec.columns, hits, strict=True) if len(at) != 1]
            is_absent = not any(hits) and not (spec.size == 1 and own)
            if not (partial and is_absent):
                lacking[spec] = unclear or [spec.name] * (spec.size == 1 and len(own) > 1)
    if found and not lacking:
        return found

    are_columns = _has_an_input_for_each_column(inputs)
    absent = [spec for spec in inputs if spec.is_used and spec.name not in found]
    if wanted := [
        name
        for spec in lacking or absent
        for name in lacking.get(spec) or spec.columns or [spec.name] * are_columns
    ]:
        raise InputError(
            f"the columns {_some(wanted)} are missing or repeated among {_some(header)}; give "
            "the columns the names that the model, or its calibration rows, gave them"
        )
    columns = [at for at, cell in enumerate(header) if _is_name(cell)]
    if len(inputs) == len(columns) == 1 and holds_arrays(columns[0]):
        return {inputs[0].name: columns}
    ordered = in_order(inputs, columns)
    if any(ordered[name] != places for name, places in found.items()):
        raise InputError(
            f"its header names some of the model's inputs, but not {[s.name for s in absent]}, "
            "and its columns are not in the model's order"
        )
    return ordered


def in_order(inputs: Sequence[ModelInput], columns: Sequence[int]) -> Places:
    ends = list(accumulate(spec.size for spec in inputs))
    if len(columns) != ends[-1]:
        by_name = f", or name one {inputs[0].name!r}" * (ends[-1] == 1)
        raise InputError(
            f"it has {len(columns)} columns, but the model takes {ends[-1]} values a row; keep "
            f"only the model's input columns, without ids or labels{by_name}"
        )
    return {s.name: list(columns[end - s.size : end]) for s, end in zip(inputs, ends, strict=True)}


def with_names(
    inputs: Sequence[ModelInput], headings: dict[str, list[str]]
) -> tuple[ModelInput, ...]:
    """The inputs, with the headings of their calibration columns if those tell them apart."""
    if _has_an_input_for_each_column(inputs):
        headings = {spec.name: [spec.name] for spec in inputs} | headings
    names = [folded(heading) for columns in headings.values() for heading in columns]
    if not is_named(names) or len(set(names)) < len(names):
        return tuple(inputs)
    return tuple(
        replace(spec, columns=tuple(map(folded, headings[spec.name])))
        if len(headings.get(spec.name, ())) == spec.size
        else spec
        for spec in inputs
    )


def _has_an_input_for_each_column(inputs: Sequence[ModelInput]) -> bool:
    return len(inputs) > 1 and all(spec.size == 1 for spec in inputs)


def _some(names: Sequence[str]) -> str:
    shown = [name[:40] for name in names[:_MOST_SHOWN]]
    return f"{shown}" + f" and {len(names) - len(shown)} more" * (len(names) > len(shown))
