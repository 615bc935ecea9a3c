"""Graph to CKKS circuit: plan it from a model of the noise, then check it in the simulator."""

from math import log2

import numpy as np

from hecompile.backends.ckks import maps
from hecompile.backends.ckks.plan import Brief, Plan
from hecompile.backends.ckks.precision import sensitivity
from hecompile.backends.ckks.precision.value_ranges import SAMPLE_ELEMENTS, Study
from hecompile.backends.ckks.search import Search
from hecompile.backends.ckks.translate import translate
from hecompile.backends.target import Lowered, Target
from hecompile.circuits.ckks.ports import OVERFLOW
from hecompile.common.progress import announce
from hecompile.errors import ModelError, ResourceError
from hecompile.ir.graph import Graph, Linear
from hecompile.ir.rewrite import take
from hecompile.runtime.formats.records import store

_GROWTHS = (np.inf, 1.5)  # fuse every chain of linear maps, or split those that would swell
_SIGMAS = 1.3  # on the worst sample row, whose gain is itself well above the usual
_SPARE_BITS = 2  # beyond the bound that decryption refuses
_ATTEMPTS, _SMALL_STEPS = 4, 5


def searches(study: Study) -> list[Search]:
    """One for each distinct way to fuse the graph's linear maps."""
    graph, target, limits = study.graph, study.target, study.limits()
    options = (target.batch_size, target.security, target.allowed_bytes, target.public_key)
    brief = Brief(*options, limits, study.fillers(limits))
    chains = [
        node.factors for node in graph.nodes.values() if isinstance(node, Linear) and node.factors
    ]
    found = []
    for growth in {sum(len(maps.split(c, g)) for c in chains): g for g in _GROWTHS[::-1]}.values():
        network = translate(graph, study.sizes, growth)
        elements = sum(operation.size for operation in network.operations)
        rows = study.hardest(int(np.clip(SAMPLE_ELEMENTS // elements, 8, 128)))
        gains = sensitivity.gains(network, take(study.rows, rows), take(study.allowances, rows))
        largest = max(limits[name] / held.unit.min() for name, held in network.outputs.items())
        found.append(Search(brief, network, gains, log2(largest / OVERFLOW) + _SPARE_BITS))
    return found


def _cheapest(options: list[Search], margin: float, security: int) -> Plan:
    plans = [(search.rank(plan), plan) for search in options if (plan := search.best(margin))]
    if not plans:
        raise ModelError(
            f"no CKKS parameters with {security}-bit security have the depth and "
            "precision that this model needs; try a lower --security, a larger --tolerance "
            "or --backend tfhe"
        )
    (shortfall, _), plan = min(plans, key=lambda pair: pair[0])
    if shortfall:
        raise ResourceError(
            f"the smallest program for this model needs {shortfall / 1e9:.1f} GB of memory, "
            f"and {plan.brief.memory_bytes / 1e9:.1f} GB are allowed; use a smaller "
            "--batch-size, or pass --memory if the server is larger than this machine"
        )
    return plan


def estimate_seconds(graph: Graph, target: Target) -> float:
    """The time of the cheapest plan for `target.batch_size` rows, neither built nor simulated."""
    options = searches(Study(graph.pruned(), target))
    return _cheapest(options, log2(_SIGMAS), target.security).sketch.figures.estimated_seconds


def lower(graph: Graph, target: Target) -> Lowered:
    announce("Choosing parameters")
    study = Study(graph.pruned(), target)
    options, margin, previous = searches(study), log2(_SIGMAS), np.inf
    small_steps = large_steps = 0
    while large_steps < _ATTEMPTS:
        announce("Choosing parameters")
        plan = _cheapest(options, margin, target.security)
        estimate, is_scalar = plan.build(sketch=False), plan.frame.features == 1
        # Other rows than these, and more of them, will stray somewhat further.
        excess = study.excess(estimate.circuit) / (0.7 if is_scalar else 0.5)
        # More bits stop helping once a bootstrap's own noise is the larger part.
        if excess <= 1 or (plan.bootstrapper and excess > previous / 1.5):
            break
        # How scalar weights round is partly luck, so a miss is first tried again close by.
        if is_scalar and small_steps < _SMALL_STEPS:
            margin, small_steps = margin + log2(excess) / 3 + 0.1, small_steps + 1
        else:
            margin, large_steps = margin + log2(excess) + 0.25, large_steps + 1
        previous = excess
    else:
        raise ModelError(
            "encryption noise could not be kept small enough for this model; its outputs may "
            "be tiny differences of large values"
        )
    circuit = estimate.circuit
    return Lowered("ckks", store(circuit.parameters), store(circuit), estimate.figures)
