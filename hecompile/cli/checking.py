"""The command that holds a program to its promise on the user's own rows."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import hecompile
from hecompile.cli import options
from hecompile.cli.terminal import showing_progress

_BROKEN = 3


def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A compiled program.")],
    inputs: options.Inputs,
    model: Annotated[Path, typer.Option(help="The ONNX file that it was compiled from.")],
    encrypt: Annotated[
        bool, typer.Option("--encrypt", help="Use real encryption in place of the simulator.")
    ] = False,
    threads: options.Threads = None,
    divide_by: options.DivideBy = 1,
    as_json: options.Json = False,
) -> None:
    """Compare a program with its model, by class and by output. Status 3: the promise is broken."""
    from hecompile.runtime.io.readers import read_rows

    program = hecompile.load(folder)
    with showing_progress():
        rows = read_rows(inputs, program.interface.inputs, divisor=divide_by)
        result = program.check(model, rows, encrypt, threads)
    if as_json:
        clauses = [asdict(clause) | {"is_broken": clause.is_broken} for clause in result.clauses]
        print(json.dumps({"passes": result.passes, **vars(result), "clauses": clauses}))
    else:
        from rich.console import Console

        from hecompile.report.verdict import verdict

        Console().print(verdict(result))
    if not result.passes:
        raise typer.Exit(_BROKEN)
