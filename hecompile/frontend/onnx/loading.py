"""Reads a model, with its external data, and inlines its functions."""

import os
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from hecompile.errors import FileError, ModelError
from hecompile.frontend.builder.limits import MAX_NODES
from hecompile.frontend.onnx.ordering import with_subgraphs

OLDEST_OPSET = 7
_MAX_FILE_BYTES = 1 << 31


def load(source: str | os.PathLike[str] | onnx.ModelProto) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the model"
    elif isinstance(source, str | os.PathLike):
        model, name = _read(Path(source)), os.fspath(source)
    else:
        raise ModelError(
            f"the model is a {type(source).__name__}; export it to ONNX, and pass the file's path "
            "or an onnx.ModelProto"
        )
    graph = model.graph
    # protobuf hands out a name that is not UTF-8 as bytes.
    names = [value.name for value in (*graph.input, *graph.output)]
    names += [name for node in graph.node for name in (node.name, node.op_type, *node.input)]
    legible = all(isinstance(name, str) for name in names)
    if not (graph.output and model.opset_import and legible):
        raise _not_onnx(name)
    if any(map(onnx.external_data_helper.uses_external_data, graph.initializer)):
        raise ModelError("the model's weights are in another file; pass the model's path instead")
    if _node_count(model) > MAX_NODES:
        raise ModelError(f"{name} has more than {MAX_NODES:,} nodes; export a smaller model")
    if not model.functions:
        return model
    try:
        # A function of another opset than the model's stays, and the walk expands it.
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's functions are invalid ({error}); export it again") from error


def opsets(model: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The version of each domain. ONNX's own has two names."""
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}


def _not_onnx(name: object) -> ModelError:
    return ModelError(
        f"{name} is not an ONNX model, or is damaged; export the model with torch.onnx.export, "
        "tf2onnx or skl2onnx"
    )


def _read(path: Path) -> onnx.ModelProto:
    try:
        if (size := path.stat().st_size) > _MAX_FILE_BYTES:
            raise ModelError(
                f"{path} has {size:,} bytes, and an ONNX file can have {_MAX_FILE_BYTES:,}; "
                "export the model with its weights as external data"
            )
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise FileError(
            f"cannot read {path}: {error.strerror}; give the path of an ONNX file"
        ) from error
    except DecodeError as error:
        raise _not_onnx(path) from error
    try:
        onnx.load_external_data_for_model(model, os.fspath(path.absolute().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise FileError(
            f"cannot read the weights of {path} ({error}); keep its data file in the same folder"
        ) from error
    return model


def _node_count(model: onnx.ModelProto) -> int:
    """Counted before inlining, since a few nested functions can stand for billions of nodes."""
    calls = {(f.domain, f.name, f.overload): _calls(f.node) for f in model.functions}
    counts: dict[tuple[str, str, str], int] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            counts[key] = sum(counts[callee] for callee in calls[key]) if key in calls else 1
    except CycleError as error:
        raise ModelError("a function of the model calls itself; export it again") from error
    return sum(counts.get(key, 1) for key in _calls(model.graph.node))


def _calls(nodes: Iterable[onnx.NodeProto]) -> list[tuple[str, str, str]]:
    return [(node.domain, node.op_type, node.overload) for node in with_subgraphs(nodes)]
