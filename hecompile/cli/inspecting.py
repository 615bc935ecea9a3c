"""The command that says what a file is."""

import json
from itertools import zip_longest
from pathlib import Path
from typing import Annotated

import typer

from hecompile.cli import options
from hecompile.common.text import printable


def inspect(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A program, key, request or response.")
    ],
    circuit: Annotated[
        bool, typer.Option("--circuit", help="Print the instructions of a server.hec.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check a file, and say what it is. No key material is shown."""
    from hecompile.runtime.formats.description import describe

    if circuit:
        _print_circuit(file, as_json)
        return
    facts = describe(file)
    if as_json:
        print(json.dumps(facts))
        return
    facts.pop("report", None)
    width = max(map(len, facts))
    for name, value in facts.items():
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, dict) for item in items):
            lines = [", ".join(f"{key} {part}" for key, part in item.items()) for item in items]
        else:
            lines = [", ".join(map(str, items))]
        for label, line in zip_longest([name.replace("_", " ")], lines, fillvalue=""):
            print(printable(f"{label:{width}}  {line}"))


def _print_circuit(file: Path, as_json: bool) -> None:
    from hecompile.runtime.program import server_file

    lines = server_file(file).server_scheme.listing()
    if as_json:
        print(json.dumps({"circuit": list(lines)}))
        return
    for line in lines:
        print(printable(line))
