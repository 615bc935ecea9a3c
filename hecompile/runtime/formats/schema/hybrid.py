"""How files hold hybrid plans and circuits."""

from hecompile.circuits.hybrid import instructions
from hecompile.runtime.formats.schema import Array, Record, stores


class _Step(Record):
    size: int
    bits: int


@stores(instructions.Term)
class Term(Record):
    source: int
    starts: Array
    columns: Array
    weights: Array


@stores(instructions.Wire)
class Wire(_Step):
    terms: tuple[Term, ...]
    shift: int


@stores(instructions.Product)
class Product(_Step):
    source: int
    groups: int
    inputs: int
    outputs: int
    weight_bits: int
    taps: Array


@stores(instructions.Scale)
class Scale(_Step):
    source: int
    weight_bits: int


@stores(instructions.Widen)
class Widen(_Step):
    source: int
    source_bits: int


@stores(instructions.Relu)
class Relu(_Step):
    source: int
    source_bits: int
    slack_bits: int


@stores(instructions.IsNegative)
class IsNegative(_Step):
    source: int
    source_bits: int


@stores(instructions.Table)
class Table(_Step):
    source: int
    source_bits: int
    fine_bits: int


@stores(instructions.Multiply)
class Multiply(_Step):
    left: int
    right: int
    left_bits: int
    right_bits: int


@stores(instructions.InputPort)
class InputPort(Record):
    name: str
    offset: Array
    unit: Array
    limit: Array


@stores(instructions.OutputPort)
class OutputPort(Record):
    name: str
    source: int
    bits: int
    unit: Array
    classes: int


@stores(instructions.Plan)
class Plan(Record):
    inputs: tuple[InputPort, ...]
    steps: tuple[Wire | Product | Scale | Widen | Relu | IsNegative | Table | Multiply, ...]
    outputs: tuple[OutputPort, ...]
    rows_per_chunk: int
    revealed: tuple[tuple[Array, ...], ...]


@stores(instructions.Circuit)
class Circuit(Record):
    plan: Plan
    constants: tuple[tuple[Array, ...], ...]
