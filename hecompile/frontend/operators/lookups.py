"""Tables indexed by an input (embeddings) or by a result (class labels)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hecompile.frontend.builder.algebra import dense, look_up
from hecompile.frontend.builder.head import one_hot
from hecompile.frontend.builder.limits import Unsupported
from hecompile.frontend.builder.pointwise import add, apply, multiply
from hecompile.frontend.builder.tensor import Tensor, Value, encrypted, move
from hecompile.frontend.operators.registry import ML, Call, operator

_LABELS = "A lookup by the client, on the model's final label"


def _take(data: Value, indices: Value, axis: int) -> Value:
    axis %= data.ndim
    if not isinstance(indices, Tensor):
        return move(lambda ids: [np.take(ids, indices, axis)], data)[0]
    if isinstance(data, Tensor):
        raise Unsupported("needs either its data or its indices to be constant")
    keys = np.arange(data.shape[axis])
    if _is_result(indices) and data.ndim == 1 and _are_labels(data):
        return look_up(indices, keys, data, data[0])
    table = np.moveaxis(data, axis, -1)
    rows = dense(one_hot(indices, keys, strict=True), table.reshape(-1, len(keys)))
    rank = indices.ndim
    order = [*range(rank, rank + axis), *range(rank), *range(rank + axis, rank + data.ndim - 1)]
    return rows.reshape((*indices.shape, *table.shape[:-1])).transpose(order).astype(data.dtype)


def _whole(x: Tensor) -> Tensor:
    return encrypted(apply("Trunc", x)) if x.dtype.kind == "f" else x


def _is_result(x: Tensor) -> bool:
    return x.term is None or x.scores


def _are_labels(table: NDArray[Any]) -> bool:
    """Fractions could be learned, and those stay on the server."""
    return table.dtype.kind != "f" or bool((table == np.rint(table)).all())


@operator("Gather", "Data movement; an embedding on token ids; or a label lookup", folds=False)
def gather(call: Call) -> Value:
    call.check_output_sizes()
    return _take(call.inputs[0], call.inputs[1], call.get("axis"))


@operator("ArrayFeatureExtractor", "Data movement, or a label lookup", ML, folds=False)
def extract_features(call: Call) -> Value:
    data, indices = call.inputs
    taken = _take(data, indices.reshape([-1]), -1)
    return taken[None] if data.ndim == 1 else taken


@operator("OneHot", "Flags that the client computes from an input")
def one_hot_axis(call: Call) -> Value:
    depth, (off, on) = int(call.constant(1).item()), call.constant(2)
    call.check_output_sizes()
    flags = one_hot(_whole(call.tensor()), np.arange(depth), strict=True)
    order = list(range(flags.ndim - 1))
    order.insert(call.get("axis") % flags.ndim, flags.ndim - 1)
    return (
        add(multiply(flags, float(on) - float(off)), float(off)).transpose(order).astype(on.dtype)
    )


@operator("OneHotEncoder", "Flags that the client computes from an input", ML)
def one_hot_categories(call: Call) -> Value:
    if not (categories := call.get("cats_int64s")):
        raise Unsupported("has categories that are text; number them before the model")
    return one_hot(_whole(call.tensor()), np.array(categories), strict=not call.get("zeros"))


def _mapped(x: Tensor, keys: NDArray[Any], labels: NDArray[Any], default: Any) -> Value:
    if _is_result(x) or labels.dtype.kind in "OU":
        if not _are_labels(labels):
            raise Unsupported("maps a label to fractions, which could be weights")
        return look_up(x, keys, labels, default)
    flags = one_hot(x, keys, strict=False)
    return dense(flags, labels[None] - default, float(default))[..., 0].astype(labels.dtype)


@operator("LabelEncoder", f"{_LABELS}, or on an input", ML)
def encode_labels(call: Call) -> Value:
    x = call.tensor()
    if (classes := call.get("classes_strings")) is not None:
        return _between_text_and_numbers(call, np.array(classes), np.arange(len(classes)))
    kinds = {"int64s": np.int64, "floats": np.float32, "strings": object, "tensor": None}
    (keys,), ((kind, labels),) = (
        [np.array(v, kinds[k]) for k in kinds if (v := call.get(f"keys_{k}")) is not None],
        [(k, np.array(v, kinds[k])) for k in kinds if (v := call.get(f"values_{k}")) is not None],
    )
    default = call.get(f"default_{kind.removesuffix('s')}")
    if default is None:
        default = {"O": "_Unused", "f": 0.0}.get(labels.dtype.kind, -1)
    return _mapped(x, keys, labels, np.ravel(default)[0])


@operator("CategoryMapper", _LABELS, ML)
def map_categories(call: Call) -> Value:
    texts, numbers = np.array(call.get("cats_strings")), np.array(call.get("cats_int64s"))
    return _between_text_and_numbers(call, texts, numbers)


def _between_text_and_numbers(call: Call, texts: NDArray[Any], numbers: NDArray[Any]) -> Value:
    if (x := call.tensor()).dtype.kind == "O":
        return look_up(x, texts, numbers, call.get("default_int64"))
    return look_up(x, numbers, texts, call.get("default_string"))
