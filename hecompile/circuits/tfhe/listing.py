"""A TFHE circuit as text, one line for each port and instruction."""

from collections.abc import Iterator

from hecompile.circuits.tfhe.instructions import Lookup, LookupCircuit


def listing(circuit: LookupCircuit) -> Iterator[str]:
    """`%n` is wire number n, and `[size]` its number of ciphertexts."""
    ports = circuit.ports
    for wire, port in enumerate(ports.inputs):
        yield f"%{wire} = input {port.name!r}  [{len(port.low)}]"
    for wire, step in circuit.numbered_steps():
        if isinstance(step, Lookup):
            text = f"lookup %{step.source}, {circuit.lookup_bits} bits, {len(step.tables)} tables"
        else:
            terms = (f"%{term.source} by {len(term.weights)} weights" for term in step.terms)
            text = f"sum {', '.join(terms)}"
        yield f"%{wire} = {text}  [{step.size}]"
    names = [*(f"output {port.name!r}" for port in ports.outputs), "alarm"]
    for name, wire, (bits, _) in zip(names, circuit.results, ports.results, strict=False):
        yield f"{name} = %{wire}, {bits} bits"
