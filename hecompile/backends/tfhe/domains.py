"""The domain of a table: which stretch of a value's range its few cells cover.

A sum's proven bounds are several times wider than what ordinary rows reach, so a table over them
would waste most of its cells. But a value up to one table's length outside the table comes out
negated, which raises the alarm, so the table need cover only a third of the bounds. Where that is
not enough, coarse lookups go first. They raise the alarm for values far outside, and where the
function is flat they subtract the part of a value that makes no difference.

Rounding and noise together move a value by less than one cell, except in a failed lookup.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hecompile.common.arrays import Bounds, Floats, Indices

_LEAST_GAIN = 1.3
"""How much finer the cells must become to be worth a coarse lookup."""
_COVERING_LOSS = 1.15
"""How much coarser the cells may become so that no alarm is needed."""
_USUAL_MOVE = 0.75
"""In cells, how far rounding and noise move all but a few values in a million."""
_FINEST_STEP = 2.0**-40
"""As a share of a value. Finer cells would be lost in the rounding of float64."""
_STRETCHES = np.linspace(1, 1.5, 6)
_FLAT_POINTS, _SEEN_POINTS = 129, 17


@dataclass(frozen=True, eq=False)
class Domain:
    """For each element, cells centred on `start + step * k`. Arrays by cell are `[cells, size]`."""

    start: Floats
    step: Floats
    cells: int
    bounds: Bounds
    wanted: Bounds
    """The range that ordinary rows stay in."""
    kept: Bounds | None = None
    """A coarse lookup moves the cells beyond this range to its ends."""

    @cached_property
    def centres(self) -> Floats:
        return self.start + self.step * np.arange(self.cells)[:, None]

    @cached_property
    def guarded(self) -> Any:
        """The elements that may leave the table."""
        slack = 1e-9 * self.step
        return (self.bounds[0] < self.start - slack) | (self.bounds[1] > self.centres[-1] + slack)

    @cached_property
    def valid(self) -> Any:
        """The cells that raise no alarm."""
        low, high = self.wanted
        reach = (high - low) / 2 + _USUAL_MOVE * self.step
        return (np.abs(self.centres - (low + high) / 2) <= reach) | ~self.guarded

    @cached_property
    def excess(self) -> Floats:
        """What a coarse lookup subtracts in each cell."""
        return self.centres - (self.centres.clip(*self.kept) if self.kept else self.centres)

    def staggered(self, elements: Indices) -> "Domain":
        """This domain moved by half a step, for some of its elements."""
        start, step, *edges = (
            array[elements] for array in (self.start, self.step, *self.bounds, *self.wanted)
        )
        return Domain(
            start + step / 2, step, self.cells, (edges[0], edges[1]), (edges[2], edges[3])
        )

    def narrowed(self) -> tuple[Bounds, Bounds]:
        """The bounds and the wanted range that a coarse lookup leaves."""
        moved = self.centres - self.excess

        def reached(interval: Bounds, move: float, cells: Any) -> Bounds:
            low = np.maximum(interval[0], self.centres - move * self.step)
            high = np.minimum(interval[1], self.centres + move * self.step)
            cells = cells & (low <= high)
            return (
                np.where(cells, moved + (low - self.centres), np.inf).min(axis=0),
                np.where(cells, moved + (high - self.centres), -np.inf).max(axis=0),
            )

        return reached(self.bounds, 1, self.valid), reached(self.wanted, _USUAL_MOVE, self.valid)


@dataclass(frozen=True)
class DomainPlanner:
    """Places the tables of one function, as finely as its argument's bounds allow."""

    function: Callable[[Floats], Floats]
    samples: Floats
    seen: Bounds
    """The range of each element's channel on the sample rows."""
    wanted: Bounds
    """The range in which no value may raise the alarm."""
    cells: int
    most_coarse: int

    def domains(self, bounds: Bounds) -> list[Domain]:
        """The coarse domains and then the function's own. Each step divides the one before."""
        wanted = np.clip(self.wanted[0], *bounds), np.clip(self.wanted[1], *bounds)
        chosen = [self._domain(bounds, wanted, None)]
        while len(chosen) <= self.most_coarse:
            coarse = self._coarse(chosen[-1], is_first=len(chosen) == 1)
            following = self._domain(*coarse.narrowed(), coarse.step)
            if np.log(chosen[-1].step / following.step).mean() < np.log(_LEAST_GAIN):
                break
            chosen[-1:] = coarse, following
        return chosen

    def _domain(self, bounds: Bounds, wanted: Bounds, before: Floats | None) -> Domain:
        step, covering = self._least_step(bounds, wanted), self._least_step(bounds, bounds)
        step = np.where(covering <= _COVERING_LOSS * step, covering, step)
        if before is not None:
            step = before / np.maximum(1, np.floor(before / step + 1e-9))
        return self._placed(bounds, wanted, step)

    def _coarse(self, domain: Domain, is_first: bool) -> Domain:
        start, end, depth = self._flat_ends(domain)

        def with_step(step: Floats) -> Domain:
            kept = start - depth * step, end + depth * step
            return self._placed(domain.bounds, domain.wanted, step, kept)

        if not is_first:
            return with_step(domain.step)
        # Wider cells may divide more evenly into the next ones.
        options = [with_step(domain.step * stretch) for stretch in _STRETCHES]
        following = [self._domain(*option.narrowed(), option.step).step for option in options]
        return with_step(domain.step * _STRETCHES[np.argmin(following, axis=0)])

    def _least_step(self, bounds: Bounds, wanted: Bounds) -> Floats:
        (low, high), (start, end), cells = bounds, wanted, self.cells
        # No value may reach the next repeat of a valid cell.
        farthest = np.maximum(high - start, end - low)
        step = np.maximum((end - start) / (cells - 1), farthest / (2 * cells - 1 - _USUAL_MOVE))
        return np.asarray(np.maximum(step, _FINEST_STEP * np.maximum(np.abs(low), np.abs(high))))

    def _placed(
        self, bounds: Bounds, wanted: Bounds, step: Floats, kept: Bounds | None = None
    ) -> Domain:
        (low, high), (start, end), cells = bounds, wanted, self.cells
        length = (cells - 1) * step
        first = (start + end - length) / 2
        covers = length * (1 + 1e-9) >= high - low
        return Domain(np.where(covers, low, first), step, cells, bounds, wanted, kept)

    def _flat_ends(self, domain: Domain) -> tuple[Floats, Floats, Floats]:
        """Where the function starts and ends to vary, and how many cells to keep beyond that."""
        low, high = domain.centres[[0, -1]] + np.array([[-1], [1]]) * domain.step
        low, high = np.maximum(low, domain.bounds[0]), np.minimum(high, domain.bounds[1])
        rows = self.samples[:_FLAT_POINTS]
        points = np.sort(np.vstack([np.linspace(low, high, _FLAT_POINTS), rows.clip(low, high)]), 0)
        values = self.function(points)
        # A function that soars outside the sample rows' range is not flat within it by comparison.
        usual = np.ptp(self.function(np.linspace(*self.seen, _SEEN_POINTS)), axis=0)
        variation = np.fmin(np.ptp(values, axis=0), np.where(usual > 0, usual, np.inf))
        negligible = variation / (16 * self.cells)
        rises = ~(np.abs(values - values[0]) <= negligible)
        falls = ~(np.abs(values - values[-1]) <= negligible)
        first = np.maximum(rises.argmax(axis=0) - 1, 0)
        last = len(points) - np.maximum(falls[::-1].argmax(axis=0), 1)
        elements = np.arange(len(low))
        start = np.where(rises.any(axis=0), points[first, elements], (low + high) / 2)
        end = np.where(rises.any(axis=0), np.maximum(start, points[last, elements]), start)
        # Noise may carry a moved value a little past a gentle bend, but never past a jump.
        jumps = np.abs(np.diff(values, axis=0)).max(axis=0) > np.ptp(values, axis=0) / 4
        return start, end, np.where(jumps, 1.0, 0.55)
