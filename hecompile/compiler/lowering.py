"""The last step: a back end makes the circuit, and its simulator is held to the tolerance."""

from dataclasses import replace

import numpy as np

from hecompile.backends.target import Lowered, Target
from hecompile.common.arrays import Values
from hecompile.common.progress import announce
from hecompile.compiler.job import Job, Result
from hecompile.ir.interpreter import evaluate
from hecompile.ir.rewrite import elements, take
from hecompile.runtime.schemes.protocol import scheme

_SIMULATED_ELEMENTS = 1 << 25
_FEWEST_SIMULATED_ROWS = 64
_ATTEMPTS = 4


def lower_to_ckks(job: Job) -> Job:
    from hecompile.backends.ckks.lower import lower

    clear = evaluate(job.graph, job.judge.inputs)
    noiseless = job.judge.measure(clear)
    if noiseless.measured_excess > 1:
        raise job.refusal(
            f"even without encryption the program has {noiseless}",
            "a larger --tolerance",
            "exporting the model in float32, if it rounds to a narrower type",
        )
    target = _target(job, job.imported.interface.encode(job.sample.rows))
    precision = min(target.precision, job.options.tolerance / 4)
    rows = max(_FEWEST_SIMULATED_ROWS, _SIMULATED_ELEMENTS // elements(job.graph))
    attempts: list[Result] = []
    for _ in range(_ATTEMPTS):
        lowered = lower(job.graph, replace(target, precision=precision))
        simulated = _simulate(lowered, take(job.judge.inputs, slice(rows)))
        attempts.append(Result(lowered, job.judge.measure(_with_noise(clear, simulated))))
        accuracy = attempts[-1].accuracy
        if accuracy.measured_excess <= 1 and accuracy.excess <= max(1, 1.1 * noiseless.excess):
            break
        # A bootstrap's own noise does not shrink.
        if lowered.figures.parameters["bootstraps"] and len(attempts) > 1:
            break
        precision /= float(np.clip(2 * accuracy.excess, 4, 64))
    best = min(attempts, key=lambda r: (r.accuracy.measured_excess > 1, r.accuracy.excess))
    return _finished(job, best, rows)


def lower_to_tfhe(job: Job) -> Job:
    from hecompile.backends.tfhe.lower import lower

    lowered = lower(job.graph, _target(job, job.sample.for_fitting(job.imported)), job.judge)
    accuracy = job.judge.measure(_simulate(lowered, job.judge.inputs))
    return _finished(job, Result(lowered, accuracy), accuracy.rows)


def _target(job: Job, samples: Values) -> Target:
    options, several_inputs = job.options, len(job.imported.interface.inputs) > 1
    return Target(
        samples=samples,
        calibrated=job.sample.calibrated,
        bounds=job.sample.bounds(job.imported),
        batch_size=options.batch_size,
        security=options.security,
        public_key=several_inputs if options.public_key is None else options.public_key,
        memory_bytes=options.memory_bytes,
    )


def _simulate(lowered: Lowered, rows: Values) -> Values:
    announce("Checking the circuit against the model")
    return scheme(lowered.backend).load_server(lowered.server).simulate(rows)


def _with_noise(clear: Values, simulated: Values) -> Values:
    """A large circuit is simulated on the first rows only. The others borrow their noise."""
    result = {}
    for key, first in simulated.items():
        others = clear[key][len(first) :]
        noise = np.nan_to_num(first - clear[key][: len(first)])
        result[key] = np.concatenate([first, others + np.resize(noise, others.shape)])
    return result


def _finished(job: Job, result: Result, simulated_rows: int) -> Job:
    lowered, accuracy = result.lowered, result.accuracy
    if accuracy.measured_excess > 1:
        raise job.refusal(f"the simulated circuit has {accuracy}", "a larger --tolerance")
    change = f"depth {lowered.figures.depth}; simulated, it has {accuracy}"
    if simulated_rows < accuracy.rows:
        change += f" ({simulated_rows:,} went through the simulator, and lent the rest their noise)"
    return job.after(f"lower to {lowered.backend.upper()}", change, result=result)
