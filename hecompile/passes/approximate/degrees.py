"""The search for the cheapest degrees that meet the tolerance.

Cheapest means least depth, then fewest multiplications. Fitting a whole network is slow, so quick
probes come first, each approximating one layer alone on a few rows. Errors add up roughly, which
orders the choices into one path from cheap to exact. Full trials then find where the path meets
the tolerance, and any trials that are left lower single layers further.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import networkx as nx
import numpy as np

from hecompile.analysis.accuracy import Accuracy, Judge
from hecompile.analysis.depth import digraph
from hecompile.common.arrays import Values
from hecompile.common.progress import announce
from hecompile.ir.graph import Function, Graph, Maximum
from hecompile.ir.interpreter import evaluate
from hecompile.ir.rewrite import elements, take
from hecompile.passes.approximate.replace import Approximation, Style, approximate
from hecompile.passes.fitting.layerwise import rows_to_fit
from hecompile.passes.fuse_linear import fuse_linear
from hecompile.runtime.interface.rows import count

DEGREES = (1, 3, 7, 15, 31, 63, 127)

Plan = tuple[int, ...]
"""For each layer, an index into `DEGREES`."""

_TOP = len(DEGREES) - 1
_MOST_LAYERS = 32
# Work is counted in the values computed, never in seconds, so that results repeat.
_PROBE_ELEMENTS = 1 << 24
_TRIAL_ELEMENTS = 1 << 28
_FEWEST_PROBE_ROWS, _MOST_PROBE_ROWS = 24, 1024
_FEWEST_TRIALS, _MOST_TRIALS = 2, 14
_USUAL_SLACK = 7  # A classifier's relative error for each share of changed predictions.
_AIM, _HOPEFUL = 0.95, 1.15  # Excesses: to aim for, and still worth a trial.
_CLOSE = 1.12  # Out of trials, the search settles for a cost within this factor of one that fails.
_WIDER, _WIDEST = 1.3, 4
"""Once a held-out row has diverged, all later trials get wider intervals."""


@dataclass(frozen=True)
class Trial:
    approximation: Approximation
    accuracy: Accuracy
    excess: float
    """The accuracy's, against the share of the tolerance that the polynomials may use."""


@dataclass(frozen=True)
class Outcome:
    best: Trial
    """The cheapest that passes, or else the most accurate."""
    trials: int
    blame: tuple[tuple[str, float], ...] = ()
    """If none passes, the layers that the error comes from, and their shares of it."""


def find_degrees(
    graph: Graph, rows: Values, judge: Judge, style: Style, share: float = 1
) -> Outcome:
    search = _Search(graph, rows, judge, style, share)
    plan = search.first_passing()
    if plan is None:
        best = min(search.trials.values(), key=lambda trial: trial.excess)
        return Outcome(best, len(search.trials), search.blame())
    return Outcome(search.trials[search.lowered(plan)], len(search.trials))


def _layers(graph: Graph) -> list[list[str]]:
    """The nodes that get one degree between them, such as all time steps of one gate."""
    by_origin = defaultdict(list)
    for name, node in graph.nodes.items():
        if isinstance(node, Function | Maximum):
            by_origin[node.origin or name, _label(node)].append(name)
    layers = list(by_origin.values())
    if len(layers) <= _MOST_LAYERS:
        return layers
    layers.sort(key=lambda names: _label(graph.nodes[names[0]]))
    runs = np.array_split(np.arange(len(layers)), _MOST_LAYERS)
    return [[name for index in run for name in layers[index]] for run in runs]


def _label(node: object) -> str:
    return node.label if isinstance(node, Function) else "Maximum"


