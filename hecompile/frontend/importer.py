"""From an ONNX model to a graph, and the client's steps around it."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from hecompile.errors import ModelError
from hecompile.frontend import operators  # noqa: F401  (fills the table of lowerings)
from hecompile.frontend.builder.elements import along, batch_axis, elements_of, ids_of, rows_of
from hecompile.frontend.builder.formula import Formula
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.head import described
from hecompile.frontend.builder.limits import MixesRows, Unsupported
from hecompile.frontend.builder.tensor import Tensor
from hecompile.frontend.builder.text import Cells
from hecompile.frontend.onnx.batching import Batching, Shape, plain, readings
from hecompile.frontend.onnx.loading import OLDEST_OPSET, load, opsets
from hecompile.frontend.onnx.reference import Reference
from hecompile.frontend.onnx.specializing import specialized
from hecompile.frontend.onnx.walk import UNKNOWN, Problem, Walk
from hecompile.frontend.operators.text import as_numbers
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Function, Graph, Linear, Node
from hecompile.runtime.interface.head import Copy
from hecompile.runtime.interface.steps import Interface, ModelInput, ModelOutput


@dataclass(frozen=True)
class Layer:
    """A node of the model that computes something. Nodes' `origin` holds these names."""

    name: str
    operator: str
    on_client: bool


@dataclass(frozen=True)
class Imported:
    graph: Graph
    interface: Interface
    layers: tuple[Layer, ...]
    reference: Reference
    """Called on rows by model input, it gives the original model's outputs."""


