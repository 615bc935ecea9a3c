"""Machine code kept on disk. It is only ever a help: no failure here stops a run.

An entry ends in a checksum, so a damaged one counts as absent. Folders that cannot be written are
still read, so that a cache filled while an image is built serves a read-only container.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from hecompile.common.disk import explaining, replacing
from hecompile.errors import FileError

_CHECKSUM_BYTES = hashlib.sha256().digest_size

refusals: list[str] = []
"""For each entry that this process could not save, why not."""


def folders() -> list[Path]:
    """Where entries are looked for. Each is saved in the first that takes it."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "hecompile")]
    installed = Path(__file__).resolve().parents[1] / "__pycache__" / "kernels"
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return [installed, user / "hecompile" / "kernels"] if user.is_absolute() else [installed]


def entry_name(label: str, origin: object) -> str:
    """A file name for the code that was compiled from `origin`, whose `repr` has to say it all."""
    return f"{label}-{hashlib.sha256(repr(origin).encode()).hexdigest()[:32]}"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def load(name: str) -> bytes | None:
    for folder in folders():
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
            if checksum == _checksum(name, code):
                return code
    return None


def save(name: str, code: bytes) -> None:
    reasons = []
    for folder in folders():
        try:
            with explaining(f"make the folder {folder}"):
                folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as file:
                file.write(code + _checksum(name, code))
            return
        except FileError as error:
            reasons.append(str(error))
    refusals.append(reasons[0])
