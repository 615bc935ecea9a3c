"""What a tree's conditions say of the model's own inputs, through any scaling before the trees."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.trees.conditions import Condition, Conditions, Cut
from hecompile.ir.factors import Matrix
from hecompile.ir.graph import Add, Graph, Input, Linear
from hecompile.runtime.interface.head import Copy, Missing
from hecompile.runtime.interface.steps import Interface

_Affine = tuple[dict[str, Matrix], Floats]


@dataclass(frozen=True)
class Reading:
    """The conditions at `places`, restated on `columns` of the model's input `source`."""

    source: str
    places: Indices
    columns: Indices
    conditions: Conditions

    @property
    def cut_columns(self) -> Indices:
        return np.repeat(self.columns, np.diff(self.conditions.signs.indptr))


@dataclass(frozen=True)
class Features:
    readings: list[Reading]
    flags: dict[str, Matrix]
    bias: Floats
    """The other conditions read one flag, such as a category's, so they are linear in it."""
    has_missing_branch: bool


def trace(graph: Graph, interface: Interface, name: str, conditions: Conditions) -> Features | None:
    """None if some element of the node `name` depends on more than one element of the inputs."""
    if (affine := _affine(graph, name)) is None:
        return None
    (matrices, bias), head = affine, {step.name: step for step in interface.head}
    readings, unread = [], np.ones(len(bias), bool)
    for copy in (s for s in interface.head if isinstance(s, Copy) and s.name in matrices):
        matrix = matrices.pop(copy.name)
        counts = np.diff(matrix.indptr)
        if (counts > unread).any():
            return None
        places, columns = np.flatnonzero(counts), matrix.indices.astype(np.int64)
        unread[places] = False
        # An imputed value is zero, plus a flag times its replacement.
        if_missing = np.full(len(bias), np.nan)
        if_missing[places] = np.where(np.isin(columns, copy.optional), bias[places], np.nan)
        for other, flags in matrices.items():
            if isinstance(step := head[other], Missing) and step.source == copy.source:
                entries = flags[places].tocoo()
                if (step.columns[entries.col] != columns[entries.row]).any():
                    return None
                if_missing[places[entries.row]] += entries.data
                matrices[other] = sparse.csr_array(sparse.diags_array(1.0 - counts) @ flags)
        missing = conditions(if_missing[None])[0]
        restated = tuple(
            _unscaled(conditions.each[at], scale, bias[at])._replace(missing=bool(missing[at]))
            for at, scale in zip(places.tolist(), matrix.data.tolist(), strict=True)
        )
        if restated:
            readings.append(Reading(copy.source, places, columns, Conditions(restated, False)))

    if (sum((flags != 0).sum(axis=1) for flags in matrices.values()) > unread).any():
        return None
    unset = conditions(bias[None])[0]
    flags = {
        source: sparse.diags_array(conditions((bias + m.sum(axis=1))[None])[0] - unset) @ (m != 0)
        for source, m in matrices.items()
        if m.count_nonzero()
    }
    if not readings and not flags:
        return None
    return Features(readings, flags, unset * unread, conditions.has_missing_branch)


def _affine(graph: Graph, name: str) -> _Affine | None:
    """The node as matrices on the graph's inputs and a bias, if it is linear in them."""
    forms: dict[str, _Affine] = {}
    for key, node in Graph(graph.nodes, {name: name}).pruned().nodes.items():
        if isinstance(node, Input):
            forms[key] = {key: sparse.eye_array(node.size, format="csr")}, np.zeros(node.size)
        elif isinstance(node, Linear):
            matrices, bias = forms[node.source]
            for factor in (factor.matrix() for factor in node.factors):
                matrices, bias = {k: factor @ m for k, m in matrices.items()}, factor @ bias
            forms[key] = matrices, bias + node.bias
        elif isinstance(node, Add):
            (left, left_bias), (right, right_bias) = forms[node.left], forms[node.right]
            sums = {k: left[k] + right[k] for k in left if k in right}
            forms[key] = {**left, **right, **sums}, left_bias + right_bias
        else:
            return None
    return dict(forms[name][0]), forms[name][1]


def likely_value(threshold: float, offset: float = 0) -> float:
    """A number with few digits, as data has, if one lies within a rounding error of the threshold.

    `offset` was subtracted in float32 on the way to the threshold.
    """
    short = float(f"{threshold:.5g}")
    is_near = abs(short - threshold) < 2.5e-7 * (abs(threshold) + abs(offset))
    with np.errstate(over="ignore"):
        return float(np.float32(short if is_near else threshold))


def _unscaled(condition: Condition, scale: float, offset: float) -> Condition:
    """The condition on `scale * x + offset`, as one on `x`."""
    if (scale, offset) == (1, 0):
        return condition
    cuts, centre = [], np.float32(-offset / scale)
    for cut in condition.cuts:
        # The value of the data at a threshold stays on the side where Scaler's rounding puts it.
        x = likely_value((cut.value - offset) / scale, float(centre))
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = float((np.float32(x) - centre) * np.float32(scale))
        is_below = scaled <= cut.value if cut.closed else scaled < cut.value
        cuts.append(Cut(x, is_below == (scale > 0)))
    first = condition.first if scale > 0 else condition.last
    return Condition(first, tuple(sorted(cuts)), condition.missing)
