"""Where a table's few cells go.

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
_STRETCHES = np.linspace(1, 1.5, 6)
_FLAT_POINTS = 129


@dataclass(frozen=True, eq=False)
class Window:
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

    def staggered(self, elements: Indices) -> "Window":
        """For some of the elements, the same cells moved by half a step."""
        start, step, *edges = (
            array[elements] for array in (self.start, self.step, *self.bounds, *self.wanted)
        )
        return Window(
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
class Planner:
    function: Callable[[Floats], Floats]
    samples: Floats
    usual: Bounds
    """Beyond this range the function is held at its last value, until the alarm is raised."""
    wanted: Bounds
    cells: int
    most_coarse: int

    def windows(self, bounds: Bounds) -> list[Window]:
        """The coarse windows and then the function's own. Each step divides the one before."""
        wanted = np.clip(self.wanted[0], *bounds), np.clip(self.wanted[1], *bounds)
        chosen = [self._window(bounds, wanted, None)]
        while len(chosen) <= self.most_coarse:
            coarse = self._coarse(chosen[-1], is_first=len(chosen) == 1)
            following = self._window(*coarse.narrowed(), coarse.step)
            if np.log(chosen[-1].step / following.step).mean() < np.log(_LEAST_GAIN):
                break
            chosen[-1:] = coarse, following
        return chosen

    def _window(self, bounds: Bounds, wanted: Bounds, before: Floats | None) -> Window:
        step, covering = self._least_step(bounds, wanted), self._least_step(bounds, bounds)
        step = np.where(covering <= _COVERING_LOSS * step, covering, step)
        if before is not None:
            step = before / np.maximum(1, np.floor(before / step + 1e-9))
        return self._placed(bounds, wanted, step)

    def _coarse(self, window: Window, is_first: bool) -> Window:
        start, end, depth = self._flat_ends(window)

        def with_step(step: Floats) -> Window:
            kept = (
                np.maximum(start - depth * step, self.usual[0]),
                np.minimum(end + depth * step, self.usual[1]),
            )
            return self._placed(window.bounds, window.wanted, step, kept)

        if not is_first:
            return with_step(window.step)
        # Wider cells may divide more evenly into the next ones.
        options = [with_step(window.step * stretch) for stretch in _STRETCHES]
        following = [self._window(*option.narrowed(), option.step).step for option in options]
        return with_step(window.step * _STRETCHES[np.argmin(following, axis=0)])

    def _least_step(self, bounds: Bounds, wanted: Bounds) -> Floats:
        (low, high), (start, end), cells = bounds, wanted, self.cells
        # No value may reach the next repeat of a valid cell.
        farthest = np.maximum(high - start, end - low)
        return np.maximum((end - start) / (cells - 1), farthest / (2 * cells - 1 - _USUAL_MOVE))

    def _placed(
        self, bounds: Bounds, wanted: Bounds, step: Floats, kept: Bounds | None = None
    ) -> Window:
        (low, high), (start, end), cells = bounds, wanted, self.cells
        length = (cells - 1) * step
        first = (start + end - length) / 2
        covers = length * (1 + 1e-9) >= high - low
        return Window(np.where(covers, low, first), step, cells, bounds, wanted, kept)

    def _flat_ends(self, window: Window) -> tuple[Floats, Floats, Floats]:
        """Where the function starts and ends to vary, and how many cells to keep beyond that."""
        low, high = window.centres[[0, -1]] + np.array([[-1], [1]]) * window.step
        low, high = np.maximum(low, window.bounds[0]), np.minimum(high, window.bounds[1])
        seen = self.samples[:_FLAT_POINTS]
        points = np.sort(np.vstack([np.linspace(low, high, _FLAT_POINTS), seen.clip(low, high)]), 0)
        values = self.function(points)
        negligible = np.ptp(values, axis=0) / (16 * self.cells)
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
