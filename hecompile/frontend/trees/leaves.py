"""Folds into a tree's leaves whatever the model computes from that tree alone.

Isolation forests, AdaBoost, bagging, voting and tree embeddings are exported as one node for each
tree, followed by lookups, comparisons and logarithms. A tree has few outcomes, so onnxruntime
computes all of that once for each leaf, and a tree with those values for leaves takes its place.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from hecompile.common.arrays import Floats
from hecompile.frontend.onnx.sessions import session
from hecompile.frontend.operators.registry import ML, attribute_value

_VOTES = {"TreeEnsembleClassifier": "class", "TreeEnsembleRegressor": "target"}
"""How the names of the attributes with each operator's votes begin."""
_NO_TREE, _MANY_TREES, _OTHER = -1, -2, -3
"""In place of the position of a tree's node: what else a value may depend on."""
_UNFOLDABLE = ("Random", "Bernoulli", "Multinomial", "ZipMap", "If", "Loop", "Scan")


def fold_into_leaves(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, unless it combines several lone trees, and those with nothing else."""
    graph = model.graph
    trees = {at: _Tree(node) for at, node in enumerate(graph.node) if _is_one_tree(node)}
    owners = _owners(graph, trees) if len(trees) > 1 else None
    if not owners or any(owners.get(output.name, _OTHER) >= 0 for output in graph.output):
        return model
    read = _upstream(graph, [output.name for output in graph.output], owners)
    ends = {name: owners[name] for name in read if owners.get(name, _OTHER) >= 0}
    if not ends or (tables := _tabulate(model, trees, ends)) is None:
        return model
    folded = onnx.ModelProto()
    folded.CopyFrom(model)
    del folded.graph.node[:]
    for node in graph.node:
        replaced = [name for name in node.output if name in ends]
        kept = folded.graph.node.add()
        kept.CopyFrom(node)
        kept.output[:] = [f"{name} (unfolded)" if name in ends else name for name in node.output]
        for name in replaced:
            folded.graph.node.extend(trees[ends[name]].with_leaves(name, *tables[name]))
    return folded


def _is_one_tree(node: onnx.NodeProto) -> bool:
    ids = (a.ints for a in node.attribute if a.name == "nodes_treeids")
    return node.op_type in _VOTES and len(set(next(ids, ()))) == 1


def _owners(graph: onnx.GraphProto, trees: Mapping[int, "_Tree"]) -> dict[str, int] | None:
    """The one tree that each value depends on. None if trees are combined with other values."""
    owners = {tensor.name: _NO_TREE for tensor in graph.initializer}
    small = {t.name: t for t in graph.initializer if np.prod(t.dims) == 1}
    columns: dict[str, Sequence[str]] = {}
    for at, node in enumerate(graph.node):
        read = {owners.get(name, _OTHER) for name in node.input if name} - {_NO_TREE}
        if at in trees and read == {_OTHER}:
            owner = at
        elif _OTHER in read and len(read) > 1:
            return None
        elif _OTHER in read or node.op_type.startswith(_UNFOLDABLE):
            owner = _OTHER
        elif not read or node.op_type in ("Shape", "Size"):
            owner = _NO_TREE
        else:
            owner = read.pop() if len(read) == 1 else _MANY_TREES
        if node.op_type == "Concat":
            columns[node.output[0]] = node.input
        elif node.op_type == "Gather" and node.input[0] in columns and node.input[1] in small:
            # This takes each part for one column, which `_tabulate` puts to the test.
            index, parts = (
                numpy_helper.to_array(small[node.input[1]]).item(),
                columns[node.input[0]],
            )
            owner = owners.get(parts[index], owner) if 0 <= index < len(parts) else owner
        owners |= dict.fromkeys(node.output, owner)
    return owners


def _upstream(graph: onnx.GraphProto, names: Sequence[str], ends: Mapping[str, int]) -> set[str]:
    """These values and all that they are made of, stopping at those with a tree in `ends`."""
    found = set(names)
    for node in reversed(graph.node):
        if any(name in found and ends.get(name, _OTHER) < 0 for name in node.output):
            found.update(node.input)
    return found


def _tabulate(
    model: onnx.ModelProto,
    trees: Mapping[int, "_Tree"],
    ends: Mapping[str, int],
) -> dict[str, tuple[Floats, list[int]]] | None:
    """For each of the `ends`: `[leaves, values]`, and its shape with -1 for the rows.

    None unless a second run, on other leaves in another order, bears the tables out.
    """
    graph, rng = model.graph, np.random.default_rng(0)
    lone = {name: at for at in trees for name in graph.node[at].output}
    needed = _upstream(graph, list(ends), lone)
    used = [(at, node) for at, node in enumerate(graph.node) if needed.intersection(node.output)]
    chosen = {at: trees[at] for at, _ in used if at in trees}
    probe = helper.make_graph(
        [trees[at].probe(f"paths {at}") if at in trees else node for at, node in used],
        "leaves",
        [tree.input(f"paths {at}") for at, tree in chosen.items()],
        [helper.make_empty_tensor_value_info(name) for name in ends],
        [tensor for tensor in graph.initializer if tensor.name in needed],
    )
    rows = max(len(tree.leaves) for tree in chosen.values())
    in_order = {at: np.arange(rows) % len(tree.leaves) for at, tree in chosen.items()}
    shuffled = {at: rng.permutation(np.r_[leaves, leaves]) for at, leaves in in_order.items()}
    try:
        versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
        run = session(helper.make_model(probe, **versions))
        first, second = (
            run(list(ends), {f"paths {at}": chosen[at].paths(leaves[at]) for at in chosen})
            for leaves in (in_order, shuffled)
        )
        tables = {}
        for (name, at), ours, theirs in zip(ends.items(), first, second, strict=True):
            table = ours.reshape(rows, -1).astype(np.float64)[: len(trees[at].leaves)]
            shape = [a if a == b else -1 for a, b in zip(ours.shape, theirs.shape, strict=True)]
            is_same = np.array_equal(table[shuffled[at]], theirs.reshape(2 * rows, -1))
            if not (is_same and np.isfinite(table).all()):
                return None
            tables[name] = table, shape
    except Exception:  # onnxruntime's errors share no base class. Importing names the true cause.
        return None
    return tables


class _Tree:
    """A node of one of the older tree operators, with one tree."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self._node, self._votes = node, _VOTES[node.op_type]
        self._attributes = {a.name: attribute_value(a) for a in node.attribute}
        nodes = (self._attributes.get(f"nodes_{name}", ()) for name in ("nodeids", "modes"))
        self.leaves = [id_ for id_, mode in zip(*nodes, strict=False) if mode == "LEAF"]
        self._depth = max(1, (2 * len(self.leaves) - 1).bit_length() - 1)
        is_double = any(getattr(v, "dtype", None) == np.float64 for v in self._attributes.values())
        self._dtype = np.dtype(np.float64 if is_double else np.float32)

    def input(self, name: str) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(self._dtype)
        return helper.make_tensor_value_info(name, kind, [None, self._depth])

    def probe(self, source: str) -> onnx.NodeProto:
        """The same leaves at the end of a binary heap, whose level `k` reads a path's step `k`."""
        splits = len(self.leaves) - 1
        heap = np.arange(2 * splits + 1)
        is_split, places = heap < splits, {leaf: splits + at for at, leaf in enumerate(self.leaves)}
        voters = [places.get(id_, 0) for id_ in self._attributes[f"{self._votes}_nodeids"]]
        structure = {
            "nodes_treeids": [self._attributes["nodes_treeids"][0]] * len(heap),
            "nodes_nodeids": heap.tolist(),
            "nodes_featureids": ((np.frexp(heap + 1)[1] - 1) * is_split).tolist(),
            "nodes_modes": np.where(is_split, "BRANCH_LEQ", "LEAF").tolist(),
            "nodes_values": [0.5] * len(heap),
            "nodes_truenodeids": ((2 * heap + 1) * is_split).tolist(),
            "nodes_falsenodeids": ((2 * heap + 2) * is_split).tolist(),
            f"{self._votes}_nodeids": voters,
        }
        node = helper.make_node(self._node.op_type, [source], self._node.output, domain=ML)
        others = (a for a in self._node.attribute if not a.name.startswith("nodes_"))
        node.attribute.extend(a for a in others if a.name not in structure)
        node.attribute.extend(helper.make_attribute(*item) for item in structure.items())
        return node

    def paths(self, leaves: NDArray[Any]) -> NDArray[Any]:
        """The rows that take the `probe` to these leaves."""
        numbers = leaves[:, None] + len(self.leaves)  # A heap's node n + 1, in binary, is its path.
        shifts = np.frexp(numbers)[1] - 2 - np.arange(self._depth)
        return np.asarray(numbers >> shifts.clip(0) & 1, self._dtype)

    def with_leaves(self, name: str, table: Floats, shape: list[int]) -> Iterator[onnx.NodeProto]:
        """Nodes that compute `name`: this tree with `table[leaves, values]`, in this `shape`."""
        leaves, targets = np.nonzero((table != 0) | (np.arange(table.shape[1]) == 0))
        regressor = helper.make_node(
            "TreeEnsembleRegressor",
            self._node.input,
            [f"{name} (flat)"],
            self._node.name,
            domain=ML,
            n_targets=table.shape[1],
            target_treeids=[self._attributes["nodes_treeids"][0]] * len(leaves),
            target_nodeids=np.array(self.leaves)[leaves].tolist(),
            target_ids=targets.tolist(),
            target_weights=table[leaves, targets].tolist(),
        )
        regressor.attribute.extend(a for a in self._node.attribute if a.name.startswith("nodes_"))
        yield regressor
        sizes = numpy_helper.from_array(np.array(shape, np.int64))
        yield helper.make_node("Constant", [], [f"{name} (shape)"], value=sizes)
        yield helper.make_node("Reshape", [f"{name} (flat)", f"{name} (shape)"], [name])
