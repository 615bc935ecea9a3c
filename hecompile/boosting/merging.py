"""Two halves as one plain ONNX ensemble."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from hecompile.boosting.half import Half, require_partners
from hecompile.boosting.settings import ONE
from hecompile.boosting.splits import Split
from hecompile.common.disk import PathLike
from hecompile.errors import ModelError

if TYPE_CHECKING:
    import onnx

_ML, _OUTPUT = "ai.onnx.ml", "score"
_Feature = tuple[int, str, str | None]
"""An owner, its column, and the category if the column is text."""


def merge(first: Half | PathLike, second: Half | PathLike) -> "onnx.ModelProto":
    """The whole model, with an input `[rows, 1]` for each column in use, and the output `score`.

    Where a name is taken, the later column has `_2` added. Those of the labels' owner come first.
    """
    from onnx import TensorProto, helper  # Only merging needs it.

    halves = sorted(map(Half.of, (first, second)), key=lambda half: half.labels is None)
    require_partners(*((half.id, half.labels is not None) for half in halves))
    splits = [(o, s) for o, h in enumerate(halves) for t in h.trees for s in t.splits if s]
    features: list[_Feature] = []
    inputs, nodes, parts, taken = [], [], [], {_OUTPUT}
    for owner, half in enumerate(halves):
        for column, is_text in half.used_columns.items():
            name = column
            while name in taken:
                name += "_2"
            taken.add(name)
            kind = TensorProto.STRING if is_text else TensorProto.FLOAT
            inputs.append(helper.make_tensor_value_info(name, kind, ["rows", 1]))
            if not is_text:
                features.append((owner, column, None))
                parts.append(name)
                continue
            words = sorted(
                {s.category or "" for o, s in splits if (o, s.column) == (owner, column)}
            )
            features += [(owner, column, word) for word in words]
            flags, flat = f"{name}/flags", f"{name}/flat"
            parts.append(flat)
            nodes += [
                helper.make_node("OneHotEncoder", [name], [flags], domain=_ML, cats_strings=words),
                helper.make_node("Flatten", [flags], [flat]),
            ]
    if not inputs:
        raise ModelError("no split had any gain, so the model is a constant and has no input")

    is_binary = halves[0].settings.objective == "binary"
    margin, trees = "/margin" if is_binary else _OUTPUT, _ensemble(halves, features)
    nodes.append(helper.make_node("Concat", parts, ["/features"], axis=1))
    nodes.append(
        helper.make_node("TreeEnsembleRegressor", ["/features"], [margin], domain=_ML, **trees)
    )
    nodes += [helper.make_node("Sigmoid", [margin], [_OUTPUT])] * is_binary
    output = helper.make_tensor_value_info(_OUTPUT, TensorProto.FLOAT, ["rows", 1])
    return helper.make_model(
        helper.make_graph(nodes, "boosted trees", inputs, [output]),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid(_ML, 3)],
        ir_version=8,
        producer_name="hecompile",
    )


def _ensemble(halves: list[Half], features: list[_Feature]) -> dict[str, Any]:
    """The attributes of a TreeEnsembleRegressor. Nodes that split nothing are left out."""
    labels, places = halves[0].labels, {feature: at for at, feature in enumerate(features)}
    assert labels
    lists = defaultdict[str, list[Any]](list)

    def add(tree: int, node: int, first: int) -> int:
        """List the subtree under `node`, numbered from `first`. Returns the next free number."""
        ours, theirs = (half.trees[tree] for half in halves)
        owner, split = 0, Split()
        while node < len(ours.splits) and not split.column:
            owner = int(ours.splits[node] is None)
            split = (ours, theirs)[owner].splits[node] or Split()
            node = node if split.column else 2 * node + 2
        is_text, at = split.category is not None, len(lists["nodes_treeids"])
        fields = {
            "treeids": tree,
            "nodeids": first,
            "modes": ("BRANCH_GT" if is_text else "BRANCH_LT") if split.column else "LEAF",
            "featureids": places.get((owner, split.column, split.category), 0),
            "values": 0.5 if is_text else split.threshold,
            "missing_value_tracks_true": int(split.missing_goes_left),
            "truenodeids": first + 1 if split.column else 0,
            "falsenodeids": 0,
        }
        for name, value in fields.items():
            lists[f"nodes_{name}"].append(value)
        if split.column:
            lists["nodes_falsenodeids"][at] = right = add(tree, 2 * node + 1, first + 1)
            return add(tree, 2 * node + 2, right)
        leaf = node - len(ours.splits)
        units = (ours.leaves[leaf] + theirs.leaves[leaf] + 2**63) % 2**64 - 2**63
        weight = units / ONE * labels.scale
        for name, value in {"treeids": tree, "nodeids": first, "ids": 0, "weights": weight}.items():
            lists[f"target_{name}"].append(value)
        return first + 1

    for tree in range(len(halves[0].trees)):
        add(tree, 0, 0)
    return {**lists, "n_targets": 1, "base_values": [labels.base]}
