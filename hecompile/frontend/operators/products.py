"""Matrix products, with a constant or between two encrypted tensors."""

from collections import Counter
from math import prod
from string import ascii_letters

import numpy as np

from hecompile.frontend.builder.algebra import dense, matmul, reduce, swap
from hecompile.frontend.builder.pointwise import add, multiply
from hecompile.frontend.builder.tensor import Tensor, Value, move
from hecompile.frontend.operators.registry import Call, numbers, operator

_PRODUCT = "A dense layer, or a sum of products of two encrypted tensors"
_Labelled = tuple[Value, list[str]]


@operator("MatMul", _PRODUCT)
def matrix_product(call: Call) -> Value:
    return matmul(*call.inputs).astype(call.inputs[0].dtype)


@operator("Gemm", _PRODUCT)
def gemm(call: Call) -> Value:
    a = swap(call.inputs[0]) if call.get("transA") else call.inputs[0]
    b = swap(call.inputs[1]) if call.get("transB") else call.inputs[1]
    offset = multiply(call.value(2, 0.0), call.get("beta"))
    if isinstance(b, np.ndarray) and isinstance(offset, np.ndarray):
        return dense(a, numbers(b.T) * call.get("alpha"), offset)
    return add(multiply(matmul(a, b), call.get("alpha")), offset).astype(a.dtype)


@operator("Einsum", _PRODUCT)
def einsum(call: Call) -> Value:
    terms, arrow, result = call.get("equation").replace(" ", "").partition("->")
    operands = [_labelled(x, term) for x, term in zip(call.inputs, terms.split(","), strict=True)]
    broadcast = sorted({a for _, axes in operands for a in axes if a not in ascii_letters}, key=int)
    if arrow:
        before, dots, after = result.partition("...")
        wanted = [*before, *(broadcast if dots else ()), *after]
    else:
        counts = Counter(letter for letter in terms if letter in ascii_letters)
        wanted = [*broadcast, *sorted(letter for letter in counts if counts[letter] == 1)]

    while len(operands) > 1:
        first, second, *rest = operands
        later = {*wanted, *(axis for _, axes in rest for axis in axes)}
        operands = [_contract(first, second, later), *rest]
    return _arranged(_summed(operands[0], set(wanted)), [[axis] for axis in wanted]).astype(
        call.inputs[0].dtype
    )


def _labelled(x: Value, term: str) -> _Labelled:
    """With a label for each axis, and the diagonal taken where a label repeats."""
    before, _, after = term.partition("...")
    axes = [*before, *map(str, range(len(before) + len(after) - x.ndim, 0)), *after]
    distinct = list(dict.fromkeys(axes))
    indices = [distinct.index(axis) for axis in axes]
    return move(lambda ids: [np.einsum(ids, indices, range(len(distinct)))], x)[0], distinct


def _arranged(operand: _Labelled, groups: list[list[str]]) -> Value:
    """With one axis for each group of labels."""
    x, axes = operand
    order = [axes.index(axis) for group in groups for axis in group]
    sizes = [prod(x.shape[axes.index(axis)] for axis in group) for group in groups]
    return x.transpose(order).reshape(sizes)


def _summed(operand: _Labelled, kept: set[str]) -> _Labelled:
    axes = [axis for axis in operand[1] if axis in kept]
    if len(axes) == len(operand[1]):
        return operand
    dropped = [axis for axis in operand[1] if axis not in kept]
    blocks = _arranged(operand, [*([axis] for axis in axes), dropped])
    return (
        reduce("Sum", blocks) if isinstance(blocks, Tensor) else np.asarray(blocks.sum(-1))
    ), axes


def _contract(first: _Labelled, second: _Labelled, later: set[str]) -> _Labelled:
    if isinstance(second[0], Tensor) and not isinstance(first[0], Tensor):
        first, second = second, first
    first = _summed(first, later | set(second[1]))
    second = _summed(second, later | set(first[1]))
    shared = [[axis] for axis in first[1] if axis in second[1] and axis in later]
    inner = [axis for axis in first[1] if axis not in later]
    left = [axis for axis in first[1] if axis not in second[1]]
    right = [axis for axis in second[1] if axis not in first[1]]
    product = matmul(
        _arranged(first, [*shared, left, inner]), _arranged(second, [*shared, inner, right])
    )
    sizes = [
        x.shape[axes.index(a)] for (x, axes), own in ((first, left), (second, right)) for a in own
    ]
    labels = [*(axis for (axis,) in shared), *left, *right]
    return product.reshape([*product.shape[:-2], *sizes]), labels
