"""The ways to bootstrap a network: the levels between cuts, in bundles or not, once or twice."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from hecompile.backends.ckks.bootstrap import placement, procedure
from hecompile.backends.ckks.bootstrap.procedure import Bootstrapper
from hecompile.backends.ckks.emit.levels import SECOND_PASS_GAIN
from hecompile.backends.ckks.layout.layouts import Frame, Layout, round_up
from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.precision.sensitivity import Gain
from hecompile.backends.ckks.precision.stages import RequiredScales
from hecompile.common.arrays import Floats

_KEPT = 3  # of each kind, to be priced in full


@dataclass(frozen=True)
class Bootstrapping:
    """How a plan bootstraps."""

    bootstrapper: Bootstrapper
    levels: Sequence[int]
    """Of each stage."""
    bundle_capacity: int
    """The features that values may share a bootstrap in, or 0 if they do not."""
    iterates: bool
    """Whether a second pass corrects each bootstrap's error."""
    seconds: float
    error: float
    """An estimate of what the bootstraps add, in allowances."""


def _groupings(
    stages: Mapping[Operation, int], layouts: Mapping[Operation, Layout], frame: Frame
) -> Iterator[tuple[int, Floats, bool]]:
    """The features that a bootstrap holds, how many each cut takes, and whether in bundles."""
    widest = max(layout.period for operation, layout in layouts.items() if operation.sources)
    alone = placement.crossing(stages, {o: layout.count for o, layout in layouts.items()})
    yield widest, alone, False
    widths = placement.crossing(
        stages, {o: each.count * each.period for o, each in layouts.items()}
    )
    capacity = min(round_up(max(widest, int(np.median(widths)))), frame.features)
    bundled = np.ceil(widths / capacity)
    if 2 * bundled.sum() <= alone.sum():
        yield capacity, bundled, True


def _variances(
    stages: Mapping[Operation, int],
    scales: RequiredScales,
    gains: Mapping[Operation, Gain],
    degree: int,
    wrap: float,
) -> Floats:
    """What each cut would add to the outputs' variance, in allowances."""
    noise, distortion = procedure.noise_size(degree, wrap), procedure.distortion(wrap)
    each = {
        o: (scales.noise_gains[o] * noise) ** 2 + (max(g.cube, g.least) * distortion) ** 2
        for o, g in gains.items()
    }
    return placement.crossing(stages, each)


def options(
    stages: Mapping[Operation, int],
    scales: RequiredScales,
    layouts: Mapping[Operation, Layout],
    gains: Mapping[Operation, Gain],
    bounds: Mapping[Operation, Floats],
    frame: Frame,
    bootstrappers: Callable[[int], Iterable[Bootstrapper]],
    budget: float,
) -> Iterator[Bootstrapping]:
    """The most promising ways, from the `bootstrappers` for each number of slots.

    No value is bootstrapped whose proven `bounds` are too wide for it.
    """
    variances = {
        wrap: _variances(stages, scales, gains, 2 * frame.slots, wrap) for wrap in procedure.WRAPS
    }
    may_need_two_passes = min(each.sum() for each in variances.values()) > budget**2
    too_wide = {o: float(o in bounds and not bounds[o].max() <= procedure.WIDEST) for o in stages}
    barred = np.where(placement.crossing(stages, too_wide) > 0, inf, 0)

    def ways(
        bootstrapper: Bootstrapper, counts: Floats, bundle: int, iterates: bool
    ) -> Iterator[Bootstrapping]:
        # Bundling and iterating each cost a level before the bootstrap, and one after.
        lost, levels = bool(bundle) + iterates, bootstrapper.chain.levels
        limbs = [level.limbs for level in levels[lost : len(levels) - lost]]
        seconds = counts * (1 + iterates) * bootstrapper.price.seconds + barred
        for wrap, errors in variances.items() if len(limbs) > 1 else ():
            errors = errors / SECOND_PASS_GAIN ** (2 * iterates)
            if where := placement.place(scales.stages, limbs, seconds, errors, budget):
                placed = [level + lost for level in where.levels]
                yield Bootstrapping(
                    bootstrapper.with_wrap(wrap),
                    placed,
                    bundle,
                    iterates,
                    where.seconds,
                    where.error,
                )

    def merit(way: Bootstrapping) -> tuple[float, float, float]:
        return max(way.error, budget), round(way.seconds, 6), way.error

    for capacity, counts, in_bundles in _groupings(stages, layouts, frame):
        found = (
            min(
                ways(bootstrapper, counts, capacity * in_bundles, iterates), key=merit, default=None
            )
            for bootstrapper in bootstrappers(procedure.slots_for(capacity * frame.rows))
            for iterates in (False, True)[: 1 + may_need_two_passes]
        )
        yield from sorted(filter(None, found), key=merit)[:_KEPT]
