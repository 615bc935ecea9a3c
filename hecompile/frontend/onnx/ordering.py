"""Which nodes of a graph some values depend on, and in what order to compute them."""

from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from hecompile.errors import ModelError


def invalid(cause: str) -> ModelError:
    return ModelError(f"the model is not valid ONNX: {cause}; export it again")


def with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from with_subgraphs(attribute.g.node)


def needed(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
) -> list[tuple[onnx.NodeProto, list[str]]]:
    """The nodes that the outputs depend on, in order, each with the names that it reads."""
    producer = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    reads: dict[int, list[str]] = {}
    waiting = [producer[name] for name in outputs if name in producer]
    while waiting:
        if (i := waiting.pop()) not in reads:
            reads[i] = _reads(nodes[i])
            waiting += [producer[name] for name in reads[i] if name in producer]
    before = {i: [producer[name] for name in reads[i] if name in producer] for i in sorted(reads)}
    order = list(before)
    if any(j >= i for i in before for j in before[i]):
        try:
            order = list(TopologicalSorter(before).static_order())
        except CycleError as error:
            raise invalid("its nodes form a cycle") from error
    return [(nodes[i], reads[i]) for i in order]


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and whatever its subgraphs may take from the scope around them."""
    return [
        name
        for inner in with_subgraphs([node])
        for name in (*inner.input, *(o.name for a in inner.attribute for o in a.g.output))
        if name
    ]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must give. Old exporters list the weights as inputs too."""
    weights = {t.name for t in graph.initializer}
    weights |= {t.values.name for t in graph.sparse_initializer}
    return [value for value in graph.input if value.name not in weights]
