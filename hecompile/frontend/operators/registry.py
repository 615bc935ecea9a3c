"""The table from ONNX operator to lowering, and what a lowering is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray

from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.limits import NotConstant, check_size
from hecompile.frontend.builder.tensor import Tensor, Value, encrypted

ML = "ai.onnx.ml"
_MAX_SHAPE_DATA = 1024


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.TENSOR:
        return onnx.numpy_helper.to_array(value)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@dataclass(frozen=True)
class Call:
    """One node of the model, with its inputs."""

    node: onnx.NodeProto
    inputs: Sequence[Any]
    """A `Value`, a list of them for a sequence, or None for an input left out."""
    opsets: Mapping[str, int]
    builder: GraphBuilder

    @property
    def opset(self) -> int:
        return self.opsets[self.node.domain]

    @cached_property
    def schema(self) -> onnx.defs.OpSchema:
        return onnx.defs.get_schema(self.node.op_type, self.opset, self.node.domain)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or its default in ONNX, or else `default`."""
        for attribute in self.node.attribute:
            if attribute.name == name:
                return attribute_value(attribute)
        declared = self.schema.attributes.get(name)
        if declared and declared.default_value.name:
            return attribute_value(declared.default_value)
        return default

    def value(self, index: int, default: Any = None) -> Any:
        given = self.inputs[index] if index < len(self.inputs) else None
        return default if given is None else given

    def tensor(self, index: int = 0) -> Tensor:
        return encrypted(self.inputs[index])

    def constant(self, index: int, default: Any = None) -> Any:
        if isinstance(value := self.value(index, default), Tensor):
            formal = self.schema.inputs[min(index, len(self.schema.inputs) - 1)].name
            raise NotConstant(f"needs its input {formal} to be a constant", self.node.input[index])
        return value

    def wants(self, output: int) -> bool:
        return output < len(self.node.output) and bool(self.node.output[output])

    def output_types(self) -> list[tuple[tuple[int, ...], np.dtype[Any]] | None]:
        """The shape and type of each output, where ONNX can infer them."""
        types, data = {}, {}
        for name, value in zip(self.node.input, self.inputs, strict=True):
            if isinstance(value, Tensor | np.ndarray):
                types[name] = type_of(value)
            if isinstance(value, np.ndarray) and value.size <= _MAX_SHAPE_DATA:
                data[name] = onnx.numpy_helper.from_array(value)
        imports = [onnx.helper.make_opsetid(*pair) for pair in self.opsets.items()]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                self.schema, self.node, types, data, opset_imports=imports
            )
        except Exception:  # Whatever is wrong, the caller only learns less.
            inferred = {}
        return [_static_type(inferred.get(name)) for name in self.node.output]

    def check_output_sizes(self) -> None:
        for known in filter(None, self.output_types()):
            check_size(known[0])

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The node on plain arrays, by ONNX's reference implementation."""
        from onnx.reference import ReferenceEvaluator  # Slow to import, and often not needed.

        # One value may be two inputs of a node, of which only one is replaced by ids.
        node = onnx.NodeProto()
        node.CopyFrom(self.node)
        node.input[:] = [name and f"input {i}" for i, name in enumerate(node.input)]
        node.output[:] = [f"output {i}" for i in range(len(node.output))]
        feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [onnx.helper.make_empty_tensor_value_info(name) for name in feeds],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output],
        )
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets=dict(self.opsets)).run(None, feeds)
        return [x if isinstance(x, list) else np.asarray(x) for x in results]


def type_of(value: Value) -> onnx.TypeProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(kind, value.shape)


def _static_type(kind: onnx.TypeProto | None) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    if not all(
        dim.HasField("dim_value") and dim.dim_value >= 0 for dim in kind.tensor_type.shape.dim
    ):
        return None
    shape = tuple(dim.dim_value for dim in kind.tensor_type.shape.dim)
    return shape, onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type)


Lowering = Callable[[Call], Value | Sequence[Any]]
"""Returns the node's one output, or a sequence of its outputs."""
L = TypeVar("L", bound=Lowering)


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    becomes: str
    """What it turns into, for the table in the docs."""
    folds: bool
    """Whether ONNX's reference computes it when all of its inputs are constant."""


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(names: str, becomes: str, domain: str = "", folds: bool = True) -> Callable[[L], L]:
    """Register a lowering for the operators in `names`, which spaces separate."""

    def register(lower: L) -> L:
        for name in names.split():
            OPERATORS[domain, name] = Operator(lower, becomes, folds)
        return lower

    return register


def numbers(values: Any) -> NDArray[np.float64]:
    return np.asarray(values, np.float64)
