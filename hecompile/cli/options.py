"""Arguments that several commands share."""

import math
import os
import re
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hecompile.errors import FileError, OptionError


class DeviceName(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", text.strip().lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size like 500MB or 16GB")
    number, prefix, binary = match.groups()
    return round(float(number) * math.pow(1024 if binary else 1000, " kmgt".index(prefix or " ")))


def _divisor(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter("it must be a positive number")
    return value


def check_destination(output: Path, sources: Iterable[Path]) -> None:
    """Refuse now what would otherwise fail, or do harm, after all the work."""
    if any(output.exists() and s.exists() and output.samefile(s) for s in sources):
        raise OptionError(f"{output} is also an input; write to another path")
    if output.is_dir():
        raise FileError(f"cannot write {output}: it is a folder; name a file")
    if not output.exists() and not os.access(output.parent, os.W_OK):
        raise FileError(f"cannot write {output}: its folder is missing or read-only")


ClientFile = Annotated[Path, typer.Argument(metavar="CLIENT", help="The program's client.hec.")]
ServerFile = Annotated[Path, typer.Argument(metavar="SERVER", help="The program's server.hec.")]
Inputs = Annotated[
    list[Path],
    typer.Argument(
        metavar="INPUT...", help="Rows: .npy, .npz, .csv, images, or a folder of images."
    ),
]
Output = Annotated[
    Path | None,
    typer.Option("-o", "--output", help="A .npy, .npz, .csv or .json file. Without it, print."),
]
DivideBy = Annotated[
    float, typer.Option(callback=_divisor, help="Divide every value by this: 255, say, for images.")
]
Device = Annotated[DeviceName, typer.Option(help="Where the server computes.")]
Threads = Annotated[
    int | None, typer.Option(min=1, show_default="the cores available", help="Threads to use.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
