"""A tensor of the model that depends on its inputs, and the moving of its elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hecompile.common.arrays import Indices
from hecompile.frontend.builder.elements import Elements, adopt_constants, elements_of, rows_of
from hecompile.frontend.builder.formula import Expression
from hecompile.frontend.builder.graph_builder import GraphBuilder
from hecompile.frontend.builder.limits import Unsupported, check_size
from hecompile.frontend.builder.tail import is_public


@dataclass(frozen=True, eq=False)
class Tensor:
    """It has up to two forms, and whichever the model's outputs do not need is dropped."""

    circuit: GraphBuilder
    dtype: np.dtype[Any]
    term: Expression | None
    """How the server computes it, if it can."""
    clear: Indices | None = None
    """Its ids in the tail, if the client could compute it after decrypting."""
    scores: bool = False
    """Whether it holds class scores or labels, which the client may also sum and combine."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What one lowering tells the next about this very value."""

    @classmethod
    def of(cls, circuit: GraphBuilder, ids: Indices, dtype: DTypeLike) -> "Tensor":
        return cls(circuit, np.dtype(dtype), Expression(ids))

    @property
    def ids(self) -> Indices:
        if self.term is None:
            raise Unsupported(
                "reads a label or an index, which only the client can compute, after decrypting"
            )
        return self.term.ids

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ids.shape if self.clear is None else self.clear.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """The same numbers under another type."""
        return replace(self, dtype=np.dtype(dtype))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        return self.view(lambda ids: ids.reshape(shape))

    def transpose(self, axes: Sequence[int]) -> "Tensor":
        return self.view(lambda ids: ids.transpose(axes))

    def __getitem__(self, index: Any) -> "Tensor":
        return self.view(lambda ids: ids[index])

    def view(self, rearrange: Callable[[Indices], Indices]) -> "Tensor":
        term = None if self.term is None else Expression(np.asarray(rearrange(self.ids)))
        clear = None if self.clear is None else np.asarray(rearrange(self.clear))
        return replace(self, term=term, clear=clear)

    def revealed(self) -> Indices:
        """Its ids in the tail, were it decrypted."""
        if self.clear is not None:
            return self.clear
        lane = self.circuit.lane(self.ids[..., None])
        return self.circuit.tail.reveal(self.circuit.select(lane.elements[0], lane.shape), lane)


Value = Tensor | NDArray[Any]
"""A constant is a plain array."""
V = TypeVar("V", Tensor, NDArray[Any])


def encrypted(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        raise Unsupported("has a constant input but weights that depend on the model's input")
    return value


def move(rearrange: Callable[..., Sequence[Any]], *values: Value) -> list[Value]:
    """Apply a function that only copies elements of `values`, or writes zeros, to their ids."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        return [np.asarray(result) for result in rearrange(*values)]
    circuit, dtype = tensors[0].circuit, tensors[0].dtype

    def moved(elements: Elements, form: Callable[[Tensor], Indices]) -> list[Indices]:
        operands = (form(x) if isinstance(x, Tensor) else elements.constant(x) for x in values)
        return [adopt_constants(np.asarray(ids), circuit.batch) for ids in rearrange(*operands)]

    clear = hidden = None
    if all(x.clear is not None if isinstance(x, Tensor) else is_public(x) for x in values):
        clear = moved(circuit.tail.elements, Tensor.revealed)
    if clear is None or all(x.term for x in tensors):
        hidden = moved(circuit.elements, lambda x: x.ids)

    results: list[Value] = []
    scores = all(x.scores for x in tensors)
    for i, ids in enumerate(hidden or clear or ()):
        check_size(ids.shape)
        if not rows_of(ids).any():
            parts, constants = (circuit if hidden else circuit.tail).elements.split(
                elements_of(ids)
            )
            if not parts:
                results.append(constants.reshape(ids.shape).astype(dtype))
                continue
        term = Expression(ids) if hidden else None
        notes = tensors[0].notes if len(values) == 1 else {}
        results.append(Tensor(circuit, dtype, term, clear[i] if clear else None, scores, notes))
    return results


def concatenate(values: Sequence[Value], axis: int) -> Value:
    return move(lambda *ids: [np.concatenate(ids, axis)], *values)[0]


def stack(values: Sequence[Value], axis: int) -> Value:
    return move(lambda *ids: [np.stack(np.broadcast_arrays(*ids), axis)], *values)[0]


def _ending_with(axes: Sequence[int], rank: int) -> list[int]:
    last = sorted(axis % rank for axis in axes)
    return [*(axis for axis in range(rank) if axis not in last), *last]


def to_blocks(x: V, axes: Sequence[int]) -> V:
    """With `axes` joined into one, as the last."""
    order: list[int] = _ending_with(axes, x.ndim)
    return x.transpose(order).reshape([*(x.shape[a] for a in order[: x.ndim - len(axes)]), -1])


def from_blocks(blocks: V, shape: Sequence[int], axes: Sequence[int]) -> V:
    """The inverse of `to_blocks`."""
    order = _ending_with(axes, len(shape))
    return blocks.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
