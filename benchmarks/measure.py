"""Clocks, whole commands, and the tables of the performance page."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from llvmlite.binding import get_host_cpu_name

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
HECOMPILE = (sys.executable, "-m", "hecompile")
_AS_INSTALLED = {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}  # pip compiles bytecode


def timed(action, *arguments, **options):
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return action(*arguments, **options), time.perf_counter() - start


def median_of(repeats, action, *arguments):
    """The last result, and the median of the seconds."""
    times = []
    for _ in range(repeats):
        result, seconds = timed(action, *arguments)
        times.append(seconds)
    return result, statistics.median(times)


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    output: str

    @property
    def result(self):
        """The last line, as JSON."""
        return json.loads(self.output.splitlines()[-1])


# A child inherits its parent's peak memory, so a small process stands between them.
_WRAPPER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


def process(*command, folder=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, "-S", "-c", _WRAPPER, *map(str, command)],
        cwd=folder,
        env=os.environ | _AS_INSTALLED | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    output, _, last = done.stdout.rstrip().rpartition("\n")
    seconds, peak = last.split()
    return Finished(
        float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), output.strip()
    )


@contextmanager
def serving(program, *options):
    """The address of `hecompile serve` on loopback, and its process."""
    command = [*HECOMPILE, "serve", program, "--port", "0", *options]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.stderr.readline().split()[-1], server
        finally:
            server.terminate()


def figure(value):
    """Two or three significant digits."""
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 10 else f"{value:.2g}"


def ratio(slower, faster):
    """To two significant digits, which is all that a timing supports."""
    return f"{figure(float(f'{slower / faster:.2g}'))}x"


def publish(section, rows, page=PAGE):
    """Print a table, and put it between the section's markers on the page."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(figure, row.values()) for row in rows)]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    table += f"\nProcessor, as LLVM names it: `{get_host_cpu_name()}`.\n"
    print(f"\n{section}\n{table}", flush=True)
    pattern = rf"(?s)(<!-- {section} -->\n).*?(<!-- end -->)"
    page.write_text(re.sub(pattern, lambda m: f"{m[1]}\n{table}\n{m[2]}", page.read_text()))
