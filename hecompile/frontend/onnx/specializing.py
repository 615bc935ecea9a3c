"""Cuts a model down to the outputs that the user names, with some inputs made constants."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from hecompile.errors import OptionError
from hecompile.frontend.onnx.ordering import fed_inputs, needed

_MOST_LISTED = 12


def specialized(
    original: onnx.ModelProto, outputs: Sequence[str] | None, fixed: Mapping[str, Any]
) -> onnx.ModelProto:
    """A copy without the nodes and inputs that are no longer needed; or the model, if unchanged."""
    if not fixed and list(outputs or ()) in ([], [value.name for value in original.graph.output]):
        return original
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    if outputs:
        _replace(graph.output, [_output(graph, name) for name in outputs])
    inputs = {value.name: value for value in fed_inputs(graph)}
    if unknown := [name for name in fixed if name not in inputs]:
        raise OptionError(f"the model has no input {unknown[0]!r} to fix; it has {_listed(inputs)}")

    before = _names_read(original.graph)
    read = _names_read(graph)
    # An input that nothing ever read stays, so that the user's tables need not change.
    free = [
        v
        for name, v in inputs.items()
        if name not in fixed and (name in read or name not in before)
    ]
    if not any(value.name in read for value in free):
        raise OptionError("those outputs and fixed inputs leave no input to encrypt")
    makers = [node for name in fixed for node in _constant(inputs[name], fixed[name], free)]
    if makers and not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("", 13))
    names = [value.name for value in graph.output]
    _replace(graph.node, [node for node, _ in needed([*makers, *graph.node], names)])
    _replace(graph.input, [v for v in graph.input if v.name not in inputs or v in free])
    return model


def _replace(field: Any, messages: Iterable[Any]) -> None:
    kept = [type(message).FromString(message.SerializeToString()) for message in messages]
    del field[:]
    field.extend(kept)


def _names_read(graph: onnx.GraphProto) -> set[str]:
    names = [value.name for value in graph.output]
    return {*names, *(name for _, reads in needed(graph.node, names) for name in reads)}


def _output(graph: onnx.GraphProto, name: str) -> onnx.ValueInfoProto:
    """A value inside the model may be an output too, such as the scores before a random draw."""
    declared: dict[str, onnx.ValueInfoProto] = {value.name: value for value in graph.output}
    if name in declared:
        return declared[name]
    if name and any(name in node.output for node in graph.node):
        return onnx.helper.make_empty_tensor_value_info(name)
    raise OptionError(f"the model has no output {name!r}; it has {_listed(declared)}")


def _constant(
    declared: onnx.ValueInfoProto, given: Any, free: Sequence[onnx.ValueInfoProto]
) -> list[onnx.NodeProto]:
    """Nodes that give the value, spread over the free axes that it shares with other inputs."""
    name, value = declared.name, _typed(declared, given)
    dims = declared.type.tensor_type.shape.dim
    if not declared.type.tensor_type.HasField("shape"):
        return [make_node("Constant", [], [name], value=from_array(value))]
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in dims]
    try:
        if value.size == 1:
            value = value.reshape(())
        shape = np.broadcast_shapes(value.shape, [size or 1 for size in sizes])
        fits = all(size in (None, own) for size, own in zip(sizes, shape, strict=True))
    except ValueError:
        fits = False
    if not fits:
        raise OptionError(
            f"input {name!r} has the shape {[size or '?' for size in sizes]}, which a value of "
            f"shape {list(value.shape)} does not fit; give one number, or a list of that shape"
        )
    nodes, pieces = [], [f"{name} axis {axis}" for axis in range(len(dims))]
    for piece, dim, size, own in zip(pieces, dims, sizes, shape, strict=True):
        twin = _twin(dim.dim_param, free) if size is None and own == 1 else None
        number = from_array(np.array([twin[1] if twin else own], np.int64))
        nodes.append(make_node("Constant", [], [f"{piece} at" if twin else piece], value=number))
        if twin:
            nodes.append(make_node("Shape", [twin[0]], [f"{piece} of"]))
            nodes.append(make_node("Gather", [f"{piece} of", f"{piece} at"], [piece]))
    if len(nodes) == len(dims):
        return [make_node("Constant", [], [name], value=from_array(np.broadcast_to(value, shape)))]
    return [
        *nodes,
        make_node("Constant", [], [f"{name} value"], value=from_array(value)),
        make_node("Concat", pieces, [f"{name} shape"], axis=0),
        make_node("Expand", [f"{name} value", f"{name} shape"], [name]),
    ]


def _twin(label: str, inputs: Sequence[onnx.ValueInfoProto]) -> tuple[str, int] | None:
    """The input and the axis that have the same free size: by its name, or else the first."""
    free = [
        (dim.dim_param, value.name, axis)
        for value in inputs
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if dim.dim_value <= 0
    ]
    named = [entry for entry in free if entry[0] == label]
    return next(((name, axis) for _, name, axis in named + free), None)


def _typed(declared: onnx.ValueInfoProto, given: Any) -> NDArray[Any]:
    if not declared.type.tensor_type.elem_type:
        raise OptionError(f"input {declared.name!r} is not a tensor, so it cannot be fixed")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
    value = np.asarray(given)
    if dtype.kind == "O":
        return value.astype(str).astype(object)
    if value.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            typed = value.astype(dtype)
        if (typed == value).all() if dtype.kind in "biu" else np.isfinite(typed).all():
            return typed
    raise OptionError(f"input {declared.name!r} holds {dtype}, so it cannot be fixed to {given!r}")


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name) for name in names]
    return ", ".join(shown[:_MOST_LISTED]) + ", ..." * (len(shown) > _MOST_LISTED)
