"""The cores and memory that this process may use: the machine's, within its container's limits.

Linux states those limits in control groups, of version 1 or 2. A group is also bound by the
limits of every group above it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")

# The files of a group's limit and usage, and the prefix of the statistics that include subgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def available_cores() -> int:
    """How many threads can run all the time. Part of a core does not count, unless it is all."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *_core_quotas()]))


def total_memory() -> int:
    """The most bytes that this process could ever hold."""
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """How many more bytes this process can take now without being killed."""
    rooms = (limit - used for limit, used in _memory_limits())
    return max(0, min([int(psutil.virtual_memory().available), *rooms]))


def _core_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        for names in _CPU_FILES:
            with suppress(OSError, ValueError):  # No limit reads "max", or is negative.
                words = " ".join((group / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota // period


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and what is used of it, less the cached files that the system can drop."""
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = int((group / limit_file).read_text()), 0
                with suppress(OSError, ValueError):  # Some sandboxes give only the limit.
                    used = int((group / usage_file).read_text())
                    lines = (group / "memory.stat").read_text().splitlines()
                    sizes = dict(line.split() for line in lines)
                    used -= sum(int(sizes.get(f"{prefix}{s}active_file", 0)) for s in ("", "in"))
                yield limit, max(0, used)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of the visible groups above it."""
    try:
        memberships, mounts = (
            os.fsdecode((_PROCESS / name).read_bytes()).splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {
        name: PurePosixPath(path)
        for _, names, path in (line.split(":", 2) for line in memberships)
        for name in names.split(",")  # Version 2 has one group, listed under no name.
    }
    for mount in mounts:
        fields = mount.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        name = "" if kind == "cgroup2" else controller
        if name in paths and (kind == "cgroup2" or (kind == "cgroup" and controller in options)):
            root, folder = map(_unescaped, fields[3:5])
            yield Path(folder)
            if paths[name].is_relative_to(root):
                below = paths[name].relative_to(root).parts
                yield from (Path(folder, *below[: depth + 1]) for depth in range(len(below)))


def _unescaped(path: str) -> str:
    """A path from the table of mounts, which writes spaces in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
