"""The command that says what a file is."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hecompile.cli import options
from hecompile.runtime.text import printable


def inspect(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A program, key, request or response.")
    ],
    as_json: options.Json = False,
) -> None:
    """Check a file, and say what it is. No key material is shown."""
    from hecompile.runtime.description import describe

    facts = describe(file)
    if as_json:
        print(json.dumps(facts))
        return
    facts.pop("report", None)
    width = max(map(len, facts))
    for name, value in facts.items():
        for position, item in enumerate(value if isinstance(value, list) else [value]):
            label = "" if position else name.replace("_", " ")
            text = (
                ", ".join(f"{k} {v}" for k, v in item.items()) if isinstance(item, dict) else item
            )
            print(printable(f"{label:{width}}  {text}"))
