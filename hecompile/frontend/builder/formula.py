"""Tracks elementwise operators on one value, so that they can become one function."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hecompile.common.arrays import Floats, Indices

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual")
STEPS = frozenset({*COMPARISONS, "Lookup", "Tie"})
"""The functions that are constant between a few jumps."""
PARTIAL = frozenset(
    {"Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Log1p", "Mod", "Pow", "Reciprocal", "Sqrt"}
)
"""The functions that can turn a number into NaN or infinity."""
NAN_AWARE = frozenset({"Impute", "IsNaN"})
"""The functions with which a model looks for missing values."""


@dataclass(eq=False, repr=False)
class Expression:
    """An encrypted value. It has operands if it is an elementwise function of one other."""

    ids: Indices
    operands: "tuple[Expression | Floats, ...]" = ()
    """A constant is one number, or one for each element of a row."""
    function: Callable[..., Any] = np.positive
    label: str = ""
    parent: "Expression | None" = None
    """The last affine expression that every path from the root to this one goes through."""
    affine: bool = True
    polynomial: bool = True
    node: str = ""
    """The node that was added to compute it."""
    root: "Expression" = field(init=False)
    depth: int = field(init=False)
    order: int = field(init=False)
    """Greater than that of each operand."""

    def __post_init__(self) -> None:
        self.root = self.parent.root if self.parent else self
        self.depth = self.parent.depth + 1 if self.parent else 0
        self.order = 1 + max(
            (x.order for x in self.operands if isinstance(x, Expression)), default=0
        )


def common_source(expressions: Iterable[Expression]) -> Expression | None:
    """The last affine expression that all of these are elementwise functions of."""
    first, *others = (
        expression if expression.affine or not expression.parent else expression.parent
        for expression in expressions
    )
    for other in others:
        if other.root is not first.root:
            return None
        while other is not first:
            first, other = (first, other) if first.depth <= other.depth else (other, first)
            assert other.parent
            other = other.parent
    return first


class Formula:
    """An expression as a function of its parent, on flat rows."""

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def expressions(self) -> list[Expression]:
        found, waiting = {self._expression: None}, [self._expression]
        while waiting:
            for x in waiting.pop().operands:
                if (
                    isinstance(x, Expression)
                    and x is not self._expression.parent
                    and x not in found
                ):
                    found[x] = None
                    waiting.append(x)
        return sorted(found, key=lambda expression: expression.order)

    @property
    def labels(self) -> frozenset[str]:
        return frozenset(expression.label for expression in self.expressions())

    @property
    def is_stepped(self) -> bool:
        """Whether every path from its argument goes through one of `STEPS`."""
        stepped: set[Expression] = set()
        for expression in self.expressions():
            operands = (x for x in expression.operands if isinstance(x, Expression))
            if expression.label in STEPS or stepped.issuperset(operands):
                stepped.add(expression)
        return self._expression in stepped

    def trace(self, rows: Floats) -> Iterator[tuple[Expression, list[Floats], Floats]]:
        """Each of its expressions in order, with the values of its operands and its own."""
        expressions = self.expressions()
        last_use = {
            x: expression
            for expression in expressions
            for x in expression.operands
            if isinstance(x, Expression)
        }
        values = {self._expression.parent: rows}
        # The usual root takes noise below zero for zero, which would hide the model's own NaN.
        exact = (
            {"Sqrt": np.sqrt}
            if any(expression.label in NAN_AWARE for expression in expressions)
            else {}
        )
        for expression in expressions:
            operands = [values[x] if isinstance(x, Expression) else x for x in expression.operands]
            with np.errstate(all="ignore"):
                function: Callable[..., Any] = exact.get(expression.label, expression.function)
                values[expression] = np.asarray(function(*operands), np.float64)
            yield expression, operands, values[expression]
            for x in expression.operands:
                if isinstance(x, Expression) and last_use[x] is expression:
                    values.pop(x, None)

    def __call__(self, rows: Floats) -> Floats:
        ((_, _, result),) = deque(self.trace(rows), maxlen=1)
        return result
