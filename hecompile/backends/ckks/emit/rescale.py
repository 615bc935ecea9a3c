"""Third pass: divide each result by the primes that its level sheds, if there are any."""

from dataclasses import replace

from hecompile.backends.ckks.emit.steps import Steps
from hecompile.circuits.ckks import instructions as c


def insert_rescales(steps: Steps) -> None:
    order = []
    for step in steps.order:
        rescaled, step.rescaled = step.rescaled, None
        if rescaled and step.may_divide:
            step.instruction = replace(step.instruction, result=rescaled)
        elif rescaled and rescaled.limbs < step.shape.limbs:
            # The step itself becomes the rescale, so that its readers need no change.
            order.append(replace(step, instruction=replace(step.instruction, bias=None)))
            step.instruction = c.Rescale(0, 0, 0, result=rescaled, bias=step.instruction.bias)
            step.operands = [order[-1]]
        order.append(step)
    steps.order = order
