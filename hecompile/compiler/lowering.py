"""The last step: a back end makes the circuit, and its simulator is held to the tolerance."""

from dataclasses import replace

import numpy as np

from hecompile.backends.target import Lowered, Target
from hecompile.compiler.job import Job, Result
from hecompile.passes.accuracy import Accuracy
from hecompile.passes.rewrite import elements, take
from hecompile.runtime.progress import announce
from hecompile.runtime.scheme import scheme

_CHECKED_ELEMENTS = 1 << 25
_FEWEST_CHECKED_ROWS = 64
_TIGHTENINGS = 4


def lower_to_ckks(job: Job) -> Job:
    from hecompile.backends.ckks.lower import lower

    target = _target(job)
    target = replace(target, precision=min(target.precision, job.options.tolerance / 4))
    for _ in range(_TIGHTENINGS):
        lowered = lower(job.graph, target)
        accuracy = _simulated_accuracy(job, lowered)
        # The fits have had their margin, on more rows than these. The noise has had none.
        clear = job.judge.test(job.graph, accuracy.rows) if not accuracy.passes else accuracy
        if accuracy.passes or (
            accuracy.measured_excess <= 1 and accuracy.excess <= 1.1 * clear.excess
        ):
            return _finished(job, lowered, accuracy, f", precision {target.precision:.0e}")
        if clear.measured_excess > 1:
            raise _mismatch(job, clear)
        target = replace(target, precision=target.precision / np.clip(2 * accuracy.excess, 4, 64))
    raise job.refusal(f"encryption noise leaves {accuracy}", "a larger --tolerance")


def lower_to_tfhe(job: Job) -> Job:
    from hecompile.backends.tfhe.lower import lower

    target = replace(_target(job), samples=job.sample.for_fitting(job.imported))
    lowered = lower(job.graph, target, job.judge)
    accuracy = _simulated_accuracy(job, lowered)
    if accuracy.measured_excess > 1:
        raise job.refusal(f"the integer circuit has {accuracy}", "a larger --tolerance")
    return _finished(job, lowered, accuracy, "")


def _target(job: Job) -> Target:
    options, interface = job.options, job.imported.interface
    return Target(
        samples=interface.encode(job.sample.rows),
        calibrated=job.sample.calibrated,
        bounds=job.sample.bounds(job.imported),
        batch_size=options.batch_size,
        security=options.security,
        public_key=len(interface.inputs) > 1 if options.public_key is None else options.public_key,
        memory_bytes=options.memory_bytes,
    )


def _simulated_accuracy(job: Job, lowered: Lowered) -> Accuracy:
    announce("Checking the circuit against the model")
    rows = max(_FEWEST_CHECKED_ROWS, _CHECKED_ELEMENTS // elements(job.graph))
    server = scheme(lowered.backend).load_server(lowered.server)
    return job.judge.measure(server.simulate(take(job.judge.inputs, slice(rows))))


def _finished(job: Job, lowered: Lowered, accuracy: Accuracy, detail: str) -> Job:
    change = f"depth {lowered.figures.depth}{detail}; simulated, it has {accuracy}"
    return job.after(
        f"lower to {lowered.backend.upper()}", change, result=Result(lowered, accuracy)
    )


def _mismatch(job: Job, accuracy: Accuracy) -> Exception:
    return job.refusal(
        f"even without encryption the program has {accuracy}",
        "a larger --tolerance",
        "exporting the model in float32, if it rounds to a narrower type",
        "--task regression, if its outputs are not the scores of classes",
    )
