"""Collects the nodes and client steps that take the place of a model's trees."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import reduce

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.ir.affine import AffineForm
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Add, Graph, Input, Linear, Multiply, Node
from hecompile.ir.rewrite import fresh_name, merged_origin
from hecompile.runtime.interface.grid import GridStep
from hecompile.runtime.interface.steps import Interface

Range = tuple[float, float] | None
BIT, SIGN = (0.0, 1.0), (-1.0, 1.0)


class Nodes:
    """Each method adds nodes and returns the last one's name. A range becomes its `known_range`."""

    def __init__(self, graph: Graph, origin: tuple[str, ...]) -> None:
        self.nodes: dict[str, Node] = {name: graph.nodes[name] for name in graph.inputs}
        self.steps: list[GridStep] = []
        self.origin = origin
        self._taken: Container[str] = graph.nodes

    def name(self, stem: str) -> str:
        return fresh_name(stem, self.nodes, self._taken)

    def whole(self, name: str) -> AffineForm[str]:
        return AffineForm.of(name, self.nodes[name].size)

    def picked(self, name: str, elements: Indices) -> AffineForm[str]:
        """These elements of a node, and zero for those that are negative."""
        matrix = Gather.select(elements, self.nodes[name].size).weight
        return AffineForm({name: matrix}, np.zeros(len(elements)))

    def sent(self, step: GridStep, shape: tuple[int, ...], known: Range = None) -> str:
        self.steps.append(step)
        self.nodes[step.name] = Input(shape=shape, known_range=known)
        return step.name

    def linear(self, form: AffineForm[str], known: Range = None) -> str:
        parts: list[str] = []
        for source, matrix in form.matrices.items():
            matrix = sparse.csr_array(matrix, copy=True)
            matrix.eliminate_zeros()
            is_whole = (
                matrix.shape[0] == matrix.shape[1] == matrix.nnz == (matrix.diagonal() == 1).sum()
            )
            bias, own = form.bias * (not parts), known if len(form.matrices) == 1 else None
            node = Linear(
                source, (Gather(matrix),) * (not is_whole), bias, shape=bias.shape, known_range=own
            )
            parts.append(self._add(node))
        return self.total(parts, known)

    def alias(self, name: str, form: AffineForm[str], original: Node) -> None:
        """Compute `form` under the name and in the shape of the `original`."""
        node = self.nodes.pop(self.linear(form))
        origin = merged_origin(node, original)
        self.nodes[name] = replace(node, shape=original.shape, origin=origin)

    def total(self, parts: list[str], known: Range = None) -> str:
        def add(left: str, right: str) -> str:
            own = known if right is parts[-1] else None
            return self._add(Add(left, right, shape=self._flat(left), known_range=own))

        return reduce(add, parts)

    def product(self, left: str, right: str, known: Range = None, of_bits: bool = False) -> str:
        return self._add(Multiply(left, right, of_bits, shape=self._flat(left), known_range=known))

    def shifted(self, source: str, offset: float, known: Range = None) -> str:
        bias: Floats = np.full(self._flat(source), offset)
        return self._add(Linear(source, (), bias, shape=bias.shape, known_range=known))

    def _flat(self, name: str) -> tuple[int]:
        return (self.nodes[name].size,)

    def _add(self, node: Node) -> str:
        name = self.name(f"{type(node).__name__.lower()}.{len(self.nodes)}")
        self.nodes[name] = replace(node, origin=self.origin)
        return name


def by_input(interface: Interface, columns: Indices) -> Iterator[tuple[str, Indices]]:
    """Each model input that has some of the `columns`, with their numbers in it, or else -1."""
    first = 0
    for spec in interface.inputs:
        own = np.where((first <= columns) & (columns < first + spec.size), columns - first, -1)
        if (own >= 0).any():
            yield spec.name, own
        first += spec.size
