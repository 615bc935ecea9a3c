"""How files hold TFHE parameters and circuits."""

from msgspec import field

from hecompile.circuits.tfhe import instructions, ports
from hecompile.runtime.formats.schema import Array, Record, stores
from hecompile.runtime.schemes import tfhe


@stores(ports.InputPort)
class Entry(Record):
    name: str
    low: Array
    span: Array


@stores(ports.OutputPort)
class Exit(Record):
    name: str
    bits: int
    first: Array
    step: Array


@stores(ports.Ports)
class Ports(Record):
    inputs: tuple[Entry, ...] = field(name="entries")
    outputs: tuple[Exit, ...] = field(name="exits")
    alarm_bits: int


@stores(tfhe.ClientRecord)
class ClientRecord(Record):
    ports: Ports
    description: str


@stores(instructions.SparseProduct)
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


@stores(instructions.LookupCircuit)
class Circuit(Record):
    ports: Ports
    lookup_bits: int
    steps: tuple[Sum | Lookup, ...]
    results: tuple[int, ...]


@stores(tfhe.ServerRecord)
class ServerRecord(Record):
    circuit: Circuit
    description: str
