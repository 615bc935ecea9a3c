"""Operations in lockstep stages, and the precision that each stage needs.

All values of one stage share a scale, so any two can be multiplied or added. Sizes here are in
bits: the logarithm of a scale.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from math import hypot, log2, sqrt

from hecompile.backends.ckks.layout.choose import Choice
from hecompile.backends.ckks.operations import Operation
from hecompile.backends.ckks.precision import integers
from hecompile.backends.ckks.precision.sensitivity import Gain
from hecompile.common.arrays import Floats
from hecompile.crypto.ckks import noise


def assign_stages(operations: list[Operation]) -> dict[Operation, int]:
    """As early as possible, but linear maps wait until they are needed, where they cost less."""
    stages = {operation: operation.depth for operation in operations}
    needed: dict[Operation, int] = {}
    for operation in reversed(operations):
        if operation.terms and not operation.products and operation in needed:
            stages[operation] = needed[operation] - 1
        for source in operation.sources:
            needed[source] = min(needed.get(source, stages[operation]), stages[operation])
    return stages


@dataclass
class Stage:
    multiplies: bool = False
    floor: float = 1.0
    """The least scale of its results."""
    rescaled_floor: float = 1.0
    """The same, if they have been rescaled."""
    weights: dict[int, float] = field(default_factory=dict)
    """For each earlier stage that it reads, the least scale of those weights."""
    limb_seconds: float = 0.0
    ciphertexts: int = 0


@dataclass(frozen=True)
class Needs:
    stages: list[Stage]
    weight_bits: Mapping[tuple[Operation, int], float]
    """The least scale of each term."""
    means: Mapping[Operation, Floats]
    rescaled_bits: Mapping[Operation, float]
    """The least scale of each result, if it has been rescaled."""


def _lift_floors(stages: list[Stage]) -> None:
    for stage in stages:
        stage.rescaled_floor = log2(hypot(2**stage.rescaled_floor, 2**stage.floor))
    for index, (before, stage) in enumerate(pairwise(stages)):
        # A stage that multiplies takes the square of the scale before it, whatever it needs.
        for source, bits in stage.weights.items() if stage.multiplies else ():
            least = bits if source == index else (stages[source].rescaled_floor + bits) / 2 + 1
            before.floor = max(before.floor, least)
            before.rescaled_floor = max(before.rescaled_floor, least)


def measure_needs(
    stages: Mapping[Operation, int],
    gains: Mapping[Operation, Gain],
    choices: Mapping[Operation, Choice],
    degree: int,
    stride: int,
    public_key: bool,
    margin: float,
) -> Needs:
    """Share the allowed variance evenly between the sources of noise, less `margin` bits."""
    found = [Stage() for _ in range(max(stages.values()) + 1)]
    share = margin + log2(len(stages) + sum(len(operation.terms) for operation in stages)) / 2
    rounding, switching = noise.rounding(degree), noise.switching(degree, 1)
    weight_bits = {}
    rescaled_bits = {o: share + log2(gain.value * rounding) for o, gain in gains.items()}

    def require(stage: int, source: int, bits: float) -> None:
        found[stage].weights[source] = max(found[stage].weights.get(source, 0.0), bits)

    def disturb(operation: Operation, size: float) -> None:
        stage = found[stages[operation]]
        stage.floor = max(stage.floor, share + log2(gains[operation].value * size))

    for operation, index in stages.items():
        stage, choice, gain = found[index], choices[operation], gains[operation]
        stage.multiplies |= bool(operation.products)
        stage.ciphertexts += choice.layout.count
        stage.limb_seconds += choice.seconds
        stage.rescaled_floor = max(stage.rescaled_floor, rescaled_bits[operation])
        disturb(operation, noise.plaintext(choice.layout.period, stride))
        if not operation.sources:
            disturb(operation, noise.fresh(degree, public_key))
        for factor in operation.factors:
            if stages[factor] < index - 1:
                require(index - 1, stages[factor], share + log2(gains[factor].value / 8))
        if not (schedule := choice.schedule):
            continue
        repeats = schedule.width // choice.layout.period
        if schedule.rotates or choice.takes_real_part:
            disturb(operation, rounding)
        for term, (source, weights) in enumerate(operation.terms):
            survey = schedule.surveys[term]
            size = noise.plaintext(survey.plain_period, stride)
            size *= sqrt(survey.products / choice.layout.count * repeats)
            if survey.plain_period > 1:
                filled = len(survey.source.position) / (survey.source.count * survey.source.period)
                size *= sqrt(min(filled, 2)) * (1.5 if choice.takes_real_part else 1)
            bits = share + log2(gain.weights[term] * size * schedule.width / survey.width)
            if survey.plain_period == 1 and schedule.width == survey.width:
                bits = max(bits, share + log2(gain.rounding[term]))
                if stages[source] == index - 1 and len(operation.terms) == 1:
                    bits = min(bits, integers.exact_bits(weights) + 1e-9)
            weight_bits[operation, term] = bits
            require(index, stages[source], bits)
            if schedule.babies[term] != (0,):
                disturb(source, switching)
    _lift_floors(found)
    means = {operation: gain.mean for operation, gain in gains.items()}
    return Needs(found, weight_bits, means, rescaled_bits)
