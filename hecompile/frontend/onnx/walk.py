"""Walks a model's nodes in order, lowering each and noting those that cannot be."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from hecompile.errors import Error
from hecompile.frontend.builder.elements import adopt_constants, ids_of
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.limits import MixesRows, Unsupported, check_size
from hecompile.frontend.builder.tensor import Tensor
from hecompile.frontend.onnx.definitions import EXPANDED, definition
from hecompile.frontend.onnx.loading import opsets
from hecompile.frontend.onnx.ordering import invalid, needed
from hecompile.frontend.operators.registry import OPERATORS, Call
from hecompile.frontend.operators.text import lower_on_text
from hecompile.ir.graph import Input

UNKNOWN = object()
"""The output of a refused node, when not even its shape is known."""


@dataclass(frozen=True)
class Problem:
    operator: str
    layer: str
    reason: str
    mixes_rows: bool = False


class Walk:
    def __init__(self, circuit: GraphBuilder) -> None:
        self.circuit = circuit
        self.problems: list[Problem] = []
        self.operators: dict[str, str] = {}
        """The operator of each layer, by the layer's unique name."""

    def graph(
        self, graph: onnx.GraphProto, scope: Mapping[str, Any], versions: Mapping[str, int]
    ) -> list[Any]:
        """The graph's outputs, given the values in scope."""
        values = {**scope, **_weights(graph)}
        return self._nodes(graph.node, [output.name for output in graph.output], values, versions)

    def _nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        values: dict[str, Any],
        versions: Mapping[str, int],
        inside: bool = False,
    ) -> list[Any]:
        order = needed(nodes, outputs)
        uses = Counter([*outputs, *(name for _, reads in order for name in reads)])
        for node, reads in order:
            if missing := [name for name in node.input if name and name not in values]:
                raise invalid(f"nothing computes {missing[0]!r}")
            if not inside:
                self._enter(node)
            call = Call(
                _without_unused_outputs(node, uses),
                [values[name] if name else None for name in node.input],
                versions,
                self.circuit,
            )
            scope = {name: values[name] for name in reads if name in values}
            results = self._lower(call, scope) if inside else self._lower_or_note(call, scope)
            values.update(zip(node.output, results, strict=False))
            for name in reads:
                uses[name] -= 1
                if not uses[name]:
                    values.pop(name, None)
        if missing := [name for name in outputs if name not in values]:
            raise invalid(f"nothing computes {missing[0]!r}")
        return [values[name] for name in outputs]

    def _enter(self, node: onnx.NodeProto) -> None:
        name = node.name
        while not name or name in self.operators:
            name = f"{name or node.op_type}_{len(self.operators)}"
        self.operators[name] = node.op_type
        self.circuit.tail.layer = name

    def _lower_or_note(self, call: Call, scope: Mapping[str, Any]) -> list[Any]:
        layer = self.circuit.tail.layer
        try:
            return self._lower(call, scope)
        except Unsupported as error:
            problem = Problem(call.node.op_type, layer, str(error), isinstance(error, MixesRows))
        except (Error, MemoryError):
            raise
        except Exception as error:  # numpy and onnx report a malformed node in many ways.
            detail = str(error).strip().partition("\n")[0][:200]
            problem = Problem(call.node.op_type, layer, f"does not fit its inputs: {detail}")
        self.problems.append(problem)
        if all(map(_is_constant, scope.values())):
            return [UNKNOWN] * len(call.node.output)
        return [self._stand_in(*known) if known else UNKNOWN for known in call.output_types()]

    def _stand_in(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """Lets the walk go on, so that one message can list every problem."""
        circuit = self.circuit
        check_size(shape)
        name = circuit.add(Input(shape=shape))
        elements = circuit.elements.start[name] + np.arange(np.prod(shape, dtype=int)).reshape(
            shape
        )
        if shape[:1] == (circuit.batch,):
            elements = np.broadcast_to(elements[0], shape)
        return Tensor.of(circuit, adopt_constants(ids_of(elements, 0), circuit.batch), dtype)

    def _lower(self, call: Call, scope: Mapping[str, Any]) -> list[Any]:
        node = call.node
        key = (node.domain, node.op_type)
        entry, branches = OPERATORS.get(key), key == ("", "If")
        expands = not node.domain and node.op_type in EXPANDED
        known = [value for value in scope.values() if value is not UNKNOWN]
        folds = all(map(_is_constant, known)) and _can_fold(node)
        if len(known) < len(scope):  # What is unknown is taken as encrypted, except for a shape.
            folds = folds and node.op_type in ("ConstantOfShape", "Range")
        if not (entry or branches or expands or folds):
            raise Unsupported("is not supported" + (node.domain and f" (domain {node.domain!r})"))
        if len(known) < len(scope):
            return [UNKNOWN] * len(node.output)
        if isinstance(on_text := lower_on_text(call), list):
            return on_text
        call = on_text
        if branches:
            branch = call.get("then_branch" if call.constant(0).item() else "else_branch")
            return self.graph(branch, scope, call.opsets)
        if entry and not (folds and entry.folds):
            result = entry.lower(call)
            return [result] if isinstance(result, Tensor | np.ndarray) else list(result)
        if folds:
            call.check_output_sizes()
            return call.run(call.inputs)
        function = definition(call)
        wanted = [name for i, name in enumerate(function.output) if call.wants(i)]
        values = dict(zip(function.input, call.inputs, strict=False))
        results = self._nodes(function.node, wanted, values, opsets(function), inside=True)
        return [dict(zip(wanted, results, strict=True)).get(name) for name in function.output]


def _is_constant(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, np.ndarray)


def _can_fold(node: onnx.NodeProto) -> bool:
    """Random numbers are no constants, and a loop need not end."""
    unfit = node.op_type.startswith("Random") or node.op_type in (
        "Bernoulli",
        "Multinomial",
        "Loop",
    )
    return not unfit and onnx.defs.has(node.op_type, node.domain)


def _without_unused_outputs(node: onnx.NodeProto, uses: Mapping[str, int]) -> onnx.NodeProto:
    if node.domain != "ai.onnx" and all(uses.get(name) for name in node.output):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.domain = "" if node.domain == "ai.onnx" else node.domain
    copy.output[:] = [name if uses.get(name) else "" for name in node.output]
    return copy


def _weights(graph: onnx.GraphProto) -> dict[str, Any]:
    try:
        weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            check_size(sparse.dims)
            entries, at = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
            weight = weights[sparse.values.name] = np.zeros(tuple(sparse.dims), entries.dtype)
            weight[np.unravel_index(at, weight.shape) if at.ndim == 1 else tuple(at.T)] = entries
    except (LookupError, TypeError, ValueError) as error:
        raise invalid(f"a weight is damaged ({error})") from error
    return weights