def import_model(
    source: str | os.PathLike[str] | onnx.ModelProto,
    row_shapes: Mapping[str, Shape] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Imported:
    """`row_shapes` settles free axes besides the batch. A lone shape may have any key."""
    model = specialized(load(source), outputs, fixed or {})
    versions = opsets(model)
    refusals: list[list[Problem]] = []
    for batching in readings(model.graph, row_shapes or {}):
        walk = Walk(GraphBuilder(batching.rows))
        inputs = {spec.name: _input(walk.circuit, batching, spec) for spec in batching.inputs}
        values = walk.graph(model.graph, inputs, versions)
        found = _outputs(walk, batching, [o.name for o in model.graph.output], values)
        if not walk.problems:
            return _assemble(model, batching, walk, found)
        refusals.append(walk.problems)
        mixes_rows = any(problem.mixes_rows for problem in walk.problems)
        # Under a fixed shape, mixing shows that the axis was not the batch after all.
        if mixes_rows == batching.dynamic:
            break
    raise _refusal(refusals[0 if batching.dynamic else -1], versions)


def _input(circuit: GraphBuilder, batching: Batching, spec: ModelInput) -> Tensor | Cells:
    elements = np.arange(spec.size).reshape(spec.shape)
    if not spec.is_text:
        elements += circuit.elements.start[
            circuit.add_input(Copy(spec.name, spec.name), spec.shape)
        ]
    shape, axis = batching.shape(spec), batching.axes[spec.name]
    if axis is None or spec.name in batching.single:
        ids = ids_of(elements.reshape(shape), 0 if batching.single else 1)
    else:
        rows = along(np.arange(1, batching.rows + 1), axis, len(shape))
        ids = ids_of(np.expand_dims(elements, axis), rows)
    if spec.is_text:
        return Cells.of_input(circuit, spec.name, ids)
    return Tensor.of(circuit, ids, batching.dtypes[spec.name])


def _outputs(
    walk: Walk, batching: Batching, names: Iterable[str], values: Iterable[Any]
) -> dict[ModelOutput, int | None]:
    outputs = {}
    for name, value in zip(names, values, strict=True):
        try:
            if value is not UNKNOWN:
                spec, axis = _output(walk.circuit, batching, name, as_numbers(value))
                outputs[spec] = axis
        except Unsupported as error:
            if not walk.problems:
                walk.problems.append(
                    Problem("Output", name, str(error), isinstance(error, MixesRows))
                )
    return outputs


def _output(
    circuit: GraphBuilder, batching: Batching, name: str, value: Any
) -> tuple[ModelOutput, int | None]:
    if isinstance(value, list) or not value.size:
        raise Unsupported("is a sequence, or is empty; leave it out")
    if not isinstance(value, Tensor):
        if batching.dynamic or value.dtype.kind == "O":
            raise Unsupported("does not depend on the model's inputs; leave it out")
        value = Tensor.of(circuit, circuit.elements.constant(value), value.dtype)
    batch = batching.rows
    ids = value.ids if value.clear is None else value.clear
    if batch > 1:
        axis = batch_axis(rows_of(ids), batch)
        if axis is None or not rows_of(ids).any():
            raise MixesRows
    else:
        likely = [a for a in batching.axes.values() if a is not None]
        axis = next((a for a in (*likely, 0) if likely and ids.shape[a : a + 1] == (1,)), None)
    first, *others = (
        np.split(elements_of(ids), batch, axis) if axis is not None else [elements_of(ids)]
    )
    if not all(np.array_equal(first, other) for other in others):
        raise MixesRows
    shape = tuple(size for i, size in enumerate(first.shape) if i != axis or size > 1)
    source = circuit.select(first, shape) if value.clear is None else circuit.tail.select(first)
    columns = value.notes.get("columns", ())
    return ModelOutput(name, source, shape, plain(value.dtype).name, columns), axis


def _assemble(
    model: onnx.ModelProto,
    batching: Batching,
    walk: Walk,
    outputs: Mapping[ModelOutput, int | None],
) -> Imported:
    circuit = walk.circuit
    tail, ends = circuit.tail.needed_by(spec.source for spec in outputs)
    graph = Graph(circuit.nodes, {name: name for name in ends}).pruned()
    uses = graph.use_counts()
    nodes = {name: _labelled(node) for name, node in graph.nodes.items() if uses[name]}
    _check_weights(nodes.values())
    head = tuple(step for name, step in circuit.head.items() if name in nodes)

    served = {layer for node in nodes.values() for layer in node.origin}
    cleared = {circuit.tail.layers.get(step.name) for step in tail}
    layers = tuple(
        Layer(name, operator, on_client=name not in served)
        for name, operator in walk.operators.items()
        if name in served or name in cleared
    )
    inputs = tuple(described(spec, head) for spec in batching.inputs)
    interface = Interface(inputs, head, tuple(tail), tuple(outputs), tuple(circuit.tail.texts))
    axes = {spec.name: axis for spec, axis in outputs.items()}
    one_by_one = "DynamicQuantizeLinear" in walk.operators.values()
    reference = Reference(model, batching, tuple(outputs), axes, one_by_one)
    return Imported(Graph(nodes, graph.outputs), interface, layers, reference)


def _labelled(node: Node) -> Node:
    """A function is named for what it holds, which is known only once it has stopped growing."""
    if not isinstance(node, Function) or not isinstance(node.function, Formula):
        return node
    terms = node.function.terms()
    labels = list(dict.fromkeys(term.label for term in terms))
    telling = [label for label in labels if label not in ("Add", "Sub", "Mul")]
    origin = tuple(dict.fromkeys(term.layer for term in terms))
    return replace(node, label=", ".join(telling if len(terms) == 1 else labels), origin=origin)


def _check_weights(nodes: Iterable[Node]) -> None:
    broken = {
        node.origin[0]: None
        for node in nodes
        if isinstance(node, Linear)
        for values in (
            node.bias,
            *(f.weight.data if isinstance(f, Gather) else f.weight for f in node.factors),
        )
        if not np.isfinite(values).all()
    }
    if broken:
        raise ModelError(
            f"these layers have weights that are NaN or infinite: {', '.join(map(repr, broken))}; "
            "check the training and the export"
        )


def _refusal(problems: Sequence[Problem], versions: Mapping[str, int]) -> ModelError:
    layers = defaultdict(list)
    for problem in problems:
        layers[problem.operator, problem.reason].append(repr(problem.layer))
    lines = [
        f"  {repr(operator)[1:-1]} ({', '.join(names)}) {reason}"
        for (operator, reason), names in layers.items()
    ]
    advice = "Replace these nodes, or compute them outside the model; docs/models.md has the list."
    if any(problem.mixes_rows for problem in problems):
        advice += " If a free axis is a length and not the batch, pass calibration rows."
    if versions.get("", OLDEST_OPSET) < OLDEST_OPSET:
        advice = f"Export the model with opset {OLDEST_OPSET} or later."
    return ModelError("\n".join(["the model cannot be computed under encryption:", *lines, advice]))
