"""Operators that are lowered through the function that defines them in ONNX."""

from typing import Any

import onnx

from hecompile.frontend.operators.registry import Call, type_of

EXPANDED = frozenset(
    {
        "Attention",
        "CenterCropPad",
        "GeGLU",
        "MeanVarianceNormalization",
        "RotaryEmbedding",
        "SwiGLU",
    }
)


def definition(call: Call, local: onnx.FunctionProto | None) -> onnx.FunctionProto:
    """The body of a model's `local` function, or else of ONNX's, fitted to this node.

    Attributes are filled in, and the outputs that the node does not use lose their names.
    """
    function = onnx.FunctionProto()
    if local:
        function.CopyFrom(local)
        given = {attribute.name: attribute for attribute in local.attribute_proto}
    else:
        schema: Any = call.schema
        given = {name: declared.default_value for name, declared in schema.attributes.items()}
        if schema.has_context_dependent_function:
            types = [(onnx.TypeProto() if x is None else type_of(x)) for x in call.inputs]
            node, kinds = call.node.SerializeToString(), [t.SerializeToString() for t in types]
            function.ParseFromString(schema.get_context_dependent_function(node, kinds))
        else:
            function.CopyFrom(schema.function_body)

    function.output[:] = [name if call.wants(i) else "" for i, name in enumerate(function.output)]
    absent = {name for i, name in enumerate(function.input) if call.value(i) is None}
    given |= {attribute.name: attribute for attribute in call.node.attribute}
    for inner in function.node:
        inner.input[:] = ["" if name in absent else name for name in inner.input]
        for attribute in [a for a in inner.attribute if a.ref_attr_name]:
            name, value = attribute.name, given.get(attribute.ref_attr_name)
            inner.attribute.remove(attribute)
            if value and value.name:
                inner.attribute.append(value)
                inner.attribute[-1].name = name
    return function
