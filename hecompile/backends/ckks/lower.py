"""Graph to CKKS circuit: plan it from a model of the noise, then check it in the simulator."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from math import log2

from hecompile.backends.ckks import refusals
from hecompile.backends.ckks.committee import lower_for_committee
from hecompile.backends.ckks.estimate import PricedCircuit
from hecompile.backends.ckks.plan import Plan
from hecompile.backends.ckks.precision.samples import SampleRows, SimulatedError
from hecompile.backends.ckks.precision.stages import Margins
from hecompile.backends.ckks.problem import problems, require_memory
from hecompile.backends.ckks.reuse import plans_like
from hecompile.backends.ckks.search import Search, best
from hecompile.backends.target import Lowered, Target
from hecompile.circuits.ckks.instructions import Parameters
from hecompile.circuits.ckks.verify import check_parameters
from hecompile.common.arrays import Values
from hecompile.crypto.ring.profile import CPU, DeviceProfile
from hecompile.errors import FileError
from hecompile.ir.graph import Graph
from hecompile.runtime.formats.records import restore, store

_ACCEPTED = 0.85  # of the allowances: other rows than the samples will stray somewhat further
_LARGE_STEPS, _SMALL_STEPS = 4, 5
_REUSE_TRIALS, _REUSE_COST = 3, 4
"""How many plans with earlier keys to simulate, and how many times dearer one may be."""
_FAR_CHEAPER = 10


@dataclass(frozen=True)
class _Trial:
    """A plan that has been built and simulated."""

    plan: Plan
    built: PricedCircuit
    error: SimulatedError
    key_noise: Values
    key_excess: float
    """The worst column's key-dependent noise, as a multiple of what it may be."""

    @property
    def miss(self) -> tuple[float, float]:
        """By what factors its error and its key-dependent noise are too large; 1 if not at all."""
        return max(1, self.error.excess / _ACCEPTED), max(1, self.key_excess)


class Lowering:
    """The search for one graph and target."""

    def __init__(self, graph: Graph, target: Target, profile: DeviceProfile = CPU) -> None:
        graph = graph.pruned()
        require_memory(graph, target.allowed_bytes)
        self._target, self.samples = target, SampleRows(graph, target)
        self.problems = problems(self.samples, profile)
        self._searches = {problem: Search(problem, target.security) for problem in self.problems}

    def _cheapest(self, margins: Margins) -> Plan | None:
        return best(search.cheapest(margins) for search in self._searches.values())

    def plan(self) -> Plan:
        """The cheapest plan that the noise model expects to do."""
        plan = self._cheapest(Margins())
        if plan is None:
            raise refusals.no_parameters(self.problems[0], self.samples)
        if not plan.fits:
            raise refusals.no_memory(plan)
        return plan

    def _try(self, plan: Plan) -> _Trial:
        built = plan.build()
        error = self.samples.error(built.circuit)
        noise = self.samples.key_noise(built.circuit, error)
        allowed = self.samples.key_allowances(plan.chain.ring.degree)
        excess = max((float((noise[name] / a).max()) for name, a in allowed.items()), default=0)
        return _Trial(plan, built, error, noise, excess)

    def _with_earlier_keys(self, cheapest: Plan) -> _Trial | None:
        if self._target.earlier is None:
            return None
        try:
            earlier = restore(Parameters, self._target.earlier)
        except FileError:  # The earlier program has another back end.
            return None
        check_parameters(earlier)
        plans = chain.from_iterable(plans_like(earlier, problem) for problem in self.problems)
        cheap = (plan for plan in plans if plan.sketch.cost <= _REUSE_COST * cheapest.sketch.cost)
        trials = map(self._try, islice(cheap, _REUSE_TRIALS))
        return next(
            (trial for trial in trials if max(trial.error.excess, trial.key_excess) <= 1), None
        )

    def _trials(self, plan: Plan | None) -> Iterator[_Trial]:
        """Plans with ever wider margins, for as long as those help."""
        margins, small_steps, large_steps, previous = Margins(), 0, 0, None
        while plan and plan.fits and large_steps < _LARGE_STEPS:
            yield (trial := self._try(self._searches[plan.problem].with_spare_bits(plan, margins)))
            (miss, key_miss), way = trial.miss, plan.bootstrapping
            worst = max(miss, key_miss)
            if way and previous and worst > previous / 1.5 and (way.iterates or plan.excess):
                return
            if miss == 1:
                margins = replace(margins, key_bits=margins.key_bits + log2(key_miss) + 0.25)
                large_steps += 1
            # How scalar weights round is partly luck, so a miss is first tried again close by.
            elif plan.frame.features == 1 and small_steps < _SMALL_STEPS:
                margins = replace(margins, bits=margins.bits + log2(miss) / 2 + 0.1)
                small_steps += 1
            else:
                margins = replace(margins, bits=margins.bits + log2(miss) + 0.25)
                large_steps += 1
            if way and way.error > trial.error.excess / 4:
                margins = replace(margins, bootstrap_error=0.7 * way.error / worst)
            previous = worst
            plan = self._cheapest(margins)

    def _best_trial(self) -> _Trial:
        plan = self.plan()
        if found := self._with_earlier_keys(plan):
            return found
        for trial in self._trials(plan):
            found = trial if found is None or trial.miss < found.miss else found
            if found.miss == (1, 1):
                break
        assert found
        return found

    def _larger_batch(self, seconds: float) -> tuple[int, float] | None:
        size = self._target.batch_size
        seen = (plan for search in self._searches.values() for plan in search.full_batches.values())
        options = [
            (plan.frame.rows, plan.sketch.figures.estimated_seconds)
            for plan in seen
            if plan.fits and plan.frame.rows > size
        ]
        return min(
            (o for o in options if _FAR_CHEAPER * o[1] / o[0] <= seconds / size), default=None
        )

    def lowered(self) -> Lowered:
        trial = self._best_trial()
        circuit, figures = trial.built.circuit, trial.built.figures
        figures = replace(figures, larger_batch=self._larger_batch(figures.estimated_seconds))
        return Lowered(
            "ckks",
            store(circuit.parameters),
            store(circuit),
            figures,
            trial.key_noise,
            _shortfall(trial),
        )


def _shortfall(trial: _Trial) -> str:
    excess, way = trial.error.excess, trial.plan.bootstrapping
    if excess <= 1:
        return ""
    is_bootstraps = way and way.error > excess / 4
    source = "the bootstraps' own error" if is_bootstraps else "encryption noise"
    return f"{source} is {excess:.2g} times its share of the tolerance, at the best precision"


def estimate_seconds(graph: Graph, target: Target) -> float:
    """The time of the cheapest plan for `target.batch_size` rows, neither built nor simulated."""
    return Lowering(graph, target).plan().sketch.figures.estimated_seconds


def lower(graph: Graph, target: Target) -> Lowered:
    if target.committee:
        return lower_for_committee(lambda finer: Lowering(graph, finer).lowered(), target)
    return Lowering(graph, target).lowered()
