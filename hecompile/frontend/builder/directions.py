"""Has the client divide an input by its norm, which has no good approximation near zero."""

from dataclasses import replace

import numpy as np

from hecompile.frontend.builder.formula import Expression
from hecompile.frontend.builder.head import is_input
from hecompile.frontend.builder.pointwise import multiply
from hecompile.frontend.builder.tensor import Tensor, encrypted
from hecompile.runtime.interface.directions import Direction


def direction(x: Tensor, order: int) -> tuple[Tensor, bool] | None:
    """Vectors along the last axis that point as those of `x` do, and whether their norm is 1.

    None unless `x` is an input, perhaps times weights, which stay on the server. Each vector has
    one more element, which is zero unless all the others are.
    """
    weights, builder, width = np.ones(()), x.builder, x.shape[-1]
    if x.expression and x.expression.label == "Mul" and x.expression.affine:
        (operand,) = (y for y in x.expression.operands if isinstance(y, Expression))
        (weights,) = (y for y in x.expression.operands if not isinstance(y, Expression))
        x = replace(x, expression=operand, clear=None)
    if not is_input(x) or not weights.all():
        return None
    lane = builder.lane(x.ids)
    parts, _ = builder.elements.split(lane.elements[0])
    if len(parts) > 1 or weights.size not in (1, width) or (weights.size > 1 and lane.count > 1):
        return None
    columns = parts[0].indices.reshape(lane.count, width)
    step = Direction(builder.fresh_name("direction"), parts[0].name, columns, order)
    name = builder.add_input(step, (*lane.shape, width + 1), known_range=(-1.0, 1.0))
    unit = Tensor.of(builder, builder.ids(name, lane, (width + 1,)), x.dtype)
    if (weights == 1).all():
        return unit, True
    factors = np.r_[np.broadcast_to(weights, width), np.abs(weights).mean()]
    return encrypted(multiply(unit, factors)), False
