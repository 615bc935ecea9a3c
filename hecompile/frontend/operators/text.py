"""What ordinary operators do to values that derive from text, before those become numbers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from hecompile.frontend.builder.counts import Counts
from hecompile.frontend.builder.elements import elements_of, ids_of, rows_of
from hecompile.frontend.builder.limits import MixesRows, Unsupported
from hecompile.frontend.builder.text import Cell, Cells, chosen, joined
from hecompile.frontend.operators.lookups import imputation, label_table
from hecompile.frontend.operators.registry import Call

_Rule = Callable[[Call], Any]
"""Gives the node's outputs, or None if its inputs have to become numbers first."""

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_SELECTIONS = ("Expand", "Gather", "Slice", "Split", "Tile", "Transpose")
_TAKE_ANY = ("Identity", "Shape", "Size", "StringNormalizer", "TfIdfVectorizer", "Tokenizer")
_TAKE_CELLS = ("Gather", "OneHot", "OneHotEncoder")


def lower_on_text(call: Call) -> Call | list[Any]:
    """The node's outputs if they still derive from text, or else the call for its lowering."""
    kinds = {type(x) for x in call.inputs} & {Cells, Counts}
    name = call.node.op_type
    if not kinds or name in _TAKE_ANY:
        return call
    rule = (_ON_CELLS if Cells in kinds else _ON_COUNTS).get(name)
    if rule and (result := rule(call)) is not None:
        return result if isinstance(result, list) else [result]
    if kinds == {Cells} and name in _TAKE_CELLS and not _is_gathered(call):
        return call
    return replace(call, inputs=[as_numbers(x) for x in call.inputs])


def as_numbers(value: Any) -> Any:
    """Any value of the model, as one that the circuit holds."""
    return value.numbers() if isinstance(value, Cells | Counts) else value


def _is_gathered(call: Call) -> bool:
    return call.node.op_type == "Gather" and not isinstance(call.inputs[0], np.ndarray)


def _are_constant(values: Any) -> bool:
    return all(x is None or isinstance(x, np.ndarray) for x in values)


def _cast_type(call: Call) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(call.get("to"))


def _move(call: Call) -> list[Cells] | None:
    x, *others = call.inputs
    if not _are_constant(others):
        return None
    if call.node.op_type not in _RESHAPES and any(cell.is_tokenized for cell in x.cells):
        raise Unsupported("picks among a document's tokens, which only TfIdfVectorizer may read")
    if call.node.op_type == "ArrayFeatureExtractor":
        return [x.moved(np.atleast_2d(np.take(x.ids, others[0].ravel(), -1)))]
    replace(call, inputs=[x.ids, *others]).check_output_sizes()
    return [x.moved(ids) for ids in call.run([x.ids, *others])]


def _concatenate(call: Call) -> Cells | None:
    are_cells = all(isinstance(x, Cells) for x in call.inputs)
    return joined(call.inputs, call.get("axis")) if are_cells else None


def _encode(call: Call) -> Cells:
    x: Cells = call.inputs[0]
    keys, labels, default = label_table(call, x.dtype)
    table = dict(zip(keys.tolist(), labels.tolist(), strict=True))
    return x.changed(lambda cell: cell.looked_up(table, default), labels.dtype)


def _equal(call: Call) -> Cells | None:
    x, other = call.inputs if isinstance(call.inputs[0], Cells) else call.inputs[::-1]
    if not isinstance(other, np.ndarray) or other.size > 1 or other.ndim > x.ndim:
        return None
    result: Cells = x.changed(lambda cell: cell.looked_up({other.item(): True}, False), bool)
    return result


def _cast(call: Call) -> Cells:
    x: Cells = call.inputs[0]
    if (dtype := _cast_type(call)) == x.dtype:
        return x
    if "O" in (dtype.kind, x.dtype.kind):
        raise Unsupported("converts between text and numbers; declare that input as numbers")
    with np.errstate(all="ignore"):
        return x.changed(lambda c: c.mapped(lambda v: np.array(v).astype(dtype).item()), dtype)


