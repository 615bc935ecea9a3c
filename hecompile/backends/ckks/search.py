"""The cheapest plan for a network: its ring, rows to a ciphertext, layouts and chain."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import islice
from math import ceil, inf

import numpy as np

from hecompile.backends.ckks import costs
from hecompile.backends.ckks.bootstrap import placement
from hecompile.backends.ckks.bootstrap import procedure as bootstrap
from hecompile.backends.ckks.costs import Rates
from hecompile.backends.ckks.layout.choose import Choice, choose_layouts
from hecompile.backends.ckks.layout.layouts import Frame, round_up
from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.plan import Brief, Plan
from hecompile.backends.ckks.precision import modulus_chain as ladder
from hecompile.backends.ckks.precision.sensitivity import Gain
from hecompile.backends.ckks.precision.stages import Needs, assign_stages, measure_needs
from hecompile.backends.ckks.translate import Network
from hecompile.common.arrays import Indices
from hecompile.crypto.ring.modular import MAX_PRIME_BITS
from hecompile.crypto.ring.ring import MAX_MODULUS_BITS, SPARSE_DEGREE, Ring

_DRAFTS = 5
_FEWEST_RUNS = 4  # of rows; with fewer, plaintexts are short enough either way
_WIDEST = (MAX_PRIME_BITS - 3, MAX_PRIME_BITS)
_WHOLE_PIECES = (31.9, 41.9, 44.9, MAX_PRIME_BITS)  # primes that integer products cut with no waste
_LEAST_SPECIAL_BITS = 20
_FEWEST_SPECIAL = 3  # in a ring that bootstraps
_DEEP_LIMBS = 10  # a guess at an operation's limbs there


class Search:
    def __init__(
        self, brief: Brief, network: Network, gains: Mapping[Operation, Gain], headroom: float
    ) -> None:
        """`headroom` is the bits that the last modulus needs above its scale."""
        self._brief, self._network, self._gains, self._headroom = brief, network, gains, headroom
        self._stages = assign_stages(network.operations)
        self._depth = max(self._stages.values())
        self._layouts = cache(self._choose_layouts)

    def _limbs(self, stage: int, deep: bool) -> int:
        return _DEEP_LIMBS if deep else 2 + ceil(0.7 * (self._depth - stage))

    def _choose_layouts(self, frame: Frame, deep: bool) -> dict[Operation, Choice]:
        guess = Rates(Ring(2 * frame.slots, (2**36,) * self._limbs(0, deep), (2**48,) * 3))
        limbs = {operation: self._limbs(stage, deep) for operation, stage in self._stages.items()}
        return choose_layouts(self._network, guess, frame, limbs)

    def _needs(self, frame: Frame, deep: bool, margin: float) -> Needs:
        choices, public_key = self._layouts(frame, deep), self._brief.public_key
        # Noise in a packed row's few slots does not even out, and its bits cost less.
        margin += 1.0 * (frame.features > 1)
        sizes = (2 * frame.slots, frame.stride)
        needs = measure_needs(self._stages, self._gains, choices, *sizes, public_key, margin)
        for index, stage in enumerate(needs.stages):
            stage.limb_seconds /= self._limbs(index, deep)
        return needs

    def leveled(self, frame: Frame, limit: int, margin: float) -> Iterator[Plan]:
        needs, choices = self._needs(frame, False, margin), self._layouts(frame, False)
        degree = 2 * frame.slots
        # Without rotations, keys are switched only at large scales, where their noise is slight.
        is_scalar = frame.features == 1
        slack = 12 if is_scalar else -1
        for widest in _WHOLE_PIECES if is_scalar else _WIDEST:
            drafts = ladder.drafts(
                needs.stages, degree, widest, self._headroom, limit - _LEAST_SPECIAL_BITS
            )
            ladders = (ladder.realize(d, needs.stages, degree, limit, slack) for d in drafts)
            for found in islice(filter(None, ladders), _DRAFTS):
                levels = range(self._depth, -1, -1)
                yield Plan(
                    self._brief, self._network, frame, choices, self._stages, needs, found, levels
                )

    def _refreshes(self, frame: Frame) -> Iterator[tuple[int, Indices, bool]]:
        """The features that a bootstrap holds, how many each cut takes, and whether in bundles."""
        layouts = {o: choice.layout for o, choice in self._layouts(frame, True).items()}
        widest = max(layout.period for operation, layout in layouts.items() if operation.sources)
        alone = placement.crossing(self._stages, {o: each.count for o, each in layouts.items()})
        yield widest, alone, False
        widths = {o: layout.count * layout.period for o, layout in layouts.items()}
        crossing = placement.crossing(self._stages, widths)
        capacity = min(round_up(max(widest, int(np.median(crossing)))), frame.features)
        bundled = -(-crossing // capacity)
        if 2 * bundled.sum() <= alone.sum():
            yield capacity, bundled, True

    def bootstrapped(self, frame: Frame, limit: int, margin: float) -> Iterator[Plan]:
        needs, choices = self._needs(frame, True, margin), self._layouts(frame, True)
        shared = (self._brief, self._network, frame, choices, self._stages, needs)
        degree = 2 * frame.slots
        floors = [(stage.rescaled_floor, *stage.weights.values()) for stage in needs.stages]
        bits = min(max(30, *(max(sizes) for sizes in floors)), bootstrap.PRIME_BITS - 5)
        for capacity, crossings, in_bundles in self._refreshes(frame):
            slots, found = bootstrap.slots_for(capacity * frame.rows), []
            for count in range(1 + 2 * in_bundles, self._depth):
                refresher = bootstrap.Bootstrapper(degree, slots, count, bits, limit)
                if len(refresher.ring.special) < _FEWEST_SPECIAL:
                    break
                rates = Rates(refresher.ring)
                one = costs.price_block(rates, refresher.emit(rates, sketch=True).block, degree)[0]
                limbs = [rung.limbs for rung in refresher.ladder.rungs]
                usable = limbs[1:-1] if in_bundles else limbs
                seconds, levels = placement.place(needs.stages, crossings, usable, one.seconds)
                found.append((seconds, [level + in_bundles for level in levels], refresher))
            for _, levels, refresher in sorted(found, key=lambda option: option[0])[:3]:
                yield Plan(*shared, refresher.ladder, levels, refresher, capacity * in_bundles)

    def _fits(self, plan: Plan) -> bool:
        return plan.sketch.least_memory_bytes <= self._brief.memory_bytes

    def rank(self, plan: Plan) -> tuple[float, float]:
        return (0 if self._fits(plan) else plan.sketch.least_memory_bytes, plan.sketch.cost)

    def _best_of(self, frame: Frame, margin: float, deep: bool) -> Plan | None:
        limit = MAX_MODULUS_BITS[self._brief.security][2 * frame.slots]
        plans = self.bootstrapped if deep else self.leveled
        return min(plans(frame, limit, margin), key=self.rank, default=None)

    def _packed(self, frame: Frame, margin: float, deep: bool) -> Iterator[Plan]:
        """With ever fewer rows to a ciphertext, for as long as that helps."""
        previous = None
        while frame.rows >= (_FEWEST_RUNS if frame.in_runs else 1):
            plan = self._best_of(frame, margin, deep)
            if plan is None or (previous and self.rank(previous) <= min(self.rank(plan), (0, inf))):
                return
            yield (previous := plan)
            divisor = 2 if self._fits(plan) or frame.rows < 4 else 4
            frame = replace(frame, rows=frame.rows // divisor)

    def _best_for_ring(self, degree: int, margin: float, deep: bool) -> Plan | None:
        slots, plans = degree // 2, []
        if not deep:
            # A row to a slot needs the fewest bits, and is quick to plan.
            scalar = self._best_of(Frame(slots, slots), margin, deep)
            if scalar is None or (self._fits(scalar) and self._brief.batch_size >= slots):
                return scalar
            plans.append(scalar)
        rows = min(round_up(self._brief.batch_size), slots // 2)
        for in_runs in (False, True):
            plans += self._packed(Frame(slots, rows, in_runs), margin, deep)
        return min(plans, key=self.rank, default=None)

    def best(self, margin: float) -> Plan | None:
        found: list[Plan] = []
        for degree in MAX_MODULUS_BITS[self._brief.security]:
            deep = degree == SPARSE_DEGREE and self._brief.security == 128
            plans = [self._best_for_ring(degree, margin, False)]
            plans += [self._best_for_ring(degree, margin, True)] if deep else []
            best = min(filter(None, plans), key=self.rank, default=None)
            if best and found and self.rank(best) >= self.rank(found[-1]):
                break
            found += [best] if best else []
            # A larger ring helps only if this one had no room to pack few rows.
            if (
                best
                and self._fits(best)
                and best.frame.rows <= 2 * round_up(self._brief.batch_size)
            ):
                break
        return found[-1] if found else None
