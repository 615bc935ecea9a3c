"""Why a network has no plan, with only such advice as has been tried and would work."""

from math import ceil, log2

import numpy as np

from hecompile.backends.ckks.plan import Plan
from hecompile.backends.ckks.precision.samples import SampleRows
from hecompile.backends.ckks.precision.stages import Margins
from hecompile.backends.ckks.problem import PlanningProblem
from hecompile.backends.ckks.search import Search
from hecompile.errors import ModelError, ResourceError

_LOOSENINGS = (4, 16, 64)
_LOOSEST = 1 / 8  # of a column's spread: no tolerance allows more noise than this


def _has_plan(problem: PlanningProblem, security: int, margins: Margins) -> bool:
    plan = Search(problem, security).cheapest(margins)
    return bool(plan and not plan.excess)


def no_parameters(problem: PlanningProblem, samples: SampleRows) -> ModelError:
    security, margins = problem.target.security, Margins()
    if problem.is_proven:
        return ModelError("no CKKS parameters have room for the proven bounds of this model")
    operation = max(problem.gains, key=lambda operation: problem.gains[operation].value)
    layers = ", ".join(samples.graph.nodes[operation.node].origin) or operation.node
    cause = (
        f"no CKKS parameters with {security}-bit security hold this model, which has depth "
        f"{problem.depth} and needs {ceil(log2(problem.gains[operation].value))} bits of precision "
        f"at {layers}"
    )
    if security > 128 and _has_plan(problem, 128, margins):
        return ModelError(f"{cause}; --security 128 has such parameters")
    shares = (
        a / np.maximum(samples.outputs[n].std(axis=0), a) for n, a in samples.allowances.items()
    )
    tightest = min(float(share.min()) for share in shares)
    for factor in (factor for factor in _LOOSENINGS if factor * tightest <= _LOOSEST):
        looser = Margins(
            margins.bits - log2(factor), bootstrap_error=margins.bootstrap_error * factor
        )
        if _has_plan(problem, security, looser):
            return ModelError(f"{cause}; a --tolerance {factor} times as large would need less")
    return ModelError(f"{cause}; it magnifies tiny changes of that layer's values")


def no_memory(smallest: Plan) -> ResourceError:
    """The search has tried fewer rows to a ciphertext already, so a smaller batch is no cure."""
    needed, allowed = smallest.sketch.least_memory_bytes, smallest.problem.memory_bytes
    return ResourceError(
        f"the smallest program for this model needs {needed / 1e9:.2g} GB of memory, and "
        f"{allowed / 1e9:.2g} GB are allowed; pass --memory {ceil(needed / 1e8) / 10:g}GB or more, "
        "if the server has that much"
    )
