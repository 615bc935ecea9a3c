"""Lets onnxruntime change the case of text on a machine that has no locales installed."""

import copy
import sys

import onnx


def with_builtin_locale(model: onnx.ModelProto) -> onnx.ModelProto:
    """StringNormalizer asks for en_US.UTF-8, which most containers lack. C.UTF-8 has its cases."""
    if sys.platform != "linux" or all(n.op_type != "StringNormalizer" for n in model.graph.node):
        return model
    model = copy.deepcopy(model)
    for node in (n for n in model.graph.node if n.op_type == "StringNormalizer"):
        if all(a.name != "locale" or a.s not in (b"C", b"POSIX") for a in node.attribute):
            kept = [copy.copy(a) for a in node.attribute if a.name != "locale"]
            node.ClearField("attribute")
            node.attribute.extend([*kept, onnx.helper.make_attribute("locale", "C.UTF-8")])
    return model
