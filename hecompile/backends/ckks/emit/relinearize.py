"""Fourth pass: bring products back to two parts, as late as possible.

A product keeps its third part until a rescale, a rotation, another product or the response needs
it gone. A layer in between may have made it far fewer ciphertexts.
"""

from dataclasses import replace
from functools import cache

from hecompile.backends.ckks.emit.steps import Step, Steps
from hecompile.circuits.ckks import instructions as c

_UNCHOSEN = 1
"""The special primes of a relinearization, until its key is chosen."""


def insert_relinearizations(steps: Steps) -> None:
    order: list[Step] = []

    @cache
    def linear(step: Step) -> Step:
        if step.shape.parts == 2:
            return step
        instruction = c.Rescale(0, _UNCHOSEN, 0, result=replace(step.shape, parts=2))
        order.append(Step(instruction, [step], step.node))
        return order[-1]

    for step in steps.order:
        match step.instruction:
            case c.Multiply():
                step.operands[:2] = map(linear, step.operands[:2])
            case c.Rescale() as rescale if step.operands[0].shape.parts == 3:
                step.instruction = replace(rescale, special=_UNCHOSEN)
            case c.MatrixProduct() | c.Diagonals() if not step.may_divide:
                if any(operand.shape.parts == 3 for operand in step.operands):
                    step.instruction = replace(
                        step.instruction, result=replace(step.shape, parts=3)
                    )
            case _:
                step.operands = list(map(linear, step.operands))
        _put_widest_term_first(step)
        order.append(step)
    steps.outputs = {name: linear(step) for name, step in steps.outputs.items()}
    steps.order = order


def _put_widest_term_first(step: Step) -> None:
    """The evaluator overwrites its sums with the first term, and adds the others."""
    if isinstance(step.instruction, c.Diagonals) and len(step.operands) > 1:
        pairs = sorted(
            zip(step.instruction.terms, step.operands, strict=True),
            key=lambda pair: (pair[0].babies == (0,), -pair[1].shape.parts),
        )
        step.instruction = replace(step.instruction, terms=tuple(term for term, _ in pairs))
        step.operands = [operand for _, operand in pairs]