class _Search:
    def __init__(
        self, graph: Graph, rows: Values, judge: Judge, style: Style, share: float
    ) -> None:
        self.graph, self.judge, self.style, self.share = graph, judge, style, share
        self.layers = _layers(graph)
        self.trials: dict[Plan, Trial] = {}
        self._damages: dict[tuple[int, int], float] = {}
        self._widening = style.widening
        self._flow = digraph(graph)
        self._order = list(nx.topological_sort(self._flow))

        size = elements(graph)
        self._rows = rows_to_fit(graph, rows)
        few = _PROBE_ELEMENTS // (size * len(self.layers))
        few = min(max(few, _FEWEST_PROBE_ROWS), _MOST_PROBE_ROWS)
        self._probe_rows = take(rows, slice(few))
        self._probe_inputs = take(judge.inputs, slice(max(few // 2, 16)))
        self._probe_outputs = evaluate(graph, self._probe_inputs)
        trial_elements = size * (count(self._rows) + count(judge.inputs))
        self._budget = np.clip(_TRIAL_ELEMENTS // trial_elements, _FEWEST_TRIALS, _MOST_TRIALS)

    def _degrees(self, steps: dict[int, int]) -> dict[str, int]:
        return {name: DEGREES[step] for layer, step in steps.items() for name in self.layers[layer]}

    def _trial(self, plan: Plan) -> Trial:
        while plan not in self.trials:
            announce(f"Fitting polynomials, trial {len(self.trials) + 1}")
            degrees = self._degrees(dict(enumerate(plan)))
            style = replace(self.style, widening=self._widening)
            fitted = approximate(self.graph, degrees, self._rows, style)
            fitted = replace(fitted, graph=fuse_linear(fitted.graph))
            accuracy = self.judge.test(fitted.graph)
            if accuracy.diverged and self._widening < _WIDEST:
                self._widening *= _WIDER
            else:
                self.trials[plan] = Trial(fitted, accuracy, accuracy.excess / self.share)
        return self.trials[plan]

    def _damage(self, layer: int, step: int) -> float:
        """The outputs' squared relative error with only this layer approximated."""
        if (layer, step) not in self._damages:
            announce("Probing layers", len(self._damages), len(DEGREES) * len(self.layers))
            degrees = self._degrees({layer: step})
            fitted = approximate(self.graph, degrees, self._probe_rows, self.style)
            found = evaluate(fitted.graph, self._probe_inputs)
            with np.errstate(all="ignore"):
                errors = sum(
                    np.mean((found[key] - exact) ** 2, axis=1) / (np.nanmean(exact**2) or 1)
                    for key, exact in self._probe_outputs.items()
                )
            # Intervals from so few rows are too narrow for the odd row, which says nothing.
            errors = np.nan_to_num(errors, nan=1e6, posinf=1e6)
            capped = np.minimum(errors, np.quantile(errors, 0.9, method="lower"))
            self._damages[layer, step] = float(capped.mean()) + 1e-18
        return self._damages[layer, step]

    def _error(self, plan: Plan) -> float:
        return float(np.sqrt(sum(self._damage(*choice) for choice in enumerate(plan))))

    def _cost(self, plan: Plan) -> float:
        """The depth, plus a fraction that grows with the multiplications."""
        levels, products, most = {}, 0, 1
        for layer, step in enumerate(plan):
            for name in self.layers[layer]:
                node = self.graph.nodes[name]
                inner = DEGREES[step].bit_length() if step else 0
                levels[name], size = inner, node.size
                if isinstance(node, Maximum):
                    pairs = node.windows.shape[1] - 1
                    # Each round also has a linear map. The mean has none of its own.
                    levels[name], size = (inner + (step > 0)) * pairs.bit_length(), size * pairs
                elif not step:
                    levels[name] = -1  # Its neighbours fuse.
                products, most = products + size * step**2, most + size * _TOP**2
        depths: dict[str, int] = {}
        for name in self._order:
            edges = self._flow.pred[name].items()
            paths = (depths[source] + levels.get(name, edge["weight"]) for source, edge in edges)
            depths[name] = max(paths, default=0)
        return max(depths.values()) + products / most

    def _path(self) -> Iterator[Plan]:
        """From the cheapest plan up, each time raising the layer that gains most for its cost."""
        plan = (0,) * len(self.layers)
        while True:
            yield plan
            cost, gains = self._cost(plan), {}
            for layer, step in enumerate(plan):
                # One step up may be no better, as from the mean to a rough maximum.
                for higher in range(step + 1, _TOP + 1):
                    raised = _with(plan, layer, higher)
                    before, after = self._damage(layer, step), self._damage(layer, higher)
                    gains[raised] = (before - after) / max(self._cost(raised) - cost, 0.25)
                    if after < before / 2:
                        break
            if not gains:
                return
            plan = max(gains, key=lambda raised: gains[raised])

    def first_passing(self) -> Plan | None:
        path: list[Plan] = []
        ahead = self._path()
        failing: Plan | None = None
        passing: Plan | None = None
        while True:
            allowed = self._allowed_error(failing, passing)
            end = path.index(passing) if passing else None
            untried = path[path.index(failing) + 1 if failing else 0 : end]
            plan = None
            for plan in chain(untried, () if passing else ahead):
                path += [plan] * (plan not in path)
                if self._error(plan) <= allowed:
                    break
            if plan is None:
                return passing
            failing, passing = (failing, plan) if self._trial(plan).excess <= 1 else (plan, passing)
            if passing and len(self.trials) >= self._budget:
                is_close = failing and self._cost(passing) < _CLOSE * self._cost(failing)
                if is_close or len(self.trials) >= 2 * self._budget:
                    return passing

    def _allowed_error(self, failing: Plan | None, passing: Plan | None) -> float:
        """The probes' error at which the tolerance is just met, going by the nearest trials."""
        known = [
            (np.log(np.clip(self.trials[plan].excess, 0.25, 4) / _AIM), np.log(self._error(plan)))
            for plan in (passing, failing)
            if plan
        ]
        if len(known) == 2:
            excesses, errors = np.transpose(known)
            return float(np.exp(np.interp(0, excesses, errors)))
        if known:
            return float(np.exp(known[0][1] - known[0][0]))
        slack = _USUAL_SLACK if self.judge.task == "classification" else 1
        return self.share * self.judge.tolerance * slack

    def lowered(self, plan: Plan) -> Plan:
        while len(self.trials) < self._budget:
            error, cost = self._error(plan), self._cost(plan)
            limit = _HOPEFUL * error / max(self.trials[plan].excess, 1e-9)
            lower = [_with(plan, layer, s) for layer, step in enumerate(plan) for s in range(step)]
            hopeful = [p for p in lower if p not in self.trials and self._error(p) < limit]
            if not hopeful:
                break
            best = min(hopeful, key=lambda p: (self._error(p) - error) / (cost - self._cost(p)))
            plan = best if self._trial(best).excess <= 1 else plan
        return plan

    def blame(self) -> tuple[tuple[str, float], ...]:
        damages = np.array([self._damage(layer, _TOP) for layer in range(len(self.layers))])
        nodes = (self.graph.nodes[names[0]] for names in self.layers)
        names = [f"{', '.join(map(repr, node.origin))} ({_label(node)})" for node in nodes]
        shares = sorted(zip(names, damages / damages.sum(), strict=True), key=lambda s: -s[1])
        return tuple((name, float(share)) for name, share in shares if share >= shares[0][1] / 5)


def _with(plan: Plan, layer: int, step: int) -> Plan:
    return (*plan[:layer], step, *plan[layer + 1 :])
