"""Turns an input that is a dictionary, ahead of a DictVectorizer, into a column for each key."""

import onnx
from onnx.helper import make_node, make_tensor_value_info

from hecompile.frontend.onnx.ordering import with_subgraphs
from hecompile.frontend.operators.registry import ML, attribute_value


def with_keys_as_inputs(original: onnx.ModelProto) -> onnx.ModelProto:
    """Each key becomes an input of its name. A missing value is an absent key, and so 0."""
    maps = {
        value.name
        for value in original.graph.input
        if value.type.map_type.value_type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
    if not maps:
        return original
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    taken = {name for node in with_subgraphs(graph.node) for name in (*node.input, *node.output)}
    for source in maps:
        readers = [node for node in with_subgraphs(graph.node) if source in node.input]
        if [node.op_type for node in readers] != ["DictVectorizer"]:
            continue
        (node,) = readers
        keys = [str(key) for attribute in node.attribute for key in attribute_value(attribute)]
        if not keys or taken.intersection(keys):
            continue
        taken.update(keys)
        graph.input.remove(next(value for value in graph.input if value.name == source))
        graph.input.extend(
            make_tensor_value_info(k, onnx.TensorProto.FLOAT, ["N", 1]) for k in keys
        )
        node.CopyFrom(
            make_node(
                "Imputer",
                [source],
                node.output,
                node.name,
                domain=ML,
                imputed_value_floats=[0.0],
                replaced_value_float=float("nan"),
            )
        )
        graph.node.insert(0, make_node("Concat", keys, [source], axis=1))
    return model
