"""The start of a job: its rows, and for a tree ensemble the coarsest grid that will do."""

from hecompile.compiler.job import Job
from hecompile.compiler.options import Options
from hecompile.compiler.sample import Calibration, draw_sample, made_up_sample
from hecompile.frontend import Imported
from hecompile.frontend.trees import refinements
from hecompile.passes.rewrite import take

_GRID_SHARE = 0.5
"""How much of the tolerance a grid may use."""


def start(model: Imported, calibration: Calibration | None, options: Options) -> Job:
    coarsest, description = next(refinements(model, options.batch_size))
    sample = draw_sample(coarsest, calibration, options)
    if not description:
        return Job.start(model, sample, options)

    # A few real rows may all miss the cells that hold a threshold. Rows from all over do not.
    checks = [sample, made_up_sample(coarsest, sample.ranges)] if sample.calibrated else [sample]
    fitting = take(sample.rows, slice(sample.held_out, None)) if sample.calibrated else None
    for imported, description in refinements(model, options.batch_size, fitting):
        job = Job.start(imported, sample, options)
        job = job.after("compare on a grid", f"the client places its rows on {description}")
        judges = (Job.start(imported, rows, options).judge for rows in checks)
        if all(judge.test(imported.graph).excess <= _GRID_SHARE for judge in judges):
            break
    return job
