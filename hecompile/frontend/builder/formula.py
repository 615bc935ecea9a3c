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


def common_source(terms: Iterable[Expression]) -> Expression | None:
    """The last affine expression that all of these are elementwise functions of."""
    first, *others = (term if term.affine or not term.parent else term.parent for term in terms)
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

    def __init__(self, term: Expression) -> None:
        self._term = term

    def terms(self) -> list[Expression]:
        found, waiting = {self._term: None}, [self._term]
        while waiting:
            for x in waiting.pop().operands:
                if isinstance(x, Expression) and x is not self._term.parent and x not in found:
                    found[x] = None
                    waiting.append(x)
        return sorted(found, key=lambda term: term.order)

    @property
    def labels(self) -> frozenset[str]:
        return frozenset(term.label for term in self.terms())

    @property
    def is_stepped(self) -> bool:
        """Whether every path from its argument goes through one of `STEPS`."""
        stepped: set[Expression] = set()
        for term in self.terms():
            operands = (x for x in term.operands if isinstance(x, Expression))
            if term.label in STEPS or stepped.issuperset(operands):
                stepped.add(term)
        return self._term in stepped

    def trace(self, rows: Floats) -> Iterator[tuple[Expression, list[Floats], Floats]]:
        """Each of its expressions in order, with the values of its operands and its own."""
        terms = self.terms()
        last_use = {x: term for term in terms for x in term.operands if isinstance(x, Expression)}
        values = {self._term.parent: rows}
        # The usual root takes noise below zero for zero, which would hide the model's own NaN.
        exact = {"Sqrt": np.sqrt} if any(term.label in NAN_AWARE for term in terms) else {}
        for term in terms:
            operands = [values[x] if isinstance(x, Expression) else x for x in term.operands]
            with np.errstate(all="ignore"):
                function: Callable[..., Any] = exact.get(term.label, term.function)
                values[term] = np.asarray(function(*operands), np.float64)
            yield term, operands, values[term]
            for x in term.operands:
                if isinstance(x, Expression) and last_use[x] is term:
                    values.pop(x, None)

    def __call__(self, rows: Floats) -> Floats:
        ((_, _, result),) = deque(self.trace(rows), maxlen=1)
        return result
