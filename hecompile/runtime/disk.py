"""Files that appear whole or not at all, and files read by mapping them."""

import mmap
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from hecompile.errors import FileError

PathLike = str | os.PathLike[str]
Bytes = bytes | memoryview


@contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turn the system's refusal into "cannot <action>: <reason>"."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot {action}: {error.strerror or error}") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block ends without an error."""
    with explaining(f"write {path}"):
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:  # Renaming onto /dev/null would destroy it.
                yield device
            return
        target = Path(path).resolve()
        draft = target.with_name(f".hecompile-{secrets.token_hex(8)}.part")
        try:
            with open(draft, "xb") as file:
                with suppress(FileNotFoundError):
                    draft.chmod(stat.S_IMODE(target.stat().st_mode))
                yield file
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def creating_private(path: PathLike) -> Iterator[IO[bytes]]:
    """A new file that only its owner can read. Fails if `path` exists."""
    with explaining(f"write {path}"):
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    try:
        with replacing(path) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        os.unlink(path)
        raise


@contextmanager
def creating_folder(path: PathLike) -> Iterator[Path]:
    """The folder at `path`. One that is made here is removed again if the block fails."""
    folder = Path(path)
    with explaining(f"make the folder {folder}"):
        existed = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    except BaseException:
        if not existed:
            with suppress(OSError):
                folder.rmdir()
        raise


def mapped(path: PathLike) -> memoryview:
    with explaining(f"read {path}"):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileError(f"cannot read {path}: it is a folder or a stream; name a file")
        with open(path, "rb") as file:
            return map_open(file)


def map_open(file: IO[bytes]) -> memoryview:
    file.flush()
    if not os.fstat(file.fileno()).st_size:
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@contextmanager
def scratch() -> Iterator[IO[bytes]]:
    """A nameless file, which lives on for as long as something maps it."""
    action = f"write a scratch file in {tempfile.gettempdir()} (TMPDIR chooses the folder)"
    with explaining(action), tempfile.TemporaryFile() as file:
        yield file


def spooled(pieces: Iterable[Bytes]) -> memoryview:
    """The pieces, joined on disk instead of in memory."""
    with scratch() as file:
        file.writelines(pieces)
        return map_open(file)


def release(view: memoryview, start: int = 0, stop: int | None = None) -> None:
    """Stop holding a mapped file's pages in this process. They come back when read."""
    if isinstance(view.obj, mmap.mmap) and view.readonly and hasattr(mmap, "MADV_DONTNEED"):
        start -= start % mmap.ALLOCATIONGRANULARITY
        view.obj.madvise(mmap.MADV_DONTNEED, start, (stop or len(view.obj)) - start)
