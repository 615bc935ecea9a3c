"""Any elementwise function of a form, as lookups in tables fitted to the sample rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from hecompile.analysis.channels import channel_range
from hecompile.backends.tfhe.builder import Builder, Table
from hecompile.backends.tfhe.forms import Form, Wire
from hecompile.backends.tfhe.windows import Planner, Window
from hecompile.circuits.tfhe.simulator import NOISE
from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.errors import ModelError
from hecompile.ir.factors import Gather

_ALARM_DEVIATIONS = 5.5
"""Where the alarm stands for a normally distributed value."""
_POINTS_IN_CELL = 8
_PRIOR_ROWS = 4
"""In a table's entry, the function's mean over the cell counts as this many sample rows."""


@dataclass(frozen=True)
class Widths:
    lookup_bits: int
    weight_bits: int
    coarse_lookups: int = 0
    """How many coarse lookups may go before each function."""
    staggered: float = 0
    """The share of elements that get a second table, half a cell apart: worth one more bit."""
    caution: float = 1
    """How much farther out than usual the alarms stand, for values with long tails."""


class Tabulator:
    def __init__(self, builder: Builder, widths: Widths, calibrated: bool) -> None:
        """Made-up rows say nothing of where real values lie, so nothing is fitted to them."""
        self._builder, self._widths, self._calibrated = builder, widths, calibrated
        self._random = np.random.default_rng(1)
        self.most_coarse = 0

    def apply(
        self,
        function: Callable[[Floats], Floats],
        form: Form,
        channel: Indices,
        exact: Floats | None = None,
    ) -> Form:
        """`exact` is what the model itself has here on the sample rows."""
        exact = function(form.samples) if exact is None else exact
        ranges = self.ranges(form, channel)
        planner = Planner(
            function, form.samples, *ranges, self._builder.cells, self._widths.coarse_lookups
        )
        bounds = self._builder.settled_bounds(form, lambda bounds: planner.windows(bounds)[0].step)
        *coarse, last = planner.windows(bounds)
        self.most_coarse = max(self.most_coarse, len(coarse))
        for window in coarse:
            position, cells = self._locate(form, window)
            excess = self._lookup(position, cells, window, window.excess)
            form = Form.of(position) * window.step + window.start - excess

        position, cells = self._locate(form, last)
        entries = self._entries(_cell_means(planner, last, 0), cells, exact)
        result = self._lookup(position, cells, last, entries)
        errors = np.nan_to_num(result.samples - exact).var(axis=0)
        worst = np.sort(np.argsort(-errors)[: round(self._widths.staggered * form.size)])
        if not len(worst):
            return result
        window = last.staggered(worst)
        again = (Form.of(position) * last.step + last.start)[worst]
        position, cells = self._locate(again, window)
        entries = self._entries(_cell_means(planner, last, 0.5)[:, worst], cells, exact[:, worst])
        change = self._lookup(position, cells, window, entries) - result[worst]
        return result + change.mapped(Gather.select(worst, form.size).weight.T) * 0.5

    def ranges(self, form: Form, channel: Indices) -> tuple[Bounds, Bounds]:
        """Each channel's usual range, and the wider one outside which the alarm is raised."""
        proven = form.bounds()
        if not self._calibrated:
            return proven, proven
        low, high = (bound[channel] for bound in channel_range(form.samples, channel))
        varies = high - low > 1e-9 * (proven[1] - proven[0])

        def widened(share: float) -> Bounds:
            margin = (high - low) * share / 2
            start, end = np.where(varies, [low - margin, high + margin], proven)
            return start, end

        farthest_sample = special.ndtri(1 - 0.6 / max(len(form.samples), 4))
        alarm = self._widths.caution * _ALARM_DEVIATIONS / min(farthest_sample, 3.6) - 1
        # The finer the cells, the more it pays to follow the function beyond the sample rows.
        followed = np.clip((self._widths.lookup_bits - 4) / 4, 0, 1)
        return widened(alarm * followed), widened(alarm)

    def _locate(self, form: Form, window: Window) -> tuple[Wire, Indices]:
        """The sum that a lookup reads, and the cell that each sample falls in."""
        position = self._builder.sum((form - window.start) * (1 / window.step))
        noise = NOISE * self._random.standard_normal(position.samples.shape, np.float32)
        cells = np.rint(position.samples + noise).T.clip(0, window.cells - 1)
        return position, cells.astype(np.int64)

    def _entries(self, means: Floats, cells: Indices, exact: Floats) -> Floats:
        """The mean of the model's own values in each cell, which makes up for earlier errors."""
        if not self._calibrated:
            return means
        known = np.isfinite(exact)
        slots = (cells * cells.shape[1] + np.arange(cells.shape[1]))[known]
        total = np.bincount(slots, exact[known], means.size).reshape(means.shape)
        count = np.bincount(slots, minlength=means.size).reshape(means.shape)
        prior = np.where(np.isnan(means), 0, _PRIOR_ROWS)
        return np.asarray((total + prior * np.nan_to_num(means)) / (count + prior))

    def _lookup(self, position: Wire, cells: Indices, window: Window, entries: Floats) -> Form:
        values = np.where(window.valid, entries, np.nan)
        if np.isnan(values).all(axis=0).any():
            raise ModelError("a function of the model has no finite value where its input lies")
        guarded = window.guarded | np.isnan(values).any(axis=0)
        results = np.take_along_axis(values, cells, axis=0)
        samples = np.where(np.isnan(results), np.nanmean(values, axis=0), results)
        return self._builder.lookup(position, Table(values, guarded), samples)


def _cell_means(planner: Planner, window: Window, shift: float) -> Floats:
    """The function's mean over each cell moved by `shift` steps; NaN where it has no value."""
    offsets = (np.arange(_POINTS_IN_CELL) + 0.5) / _POINTS_IN_CELL - 0.5 + shift
    points = window.centres + offsets[:, None, None] * window.step
    points = points.clip(*window.bounds).clip(*planner.usual)
    values = planner.function(points.reshape(-1, len(window.step))).reshape(points.shape)
    finite = np.isfinite(values)
    return np.asarray(np.where(finite, values, 0).sum(axis=0) / finite.sum(axis=0))
