"""`hecompile serve` as in a locked-down container, with no container engine. For Linux.

    python -m benchmarks.container

The server runs in a mount namespace of its own, where Python's packages, hecompile, the warmed
kernel cache and HOME are read-only, and TMPDIR is in memory. Its control group is a stand-in: this
script writes the limit and the usage where the kernel would, and kills the server at the limit.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

import hecompile
from benchmarks.deployment import Bench, counters
from benchmarks.measure import HECOMPILE, ROOT

LIMIT = 2 * 10**9
MODEL = ROOT / "benchmarks/networks/mlp_relu.onnx"
CLIENTS = 12
_GROUP_FILES = {
    "": ("memory.max", "memory.current"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes"),
}
"""Where control groups of versions 2 and 1 state a limit and its use."""


def _state_usage(group, used):
    for folder, names in _GROUP_FILES.items():
        (group / folder).mkdir(parents=True, exist_ok=True)
        for name, value in zip(names, (LIMIT, used), strict=True):
            (group / "draft").write_text(str(value))
            (group / "draft").replace(group / folder / name)


def _enforce(server, group, scratch, usage):
    """Count what the kernel could not reclaim: the process's own pages, and files in memory."""
    with suppress(OSError, psutil.Error):
        while server.poll() is None:
            memory = server.memory_info()
            seen = Path(f"/proc/{server.pid}/root", *scratch.parts[1:])
            files = shutil.disk_usage(seen).used if seen.stat().st_dev != group.stat().st_dev else 0
            usage.append(memory.rss - memory.shared + files)
            _state_usage(group, usage[-1])
            if usage[-1] > LIMIT:
                server.kill()
            time.sleep(0.01)


@contextmanager
def confined(program, folder, kernels):
    """The process of `hecompile serve`, and a growing list of the memory that it has used."""
    group, home, scratch = (folder / name for name in ("group", "home", "scratch"))
    for place in (home, scratch):
        place.mkdir(exist_ok=True)
    _state_usage(group, 0)
    steps = [
        ["mount", "--bind", group, "/sys/fs/cgroup"],
        ["mount", "-t", "tmpfs", "none", scratch],
    ]
    for place in (sys.prefix, ROOT, kernels, home):
        steps += [["mount", "--bind", place, place], ["mount", "-o", "remount,bind,ro", place]]
    steps += [["cd", home], ["exec", *HECOMPILE, "serve", program, "--port", "0"]]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    places = {"HOME": home, "TMPDIR": scratch, "NUMBA_CACHE_DIR": kernels, "PYTHONPATH": ROOT}
    command = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script]
    if os.geteuid():
        command.insert(1, "--map-root-user")
    environment, usage = os.environ | {name: str(place) for name, place in places.items()}, []
    with psutil.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        warden = threading.Thread(target=_enforce, args=[server, group, scratch, usage])
        warden.start()
        try:
            yield server, usage
        finally:
            if server.poll() is None:
                server.terminate()
            warden.join()


def answers(bench, folder, kernels):
    """More clients than the server has room for, each with keys of its own, ask twice."""

    def ask(index):
        bench.require_right(connections[index].predict(bench.images[index]), [index])

    with confined(bench.folder, folder, kernels) as (server, usage), ExitStack() as stack:
        url = server.stderr.readline().split()[-1]
        connections = [
            stack.enter_context(hecompile.Connection(url, folder / f"keys{index}"))
            for index in range(CLIENTS)
        ]
        with ThreadPoolExecutor(4) as pool:
            right = len(list(pool.map(ask, [*range(CLIENTS)] * 2)))
        counts = counters(url)
    return {
        "key_mb": round(bench.program.report.evaluation_key_bytes / 1e6),
        "right_answers": right,
        "peak_mb": round(max(usage) / 1e6),
        "exit_status": server.returncode,
        "counts": counts,
    }


def refusal(bench, folder, kernels):
    with confined(bench.folder, folder, kernels) as (server, usage):
        message = server.stderr.readline().strip()
        with suppress(psutil.TimeoutExpired):
            server.wait(10)
    return {
        "message": message,
        "peak_mb": round(max(usage) / 1e6),
        "exit_status": server.returncode,
    }


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kernels = Path(os.environ.get("NUMBA_CACHE_DIR") or folder / "kernels")
        small = Bench(MODEL, folder / "small", 1, task="classification")
        large = Bench(MODEL, folder / "large", 16384, task="classification", memory_bytes=10**11)
        warming = os.environ | {"NUMBA_CACHE_DIR": str(kernels)}
        subprocess.run([*HECOMPILE, "warm"], env=warming, check=True)
        figures = {
            "fits": answers(small, folder, kernels),
            "too_large": refusal(large, folder, kernels),
        }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
