"""Walks a model's nodes in order, lowering each and noting those that cannot be."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from hecompile.common.progress import track
from hecompile.common.text import printable
from hecompile.errors import Error
from hecompile.frontend.builder.elements import adopt_constants, ids_of
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.limits import (
    MixesRows,
    NotConstant,
    TooLarge,
    TooManyValues,
    Unsupported,
    check_size,
)
from hecompile.frontend.builder.tensor import Tensor
from hecompile.frontend.onnx.control_flow import CONTROL_FLOW
from hecompile.frontend.onnx.definitions import EXPANDED, definition
from hecompile.frontend.onnx.loading import opsets
from hecompile.frontend.onnx.ordering import invalid, needed
from hecompile.frontend.onnx.refusals import Problem
from hecompile.frontend.operators.registry import OPERATORS, Call
from hecompile.frontend.operators.text import lower_on_text
from hecompile.ir.graph import Input

UNKNOWN = object()
"""The output of a refused node, when not even its shape is known."""
_OF_CONSTANTS = ("ConstantOfShape", "Range")
"""Their inputs give their output's shape."""


class Walk:
    """One pass over a model. A layer is one of its nodes; a loop's body belongs to the loop."""

    def __init__(self, builder: GraphBuilder, model: onnx.ModelProto) -> None:
        self.builder = builder
        self.problems: list[Problem] = []
        self.unsound: set[str] = set()
        """The values that a refused node leads to."""
        self.operators: dict[str, str] = {}
        """The operator of each layer, by the layer's unique name."""
        self._model = model
        self._functions = {(f.domain, f.name): f for f in model.functions}

    def outputs(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The values of the model's outputs, given those of its inputs."""
        # A mask of minus infinity makes NaN in nodes that go unused. The others are checked.
        with np.errstate(all="ignore"):
            return self._graph(self._model.graph, inputs, opsets(self._model), "Reading the model")

    def _graph(
        self,
        graph: onnx.GraphProto | onnx.FunctionProto,
        scope: Mapping[str, Any],
        versions: Mapping[str, int],
        progress: str = "",
        within_layer: bool = False,
    ) -> list[Any]:
        if isinstance(graph, onnx.GraphProto):
            outputs, values = [value.name for value in graph.output], {**scope, **_weights(graph)}
        else:
            outputs, values = list(filter(None, graph.output)), dict(scope)
        order = needed(graph.node, outputs)
        uses = Counter([*outputs, *(name for _, reads in order for name in reads)])
        for node, reads in track(order, progress) if progress else order:
            _require(filter(None, node.input), values)
            call = Call(
                _without_unused_outputs(node, uses),
                [values[name] if name else None for name in node.input],
                versions,
                self.builder,
            )
            scope = {name: values[name] for name in reads if name in values}
            results = self._part(call, scope) if within_layer else self._layer(call, scope)
            values.update(zip(node.output, results, strict=False))
            for name in reads:
                uses[name] -= 1
                if not uses[name]:
                    values.pop(name, None)
        _require(outputs, values)
        return [values[name] for name in outputs]

    def _part(self, call: Call, scope: Mapping[str, Any]) -> list[Any]:
        """A node inside a layer. If it is refused, so is the layer."""
        try:
            return self._lower(call, scope, within_layer=True)
        except Unsupported as error:
            if type(error) is not MixesRows:
                error.args = (f"holds {printable(call.node.op_type)}, which {error}",)
            raise

    def _layer(self, call: Call, scope: Mapping[str, Any]) -> list[Any]:
        node, layer = call.node, call.node.name
        while not layer or layer in self.operators:
            layer = f"{layer or node.op_type}_{len(self.operators)}"
        self.operators[layer] = node.op_type
        follows_refusal, earlier = not self.unsound.isdisjoint(scope), len(self.problems)
        try:
            results = self._lower(call, scope, within_layer=False)
        except TooLarge as error:
            counts_rows = isinstance(error, TooManyValues) and self.builder.batch > 1
            rows = f", traced on {self.builder.batch} rows," * counts_rows
            raise TooLarge(f"{printable(node.op_type)} ({layer!r}){rows} {error}") from error
        except (Error, MemoryError):
            raise
        except Exception as error:  # numpy and onnx report a malformed node in many ways.
            # A stand-in's rows are a guess, so what they mix says nothing.
            if not follows_refusal or (
                isinstance(error, Unsupported) and type(error) is not MixesRows
            ):
                self.problems.append(_problem(call, layer, error))
            if all(map(_is_constant, scope.values())):
                results = [UNKNOWN] * len(node.output)
            else:
                results = [self._stand_in(*k) if k else UNKNOWN for k in call.output_types()]
        self.builder.attribute_to(layer)
        if follows_refusal or len(self.problems) > earlier:
            self.unsound.update(node.output)
        return results

    def _stand_in(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """Lets the walk go on, so that one message can list every problem."""
        builder = self.builder
        check_size(shape)
        start = builder.elements.start[builder.add(Input(shape=shape))]
        elements = start + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        if shape[:1] == (builder.batch,):
            elements = np.broadcast_to(elements[0], shape)
        return Tensor.of(builder, adopt_constants(ids_of(elements, 0), builder.batch), dtype)

    def _lower(self, call: Call, scope: Mapping[str, Any], within_layer: bool) -> list[Any]:
        node = call.node
        key = (node.domain, node.op_type)
        entry, steers = OPERATORS.get(key), not node.domain and node.op_type in CONTROL_FLOW
        expands = key in self._functions or (not node.domain and node.op_type in EXPANDED)
        known = [value for value in scope.values() if value is not UNKNOWN]
        folds = all(map(_is_constant, known)) and _can_fold(node)
        if len(known) < len(scope):  # What is unknown is taken as encrypted, except for a shape.
            folds = folds and node.op_type in _OF_CONSTANTS
        if not (entry or steers or expands or folds):
            raise _unsupported(call)
        if len(known) < len(scope):
            return [UNKNOWN] * len(node.output)
        if isinstance(on_text := lower_on_text(call), list):
            return on_text
        call = on_text
        if steers:

            def lower(body: onnx.GraphProto, arguments: Sequence[Any]) -> list[Any]:
                given = dict(zip((value.name for value in body.input), arguments, strict=False))
                is_part = within_layer or node.op_type != "If"
                return self._graph(body, {**scope, **given}, call.opsets, within_layer=is_part)

            return CONTROL_FLOW[node.op_type][0](call, lower)
        if entry and not (folds and entry.folds):
            result = entry.lower(call)
            return [result] if isinstance(result, Tensor | np.ndarray) else list(result)
        if folds:
            call.check_output_sizes()
            return call.run(call.inputs)
        function = definition(call, self._functions.get(key))
        values = dict(zip(function.input, call.inputs, strict=False))
        results = iter(self._graph(function, values, opsets(function), within_layer=True))
        return [next(results) if name else None for name in function.output]


def _require(names: Iterable[str], values: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in values]:
        raise invalid(f"nothing computes {missing[0]!r}")


def _unsupported(call: Call) -> Unsupported:
    node = call.node
    if _is_random(node):
        return Unsupported("draws random numbers, and a program must give the model's own answers")
    if node.op_type in _OF_CONSTANTS and not node.domain:
        given = zip(node.input, call.inputs, strict=True)
        name = next(name for name, value in given if not isinstance(value, np.ndarray))
        return NotConstant("needs its inputs to be constants, since they give a shape", name)
    return Unsupported("is not supported" + (node.domain and f" (domain {node.domain!r})"))


def _problem(call: Call, layer: str, error: Exception) -> Problem:
    node, reason = call.node, str(error)
    if not isinstance(error, Unsupported):
        reason = "does not fit its inputs: " + printable(reason.strip().partition("\n")[0][:200])
    is_drawn = node.op_type in ("Bernoulli", "Multinomial") and isinstance(call.inputs[0], Tensor)
    return Problem(
        node.op_type,
        layer,
        reason,
        mixes_rows=isinstance(error, MixesRows),
        not_constant=error.value if isinstance(error, NotConstant) else None,
        drawn_from=tuple(node.input[:1]) * is_drawn,
    )


def _is_random(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def _is_constant(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, np.ndarray)


def _can_fold(node: onnx.NodeProto) -> bool:
    return not _is_random(node) and onnx.defs.has(node.op_type, node.domain)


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
