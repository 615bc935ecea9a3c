"""How files hold TFHE parameters and circuits."""

from hecompile.circuits.tfhe import instructions
from hecompile.runtime.formats.schema import Array, Record, stores
from hecompile.runtime.schemes import tfhe


@stores(instructions.Entry)
class Entry(Record):
    name: str
    low: Array
    span: Array


@stores(instructions.Exit)
class Exit(Record):
    name: str
    bits: int
    first: Array
    step: Array


@stores(instructions.Ports)
class Ports(Record):
    entries: tuple[Entry, ...]
    exits: tuple[Exit, ...]
    alarm_bits: int


@stores(tfhe.ClientRecord)
class ClientRecord(Record):
    ports: Ports
    description: str


@stores(instructions.Term)
class Term(Record):
    source: int
    starts: Array
    columns: Array
    weights: Array


@stores(instructions.Sum)
class Sum(Record):
    terms: tuple[Term, ...]
    bias: Array


@stores(instructions.Lookup)
class Lookup(Record):
    source: int
    tables: Array
    choice: Array


@stores(instructions.Circuit)
class Circuit(Record):
    ports: Ports
    lookup_bits: int
    steps: tuple[Sum | Lookup, ...]
    results: tuple[int, ...]


@stores(tfhe.ServerRecord)
class ServerRecord(Record):
    circuit: Circuit
    description: str
