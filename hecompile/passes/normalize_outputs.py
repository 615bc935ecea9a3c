"""Give each output column its own offset and unit, so that a price does not drown a rate.

The client learns both, so they are coarse: neither follows a single calibration row.
"""

import numpy as np

from hecompile.common.arrays import Values
from hecompile.ir.factors import Gather
from hecompile.ir.graph import Graph, Linear
from hecompile.ir.rewrite import fresh_name
from hecompile.passes.fuse_linear import fuse_linear
from hecompile.runtime.interface.decoding import ColumnCoding

_UNIT_BITS = 3
"""Units are powers of 2^3, so that columns that are alike keep the unit 1, which costs nothing."""
_SPREADS = 8
"""An offset is a multiple of at least this many standard deviations."""


def normalize_outputs(
    graph: Graph, samples: Values, allowances: Values
) -> tuple[Graph, dict[str, ColumnCoding]]:
    """Columns of the outputs that `allowances` names come to bear about the same error."""
    nodes, outputs, codings = dict(graph.nodes), dict(graph.outputs), {}
    for key, allowed in allowances.items():
        bits = np.log2(allowed)
        unit = np.exp2(_UNIT_BITS * np.trunc((bits - np.median(bits)) / _UNIT_BITS))
        grain = np.exp2(np.ceil(np.log2(_SPREADS * np.maximum(samples[key].std(axis=0), allowed))))
        offset = grain * np.rint(samples[key].mean(axis=0) / grain)
        codings[key] = ColumnCoding(offset, unit, np.zeros(len(unit)))
        if offset.any() or (unit != 1).any():
            source = nodes[outputs[key]]
            factors = (Gather.scale(1 / unit),) * bool((unit != 1).any())
            name = fresh_name("normalized", nodes)
            nodes[name] = Linear(outputs[key], factors, -offset / unit, shape=source.shape)
            outputs[key] = name
    is_changed = len(nodes) > len(graph.nodes)
    return fuse_linear(Graph(nodes, outputs)) if is_changed else graph, codings
