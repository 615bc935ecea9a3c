"""Random trees as ONNX nodes, and rows that often tie with their thresholds."""

import numpy as np
import onnx
from onnx import helper

from hecompile.frontend.trees.conditions import MODES
from hecompile.ir.interpreter import evaluate

FEATURES = 4
VALUES = np.arange(-6, 7) / 2
"""Of thresholds and of rows alike, so that ties are common."""


def model_of(*nodes, outputs=("y",), version=3, kind=onnx.TensorProto.FLOAT, features=FEATURES):
    graph = helper.make_graph(
        nodes,
        "trees",
        [helper.make_tensor_value_info("x", kind, [None, features])],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnx.ml", version)]
    return onnx.shape_inference.infer_shapes(
        helper.make_model(graph, opset_imports=opsets, ir_version=10)
    )


def forest(prefix, targets, weight, modes=MODES[:6], trees=3, levels=3, missing=True, seed=0):
    """The attributes of full trees, whose node `n` has the children `2n + 1` and `2n + 2`."""
    rng = np.random.default_rng(seed)
    splits, size = 2**levels - 1, 2 ** (levels + 1) - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    inner = node < splits
    votes = [(t, n, c) for t, n in zip(tree[~inner], node[~inner], strict=True) for c in targets]
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": rng.integers(FEATURES, size=len(node)),
        "nodes_values": rng.choice(VALUES, len(node)),
        "nodes_modes": np.where(
            inner, np.char.add("BRANCH_", rng.choice(modes, len(node))), "LEAF"
        ),
        "nodes_truenodeids": inner * (2 * node + 1),
        "nodes_falsenodeids": inner * (2 * node + 2),
        "nodes_missing_value_tracks_true": rng.integers(1 + missing, size=len(node)),
        f"{prefix}_weights": weight(rng, len(votes)),
    }
    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids"))
    columns |= zip(names, np.transpose(votes), strict=True)
    return {"domain": "ai.onnx.ml"} | {name: array.tolist() for name, array in columns.items()}


def shares(rng, count):
    return rng.uniform(0.05, 0.3, count)


def signed(rng, count):
    return rng.normal(size=count)


def regressor(source="x", targets=1, weight=signed, shape=None, **attributes):
    trees = forest("target", range(targets), weight, **(shape or {}))
    return helper.make_node(
        "TreeEnsembleRegressor", [source], ["y"], n_targets=targets, **trees, **attributes
    )


def rows_of(missing=True):
    values = [*VALUES, -1e6, 1e6] + [np.nan] * missing
    return np.random.default_rng(1).choice(values, (400, FEATURES)).astype(np.float32)


def computed(imported, rows):
    """The outputs of a graph and its client's steps, with no noise."""
    rows = rows if isinstance(rows, dict) else {imported.interface.inputs[0].name: rows}
    return imported.interface.finish(evaluate(imported.graph, imported.interface.encode(rows)))
