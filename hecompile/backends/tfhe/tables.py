"""Any elementwise function of a form, as lookups in tables fitted to the sample rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from hecompile.analysis.channels import channel_range
from hecompile.backends.tfhe.builder import CircuitBuilder, Table
from hecompile.backends.tfhe.domains import Domain, DomainPlanner
from hecompile.backends.tfhe.forms import Wire, WireForm
from hecompile.circuits.tfhe.simulator import NOISE
from hecompile.common.arrays import Bounds, Floats, Indices
from hecompile.errors import ModelError

_ALARM_DEVIATIONS = 5.5
"""Where the alarm stands for a normally distributed value."""
_POINTS_IN_CELL = 8
_STEEPEST = 8
"""A cell raises the alarm if its function is this much steeper than where the sample rows lie."""
_PRIOR_ROWS = 4
"""In a table's entry, the function's mean over the cell counts as this many sample rows."""


@dataclass(frozen=True)
class Resolution:
    """How finely a circuit follows its graph. Finer ones cost more."""

    lookup_bits: int
    weight_bits: int
    coarse_lookups: int = 0
    """How many coarse lookups may go before each function."""
    staggered: float = 0
    """The share of elements that get a second table, half a cell apart: worth one more bit."""
    output_step: float = 1 / 2
    """The most that an output's unit may be, as a share of the noise that the promise allows."""
    caution: float = 1
    """How much farther out than usual the alarms stand, for values with long tails."""


class Tabulator:
    """Adds the lookups for one function after another to a circuit."""

    def __init__(self, builder: CircuitBuilder, resolution: Resolution, calibrated: bool) -> None:
        """Made-up rows say nothing of where real values lie, so nothing is fitted to them."""
        self._builder, self._resolution, self._calibrated = builder, resolution, calibrated
        self._random = np.random.default_rng(1)
        self.most_coarse = 0

    def apply(
        self,
        function: Callable[[Floats], Floats],
        form: WireForm,
        channel: Indices,
        exact: Floats | None = None,
    ) -> WireForm:
        """`function(form)`. `exact` is what the model itself has there on the sample rows."""
        exact = function(form.samples) if exact is None else exact
        seen, wanted = self.ranges(form, channel)
        planner = DomainPlanner(
            function,
            form.samples,
            seen,
            wanted,
            self._builder.cells,
            self._resolution.coarse_lookups,
        )
        bounds = self._builder.settled_bounds(form, lambda bounds: planner.domains(bounds)[0].step)
        *coarse, last = planner.domains(bounds)
        self.most_coarse = max(self.most_coarse, len(coarse))
        for domain in coarse:
            position, cells = self._locate(form, domain)
            excess = self._lookup(position, cells, domain, domain.excess)
            form = WireForm.reading(position) * domain.step + domain.start - excess

        position, cells = self._locate(form, last)
        entries = self._entries(self._cell_means(function, last, 0, seen), cells, exact)
        result = self._lookup(position, cells, last, entries)
        errors = np.nan_to_num(result.samples - exact).var(axis=0)
        worst = np.sort(np.argsort(-errors)[: round(self._resolution.staggered * form.size)])
        if not len(worst):
            return result
        domain = last.staggered(worst)
        again = (WireForm.reading(position) * last.step + last.start)[worst]
        position, cells = self._locate(again, domain)
        means = self._cell_means(function, last, 0.5, seen)[:, worst]
        entries = self._entries(means, cells, exact[:, worst])
        change = self._lookup(position, cells, domain, entries) - result[worst]
        return result + change.scattered(worst, form.size) * 0.5

    def ranges(self, form: WireForm, channel: Indices) -> tuple[Bounds, Bounds]:
        """Each channel's range on the sample rows, and the wider one that raises no alarm."""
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
        alarm = self._resolution.caution * _ALARM_DEVIATIONS / min(farthest_sample, 3.6) - 1
        return widened(0), widened(alarm)

    def _locate(self, form: WireForm, domain: Domain) -> tuple[Wire, Indices]:
        """The sum that a lookup reads, and the cell that each sample falls in."""
        position = self._builder.sum((form - domain.start) * (1 / domain.step))
        noise = NOISE * self._random.standard_normal(position.samples.shape, np.float32)
        cells = np.rint(position.samples + noise).T.clip(0, domain.cells - 1)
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

    def _lookup(self, position: Wire, cells: Indices, domain: Domain, entries: Floats) -> WireForm:
        values = np.where(domain.valid, entries, np.nan)
        if np.isnan(values).all(axis=0).any():
            raise ModelError("a function of the model has no finite value where its input lies")
        guarded = domain.guarded | np.isnan(values).any(axis=0)
        results = np.take_along_axis(values, cells, axis=0)
        samples = np.where(np.isnan(results), np.nanmean(values, axis=0), results)
        return self._builder.lookup(position, Table(values, guarded), samples)

    def _cell_means(
        self, function: Callable[[Floats], Floats], domain: Domain, shift: float, seen: Bounds
    ) -> Floats:
        """The function's mean over each cell moved by `shift` steps.

        It is NaN where the function has no value, or where one value would stand for it far worse
        than in the `seen` range, on which the accuracy is measured.
        """
        offsets = (np.arange(_POINTS_IN_CELL) + 0.5) / _POINTS_IN_CELL - 0.5 + shift
        points = (domain.centres + offsets[:, None, None] * domain.step).clip(*domain.bounds)
        values = function(points.reshape(-1, len(domain.step))).reshape(points.shape)
        finite = np.isfinite(values)
        means: Floats = np.where(finite, values, 0).sum(axis=0) / finite.sum(axis=0)

        rises = np.pad(np.nan_to_num(np.abs(np.diff(means, axis=0))), ((1, 1), (0, 0)))
        steepness = np.maximum(rises[:-1], rises[1:])
        is_seen = (seen[0] - domain.step <= domain.centres) & (
            domain.centres <= seen[1] + domain.step
        )
        usual = np.where(is_seen, steepness, 0).max(axis=0)
        limit = _STEEPEST * self._resolution.caution * np.where(usual > 0, usual, usual.max())
        return np.where(steepness > limit, np.nan, means)
