"""Operations, with their layouts and levels, to instructions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import log2

import numpy as np

from hecompile.backends.ckks import costs
from hecompile.backends.ckks.costs import Rates
from hecompile.backends.ckks.layout.choose import Choice, schedule_terms
from hecompile.backends.ckks.layout.diagonals import (
    Schedule,
    Survey,
    best_schedule,
    plaintexts,
    survey,
)
from hecompile.backends.ckks.layout.layouts import Layout
from hecompile.backends.ckks.maps import Map
from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.precision import integers
from hecompile.backends.ckks.precision.modulus_chain import Ladder
from hecompile.backends.ckks.precision.stages import Needs
from hecompile.circuits.ckks import instructions as c
from hecompile.common.arrays import Floats
from hecompile.crypto.ring.ring import MAX_TERMS

_SLACK_STEP = 6
_SPECIAL_COUNTS = (1, 2, 3, 5, 8)  # few, so that layers can share their keys
_kept_survey: Callable[..., Survey] = lru_cache(64)(survey)  # trial rings share Fourier maps


@dataclass(frozen=True)
class Value:
    index: int
    level: int
    layout: Layout


def _slack(divisor: float) -> int:
    """For keys whose noise is divided by `divisor`. Coarse, so that levels can share a key."""
    return max(0, int(log2(divisor)) - 2) // _SLACK_STEP * _SLACK_STEP


class Emitter:
    """Writes one block. A `sketch` has the right sizes but no weights, and is quick to make."""

    def __init__(
        self, ladder: Ladder, rates: Rates, stride: int, sketch: bool, needs: Needs | None = None
    ) -> None:
        self._ladder, self._rates, self._stride = ladder, rates, stride
        self._sketch, self._needs = sketch, needs
        self.instructions: list[c.Instruction] = []
        self.nodes: list[str] = []
        self.values: dict[Operation, Value] = {}
        self._node = ""
        self._linearized: dict[int, int] = {}
        self._moved: dict[tuple[Operation, int], Value] = {}

    def add(self, step: c.Instruction) -> int:
        self.instructions.append(step)
        self.nodes.append(self._node)
        return len(self.instructions) - 1

    def _shape(self, index: int) -> c.Shape:
        return self.instructions[index].result

    def resting(self, layout: Layout, level: int) -> c.Shape:
        rung = self._ladder.rungs[level]
        return c.Shape(layout.count, 2, rung.limbs, rung.scale, layout.period)

    def _working(self, layout: Layout, level: int, parts: int = 2) -> c.Shape:
        limbs, scale = self._ladder.rungs[level + 1].limbs, self._ladder.working_scale(level)
        return c.Shape(layout.count, parts, limbs, scale, layout.period)

    def _special_counts(self, limbs: int) -> list[int]:
        most = len(self._ladder.ring.special)
        counts = [count for count in _SPECIAL_COUNTS if count < most] + [most]
        return [n for n in counts if self._rates.digits(limbs, n) <= MAX_TERMS]

    def best_special(self, limbs: int, slack: int = 0) -> int:
        return min(
            self._special_counts(limbs),
            key=lambda n: self._rates.rescale(2, limbs, limbs, n, slack),
        )

    def receive(self, operation: Operation, name: str, layout: Layout, level: int) -> None:
        self._node = operation.node
        index = self.add(c.Receive(name, result=self.resting(layout, level)))
        self.values[operation] = Value(index, level, layout)

    def _rescale(self, index: int, result: c.Shape, spare: float = 1) -> int:
        """`spare` is how many times the usual noise the result can bear."""
        shape = self._shape(index)
        if shape.parts == 2:
            return self.add(c.Rescale(index, 0, 0, result=result))
        slack = _slack(spare * shape.scale / result.scale)
        special = self.best_special(shape.limbs, slack)
        return self.add(c.Rescale(index, special, slack, result=result))

    def _spare(self, operation: Operation, result: c.Shape) -> float:
        """A full batch puts a scale above its need to use, though that may take one more key."""
        if not self._needs or self._stride < self._ladder.ring.slots:
            return 1
        return max(1, result.scale / 2 ** (self._needs.rescaled_bits[operation] + 1))

    def linear(self, index: int) -> int:
        """In two parts. Relinearizing waits for this, as a layer in between may have shrunk it."""
        if self._shape(index).parts == 3 and index not in self._linearized:
            self._linearized[index] = self._rescale(index, replace(self._shape(index), parts=2))
        return self._linearized.get(index, index)

    def _lowered(self, value: Value, level: int) -> Value:
        """Times 1, so that it has the scale of a lower level."""
        if value.level == level:
            return value
        ones = survey(np.ones(len(value.layout.position)), value.layout, value.layout)
        schedule, source = best_schedule([ones], 0, 0, 0, 0), self.linear(value.index)
        result = self.resting(value.layout, level)
        return Value(self._diagonals(schedule, [source], level, result), level, value.layout)

    def _at_least(self, operation: Operation, level: int) -> Value:
        value = self.values[operation]
        if value.level < level:
            top = len(self._ladder.rungs) - 1
            source = self.linear(self._lowered(value, 0).index)
            index = self.add(c.Bootstrap(source, result=self.resting(value.layout, top)))
            self.values[operation] = Value(index, top, value.layout)
        return self.values[operation]

    def _exactly(self, operation: Operation, level: int) -> int:
        if (operation, level) not in self._moved:
            self._moved[operation, level] = self._lowered(self._at_least(operation, level), level)
        return self.linear(self._moved[operation, level].index)

    def _diagonals(
        self,
        schedule: Schedule,
        sources: list[int],
        level: int,
        result: c.Shape,
        folds: tuple[int, ...] = (),
        conjugate: bool = False,
    ) -> int:
        working = self._working(schedule.surveys[0].target, level)
        make = schedule.sketch if self._sketch else schedule.build
        terms = [make(i, s, working.scale / self._shape(s).scale) for i, s in enumerate(sources)]
        terms.sort(key=lambda term: (term.babies == (0,), -self._shape(term.source).parts))
        folds = schedule.folds + folds
        step = c.Diagonals(
            tuple(terms), working.limbs, schedule.giants, folds, conjugate, result=result
        )
        if not (schedule.rotates or folds or conjugate):
            return self.add(step)
        counts = [self._shape(term.source).count for term in terms]
        turns = (len(step.giants) + conjugate) << len(folds)
        slack = _slack(working.scale / result.scale / turns**0.5)

        def cost(variant: c.Diagonals) -> float:
            keys = variant.keys(self._stride, self._ladder.ring.slots).needed
            size = sum(self._rates.key_bytes(working.limbs, key.special, key.slack) for key in keys)
            seconds = costs.price_diagonals(self._rates, variant, counts, self._stride).seconds
            return seconds + size * costs.KEY_BYTE

        variants = [
            replace(step, special=special, slack=slack, hoists_folds=hoists)
            for special in self._special_counts(working.limbs)
            for hoists in {False, len(folds) > 1}
        ]
        return self.add(min(variants, key=cost))

    def _scalar_terms(
        self, operation: Operation, schedule: Schedule, sources: list[int], level: int
    ) -> tuple[int, Floats]:
        """With a row to a slot, weights are scalars, and matrices of them are integer products.

        Also returns what rounding them takes from the result on average, for the bias to restore.
        """
        assert self._needs
        surveys, target = list(schedule.surveys), schedule.surveys[0].target
        working, loss = self._working(target, level), np.zeros(operation.size)
        for term, (source, weights) in enumerate(operation.terms):
            if not isinstance(weights, Map):
                continue
            shape, least = self._shape(sources[term]), self._needs.weight_bits[operation, term]
            available = working.scale / shape.scale
            scale = integers.exact_scale(weights, available, least)
            if not self._sketch:
                loss += integers.loss(weights, scale or available, self._needs.means[source])
            if scale:
                product_scale = working.scale if scale == available else shape.scale * scale
                result = replace(working, parts=shape.parts, scale=product_scale)
                matrix = (integers.sketch if self._sketch else integers.rounded)(weights, scale)
                sources[term] = self.add(c.MatrixProduct(sources[term], matrix, result=result))
                if len(sources) == 1 and scale == available:
                    return sources[0], loss
                surveys[term] = survey(np.ones(operation.size), target, target)
        result = replace(working, parts=max(self._shape(source).parts for source in sources))
        schedule = replace(schedule, surveys=tuple(surveys))
        return self._diagonals(schedule, sources, level, result), loss

    def compute(
        self,
        operation: Operation,
        choice: Choice,
        level: int,
        folds: tuple[int, ...] = (),
        conjugate: bool = False,
    ) -> None:
        self._node, layout, schedule = operation.node, choice.layout, choice.schedule
        resting, working = self.resting(layout, level), self._working(layout, level)
        index, bias = None, np.zeros(operation.size) if operation.bias is None else operation.bias
        if schedule:
            sources = [self._at_least(source, level + 1).index for source, _ in operation.terms]
            if self._stride == self._ladder.ring.slots:
                index, loss = self._scalar_terms(operation, schedule, sources, level)
                bias = bias + loss
            else:
                sources = [self.linear(source) for source in sources]
                result = working if operation.products else resting
                conjugate |= choice.takes_real_part
                index = self._diagonals(schedule, sources, level, result, folds, conjugate)
        for a, b, factor in operation.products:
            left, right = self._exactly(a, level + 1), self._exactly(b, level + 1)
            index = self.add(
                c.Multiply(left, right, factor, index, result=replace(working, parts=3))
            )
        assert index is not None
        if self._shape(index).limbs > resting.limbs:
            index = self._rescale(index, resting, self._spare(operation, resting))
        if bias.any():
            blank = np.broadcast_to(0.0, (min(layout.count, 64), layout.period))
            added = (
                c.Bias(blank, layout.ciphertext) if self._sketch else plaintexts(bias, layout, True)
            )
            self.instructions[index] = replace(self.instructions[index], bias=added)
        self.values[operation] = Value(index, level, layout)

    def compute_as(
        self,
        operation: Operation,
        layout: Layout,
        level: int,
        folds: tuple[int, ...] = (),
        conjugate: bool = False,
    ) -> None:
        """For an operation that the search over layouts has not scheduled."""
        limbs = self._ladder.rungs[level + 1].limbs
        surveys = [
            (_kept_survey if isinstance(weights, Map) else survey)(
                weights, self.values[source].layout, layout
            )
            for source, weights in operation.terms
        ]
        special = self.best_special(limbs)
        schedule = schedule_terms(surveys, self._rates, limbs, special) if surveys else None
        self.compute(operation, Choice(layout, 0, schedule), level, folds, conjugate)

    def block(self, outputs: Mapping[str, Operation]) -> c.Block:
        indices = {name: self.linear(self.values[o].index) for name, o in outputs.items()}
        return c.Block(tuple(self.instructions), indices, self._stride)
