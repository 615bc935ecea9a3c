"""An ensemble's scores as nodes: comparisons, conditions, rules, and a weighted sum of rules."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from hecompile.common.arrays import Floats, Indices
from hecompile.frontend.builder.limits import check_size
from hecompile.frontend.builder.tensor import Tensor
from hecompile.frontend.operators.registry import Call
from hecompile.frontend.trees.conditions import Comparisons, Condition, Cut, none_fails
from hecompile.frontend.trees.ensemble import Ensemble, Rule
from hecompile.ir.factors import Gather, Matrix
from hecompile.ir.graph import Function, Linear

_Comparison = tuple[int, Cut, bool]
"""A feature, a cut, and whether NaN counts as below it."""

_NEVER_HOLDS: Rule = frozenset([(0, Condition(True, (Cut(-np.inf, False),), False))])


def sum_of_leaves(
    call: Call, ensemble: Ensemble, leaves: Floats, base: Floats | float, by_tree: bool = False
) -> Tensor:
    """`[rows, targets]`, or `[rows, trees * targets]`. `leaves` has no NaN."""
    rules, weights, bias = _weighted_rules(ensemble, leaves, by_tree)
    numbers: dict[tuple[int, Condition], int] = {}
    members = [[numbers.setdefault(pair, len(numbers)) for pair in sorted(rule)] for rule in rules]
    failing = -_incidence(members, len(numbers))
    compared, signs = _comparisons(ensemble, list(numbers))
    features, picks = np.unique([feature for feature, _, _ in compared], return_inverse=True)

    builder, x = call.builder, call.tensor()
    lane = builder.lane(np.atleast_2d(x.ids))

    def linear(source: str, matrix: Matrix, offsets: Floats) -> str:
        factor = Gather(sparse.csr_array(sparse.block_diag([matrix] * lane.count)))
        shape, offsets = (*lane.shape, len(offsets)), np.tile(offsets, lane.count)
        return builder.add(Linear(source, (factor,), offsets, shape=shape))

    function = Comparisons(
        np.tile([cut.value for _, cut, _ in compared], lane.count).astype(np.float64),
        np.tile([cut.closed for _, cut, _ in compared], lane.count),
        np.tile([if_missing for _, _, if_missing in compared], lane.count),
        "float64" if x.dtype == np.float64 else "float32",
        ensemble.has_missing_branch,
    )
    name = builder.select(lane.elements[0][:, features], (*lane.shape, len(features)))
    name = linear(name, Gather.select(picks, len(features)).weight, np.zeros(len(picks)))
    shape = builder.nodes[name].shape
    name = builder.add(Function(name, function, "comparison", shape=shape))
    name = linear(name, signs, np.array([condition.last for _, condition in numbers], np.float64))
    name = linear(name, failing, -failing.sum(axis=1))
    shape = builder.nodes[name].shape
    name = builder.add(Function(name, none_fails, "rule", shape=shape))
    name = linear(name, weights, (bias.reshape(-1, leaves.shape[1]) + base).ravel())
    return Tensor.of(builder, builder.ids(name, lane, (len(bias),)), np.float32)


def _weighted_rules(
    ensemble: Ensemble, leaves: Floats, by_tree: bool
) -> tuple[list[Rule], Matrix, Floats]:
    """The rules that change a score, their weights `[scores, rules]`, and the scores' bias."""
    numbers: dict[Rule, int] = {frozenset(): 0}
    listed = [
        (tree, numbers.setdefault(rule, len(numbers)), added, taken)
        for tree, rule, added, taken in ensemble.rules()
    ]
    trees, columns, added, taken = np.transpose(listed)
    targets = leaves.shape[1]
    check_size((len(listed), targets))
    padded = np.vstack([leaves, np.zeros(targets)])
    changes = sparse.coo_array(padded[added] - padded[taken])
    scores = changes.col + by_tree * targets * trees[changes.row]
    # The extra column is for trees that never split, which still have to read something.
    shape = (targets * (len(ensemble.roots) if by_tree else 1), len(numbers) + 1)
    weights = sparse.csc_array((changes.data, (scores, columns[changes.row])), shape=shape)
    weights.eliminate_zeros()
    kept = 1 + np.flatnonzero(np.diff(weights.indptr)[1:])
    kept, rules = kept if len(kept) else np.array([len(numbers)]), [*numbers, _NEVER_HOLDS]
    return [rules[at] for at in kept], weights[:, kept], weights[:, [0]].toarray().ravel()


def _comparisons(
    ensemble: Ensemble, conditions: Sequence[tuple[int, Condition]]
) -> tuple[list[_Comparison], Matrix]:
    """The distinct comparisons, and each condition's signs on them."""
    # An interval can put NaN on either side of itself. Its feature's splits say which is at hand.
    leaning = Counter[int]()
    for split in ensemble.splits:
        leaning[split.feature] += 1 if split.condition.missing == split.condition.first else -1
    numbers: dict[_Comparison, int] = {}
    members, signs = [], []
    for feature, condition in conditions:
        parts = condition.comparisons(leaning[feature] > 0)
        members.append([numbers.setdefault((feature, c, low), len(numbers)) for c, low, _ in parts])
        signs += [sign for _, _, sign in parts]
    numbers = numbers or {(0, Cut(-np.inf, False), False): 0}
    return list(numbers), _incidence(members, len(numbers), np.array(signs, np.float64))


def _incidence(members: Sequence[list[int]], width: int, values: Floats | None = None) -> Matrix:
    """A row for each list, with ones or else `values` in the columns that it names."""
    starts: Indices = np.cumsum([0, *map(len, members)])
    columns = np.fromiter((column for row in members for column in row), np.int64, starts[-1])
    entries = np.ones(len(columns)) if values is None else values
    return sparse.csr_array((entries, columns, starts), shape=(len(members), width))
