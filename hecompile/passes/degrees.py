"""The search for the cheapest degrees that meet the tolerance.

Cheapest means least depth, then fewest multiplications. Fitting a whole network is slow, so quick
probes come first, each approximating one layer alone on a few rows. Errors add up roughly, which
orders the choices into one path from cheap to exact. Full trials then find where the path meets
the tolerance, and spare trials lower single layers further.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count as counting

import networkx as nx
import numpy as np

from hecompile.ir.graph import Function, Graph, Maximum
from hecompile.ir.interpreter import evaluate
from hecompile.passes.accuracy import Accuracy, Judge
from hecompile.passes.approximate import Approximation, Style, approximate
from hecompile.passes.depth import digraph
from hecompile.passes.fuse_linear import fuse_linear
from hecompile.passes.layerwise import rows_to_fit
from hecompile.passes.rewrite import elements, take
from hecompile.runtime.arrays import Values
from hecompile.runtime.progress import announce
from hecompile.runtime.rows import count

DEGREES = (1, 3, 7, 15, 31, 63, 127)

Plan = tuple[int, ...]
"""For each layer, an index into `DEGREES`."""

_TOP = len(DEGREES) - 1
_MOST_LAYERS = 32
# Work is counted in the values computed, never in seconds, so that results repeat.
_PROBE_ELEMENTS = 1 << 24
_SPARE_ELEMENTS = 1 << 29
_FEWEST_PROBE_ROWS, _MOST_PROBE_ROWS = 24, 1024
_FEWEST_TRIALS, _MOST_SPARE_TRIALS = 3, 12
_CLOSE = 0.85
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
        self._spare_trials = min(_SPARE_ELEMENTS // trial_elements, _MOST_SPARE_TRIALS)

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
        failing, passing = -1, None
        # The error at which the tolerance is met: at first a guess, then from the last trial.
        allowed = (
            self.share * self.judge.tolerance * (5 if self.judge.task == "classification" else 1)
        )
        while passing is None or passing - failing > 1:
            for index in counting(failing + 1):
                if index == len(path):
                    if (plan := next(ahead, None)) is None:
                        break
                    path.append(plan)
                if index + 1 == passing or self._error(path[index]) <= allowed:
                    break
            index = min(index, len(path) - 1)
            if index == failing:
                return None
            excess = self._trial(path[index]).excess
            failing, passing = (failing, index) if excess <= 1 else (index, passing)
            # Near the tolerance, a trial's figure is too rough to be worth many more trials.
            caution = 0.97 ** len(self.trials) if excess > 1 else 1
            allowed = caution * self._error(path[index]) / np.clip(excess, 0.25, 4)
            is_close = _CLOSE < excess <= 1 or len(self.trials) >= _FEWEST_TRIALS
            if passing is not None and is_close and len(self.trials) > self._spare_trials:
                break
        return path[passing]

    def lowered(self, plan: Plan) -> Plan:
        for _ in range(self._spare_trials):
            ratio, cost = self._trial(plan).excess / self._error(plan), self._cost(plan)
            lower = [_with(plan, layer, s) for layer, step in enumerate(plan) for s in range(step)]
            hopeful = [p for p in lower if p not in self.trials and ratio * self._error(p) < 1.15]
            if not hopeful:
                break
            best = min(
                hopeful, key=lambda p: (self._error(p) - self._error(plan)) / (cost - self._cost(p))
            )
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
