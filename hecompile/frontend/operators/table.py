"""Prints the table of operators in docs/models.md, when run as a module."""

from collections import defaultdict

from hecompile.frontend.onnx.control_flow import CONTROL_FLOW
from hecompile.frontend.onnx.definitions import EXPANDED
from hecompile.frontend.operators.registry import OPERATORS


def operator_table() -> str:
    rows = defaultdict(list)
    for (_, name), entry in OPERATORS.items():
        rows[entry.becomes].append(name)
    rows["The operators that define it in ONNX"] += EXPANDED
    for name, (_, becomes) in CONTROL_FLOW.items():
        rows[becomes].append(name)
    lines = [f"| {', '.join(sorted(rows[becomes]))} | {becomes} |" for becomes in sorted(rows)]
    return "\n".join(["| Operators | What they become |", "|---|---|", *lines])


if __name__ == "__main__":
    print(operator_table())
