"""The trees of an ONNX node, and their scores as a weighted sum of rules.

A tree's score is that of the leaf reached by always taking the false branch, plus one rule for
each split: if the conditions that lead into its true branch all hold, add what that changes.
Conditions on one feature merge, and equal rules are shared between trees.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hecompile.common.arrays import Floats
from hecompile.frontend.builder.limits import TooLarge, check_size
from hecompile.frontend.operators.registry import Call, numbers
from hecompile.frontend.trees.conditions import ALWAYS, MODES, NEVER, Condition

MOST_NODES = 400_000

Rule = frozenset[tuple[int, Condition]]
"""Pairs of a feature and a condition on it, which all have to hold."""


class Split(NamedTuple):
    """A branch is the number of a split, or `~leaf`."""

    feature: int
    condition: Condition
    if_true: int
    if_false: int


@dataclass(frozen=True)
class Ensemble:
    splits: Sequence[Split]
    roots: Sequence[int]
    leaves: Floats  # [leaves, targets], NaN where a leaf has no vote
    has_missing_branch: bool

    def rules(self) -> Iterator[tuple[int, Rule, int, int]]:
        """Each rule's tree, its conditions, the leaf that it adds and the one that it takes away.

        They come depth first. A tree's first rule has no condition, and takes away leaf -1.
        """
        visits, fallbacks = 0, self._fallbacks()
        for tree, root in enumerate(self.roots):
            yield tree, frozenset(), fallbacks[root], -1
            pending: list[tuple[int, dict[int, Condition]]] = [(root, {})]
            while pending:
                at, path = pending.pop()
                if at < 0:
                    continue
                if (visits := visits + 1) > 4 * len(self.splits):
                    raise ValueError(
                        "its branches form a loop, or lead to the same splits too often"
                    )
                feature, condition, if_true, if_false = self.splits[at]
                so_far = path.get(feature, ALWAYS)
                if (failing := so_far & ~condition) != NEVER:
                    pending.append((if_false, {**path, feature: failing}))
                if (holding := so_far & condition) != NEVER:
                    pending.append((if_true, {**path, feature: holding}))
                    rule = frozenset(pending[-1][1].items())
                    yield tree, rule, fallbacks[if_true], fallbacks[if_false]

    def _fallbacks(self) -> dict[int, int]:
        """For each branch, the leaf at the end of its false branches."""
        found = {~leaf: leaf for leaf in range(len(self.leaves))}
        for start in range(len(self.splits)):
            trail: list[int] = []
            at = start
            while at not in found:
                if len(trail) > len(self.splits):
                    raise ValueError("its branches form a loop")
                trail.append(at)
                at = self.splits[at].if_false
            found.update(dict.fromkeys(trail, found[at]))
        return found


def read_by_ids(call: Call, prefix: str, targets: int, combine: np.ufunc) -> Ensemble:
    """The older operators, whose nodes have ids. Their votes are the attributes `prefix_*`."""
    modes = [mode.removeprefix("BRANCH_") for mode in call.get("nodes_modes")]
    keys = list(zip(call.get("nodes_treeids"), call.get("nodes_nodeids"), strict=True))
    inner = [at for at, mode in enumerate(modes) if mode != "LEAF"]
    leaves = [at for at, mode in enumerate(modes) if mode == "LEAF"]
    branch = {keys[at]: number for number, at in enumerate(inner)}
    branch |= {keys[at]: ~number for number, at in enumerate(leaves)}
    features, values = call.get("nodes_featureids"), floats(call, "nodes_values").tolist()
    if_true, if_false = call.get("nodes_truenodeids"), call.get("nodes_falsenodeids")
    tracks = _tracks(call, len(modes))
    splits = [
        Split(
            features[at],
            Condition.of(MODES[MODES.index(modes[at])], [values[at]], tracks[at]),
            branch[keys[at][0], if_true[at]],
            branch[keys[at][0], if_false[at]],
        )
        for at in inner
    ]
    roots: dict[int, int] = {}
    for key in keys:
        roots.setdefault(key[0], branch[key])

    voters = zip(call.get(f"{prefix}_treeids"), call.get(f"{prefix}_nodeids"), strict=True)
    leaf = ~np.array([branch[key] for key in voters], np.int64)
    votes = leaf[leaf >= 0], np.array(call.get(f"{prefix}_ids"), np.int64)[leaf >= 0]
    weights = floats(call, f"{prefix}_weights")[leaf >= 0]
    table = _table((len(leaves), targets), votes, weights, combine)
    return Ensemble(splits, list(roots.values()), table, any(tracks[at] for at in inner))


def read_by_positions(call: Call) -> Ensemble:
    """TreeEnsemble, whose branches are positions in the lists of splits and of leaves."""
    modes = [MODES[code] for code in call.get("nodes_modes")]
    members = numbers(call.get("membership_values", []))
    sets = (part.tolist() for part in np.split(members, np.flatnonzero(np.isnan(members))))
    tracks, weights = _tracks(call, len(modes)), numbers(call.get("leaf_weights"))
    conditions = [
        Condition.of(mode, next(sets, ()) if mode == "MEMBER" else [float(value)], tracked)
        for mode, value, tracked in zip(modes, call.get("nodes_splits"), tracks, strict=True)
    ]

    def branches(side: str) -> Iterator[int]:
        pairs = zip(call.get(f"nodes_{side}nodeids"), call.get(f"nodes_{side}leafs"), strict=True)
        return (~at if is_leaf else at for at, is_leaf in pairs)

    columns = call.get("nodes_featureids"), conditions, branches("true"), branches("false")
    splits = [Split(*fields) for fields in zip(*columns, strict=True)]
    votes = np.arange(len(weights)), np.array(call.get("leaf_targetids"), np.int64)
    table = _table((len(weights), call.get("n_targets")), votes, weights, np.add)
    return Ensemble(splits, call.get("tree_roots"), table, any(tracks))


def floats(call: Call, name: str) -> Floats:
    """An attribute that has a twin for double precision."""
    return numbers(call.get(f"{name}_as_tensor", call.get(name, []))).ravel()


def _tracks(call: Call, nodes: int) -> list[bool]:
    if nodes > MOST_NODES:
        raise TooLarge(f"has more than {MOST_NODES:,} nodes; use fewer or shallower trees")
    return list(map(bool, call.get("nodes_missing_value_tracks_true") or [0] * nodes))


def _table(shape: tuple[int, int], votes: Any, weights: Floats, combine: np.ufunc) -> Floats:
    check_size(shape)
    if not np.isfinite(weights).all():
        raise ValueError("a leaf is NaN or infinite")
    table = np.full(shape, np.nan)
    table[votes] = 0 if combine is np.add else weights
    combine.at(table, votes, weights)
    return table
