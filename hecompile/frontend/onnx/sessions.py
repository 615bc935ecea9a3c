"""Runs a model in onnxruntime, with its telemetry off. No other module imports onnxruntime."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np
import onnx

from hecompile.frontend.onnx.locales import with_builtin_locale

Runner = Callable[[list[str], dict[str, Any]], Any]
"""From the names of outputs and the inputs by name, to those outputs."""
_RARE_FLOATS = (onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16)


def session(model: onnx.ModelProto) -> Runner:
    """onnxruntime if it can load the model, else ONNX's reference implementation."""
    # onnxruntime's errors share no base class.
    with suppress(Exception):
        return _onnxruntime(model)
    with suppress(Exception):
        return _in_float32(model)
    from onnx.reference import ReferenceEvaluator  # Slow, but it knows the newest opsets.

    return ReferenceEvaluator(model).run


def _onnxruntime(model: onnx.ModelProto) -> Runner:
    # Read once, as onnxruntime starts. The call covers Windows, and a caller who started it first.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    loaded = onnxruntime.InferenceSession(
        with_builtin_locale(model).SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return cast(Runner, loaded.run)


def _in_float32(original: onnx.ModelProto) -> Runner:
    """onnxruntime lacks many operators, such as Conv, in float64 and bfloat16."""
    model = copy.deepcopy(original)
    graph, single = model.graph, onnx.TensorProto.FLOAT
    attributes = [a for node in graph.node for a in node.attribute]
    for tensor in (*graph.initializer, *(a.t for a in attributes)):
        if tensor.data_type in _RARE_FLOATS:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i in _RARE_FLOATS:
            attribute.i = single
    changed = set()
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type in _RARE_FLOATS:
            value.type.tensor_type.elem_type = single
            changed.add(value.name)
    run = _onnxruntime(model)
    return lambda names, feeds: run(
        names, {name: x.astype(np.float32) if name in changed else x for name, x in feeds.items()}
    )
