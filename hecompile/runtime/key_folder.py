"""A folder of keys. The first lie at its top, and each later set in a numbered folder below."""

from collections.abc import Iterator
from pathlib import Path

from hecompile.runtime.formats.key_and_ciphertext_files import SecretKey
from hecompile.runtime.formats.program_files import ProgramFile

SECRET_KEY, EVALUATION_KEY, PUBLIC_KEY = "secret.key", "evaluation.key", "public.key"


def fitting(folder: Path, program: ProgramFile) -> Iterator[Path]:
    """The places in `folder` whose keys fit `program`, the newest first."""
    for place in [*(folder / str(n) for n in sorted(_numbers(folder), reverse=True)), folder]:
        if (place / SECRET_KEY).exists() and SecretKey.load(place / SECRET_KEY).fits(program):
            yield place


def vacant(folder: Path) -> Path:
    """The place for the next set of keys."""
    if not any((folder / name).exists() for name in (SECRET_KEY, EVALUATION_KEY)):
        return folder
    return folder / str(max(_numbers(folder), default=1) + 1)


def _numbers(folder: Path) -> list[int]:
    return [int(place.name) for place in folder.glob("[1-9]*") if place.name.isdecimal()]
