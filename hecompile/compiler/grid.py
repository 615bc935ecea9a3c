"""The start of a job: its rows, and the digits in which a client sends features for trees."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hecompile.common.resources import total_memory
from hecompile.compiler.calibration import Calibration
from hecompile.compiler.job import Job
from hecompile.compiler.options import Options
from hecompile.compiler.sample import Sample, draw_sample, made_up_sample
from hecompile.frontend import Imported
from hecompile.frontend.trees.grid import Grid
from hecompile.frontend.trees.rewrite import Trees, with_products
from hecompile.ir.rewrite import elements, take

_GRIDS = (Grid(16, 2), Grid(32, 2), Grid(64, 2), Grid(32, 3), Grid(64, 3))
_MOST_FLAGS = 1 << 14
"""While a batch takes no more flags than this, a cell's number goes as one digit."""
_GRID_SHARE, _MADE_UP_SHARE = 0.4, 1.5
"""How much of the tolerance a grid may use. Made-up rows crowd its thresholds more."""
_LARGE_BATCH = 64
_BYTES_PER_RULE = 1 << 21
"""About what a rule takes while each value has a ciphertext of its own."""
_MOST_LOOKUPS = 4096
"""With more rules than this, TFHE is no way out."""
_MADE_UP_ELEMENTS, _FEWEST_ROWS = 1 << 29, 256


def start(model: Imported, calibration: Calibration | None, options: Options) -> Job:
    if (trees := Trees.of(model)) is None:
        model = with_products(model)
        return Job.start(model, draw_sample(model, calibration, options), options)
    count = trees.rules.count
    may_look_up = options.backend == "auto" and not trees.are_alone and count <= _MOST_LOOKUPS
    of_bits = options.backend == "tfhe" or may_look_up
    fits = count * _BYTES_PER_RULE <= (options.memory_bytes or total_memory() // 2)
    if of_bits or (options.batch_size >= _LARGE_BATCH and fits):
        return _unpacked(trees, calibration, options, of_bits)
    packed = trees.packed(options.batch_size)
    if calibration is not None:
        return _exact(packed, draw_sample(packed, calibration, options), options)
    # Only a grid knows where the thresholds are, which is where made-up rows should be.
    sample = draw_sample(trees.unpacked(_GRIDS[0], False), None, options)
    rows = max(_FEWEST_ROWS, _MADE_UP_ELEMENTS // elements(packed.graph))
    return _exact(packed, replace(sample, rows=take(sample.rows, slice(rows))), options)


def _exact(imported: Imported, sample: Sample, options: Options) -> Job:
    change = "the client sends every bit of the features that are compared, so no row is misplaced"
    return Job.start(imported, sample, options).after("compare exactly", change)


def _unpacked(
    trees: Trees, calibration: Calibration | None, options: Options, of_bits: bool
) -> Job:
    """On the coarsest grid that hardly touches the tolerance, or else exactly."""
    coarsest = trees.unpacked(_GRIDS[0], of_bits)
    sample = draw_sample(coarsest, calibration, options)
    # A few real rows may all miss the cells that hold a threshold. Rows from all over do not.
    checks = [(sample, _GRID_SHARE)]
    if sample.calibrated:
        checks.append(
            (made_up_sample(coarsest, sample.ranges, options.memory_bytes), _MADE_UP_SHARE)
        )
    fitting = take(sample.rows, slice(sample.held_out, None)) if sample.calibrated else None
    exact = trees.unpacked(None, of_bits)
    for grid in _grids(trees, options.batch_size):
        imported, jobs = trees.unpacked(grid, of_bits, fitting), []
        for rows, share in checks:
            jobs.append(job := Job.start(imported, rows, options, exact))
            if job.judge.measure(job.judge.exact).excess > share:
                break
        else:
            change = f"the client places its rows on {grid.levels:,} levels a feature"
            return jobs[0].after("compare on a grid", change)
    return _exact(exact, sample, options)


def _grids(trees: Trees, batch_size: int) -> Iterator[Grid]:
    """None for float64, whose ties a grid of float32 would decide by chance."""
    columns = len(np.unique(trees.rules.thresholds.columns))
    for grid in _GRIDS if columns and trees.rules.dtype == "float32" else ():
        yield Grid(grid.levels, 1) if grid.levels * columns * batch_size <= _MOST_FLAGS else grid
