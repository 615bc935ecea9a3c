"""Handing a model's outputs to the user."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from hecompile.cli.options import check_destination
from hecompile.cli.terminal import say, showing_progress
from hecompile.common.text import printable
from hecompile.runtime.interface.results import Results
from hecompile.runtime.interface.steps import Interface
from hecompile.runtime.io import writers

_MOST_ROWS_IN_A_TABLE = 1000
_MOST_COLUMNS_IN_A_TABLE = 32


def deliver(
    compute: Callable[[], Results],
    interface: Interface,
    output: Path | None,
    sources: Iterable[Path],
    as_json: bool,
) -> None:
    """Write or print what `compute` returns; only then fail if some rows have no answer."""
    if output:
        writers.writer(output, interface)
        check_destination(output, sources)
    started = time.perf_counter()
    with showing_progress():
        results = compute()
    seconds, rows = time.perf_counter() - started, len(results.diverged)
    if output:
        writers.write_results(output, results)
    if as_json:
        content = {"output": str(output)} if output else {"outputs": writers.as_json(results)}
        diverged = np.flatnonzero(results.diverged).tolist()
        facts = {"rows": rows, "diverged_rows": diverged, "seconds": seconds}
        print(json.dumps({**facts, "version": results.version, **content}))
    elif not output:
        _print(results)
    elif not results.diverged.any():
        say(f"Wrote {output}: {rows:,} {'row' if rows == 1 else 'rows'} in {seconds:.2f} s")
    results.checked()


def _print(results: Results) -> None:
    """A table for a person, with each row's largest score in bold. A pipe gets a CSV file."""
    if not sys.stdout.isatty():
        writers.write_csv_file(sys.stdout.buffer, results)
        return
    encoding = sys.stdout.encoding
    lines = (
        [_shown(cell, encoding) if isinstance(cell, str) else cell for cell in line]
        for line in writers.table(results)
    )
    header = next(lines)
    fits = (
        len(results.diverged) <= _MOST_ROWS_IN_A_TABLE and len(header) <= _MOST_COLUMNS_IN_A_TABLE
    )
    if not fits:
        writers.write_csv(sys.stdout, chain([header], lines))
        return

    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    outputs = results.interface.outputs
    common = f"{outputs[0].name}_" if len(outputs) == 1 else ""
    for name in ["row", *header]:
        table.add_column(Text(name.removeprefix(common)), justify="right")
    for row, line in enumerate(lines):
        scores = [cell for cell in line if isinstance(cell, float)]
        best = max(scores) if len(scores) > 1 else None
        cells = (
            Text(f"{cell:.5g}", "bold" if cell == best else "")
            if isinstance(cell, float)
            else Text(str(cell))
            for cell in line
        )
        table.add_row(str(row), *cells)
    Console(width=10_000).print(table)  # A line may wrap, but no number may be cut.


def _shown(text: str, encoding: str) -> str:
    """With control characters, and those that the terminal lacks, spelled out."""
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)
