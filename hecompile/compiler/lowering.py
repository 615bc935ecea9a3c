"""The last step: a back end makes the circuit, and its simulator is held to the tolerance."""

from dataclasses import replace

import numpy as np

from hecompile.backends.target import Lowered
from hecompile.common.arrays import Values
from hecompile.common.progress import announce
from hecompile.compiler.answer_rounding import round_answers
from hecompile.compiler.job import Job, Result
from hecompile.compiler.targets import CkksTask, affordable_ckks_task, target, without_proof
from hecompile.errors import ModelError, ResourceError
from hecompile.ir.interpreter import evaluate
from hecompile.ir.rewrite import elements, take
from hecompile.runtime.interface.decoding import Decoding
from hecompile.runtime.schemes.protocol import scheme

_SIMULATED_ELEMENTS = 1 << 25
_FEWEST_SIMULATED_ROWS, _MOST_SIMULATED_ELEMENTS = 64, 1 << 26
_ATTEMPTS = 3


def lower_to_ckks(job: Job) -> Job:
    task = affordable_ckks_task(job)
    clear = evaluate(task.graph, job.judge.inputs)
    noiseless = job.judge.measure(task.decoding.decode(clear))
    if noiseless.measured_excess > 1:
        raise job.refusal(
            f"even without encryption the program has {noiseless}", *job.larger_tolerance(noiseless)
        )
    size = elements(task.graph)
    fewest = min(_FEWEST_SIMULATED_ROWS, max(8, _MOST_SIMULATED_ELEMENTS // size))
    rows = max(fewest, _SIMULATED_ELEMENTS // size)
    attempts: list[Result] = []
    for _ in range(_ATTEMPTS):
        task, lowered = _lowered(task)
        decrypted = _with_noise(clear, _simulate(lowered, take(job.judge.inputs, slice(rows))))
        degree = int(lowered.figures.parameters["ring_degree"])
        decoding, accuracy = round_answers(
            job.judge,
            task.decoding,
            decrypted,
            dict(lowered.noise),
            degree,
        )
        attempts.append(Result(lowered, accuracy, task.target.proven is not None, decoding))
        limit = max(1, 1.1 * noiseless.excess)
        is_accurate = accuracy.measured_excess <= 1 and accuracy.excess <= limit
        if (is_accurate and _key_lasts(job, decoding)) or lowered.shortfall:
            break
        finer = 1.0 if is_accurate else float(np.clip(2 * accuracy.excess, 4, 64))
        allowances = {key: allowed / finer for key, allowed in task.target.allowances.items()}
        rounding = {key: coding.step / coding.unit for key, coding in decoding.codings.items()}
        task = replace(task, target=replace(task.target, allowances=allowances, rounding=rounding))
    best = min(
        attempts,
        key=lambda r: (
            r.accuracy.measured_excess > 1,
            not _key_lasts(job, r.decoding),
            r.accuracy.excess,
        ),
    )
    return _finished(job, best, rows)


def lower_to_tfhe(job: Job) -> Job:
    from hecompile.backends.tfhe.lower import lower

    lowered = lower(job.graph, target(job, "tfhe", job.sample.for_fitting(job.imported)), job.judge)
    accuracy = job.judge.measure(_simulate(lowered, job.judge.inputs))
    is_proven = not lowered.figures.parameters["alarm_bits"]
    return _finished(job, Result(lowered, accuracy, is_proven), accuracy.rows)


def _key_lasts(job: Job, decoding: Decoding) -> bool:
    """Whether a key is good for a whole batch, within which it cannot be renewed."""
    return (decoding.values_per_key or 0) >= job.options.batch_size * decoding.values_per_row


def _lowered(task: CkksTask) -> tuple[CkksTask, Lowered]:
    """The task that was carried out, which may have lost its proof, and the circuit."""
    from hecompile.backends.ckks.lower import lower

    try:
        return task, lower(task.graph, task.target)
    except (ModelError, ResourceError):
        if task.target.proven is None or task.target.committee:
            raise
    return _lowered(without_proof(task))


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
        cause = f"the simulated circuit has {accuracy}"
        cause += f", since {lowered.shortfall}" * bool(lowered.shortfall)
        raise job.refusal(cause, *job.larger_tolerance(accuracy))
    change = f"depth {lowered.figures.depth}; simulated, it has {accuracy}"
    if simulated_rows < accuracy.rows:
        change += f" ({simulated_rows:,} went through the simulator, and lent the rest their noise)"
    return job.after(f"lower to {lowered.backend.upper()}", change, result=result)
