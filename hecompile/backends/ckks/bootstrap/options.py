"""The ways to bootstrap a network: the levels between cuts, in bundles or not, once or twice."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf, sqrt

import numpy as np

from hecompile.backends.ckks.bootstrap import placement, procedure
from hecompile.backends.ckks.bootstrap.procedure import Bootstrapper
from hecompile.backends.ckks.emit.levels import SECOND_PASS_GAIN
from hecompile.backends.ckks.layout.layouts import Frame, Layout, round_up
from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.precision.sensitivity import Gain
from hecompile.backends.ckks.precision.stages import Stage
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
    stages: Mapping[Operation, int], gains: Mapping[Operation, Gain], degree: int
) -> Floats:
    """What each cut would add to the outputs' variance, in allowances."""
    noise, distortion = procedure.noise_size(degree), procedure.DISTORTION
    each = {
        o: (max(g.value, g.least) * noise) ** 2 + (max(g.cube, g.least) * distortion) ** 2
        for o, g in gains.items()
    }
    return placement.crossing(stages, each)


def options(
    stages: Mapping[Operation, int],
    required: Sequence[Stage],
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
    variances = _variances(stages, gains, 2 * frame.slots)
    too_wide = {o: float(o in bounds and not bounds[o].max() <= procedure.WIDEST) for o in stages}
    barred = np.where(placement.crossing(stages, too_wide) > 0, inf, 0)
    for capacity, counts, in_bundles in _groupings(stages, layouts, frame):
        found = []
        for bootstrapper in bootstrappers(procedure.slots_for(capacity * frame.rows)):
            limbs = [level.limbs for level in bootstrapper.chain.levels]
            is_tight = sqrt(variances.sum()) > budget
            for iterates in (False, True)[: 1 + is_tight]:
                # Bundling and iterating each cost a level before the bootstrap, and one after.
                lost = in_bundles + iterates
                if len(usable := limbs[lost : len(limbs) - lost]) < 2:
                    continue
                seconds = counts * (1 + iterates) * bootstrapper.price.seconds + barred
                errors = variances / SECOND_PASS_GAIN ** (2 * iterates)
                if where := placement.place(required, usable, seconds, errors, budget):
                    levels, bundle = [level + lost for level in where.levels], capacity * in_bundles
                    found.append(
                        Bootstrapping(
                            bootstrapper, levels, bundle, iterates, where.seconds, where.error
                        )
                    )
        yield from sorted(found, key=lambda way: (max(way.error, budget), way.seconds))[:_KEPT]
