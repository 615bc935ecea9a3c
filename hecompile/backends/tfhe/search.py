"""The search for the cheapest resolution at which a graph keeps the promise.

After two cheap trials it tries the finest resolution that can be afforded. If that fails too,
nothing between is tried, so a hopeless model is refused in seconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hecompile.analysis.accuracy import Accuracy, Judge
from hecompile.backends.target import Target
from hecompile.backends.tfhe.bit_products import bit_product_readers, is_bit_product
from hecompile.backends.tfhe.costs import LOOKUP_COST
from hecompile.backends.tfhe.discretize import Discretized, discretize
from hecompile.backends.tfhe.tables import Resolution
from hecompile.circuits.tfhe.simulator import simulate
from hecompile.common.progress import announce
from hecompile.errors import ModelError
from hecompile.ir.graph import Add, Graph, Input, Linear, Maximum, Multiply, Node
from hecompile.ir.rewrite import elements, take
from hecompile.runtime.interface.rows import count

MOST_LOOKUPS = 100_000
"""For one row, counted as lookups of four bits. That is about half an hour of one core."""

_EXTRA_LOOKUPS = ((0, 0), (1, 0), (1, 0.25), (1, 0.5), (1, 1), (2, 0), (4, 0))
"""Coarse lookups, and the share of staggered ones."""
_TREE_PRECISIONS = ((7, 1 / 2), (10, 1 / 8), (13, 1 / 64))
"""Weight bits and `Resolution.output_step`, for a graph whose lookups are all exact."""
_CHEAP_TRIALS = 2
_LARGEST_USEFUL_TOLERANCE = 0.5
_MOST_LOOKUPS_TO_ADVISE = 2000
"""For a larger graph, finding a tolerance that works would hold up the refusal too long."""
_MOST_CAUTION = 4
_BEST_GAIN_A_BIT = 2.5
"""One more bit in a lookup about halves its error. It is not expected to gain more than this."""
_SAMPLE_ELEMENTS, _FEWEST_ROWS = 1 << 23, 256


@dataclass(frozen=True)
class Trial:
    discretized: Discretized
    accuracy: Accuracy


class Search:
    def __init__(self, graph: Graph, target: Target, judge: Judge) -> None:
        self._graph, self._judge = graph, judge
        self._candidates = _candidates(graph)
        self.most_bits = self._candidates[-1].lookup_bits
        """Lowering this passes over the wider lookups that are still to come."""
        self._rows = slice(max(_FEWEST_ROWS, _SAMPLE_ELEMENTS // elements(graph)))
        samples = take(target.samples, self._rows)
        self._target = replace(target, samples=samples, allowances=judge.allowances)
        self._caution = 1.0
        self._trials: dict[Resolution, Trial] = {}

    def accurate(self) -> Iterator[Trial]:
        """The trials that keep the promise, from the cheapest up."""
        for at, resolution in enumerate(self._candidates):
            if at == _CHEAP_TRIALS and not self.trial(self._candidates[-1]).accuracy.passes:
                return
            if resolution.lookup_bits <= self.most_bits and self._is_worth_trying(resolution):
                trial = self.trial(resolution)
                if trial.accuracy.passes:
                    yield trial

    def trial(self, resolution: Resolution) -> Trial:
        """Where too many rows raise an alarm, the alarms move outward, for later trials too."""
        while resolution not in self._trials:
            announce(f"Trying lookups of {resolution.lookup_bits} bits")
            made = discretize(self._graph, self._target, replace(resolution, caution=self._caution))
            accuracy = self._measure(made, self._judge)
            if accuracy.diverges_often and self._caution < _MOST_CAUTION:
                self._caution *= 1.5
            else:
                self._trials[resolution] = Trial(made, accuracy)
        return self._trials[resolution]

    @property
    def best(self) -> Trial:
        return min(self._trials.values(), key=lambda trial: trial.accuracy.excess)

    def shortfall(self) -> str:
        """Why no trial was accurate."""
        bits = self.best.discretized.circuit.lookup_bits
        is_capped = _tabulates(self._graph) and self._candidates[-1].lookup_bits < max(LOOKUP_COST)
        return (
            f"no TFHE circuit meets the tolerance of {self._judge.tolerance:g}: the best, with "
            f"lookups of {bits} bits, has {self.best.accuracy}"
            + ". Wider lookups would take over half an hour a row"
            * is_capped
        )

    def reachable(self) -> Iterator[tuple[float, Trial]]:
        """Larger tolerances, each with a trial that was seen to meet it, from the least up."""
        if _lookup_count(self._graph) > _MOST_LOOKUPS_TO_ADVISE:
            return
        thorough = [r for r in self._candidates if (r.coarse_lookups, r.staggered) == (1, 1)]
        for resolution in reversed(thorough or self._candidates[-1:]):
            if resolution.lookup_bits <= self.most_bits:
                trial = self.trial(resolution)
                enough = float(f"{1.5 * trial.accuracy.excess * self._judge.tolerance:.2g}")
                if not enough < _LARGEST_USEFUL_TOLERANCE:
                    return
                if self._measure(trial.discretized, replace(self._judge, tolerance=enough)).passes:
                    yield enough, trial

    def _measure(self, made: Discretized, judge: Judge) -> Accuracy:
        """On the first rows only, if they are enough to show that the promise is broken."""
        first = judge.measure(simulate(made.circuit, take(judge.inputs, self._rows)))
        if first.rows == count(judge.inputs) or first.measured_excess > 2:
            return first
        return judge.measure(simulate(made.circuit, judge.inputs))

    def _is_worth_trying(self, wanted: Resolution) -> bool:
        for tried, trial in self._trials.items():
            used, more_bits = (
                trial.discretized.coarse_lookups,
                wanted.lookup_bits - tried.lookup_bits,
            )
            if tried.staggered != wanted.staggered or more_bits < 0:
                continue
            if not more_bits and used < tried.coarse_lookups < wanted.coarse_lookups:
                return False
            is_alike = more_bits and tried.coarse_lookups == wanted.coarse_lookups
            gain = _BEST_GAIN_A_BIT ** (more_bits * (1 + used))
            if is_alike and not trial.accuracy.diverges_often and trial.accuracy.excess > gain:
                return False
        return True


def _candidates(graph: Graph) -> list[Resolution]:
    """From the cheapest up. The last is the finest in every way."""
    lookups = _lookup_count(graph)
    if lookups > MOST_LOOKUPS:
        raise ModelError(
            f"under TFHE one row would take about {lookups:,} lookups, and the limit is "
            f"{MOST_LOOKUPS:,}"
        )
    if not _tabulates(graph):
        return [Resolution(_product_bits(graph), w, output_step=s) for w, s in _TREE_PRECISIONS]
    widths = [bits for bits in range(4, 9) if lookups * LOOKUP_COST[bits] <= MOST_LOOKUPS]
    found = [Resolution(bits, bits + 2, *extra) for bits in widths for extra in _EXTRA_LOOKUPS]
    found.sort(key=lambda r: LOOKUP_COST[r.lookup_bits] * (1 + r.coarse_lookups + r.staggered))
    # Below four bits lookups hardly get cheaper, so extra ones would not pay.
    return [Resolution(3, 5), *found, Resolution(widths[-1], widths[-1] + 4, 4, 1, 1 / 8)]


def _lookup_count(graph: Graph) -> int:
    """With one table for each function, and none of the extra lookups."""
    readers, total = bit_product_readers(graph), 0
    for name, node in graph.nodes.items():
        if isinstance(node, Maximum):
            total += node.size * (node.windows.shape[1] - 1)
        elif _is_tabulated(node):
            total += node.size * (len(set(node.sources)) if isinstance(node, Multiply) else 1)
        elif is_bit_product(node) and readers[name]:
            total += node.size
    return total


def _product_bits(graph: Graph) -> int:
    """The lookup width, up to four, in which the longest product of bits is one lookup."""
    factors: dict[str, int] = {}
    for name, node in graph.nodes.items():
        if is_bit_product(node):
            factors[name] = sum(factors.get(source, 1) for source in node.sources)
    return min(max((max(factors.values(), default=1) - 1).bit_length(), 2), 4)


def _tabulates(graph: Graph) -> bool:
    return any(map(_is_tabulated, graph.nodes.values()))


def _is_tabulated(node: Node) -> bool:
    return not (isinstance(node, Input | Linear | Add) or is_bit_product(node))