def _impute(call: Call) -> Cells:
    x: Cells = call.inputs[0]
    marker, fillers = imputation(call)

    def fill(cell: Cell, filler: float) -> Cell:
        is_gap = np.isnan if np.isnan(marker) else lambda value: value == marker
        return cell.mapped(lambda value: filler if is_gap(value) else value)

    return _pointwise(fill, x.dtype, x, np.array(fillers))


def _where(call: Call) -> Cells | None:
    condition, *branches = call.inputs
    dtype = branches[0].dtype
    are_tables = isinstance(condition, Cells) and all(
        isinstance(x, Cells | np.ndarray) for x in branches
    )
    if not are_tables:
        return None
    try:
        return _pointwise(chosen, dtype, *call.inputs)
    except Unsupported:
        if dtype.kind == "O":
            raise
        return None


def _pointwise(function: Callable[..., Cell], dtype: np.dtype[Any], *operands: Any) -> Cells:
    """`function` of each element's cells and constants. The first operand holds cells."""
    places = np.broadcast_arrays(
        *(
            elements_of(x.ids) if isinstance(x, Cells) else np.arange(x.size).reshape(x.shape)
            for x in operands
        )
    )
    rows, *others = (
        np.broadcast_to(rows_of(x.ids), places[0].shape) for x in operands if isinstance(x, Cells)
    )
    if any((rows != other).any() for other in others):
        raise MixesRows
    distinct, at = np.unique(np.reshape(places, (len(places), -1)).T, axis=0, return_inverse=True)
    choices = [x.cells if isinstance(x, Cells) else x.ravel().tolist() for x in operands]
    cells = (function(*(c[i] for c, i in zip(choices, row, strict=True))) for row in distinct)
    return Cells(operands[0].builder, dtype, ids_of(at.reshape(rows.shape), rows), tuple(cells))


_ON_CELLS: dict[str, _Rule] = {
    **dict.fromkeys((*_RESHAPES, *_SELECTIONS, "ArrayFeatureExtractor"), _move),
    "Cast": _cast,
    "CategoryMapper": _encode,
    "Concat": _concatenate,
    "Equal": _equal,
    "Imputer": _impute,
    "LabelEncoder": _encode,
    "Where": _where,
}


def _counts_and_constant(call: Call) -> tuple[Counts, Any]:
    """The constant is None unless it is one number, or one for each count."""
    x, other = call.inputs if isinstance(call.inputs[0], Counts) else call.inputs[::-1]
    fits = isinstance(other, np.ndarray) and other.ndim <= len(x.shape)
    fits = fits and other.size in (1, x.step.size) and other.shape[-1:] in ((), (other.size,))
    return x, other.ravel().astype(np.float64) if fits and not x.offset else None


def _weigh(call: Call) -> Counts | None:
    x, factors = _counts_and_constant(call)
    return None if factors is None else replace(x, weights=x.weights * factors)


def _add_one(call: Call) -> Counts | None:
    x, addend = _counts_and_constant(call)
    return replace(x, offset=1.0) if addend is not None and (addend == 1).all() else None


def _log(call: Call) -> Counts | None:
    x: Counts = call.inputs[0]
    is_plain = x.offset == 1 and x.is_unweighted and x.step.scaling == "count"
    return x.scaled("log") if is_plain else None


def _cast_counts(call: Call) -> Counts | None:
    x, dtype = call.inputs[0], _cast_type(call)
    if dtype.kind == "b" and x.is_unweighted and not x.offset:
        x = x.scaled("binary")
    elif dtype.name not in ("float32", "float64"):
        return None
    result: Counts = replace(x, dtype=dtype)
    return result


def _normalize(call: Call) -> Any:
    x, norm = call.inputs[0], call.get("norm")
    fits = not x.offset and (x.weights > 0).all() and (norm != "MAX" or x.is_unweighted)
    return x.normalized(norm).astype(np.float32) if fits else None


_ON_COUNTS: dict[str, _Rule] = {
    "Add": _add_one,
    "Cast": _cast_counts,
    "Log": _log,
    "Mul": _weigh,
    "Normalizer": _normalize,
}
