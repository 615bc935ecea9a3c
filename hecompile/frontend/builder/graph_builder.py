"""Builds the graph for one row, from selections of the elements of its nodes.

A layer that reads a concatenation is split over its pieces, which saves the level of joining them.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.elements import Elements, Lane, Part
from hecompile.frontend.builder.limits import MAX_GRAPH_ELEMENTS, MAX_NODES, TooLarge, check_size
from hecompile.frontend.builder.tail import TailBuilder
from hecompile.ir.factors import Convolution, Dense, Factor, Gather
from hecompile.ir.graph import Add, Input, Linear, Node
from hecompile.runtime.interface.head import HeadStep

Shape = tuple[int, ...]


class GraphBuilder:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.nodes: dict[str, Node] = {}
        self.head: dict[str, HeadStep] = {}
        self.elements = Elements()
        self.tail = TailBuilder(batch)
        self._selections: dict[bytes, str] = {}
        self._size = 0

    @property
    def origin(self) -> tuple[str, ...]:
        """The layer being lowered."""
        return (self.tail.layer,)

    def lane(self, *operands: Indices) -> Lane:
        return Lane(self.batch, *operands)

    def ids(self, name: str, lane: Lane, block: Shape = ()) -> Indices:
        return lane.spread(self.elements.start[name], block)

    def fresh_name(self, stem: str) -> str:
        name = f"{stem}_{len(self.nodes)}"
        while name in self.nodes:
            name += "_"
        return name

    def add(self, node: Node, name: str | None = None) -> str:
        self._size += node.size
        check_size((self._size,), MAX_GRAPH_ELEMENTS)
        if len(self.nodes) >= MAX_NODES:
            raise TooLarge(f"the model unrolls to more than {MAX_NODES:,} steps; shorten it")
        name = name or self.fresh_name(type(node).__name__.lower())
        self.nodes[name] = node
        self.elements.add(name, node.size)
        return name

    def add_input(self, step: HeadStep, shape: Shape) -> str:
        """A circuit input that the client computes with `step`."""
        check_size(shape)
        self.head[step.name] = step
        return self.add(Input(shape=shape), step.name)

    def select(self, elements: Indices, shape: Shape) -> str:
        """A node that holds these elements, in this order."""
        parts, constants = self.elements.split(elements)
        if len(parts) == 1 and parts[0].is_whole(elements.size):
            return parts[0].name
        if (key := elements.tobytes()) not in self._selections:
            self._selections[key] = self._sum(
                self._selected(parts, elements.size), constants, shape
            )
        return self._selections[key]

    def linear(
        self, elements: Indices, factors: Sequence[Factor], bias: Floats, shape: Shape
    ) -> str:
        """`factors` applied to a selection, plus `bias`."""
        parts, constants = self.elements.split(elements)
        if len(parts) == 1 and not constants.any():
            ((source, selection),) = self._selected(parts, elements.size)
        else:
            source, selection = self.select(elements, (elements.size,)), ()
        return self._sum([(source, (*selection, *factors))], bias, shape)

    def dense(self, blocks: Indices, weight: Floats, bias: Floats, shape: Shape) -> str:
        """`weight` applied to each of `blocks[count, inputs]`, plus `bias`."""
        parts, constants = self.elements.split(blocks)
        if len(blocks) > 1 or len(parts) == 1:
            return self.linear(blocks, [Dense(weight, len(blocks))], bias, shape)
        terms = [
            (part.name, (*_selection(part.indices, part.size), Dense(weight[:, part.at])))
            for part in parts
        ]
        return self._sum(terms, bias.ravel() + weight @ constants, shape)

    def convolution(
        self, elements: Indices, factor: Convolution, after: Sequence[Factor], bias: Floats
    ) -> str:
        """`factor` and then `after` applied to a selection, plus `bias`."""
        parts, constants = self.elements.split(elements)
        pixels = prod(factor.input_shape[1:])
        channels = [np.unique(part.at // pixels) for part in parts]
        apart = all(len(own) * pixels == len(p.at) for own, p in zip(channels, parts, strict=True))
        if len(parts) == 1 or factor.groups > 1 or constants.any() or not apart:
            return self.linear(elements, [factor, *after], bias, factor.output_shape)
        terms = []
        for own, part in zip(channels, parts, strict=True):
            shape = (len(own), *factor.input_shape[1:])
            piece = replace(factor, weight=factor.weight[:, own], input_shape=shape)
            terms.append((part.name, (*_selection(part.indices, part.size), piece, *after)))
        return self._sum(terms, bias, factor.output_shape)

    def weighted_sum(self, blocks: Indices, weights: Floats, shape: Shape) -> str:
        """The sum of each of `blocks[count, width]` times its `weights`."""
        count, width = blocks.shape
        parts, constants = self.elements.split(blocks)
        check_size((len(parts), count), MAX_GRAPH_ELEMENTS)
        terms, flat = [], weights.ravel()
        for part in parts:
            entries = (flat[part.at], (part.at // width, part.indices))
            matrix = sparse.csr_array(entries, shape=(count, part.size))
            matrix.eliminate_zeros()
            terms.append((part.name, (Gather(matrix),)))
        return self._sum(terms, (constants * flat).reshape(count, width).sum(axis=1), shape)

    def _selected(self, parts: list[Part], count: int) -> list[tuple[str, tuple[Factor, ...]]]:
        check_size((len(parts), count), MAX_GRAPH_ELEMENTS)
        terms = []
        for part in parts:
            indices = np.full(count, -1)
            indices[part.at] = part.indices
            terms.append((part.name, _selection(indices, part.size)))
        return terms

    def _sum(
        self, terms: Sequence[tuple[str, tuple[Factor, ...]]], bias: Floats, shape: Shape
    ) -> str:
        size = prod(shape)
        if not terms:  # A constant still has to come from something encrypted.
            source, node = next(iter(self.nodes.items()))
            terms = [(source, (Gather.select(np.full(size, -1), node.size),))]
        biases = [np.array(bias, np.float64).ravel(), *[np.zeros(size)] * (len(terms) - 1)]
        names = [
            self.add(Linear(source, factors, offset, shape=shape, origin=self.origin))
            for (source, factors), offset in zip(terms, biases, strict=True)
        ]
        total = names[0]
        for name in names[1:]:
            total = self.add(Add(total, name, shape=shape, origin=self.origin))
        return total


def _selection(indices: Indices, size: int) -> tuple[Factor, ...]:
    in_place = len(indices) == size and np.array_equal(indices, np.arange(size))
    return () if in_place else (Gather.select(indices, size),)
