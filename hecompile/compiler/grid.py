"""The start of a job: its rows, and for a tree ensemble the coarsest grid that will do."""

from hecompile.compiler.calibration import Calibration
from hecompile.compiler.job import Job
from hecompile.compiler.options import Options
from hecompile.compiler.sample import draw_sample, made_up_sample
from hecompile.frontend import Imported
from hecompile.frontend.trees import refinements
from hecompile.ir.rewrite import take

_GRID_SHARE, _MADE_UP_SHARE = 0.5, 1.5
"""How much of the tolerance a grid may use. Made-up rows crowd its thresholds more."""


def start(model: Imported, calibration: Calibration | None, options: Options) -> Job:
    coarsest, description = next(refinements(model, options.batch_size))
    sample = draw_sample(coarsest, calibration, options)
    if not description:
        return Job.start(model, sample, options)

    # A few real rows may all miss the cells that hold a threshold. Rows from all over do not.
    checks = [(sample, _GRID_SHARE)]
    if sample.calibrated:
        checks.append((made_up_sample(coarsest, sample.ranges), _MADE_UP_SHARE))
    fitting = take(sample.rows, slice(sample.held_out, None)) if sample.calibrated else None
    best: tuple[float, Job] | None = None
    for imported, description in refinements(model, options.batch_size, fitting):
        jobs = [Job.start(imported, rows, options) for rows, _ in checks]
        excess = max(
            job.judge.test(job.graph).excess / share
            for job, (_, share) in zip(jobs, checks, strict=True)
        )
        if best is None or excess <= 1 or excess < 0.9 * best[0]:
            change = f"the client places its rows on {description}"
            best = excess, jobs[0].after("compare on a grid", change)
        if excess <= 1:
            break
    assert best
    return best[1]
