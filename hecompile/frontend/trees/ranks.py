"""Exact comparisons as signs of whole numbers, for a back end to which a sign is cheap.

The client's flags add up to each feature's rank, in pieces that a float64 holds exactly.
"""

import numpy as np
from scipy import sparse

from hecompile.frontend.trees.nodes import BIT, Nodes, by_input
from hecompile.frontend.trees.rules import RuleSet
from hecompile.frontend.trees.thresholds import BELOW
from hecompile.ir.affine import AffineForm
from hecompile.ir.graph import Function
from hecompile.runtime.interface.grid import BASE, DIGIT_BITS, RankDigits, rank_bits
from hecompile.runtime.interface.steps import Interface

_PIECE_BITS = 32


def ranked_rules(nodes: Nodes, interface: Interface, rules: RuleSet) -> AffineForm[str]:
    """Whether each rule holds."""
    failures = rules.failures
    if len(rules.thresholds):
        others = dict(failures.matrices)
        below = _below(nodes, interface, rules).mapped(others.pop(BELOW))
        failures = below + AffineForm(others, failures.bias)
    return _is_negative(nodes, failures - 1.0)


def _below(nodes: Nodes, interface: Interface, rules: RuleSet) -> AffineForm[str]:
    thresholds, bits = rules.thresholds, rank_bits(rules.dtype)
    columns, features = np.unique(thresholds.columns, return_inverse=True)
    places, pieces, width = bits // DIGIT_BITS, bits // _PIECE_BITS, len(columns)
    # A digit is the number of its flags that are not set. A missing value sets none at all.
    worth = np.repeat(float(BASE) ** np.arange(places // pieces)[::-1], BASE)
    sums = np.vstack([np.kron(np.eye(pieces), worth), np.arange(places * BASE) == BASE - 1])
    matrix = sparse.csr_array(sparse.kron(sums, sparse.eye_array(width)))
    form = AffineForm[str]({}, matrix.sum(axis=1))
    for source, own in by_input(interface, columns):
        digits = nodes.name(f"{source}.digits")
        step = RankDigits(digits, source, own, tuple(range(places)), rules.dtype)
        form -= nodes.whole(nodes.sent(step, (matrix.shape[1],), BIT)).mapped(matrix)
    origin, nodes.origin = nodes.origin, ()  # These sums say nothing of the trees.
    ranks = nodes.linear(form, (0.0, 2.0 ** (_PIECE_BITS + 1)))
    nodes.origin = origin

    # The rank of a missing value is above every edge, unless it is moved below.
    moved = nodes.picked(ranks, pieces * width + features) * thresholds.if_missing.astype(float)
    leads = []
    for piece in range(pieces):
        edges = thresholds.edges >> np.uint64(_PIECE_BITS * (pieces - 1 - piece))
        edges = edges % np.uint64(1 << _PIECE_BITS) if piece else edges
        lead = nodes.picked(ranks, piece * width + features) - edges.astype(np.float64)
        leads.append(lead - moved * 2.0 ** (_PIECE_BITS + 1))
    if pieces == 1:
        return _is_negative(nodes, leads[0])
    # Two of these three hold exactly if the high piece is lower, or equal with a lower low piece.
    votes = _is_negative(nodes, AffineForm.stacked([leads[0], leads[0] - 1.0, leads[1]]))
    total = votes.scattered(np.arange(votes.size) % len(thresholds), len(thresholds))
    return _is_negative(nodes, total * -1 + 1.0)


def _is_negative(nodes: Nodes, form: AffineForm[str]) -> AffineForm[str]:
    source, name = nodes.linear(form), nodes.name(f"sign.{len(nodes.nodes)}")
    nodes.nodes[name] = Function(
        source, lambda x: (x < 0) * 1.0, "comparison", shape=(form.size,), origin=nodes.origin
    )
    return nodes.whole(name)
